"""The packed weight.

It is a tensor subclass rather than a layer because some parents never call their linears:
`nn.MultiheadAttention` multiplies by the weights itself, and `nn.TransformerEncoderLayer` hands them to one
fused dense op unless one of them overrides `__torch_function__`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import return_and_correct_aliasing

from sparse_compile.nn import unfused
from sparse_compile.ops import pattern
from sparse_compile.ops.backends import BACKENDS, best_backend
from sparse_compile.ops.linear import linear24, unpack24

aten = torch.ops.aten

STORED_FORMAT = 1


@dataclass(frozen=True)
class View:
    """How a tensor reads the packed bytes: some rows of them, maybe transposed, maybe repeated in a batch."""

    backend: str
    dtype: torch.dtype
    rows: int
    columns: int
    first_row: int = 0
    partial: bool = False  # the bytes hold other rows too
    transposed: bool = False


class Sparse24Weight(torch.Tensor):
    """A frozen 2:4 matrix in about 9/16 of the dense memory. Products with its transpose run sparse."""

    packed: torch.Tensor
    reads: View

    @staticmethod
    def __new__(cls, packed: torch.Tensor, reads: View, batch: Sequence[int] = ()) -> Sparse24Weight:
        step = -1 if reads.transposed else 1
        return torch.Tensor._make_wrapper_subclass(
            cls,
            (*batch, *(reads.rows, reads.columns)[::step]),
            strides=(*(0 for _ in batch), *(reads.columns, 1)[::step]),
            dtype=reads.dtype,
            device=packed.device,
        )

    def __init__(self, packed: torch.Tensor, reads: View, batch: Sequence[int] = ()) -> None:
        self.packed = packed
        self.reads = reads

    @classmethod
    def from_dense(cls, weight: torch.Tensor, backend: str | None = None) -> Sparse24Weight:
        """Packs a matrix that is 2:4 already, for the best back end of its device unless one is named."""
        weight = weight.detach()
        if where := pattern.violation(weight):
            raise ValueError(f"weight is not 2:4 ({where})")
        backend = backend or best_backend(weight.device, weight.dtype)
        if backend not in BACKENDS:
            raise ValueError(f"there is no back end {backend!r}; choose from {', '.join(BACKENDS)}")
        if obstacle := BACKENDS[backend].obstacle(weight.device, weight.dtype):
            raise ValueError(f"the {backend} back end cannot run here: {obstacle}")
        rows, columns = weight.shape
        return cls(BACKENDS[backend].pack(weight), View(backend, weight.dtype, rows, columns))

    @property
    def backend(self) -> str:
        """One of sm90, cusparselt and reference, which is not accelerated."""
        return self.reads.backend

    def to_dense(self) -> torch.Tensor:  # type: ignore[override]
        view = self.reads
        rows = unpack24(self.packed, view.first_row + view.rows, view.columns, view.dtype, view.backend)
        dense = rows[view.first_row :]
        return (dense.t() if view.transposed else dense).expand(self.shape)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise _refusal("assigning to .data")  # torch would accept it, and leave the packed bytes in use

    def share_memory_(self) -> Sparse24Weight:
        self.packed.share_memory_()  # this tensor's own storage has no data
        return self

    def is_shared(self) -> bool:
        return self.packed.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        backend = "reference (not accelerated)" if self.backend == "reference" else self.backend
        return f"Sparse24Weight({tuple(self.shape)}, {self.dtype}, device={self.device}, backend={backend})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # torch 2.11 keys its compile cache on a fake tensor's pickle, which must therefore name the layout.
        if is_fake(self.packed):
            return Sparse24Weight, (self.packed, self.reads, tuple(self.shape[:-2]))
        values, positions = pattern.compress(_whole(self, "saving").to_dense())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return load_weight, (STORED_FORMAT, values, positions, self.shape[1], is_parameter)

    def __tensor_flatten__(self) -> tuple[list[str], View]:
        return ["packed"], self.reads

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], reads: View, size: Sequence[int], stride: Sequence[int]
    ) -> Sparse24Weight:
        return Sparse24Weight(inner["packed"], reads, size[:-2])

    def _stable_hash_for_caching(self) -> str:
        """What later releases key their compile cache on."""
        return repr((self.reads, self.shape, self.packed.shape, self.device))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            # A short cut past the dispatcher, which would reach the same op in three more Python calls.
            if func is F.linear and not kwargs and _is_plain_linear(*args):
                return _times_transpose(*args)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _VIEWS:
            return return_and_correct_aliasing(func, args, kwargs, _VIEWS[func](*args, **kwargs))
        if func in _OTHERS:
            return _OTHERS[func](*args, **kwargs)
        # Under inference_mode, ops such as linear and matmul arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        raise _refusal(str(func))


def load_weight(
    stored_format: int, values: torch.Tensor, positions: torch.Tensor, columns: int, is_parameter: bool
) -> torch.Tensor:
    """Rebuilds a pickled weight. Checkpoints name this function, so it must keep its name and module."""
    if stored_format > STORED_FORMAT:
        raise ValueError(
            f"this 2:4 weight is stored in format {stored_format}; upgrade sparse-compile to read it"
        )
    weight = Sparse24Weight.from_dense(pattern.expand(values, positions)[:, :columns])
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([load_weight])


def _refusal(operation: str) -> NotImplementedError:
    return NotImplementedError(
        f"a packed 2:4 weight does not support {operation}; leave its layer out with sparsify_'s filter, "
        "or call sparse_compile.densify_(model) first"
    )


def _whole(weight: Sparse24Weight, operation: str) -> Sparse24Weight:
    if weight.reads.transposed or weight.ndim != 2:
        raise _refusal(f"{operation} once it is transposed or expanded")
    return weight


# Products


def _is_plain_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    return (
        isinstance(weight, Sparse24Weight)
        and not weight.reads.transposed
        and not weight.requires_grad  # the op would silently give it no gradient
        and (bias is None or bias.shape == (weight.reads.rows,))
        and not torch.is_autocast_enabled(x.device.type)
    )


def _times_transpose(
    x: torch.Tensor, weight: Sparse24Weight, bias: torch.Tensor | None = None
) -> torch.Tensor:
    view = weight.reads
    if x.dtype != view.dtype:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {x.dtype} and {view.dtype}")
    if x.ndim == 0 or x.shape[-1] != view.columns:
        shapes = f"{'x'.join(map(str, x.shape))} and {view.columns}x{view.rows}"
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    if view.first_row == 0:
        return linear24(x, weight.packed, bias, view.rows, view.backend)
    y = linear24(x, weight.packed, None, view.first_row + view.rows, view.backend)[..., view.first_row :]
    return y.contiguous() if bias is None else y + bias


def _product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if isinstance(left, Sparse24Weight):
        raise _refusal("being the left factor of a product")
    assert isinstance(right, Sparse24Weight)
    if right.reads.transposed:
        return _times_transpose(left, right, bias)
    # x @ W sums along the axis that is not 2:4. Autograd asks for it, to reach a frozen layer's input.
    y = left @ right.to_dense()
    return y if bias is None else y + bias


def _addmm(
    bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    if beta == alpha == 1 and bias.shape == right.shape[1:]:
        return _product(left, right, bias)
    y = alpha * _product(left, right)
    return y + beta * bias if beta else y


# Copies


def _clone(weight: Sparse24Weight, memory_format: object = None) -> Sparse24Weight:
    return Sparse24Weight(weight.packed.clone(), weight.reads, weight.shape[:-2])


def _to_copy(
    weight: Sparse24Weight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> torch.Tensor:
    """Another device or dtype may mean another back end, so the weight is packed again."""
    view = replace(weight.reads, transposed=False)
    dense = Sparse24Weight(weight.packed, view).to_dense().to(device=device, dtype=dtype)
    if not dense.is_floating_point():
        raise _refusal(f"conversion to {dtype}")
    backend = best_backend(dense.device, dense.dtype)
    reads = replace(weight.reads, backend=backend, dtype=dense.dtype, first_row=0, partial=False)
    return Sparse24Weight(BACKENDS[backend].pack(dense), reads, weight.shape[:-2])


def _copy_(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """What load_state_dict calls, with a packed weight on either side."""
    dense = source.to_dense()
    if not isinstance(target, Sparse24Weight):
        return target.copy_(dense)
    if target.reads.partial:
        raise _refusal("writing to some of its rows")
    dense = dense.to(target.device, target.dtype).expand(_whole(target, "being written").shape)
    target.packed.copy_(Sparse24Weight.from_dense(dense, target.backend).packed)
    return target


# Views


def _alias(weight: Sparse24Weight) -> Sparse24Weight:
    return Sparse24Weight(weight.packed.detach(), weight.reads, weight.shape[:-2])


def _transpose(weight: Sparse24Weight, first: int = -2, second: int = -1) -> Sparse24Weight:
    if {first % weight.ndim, second % weight.ndim} != {weight.ndim - 2, weight.ndim - 1}:
        raise _refusal("transposing other than its rows with its columns")
    reads = replace(weight.reads, transposed=not weight.reads.transposed)
    return Sparse24Weight(weight.packed.detach(), reads, weight.shape[:-2])


def _permute(weight: Sparse24Weight, order: Sequence[int]) -> Sparse24Weight:
    moved = [axis for axis, source in enumerate(order) if axis != source % weight.ndim]
    if len(moved) > 2:
        raise _refusal("this permutation")
    return _transpose(weight, *moved) if moved else _alias(weight)


def _rebatch(weight: Sparse24Weight, size: Sequence[int], implicit: bool = False) -> Sparse24Weight:
    """matmul repeats the weight for each matrix of an input whose batch it cannot fold into the rows."""
    if tuple(size[-2:]) != weight.shape[-2:] or -1 in size[:-2]:
        raise _refusal(f"a view of shape {tuple(size)}")
    return Sparse24Weight(weight.packed.detach(), weight.reads, size[:-2])


def _slice(
    weight: Sparse24Weight, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Sparse24Weight:
    """Cross-attention splits its input projection by rows."""
    view = _whole(weight, "slicing").reads
    kept = range(weight.shape[dim])[start:end:step]
    if len(kept) == weight.shape[dim]:
        return _alias(weight)
    if dim % 2 or step != 1:
        raise _refusal("slicing other than a run of rows")
    start = view.first_row + kept.start
    packed, first_row = BACKENDS[view.backend].narrow(weight.packed, start, start + len(kept))
    return Sparse24Weight(packed, replace(view, rows=len(kept), first_row=first_row, partial=True))


def _split(weight: Sparse24Weight, sizes: int | Sequence[int], dim: int = 0) -> list[Sparse24Weight]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-weight.shape[dim] // sizes)
    return [_slice(weight, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


_VIEWS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.expand.default: _rebatch,
    aten.view.default: _rebatch,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
}

_OTHERS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _addmm,
    aten.clone.default: _clone,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy_,
    aten._native_multi_head_attention.default: unfused.multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: unfused.encoder_layer,
}
