"""SDDMM and SpMM. Each one's gradients are these two again, so derivatives of any order work.

    tokens [batch, heads, length, size]      scores [batch, kept blocks of all heads, block, block]

Where a length is no multiple of the block, SDDMM pads the scores with zeros and SpMM ignores the padding.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.ops.blocksparse.index import Index, obstacle, reference

_AT_ONCE = 2**24  # numbers that the reference gathers


def _in_blocks(x: Tensor, index: Index) -> Tensor:
    """[users of the layout, its lines in all its heads, block, size]"""
    x = F.pad(x, (0, 0, 0, -x.shape[2] % index.block))
    return x.reshape(-1, index.heads * x.shape[2] // index.block, index.block, x.shape[3])


def _runs(index: Index, blocks: Tensor) -> Iterator[slice]:
    count = max(1, _AT_ONCE // (len(blocks) * index.block * max(blocks.shape[2:])))
    return (slice(first, first + count) for first in range(0, index.kept, count))


def _reference_sddmm(a: Tensor, b: Tensor, index: Index, scale: float, scores: Tensor) -> None:
    with reference(a) as wide:
        (rows, columns), a, b = index.coordinates(), _in_blocks(a, index), _in_blocks(b, index)
        scores = scores.view(len(a), index.kept, index.block, index.block)
        for run in _runs(index, a):
            scores[:, run] = a[:, rows[run]].to(wide) @ b[:, columns[run]].to(wide).mT * scale
        scores.masked_fill_(~index.visible(), 0)


def _reference_spmm(scores: Tensor, x: Tensor, index: Index, scale: float, transposed: bool) -> Tensor:
    with reference(x) as wide:
        (own, others), blocks = index.coordinates()[:: -1 if transposed else 1], _in_blocks(x, index)
        scores, visible = scores.reshape(len(blocks), index.kept, index.block, index.block), index.visible()
        sums = x.new_zeros(
            (len(blocks), index.heads * index.counts[transposed], *blocks.shape[2:]), dtype=wide
        )
        for run in _runs(index, blocks):
            weights = scores[:, run].where(visible[run], 0).to(wide)
            sums.index_add_(
                1, own[run], (weights.mT if transposed else weights) @ blocks[:, others[run]].to(wide)
            )
        return sums.view(*x.shape[:2], -1, x.shape[3]) * scale


def empty_scores(a: Tensor, b: Tensor, table: Tensor, sizes: list[int], scale: float) -> Tensor:
    index = Index(table, *sizes)
    index.check_tokens("q", a, index.queries, a)
    index.check_tokens("k", b, index.keys, a)
    if a.shape[3] != b.shape[3]:
        raise RuntimeError(f"the heads of q have {a.shape[3]} numbers, and those of k {b.shape[3]}")
    return a.new_empty(index.scores_shape(*a.shape[:2]))


@torch.library.custom_op("sparse_compile::block_sddmm", mutates_args=())
def block_sddmm(a: Tensor, b: Tensor, table: Tensor, sizes: list[int], scale: float) -> Tensor:
    """scale * a @ b.mT, at the kept blocks."""
    scores, index = empty_scores(a, b, table, sizes, scale), Index(table, *sizes)
    if not (scores.numel() and a.numel()):
        return scores.zero_()
    if obstacle(a):
        _reference_sddmm(a, b, index, scale, scores)
        return scores
    from sparse_compile.kernels.blocksparse import products as kernels  # needs Triton

    with torch.cuda.device_of(a):
        kernels.sddmm(index.lines(), a, b, scale, scores)
    return scores


def _empty_tokens(
    scores: Tensor, x: Tensor, table: Tensor, sizes: list[int], scale: float, transposed: bool
) -> Tensor:
    index = Index(table, *sizes)
    length, other_length = (index.queries, index.keys)[:: -1 if transposed else 1]
    index.check_tokens("v", x, other_length, x)
    index.check_scores(scores, x)
    return x.new_empty((*x.shape[:2], length, x.shape[3]))


def fill_spmm(out: Tensor, scores: Tensor, x: Tensor, index: Index, scale: float, transposed: bool) -> Tensor:
    """`out` is contiguous."""
    if not (scores.numel() and out.numel()):
        return out.zero_()
    if obstacle(x):
        return out.copy_(_reference_spmm(scores, x, index, scale, transposed)[:, :, : out.shape[2]])
    from sparse_compile.kernels.blocksparse import products as kernels

    with torch.cuda.device_of(x):
        kernels.spmm(index.lines(transposed), scores, x, scale, out)
    return out


@torch.library.custom_op("sparse_compile::block_spmm", mutates_args=())
def block_spmm(
    scores: Tensor, x: Tensor, table: Tensor, sizes: list[int], scale: float, transposed: bool
) -> Tensor:
    """scale * scores @ x, or with the scores' transpose."""
    out = _empty_tokens(scores, x, table, sizes, scale, transposed)
    return fill_spmm(out, scores, x, Index(table, *sizes), scale, transposed)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, table, *ctx.settings = inputs
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None, table
    )


def _sddmm_gradients(ctx: Any, d_scores: Tensor) -> tuple[Tensor | None, ...]:
    a, b, table = ctx.saved_tensors
    d_a = None if b is None else block_spmm(d_scores, b, table, *ctx.settings, False)
    d_b = None if a is None else block_spmm(d_scores, a, table, *ctx.settings, True)
    return d_a, d_b, None, None, None


def _spmm_gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    (scores, x, table), (sizes, scale, transposed) = ctx.saved_tensors, ctx.settings
    d_scores = (
        None if x is None else block_sddmm(*((x, d_out) if transposed else (d_out, x)), table, sizes, scale)
    )
    d_x = None if scores is None else block_spmm(scores, d_out, table, sizes, scale, not transposed)
    return d_scores, d_x, None, None, None, None


block_sddmm.register_fake(empty_scores)
block_sddmm.register_autograd(_sddmm_gradients, setup_context=_save)
block_spmm.register_fake(_empty_tokens)
block_spmm.register_autograd(_spmm_gradients, setup_context=_save)
