"""The views of a packed weight that torch's layers take."""

from collections.abc import Sequence

import torch

from sparse_compile.nn.weight import Sparse24Weight, View, handles, refusal, whole
from sparse_compile.ops.backends import BACKENDS

aten = torch.ops.aten


def _view(weight: Sparse24Weight, reads: View, batch: Sequence[int]) -> Sparse24Weight:
    scale = None if weight.scale is None else weight.scale.detach()
    return Sparse24Weight(weight.packed.detach(), reads, batch, scale)


@handles(aten.alias.default, aten.detach.default)
def _alias(weight: Sparse24Weight) -> Sparse24Weight:
    return _view(weight, weight.reads, weight.shape[:-2])


@handles(aten.t.default, aten.transpose.int)
def _transpose(weight: Sparse24Weight, first: int = -2, second: int = -1) -> Sparse24Weight:
    if {first % weight.ndim, second % weight.ndim} != {weight.ndim - 2, weight.ndim - 1}:
        raise refusal("transposing other than its rows with its columns")
    return _view(weight, weight.reads._replace(transposed=not weight.reads.transposed), weight.shape[:-2])


@handles(aten.permute.default)
def _permute(weight: Sparse24Weight, order: Sequence[int]) -> Sparse24Weight:
    moved = [axis for axis, source in enumerate(order) if axis != source % weight.ndim]
    if len(moved) > 2:
        raise refusal("this permutation")
    return _transpose(weight, *moved) if moved else _alias(weight)


@handles(aten.expand.default, aten.view.default)
def _rebatch(weight: Sparse24Weight, size: Sequence[int], implicit: bool = False) -> Sparse24Weight:
    """matmul repeats the weight for each matrix of an input whose batch it cannot fold into the rows."""
    if tuple(size[-2:]) != weight.shape[-2:] or -1 in size[:-2]:
        raise refusal(f"a view of shape {tuple(size)}")
    return _view(weight, weight.reads, size[:-2])


@handles(aten.slice.Tensor)
def _slice(
    weight: Sparse24Weight, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Sparse24Weight:
    """Cross-attention splits its input projection by rows."""
    view = whole(weight, "slicing").reads
    kept = range(weight.shape[dim])[start:end:step]
    if len(kept) == weight.shape[dim]:
        return _alias(weight)
    if dim % 2 or step != 1:
        raise refusal("slicing other than a run of rows")
    start = view.first_row + kept.start
    packed, first_row = BACKENDS[view.backend].narrow(weight.packed, start, start + len(kept))
    scale = None if weight.scale is None else weight.scale[start - first_row : start + len(kept)]
    return Sparse24Weight(packed, view._replace(rows=len(kept), first_row=first_row, partial=True), (), scale)


@handles(aten.split.Tensor, aten.split_with_sizes.default)
def _split(weight: Sparse24Weight, sizes: int | Sequence[int], dim: int = 0) -> list[Sparse24Weight]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-weight.shape[dim] // sizes)
    return [_slice(weight, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]
