"""The usual eager call, from `F.linear` to the launch in as little Python as may be.

Whatever is unusual, or wrong, gets None here and takes the way through the dispatcher, which has the errors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._C import _is_any_autocast_enabled, is_grad_enabled
from torch.autograd import _profiler_enabled

from sparse_compile.ops.backends import BACKENDS
from sparse_compile.ops.direct import is_unobserved, needs_gradient

if TYPE_CHECKING:
    from sparse_compile.nn.weight import View

_PLAIN = torch.nn.Parameter, torch.Tensor


@functools.lru_cache(maxsize=4096)
def _prepare(
    view: View, device: int, x: tuple[Any, ...], bias: tuple[Any, ...] | None
) -> Callable[..., torch.Tensor | None] | None:
    """`x` and `bias` are each a shape, a dtype, a device and whether it is contiguous."""
    shape, like_weight = x[0], (view.dtype, device, True)
    is_usual = BACKENDS[view.backend].has_kernels and not (view.transposed or view.first_row)
    is_aligned = view.rows % 8 == 0 and view.columns % 16 == 0 and view.rows > 0 and shape.numel() > 0
    fits = (
        shape[-1:] == (view.columns,)
        and x[1:] == like_weight
        and bias in (None, ((view.rows,), *like_weight))
    )
    if not (is_usual and is_aligned and fits):
        return None

    from sparse_compile.kernels.prepared import PreparedLinear  # needs NVIDIA's packages

    return PreparedLinear(view.backend, shape, view.rows, view.dtype, view.quantized, device)


def linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    if not is_unobserved(x) or _is_any_autocast_enabled() or _profiler_enabled():
        return None
    if bias is not None and type(bias) not in _PLAIN:
        return None
    if is_grad_enabled() and (needs_gradient(x, bias) or weight.requires_grad):
        return None
    packed = weight.packed
    run = _prepare(
        weight.reads,
        packed.get_device(),
        (x.shape, x.dtype, x.get_device(), x.is_contiguous()),
        None if bias is None else (bias.shape, bias.dtype, bias.get_device(), bias.is_contiguous()),
    )
    return run and run(x, packed, weight.scale, bias)
