"""Copies of a packed weight, to other devices and dtypes too."""

import torch

from sparse_compile.nn.weight import Sparse24Weight, handles, refusal, whole
from sparse_compile.ops import blocks
from sparse_compile.ops.backends import BACKENDS, backend_for

aten = torch.ops.aten


@handles(aten.clone.default)
def _clone(weight: Sparse24Weight, memory_format: object = None) -> Sparse24Weight:
    scale = None if weight.scale is None else weight.scale.clone()
    return Sparse24Weight(weight.packed.clone(), weight.reads, weight.shape[:-2], scale)


def _is_in_blocks(backend: str) -> bool:
    return backend == "reference" or BACKENDS[backend].has_kernels


@handles(aten._to_copy.default)
def _to_copy(
    weight: Sparse24Weight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> torch.Tensor:
    """Another device or dtype may mean another back end."""
    view, dtype, device = weight.reads, dtype or weight.dtype, device or weight.device
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise refusal(f"conversion to {dtype}")
    backend = backend_for(view.rows, view.columns, device, dtype, view.quantized)
    reads = view._replace(backend=backend, dtype=dtype)
    scale = None if weight.scale is None else weight.scale.to(device, copy=True)
    if view.quantized:
        packed = weight.packed.to(device, copy=True)
    elif _is_in_blocks(view.backend) and _is_in_blocks(backend):
        packed = blocks.cast(weight.packed, view.dtype, dtype).to(device)
    else:
        packed = BACKENDS[backend].pack(weight.entries()[0].to(device, dtype))
        reads = reads._replace(first_row=0, partial=False)
    return Sparse24Weight(packed, reads, weight.shape[:-2], scale)


def packed_like(source: torch.Tensor, like: Sparse24Weight) -> Sparse24Weight:
    """`source` with the back end and precision of `like`. It raises ValueError if that is not 2:4."""
    if isinstance(source, Sparse24Weight) and source.reads == like.reads:
        return source
    dense = source.to_dense().to(like.device, like.dtype).expand(like.shape)
    return Sparse24Weight.from_dense(dense, like.backend, like.quantize)


@handles(aten.copy_.default)
def _copy_(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, Sparse24Weight):
        return target.copy_(source.to_dense())
    if target.reads.partial:
        raise refusal("writing to some of its rows")
    whole(target, "being written")
    source = packed_like(source, target)
    for name in target.__tensor_flatten__()[0]:
        getattr(target, name).copy_(getattr(source, name))
    return target
