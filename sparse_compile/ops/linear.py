"""`torch.ops.sparse_compile.linear24` and `unpack24`: schemas, checks, fakes and gradients."""

from typing import Any

import torch

from sparse_compile.ops.backends import BACKENDS

_library = torch.library.Library("sparse_compile", "FRAGMENT")
_library.define(
    "linear24(Tensor x, Tensor packed, Tensor? bias, int out_features, str backend) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides),
)
_library.define(
    "unpack24(Tensor packed, int out_features, int in_features, ScalarType dtype, str backend) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)

# x[..., k] times the first `out_features` rows of the packed weight, transposed, plus bias; contiguous.
linear24 = torch.ops.sparse_compile.linear24.default
# Those rows, dense.
unpack24 = torch.ops.sparse_compile.unpack24.default


def _check(x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int, backend: str) -> None:
    """Kernels get bare addresses, so whatever would take them out of bounds stops here."""
    if packed.device != x.device or (bias is not None and bias.device != x.device):
        devices = [str(tensor.device) for tensor in (x, packed, bias) if tensor is not None]
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {', '.join(devices)}")
    if bias is not None and (bias.dtype != x.dtype or bias.shape != (n,)):
        raise RuntimeError(f"bias must be {n} values of {x.dtype}, not {tuple(bias.shape)} of {bias.dtype}")
    is_bytes = packed.dtype == torch.uint8 and packed.is_contiguous()
    if not (is_bytes and BACKENDS[backend].holds(packed, n, x.shape[-1], x.dtype)):
        raise RuntimeError(f"packed is not a {n}x{x.shape[-1]} {x.dtype} weight of the {backend} back end")


def _linear24(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, out_features: int, backend: str
) -> torch.Tensor:
    _check(x, packed, bias, out_features, backend)
    if x.numel() == 0 or out_features == 0:
        y = x.new_zeros((*x.shape[:-1], out_features))
        return y if bias is None else y.add_(bias)
    if x.ndim == 2:
        return BACKENDS[backend].linear(x, packed, bias, out_features)
    y = BACKENDS[backend].linear(x.reshape(-1, x.shape[-1]), packed, bias, out_features)
    return y.view(*x.shape[:-1], out_features)


def _unpack24(
    packed: torch.Tensor, out_features: int, in_features: int, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    return BACKENDS[backend].unpack(packed, out_features, in_features, dtype)


_library.impl("linear24", _linear24, "CompositeExplicitAutograd")
_library.impl("unpack24", _unpack24, "CompositeExplicitAutograd")


@torch.library.register_fake(linear24, lib=_library)
def _fake_linear24(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, out_features: int, backend: str
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


@torch.library.register_fake(unpack24, lib=_library)
def _fake_unpack24(
    packed: torch.Tensor, out_features: int, in_features: int, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    return packed.new_empty((out_features, in_features), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, packed, _, out_features, backend = inputs
    ctx.save_for_backward(packed)
    ctx.weight = (out_features, int(x.shape[-1]), x.dtype, backend)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    # The transposed weight is not 2:4, so the input's gradient is a dense product.
    grad_x = grad @ unpack24(*ctx.saved_tensors, *ctx.weight) if ctx.needs_input_grad[0] else None
    grad_bias = grad.sum_to_size(grad.shape[-1]) if ctx.needs_input_grad[2] else None
    return grad_x, None, grad_bias, None, None


torch.library.register_autograd(linear24, _backward, setup_context=_save, lib=_library)
