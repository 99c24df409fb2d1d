"""The softmax over each query's kept scores. A query that has none gets zeros."""

from typing import Any

import torch
from torch import Tensor

from sparse_compile.ops.blocksparse.index import Index, obstacle, reference


def _over_rows(values: Tensor, index: Index, how: str) -> Tensor:
    """Reduces [users of the layout, kept, block] over each row's blocks, and gives each block its row's."""
    rows = index.coordinates()[0][:, None].expand_as(values)
    empty = values.new_zeros((len(values), index.heads * index.counts[0], index.block))
    return empty.scatter_reduce(1, rows, values, how, include_self=False).gather(1, rows)[..., None]


def _widened(scores: Tensor, index: Index, dtype: torch.dtype) -> Tensor:
    return scores.reshape(-1, index.kept, index.block, index.block).to(dtype)


def _empty_weights(scores: Tensor, table: Tensor, sizes: list[int], causal: bool) -> Tensor:
    Index(table, *sizes).check_scores(scores)
    return scores.new_empty(scores.shape)


def fill_softmax(weights: Tensor, scores: Tensor, index: Index, causal: bool) -> Tensor:
    """`weights` is contiguous, and may be the scores themselves."""
    if not weights.numel():
        return weights
    if obstacle(scores):
        with reference(scores) as wide:
            seen = _widened(scores, index, wide).where(index.visible(causal), -torch.inf)
            powers = (seen - _over_rows(seen.amax(3), index, "amax").clamp_min(torch.finfo(wide).min)).exp_()
            total = _over_rows(powers.sum(3), index, "sum")
            return weights.copy_(powers.div_(total.where(total != 0, 1)).view(weights.shape))
    from sparse_compile.kernels.blocksparse import softmax as kernels  # needs Triton

    with torch.cuda.device_of(scores):
        kernels.forward(index.lines(), scores, causal, weights)
    return weights


@torch.library.custom_op("sparse_compile::block_softmax", mutates_args=())
def block_softmax(scores: Tensor, table: Tensor, sizes: list[int], causal: bool) -> Tensor:
    return fill_softmax(_empty_weights(scores, table, sizes, causal), scores, Index(table, *sizes), causal)


def _empty_gradient(weights: Tensor, d_weights: Tensor, table: Tensor, sizes: list[int]) -> Tensor:
    return weights.new_empty(weights.shape)


def fill_gradient(d_scores: Tensor, weights: Tensor, d_weights: Tensor, index: Index) -> Tensor:
    """`d_scores` is contiguous, and may be `d_weights` itself."""
    if not weights.numel():
        return d_scores
    if obstacle(weights):
        with reference(weights) as wide:
            values = _widened(weights, index, wide)
            products = values * _widened(d_weights, index, wide).where(index.visible(), 0)
            expected = _over_rows(products.sum(3), index, "sum")
            return d_scores.copy_((products - values * expected).view(weights.shape))
    from sparse_compile.kernels.blocksparse import softmax as kernels

    with torch.cuda.device_of(weights):
        kernels.backward(index.lines(), weights, d_weights, d_scores)
    return d_scores


@torch.library.custom_op("sparse_compile::block_softmax_backward", mutates_args=())
def block_softmax_backward(weights: Tensor, d_weights: Tensor, table: Tensor, sizes: list[int]) -> Tensor:
    d_scores = _empty_gradient(weights, d_weights, table, sizes)
    return fill_gradient(d_scores, weights, d_weights, Index(table, *sizes))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, table, ctx.sizes, _ = inputs
    ctx.save_for_backward(output, table)


def _gradients(ctx: Any, d_weights: Tensor) -> tuple[Tensor | None, ...]:
    weights, table = ctx.saved_tensors
    return block_softmax_backward(weights, d_weights, table, ctx.sizes), None, None, None


block_softmax.register_fake(_empty_weights)
block_softmax.register_autograd(_gradients, setup_context=_save)
block_softmax_backward.register_fake(_empty_gradient)
