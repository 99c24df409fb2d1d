"""Attention and its three steps, on a layout.

q, k and v are [batch, heads, length, size]. Scores are [batch, kept blocks of all heads, block, block], in
the order of head, row and column; `BlockLayout.scatter` spreads them out.
"""

import torch
from torch import Tensor

from sparse_compile.blocksparse.layout import BlockLayout
from sparse_compile.ops.blocksparse.attention import block_attention
from sparse_compile.ops.blocksparse.products import block_sddmm, block_spmm
from sparse_compile.ops.blocksparse.softmax import block_softmax


def _autocast(*operands: Tensor) -> list[Tensor]:
    kind = operands[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return list(operands)
    dtype = torch.get_autocast_dtype(kind)
    return [x.to(dtype) if x.is_floating_point() and x.dtype.itemsize < 8 else x for x in operands]


def sddmm(q: Tensor, k: Tensor, layout: BlockLayout, *, scale: float = 1.0) -> Tensor:
    """The kept blocks of `scale * q @ k.mT`."""
    return block_sddmm(*_autocast(q, k), layout.table, layout.sizes, scale)


def softmax(scores: Tensor, layout: BlockLayout, *, is_causal: bool = False) -> Tensor:
    """Over each query's kept scores. With `is_causal`, keys that come after it get no weight."""
    return block_softmax(scores, layout.table, layout.sizes, is_causal)


def spmm(scores: Tensor, v: Tensor, layout: BlockLayout) -> Tensor:
    """`scores @ v`, with zeros for the blocks that are not kept."""
    return block_spmm(*_autocast(scores, v), layout.table, layout.sizes, 1.0, False)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    *,
    scale: float | None = None,
    is_causal: bool = False,
) -> Tensor:
    """As `scaled_dot_product_attention` with the layout for a mask. A query that sees no key gets zeros."""
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    return block_attention(*_autocast(q, k, v), layout.table, layout.sizes, scale, is_causal, layout.pairs)
