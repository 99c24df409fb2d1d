"""torch's two fused eval-mode transformer ops, spelt out so that their products can run sparse.

Eager modules skip these ops for a weight that overrides `__torch_function__`. Dynamo misses the override,
so under torch.compile they do get called. The arguments are those of the aten schemas.
"""

import torch.nn.functional as F
from torch import Tensor

from sparse_compile.nn.multihead import additive

_PADDING_MASK = 1  # mask_type of a [batch, keys] mask; the others broadcast as they are


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Self-attention, batch first: the modules take this path only when key and value are the query."""
    q, k, v = F.linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if mask is not None:
        mask = additive(mask[:, None, None] if mask_type == _PADDING_MASK else mask, q.dtype)
    if need_weights:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = (scores if mask is None else scores + mask).softmax(-1)
        mixed = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        mixed, weights = F.scaled_dot_product_attention(q, k, v, mask), q.new_empty(0)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), down_weight, down_bias)

    for block, weight, bias in (attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
