"""Attention as SDDMM, softmax and SpMM. As one op, it holds the kept blocks once, in both passes."""

from typing import Any

import torch
from torch import Tensor

from sparse_compile.ops.blocksparse.index import Index
from sparse_compile.ops.blocksparse.products import block_sddmm, block_spmm, empty_scores, fill_spmm
from sparse_compile.ops.blocksparse.softmax import fill_gradient, fill_softmax

_SCRATCH = 0.08  # of the bytes that the backward pass holds anyway


@torch.library.custom_op("sparse_compile::block_steps", mutates_args=())
def block_steps(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, sizes: list[int], scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the weights."""
    scores = block_sddmm(q, k, table, sizes, scale)
    weights = fill_softmax(scores, scores, Index(table, *sizes), causal)
    return block_spmm(weights, v, table, sizes, 1.0, False), weights


def _empty_results(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, sizes: list[int], scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    return v.new_empty((*q.shape[:3], v.shape[3])), empty_scores(q, k, table, sizes, scale)


def empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _wanted_gradients(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The last argument says which are wanted. The others have no numbers, so nothing is run to fill them."""
    return empty_gradients(*(x if w else x[:0] for x, w in zip((q, k, v), arguments[-1], strict=True)))


@torch.library.custom_op("sparse_compile::block_steps_backward", mutates_args=())
def _block_steps_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    weights: Tensor,
    d_out: Tensor,
    sizes: list[int],
    scale: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores' gradient is as large as the weights, so it is made for a part of the batch at a time."""
    index, (d_q, d_k, d_v) = Index(table, *sizes), _wanted_gradients(q, k, v, wanted)
    held = weights.numel() + 2 * sum(x.numel() for x in (q, k, v, d_out))
    count = max(1, int(len(q) * _SCRATCH * held / max(weights.numel(), 1)))
    for first in range(0, len(q) if any(wanted[:2]) else 0, count):
        part = slice(first, first + count)
        d_scores = block_sddmm(d_out[part], v[part], table, sizes, 1.0)
        fill_gradient(d_scores, weights[part], d_scores, index)
        fill_spmm(d_q[part], d_scores, k[part], index, scale, False)
        fill_spmm(d_k[part], d_scores, q[part], index, scale, True)
        del d_scores
    return d_q, d_k, fill_spmm(d_v, weights, d_out, index, 1.0, True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.settings = inputs[4:6]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    gradients = _block_steps_backward(*ctx.saved_tensors, d_out, *ctx.settings, wanted)
    return *(x if w else None for x, w in zip(gradients, wanted, strict=True)), None, None, None, None


block_steps.register_fake(_empty_results)
block_steps.register_autograd(_gradients, setup_context=_save)
_block_steps_backward.register_fake(_wanted_gradients)
