"""Whole attention on a layout: in one kernel where a head fits in registers, and otherwise in three."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparse_compile.kernels import cards
from sparse_compile.ops.blocksparse.index import Index, obstacle
from sparse_compile.ops.blocksparse.steps import block_steps, empty_gradients

if TYPE_CHECKING:
    from sparse_compile.kernels.blocksparse.lines import Lines

_LARGEST_HEAD, _LARGEST_ON_HOPPER = 128, 256

_library = torch.library.Library("sparse_compile", "FRAGMENT")
_library.define(
    "block_attention(Tensor q, Tensor k, Tensor v, Tensor table, int[] sizes, float scale, bool causal, "
    "Tensor? pairs=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
block_attention = torch.ops.sparse_compile.block_attention.default


def _fits_flash(q: Tensor, k: Tensor, v: Tensor, scale: float) -> bool:
    """Its running maximum is taken before the scale, so that must be positive."""
    if obstacle(q) or not scale > 0:
        return False
    largest = _LARGEST_ON_HOPPER if cards.is_hopper(q.device) else _LARGEST_HEAD
    return 0 < q.shape[3] == k.shape[3] == v.shape[3] <= largest


def _check(q: Tensor, k: Tensor, v: Tensor, index: Index) -> None:
    for name, x, length in ("q", q, index.queries), ("k", k, index.keys), ("v", v, index.keys):
        index.check_tokens(name, x, length, q)


def _lines(index: Index, pairs: Tensor | None, transposed: bool = False) -> "Lines":
    """Other cards have no product that needs 64 rows."""
    if pairs is None or not cards.is_hopper(pairs.device):
        return index.lines(transposed)
    return index.paired_lines(pairs, transposed)


def _block_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    sizes: list[int],
    scale: float,
    causal: bool,
    pairs: Tensor | None = None,
) -> Tensor:
    _check(q, k, v, Index(table, *sizes))
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    spills = trains and q.shape[3] > _LARGEST_HEAD  # the backward pass has twice the sums
    if _fits_flash(q, k, v, scale) and not spills:
        return block_flash(q, k, v, table, sizes, scale, causal, pairs)[0]
    return block_steps(q, k, v, table, sizes, scale, causal)[0]


def _empty_results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


@torch.library.custom_op("sparse_compile::block_flash", mutates_args=())
def block_flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    sizes: list[int],
    scale: float,
    causal: bool,
    pairs: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and what the backward pass needs."""
    from sparse_compile.kernels.blocksparse import attention as kernels  # needs Triton

    _check(q, k, v, index := Index(table, *sizes))
    if not _fits_flash(q, k, v, scale):
        raise RuntimeError("block_flash cannot take these operands; block_attention can")
    results = _empty_results(q)
    if q.numel():
        with torch.cuda.device_of(q):
            kernels.forward(_lines(index, pairs), (q, k, v), scale, causal, results)
    return results


@torch.library.custom_op("sparse_compile::block_flash_backward", mutates_args=())
def _block_flash_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    saved: list[Tensor],
    sizes: list[int],
    scale: float,
    causal: bool,
    pairs: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    from sparse_compile.kernels.blocksparse import attention as kernels

    gradients, index = empty_gradients(q, k, v), Index(table, *sizes)
    if q.numel():
        rows, columns = _lines(index, pairs), _lines(index, pairs, True)
        with torch.cuda.device_of(q):
            kernels.backward(rows, columns, (q, k, v), scale, causal, (*saved,), gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, inputs[7])
    ctx.settings = inputs[4:7]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    *operands, out, logs, pairs = ctx.saved_tensors
    gradients = _block_flash_backward(*operands, [out, logs, d_out], *ctx.settings, pairs)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


_library.impl("block_attention", _block_attention, "CompositeImplicitAutograd")
block_flash.register_fake(_empty_results)
block_flash.register_autograd(_gradients, setup_context=_save)
_block_flash_backward.register_fake(empty_gradients)
