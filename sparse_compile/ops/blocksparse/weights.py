"""SDDMM and the softmax as one op, so that the weights can overwrite the scores."""

from typing import Any

import torch
from torch import Tensor

from sparse_compile.ops.blocksparse.index import Index
from sparse_compile.ops.blocksparse.products import block_sddmm, block_spmm, empty_scores
from sparse_compile.ops.blocksparse.softmax import block_softmax_backward, fill_softmax


@torch.library.custom_op("sparse_compile::block_weights", mutates_args=())
def block_weights(
    q: Tensor, k: Tensor, table: Tensor, sizes: list[int], scale: float, causal: bool
) -> Tensor:
    scores = block_sddmm(q, k, table, sizes, scale)
    return fill_softmax(scores, scores, Index(table, *sizes), causal)


def _empty_weights(
    q: Tensor, k: Tensor, table: Tensor, sizes: list[int], scale: float, causal: bool
) -> Tensor:
    return empty_scores(q, k, table, sizes, scale)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, table, ctx.sizes, ctx.scale, _ = inputs
    ctx.save_for_backward(q if k.requires_grad else None, k if q.requires_grad else None, table, output)


def _gradients(ctx: Any, d_weights: Tensor) -> tuple[Tensor | None, ...]:
    q, k, table, weights = ctx.saved_tensors
    d_scores = block_softmax_backward(weights, d_weights, table, ctx.sizes)
    d_q = None if k is None else block_spmm(d_scores, k, table, ctx.sizes, ctx.scale, False)
    d_k = None if q is None else block_spmm(d_scores, q, table, ctx.sizes, ctx.scale, True)
    return d_q, d_k, None, None, None, None


block_weights.register_fake(_empty_weights)
block_weights.register_autograd(_gradients, setup_context=_save)
