"""What `nn.MultiheadAttention` does between its projections. torch has that only together with them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as what it adds to the scores. In one of booleans, True hides a key."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"a mask must be of booleans or floats, not of {mask.dtype}")
    return mask.to(dtype)


def _joined_masks(q: Tensor, keys: int, padding: Tensor | None, mask: Tensor | None) -> Tensor | None:
    batch, heads, queries, _ = q.shape
    if mask is not None:
        shapes = (queries, keys), (batch * heads, queries, keys)
        if mask.shape != shapes[mask.ndim != 2]:
            raise RuntimeError(f"attn_mask is {tuple(mask.shape)}, and must be {shapes[0]} or {shapes[1]}")
        mask = additive(mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads)), q.dtype)
    if padding is None:
        return mask
    if padding.shape != (batch, keys):
        raise RuntimeError(f"key_padding_mask is {tuple(padding.shape)}, and must be {(batch, keys)}")
    padding = additive(padding[:, None, None], q.dtype)
    return padding if mask is None else mask + padding


def attend(
    layer: nn.MultiheadAttention,
    projections: list[Tensor],
    padding: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """From q, k and v as [batch, tokens, width]: the mixed values in that form, and each head's weights."""

    def by_head(x: Tensor) -> Tensor:
        return x.unflatten(-1, (layer.num_heads, layer.head_dim)).transpose(1, 2)

    if is_causal and mask is None:
        raise RuntimeError("is_causal is only a hint about attn_mask, which is missing")
    (q, k, v), rate = map(by_head, projections), layer.dropout if layer.training else 0.0
    is_causal = is_causal and padding is None and not need_weights
    mask = None if is_causal else _joined_masks(q, k.shape[2], padding, mask)

    if layer.bias_k is not None and layer.bias_v is not None:
        k = torch.cat([k, by_head(layer.bias_k.to(k.dtype)).expand(k.shape[0], -1, -1, -1)], 2)
        v = torch.cat([v, by_head(layer.bias_v.to(v.dtype)).expand(v.shape[0], -1, -1, -1)], 2)
    if layer.add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if mask is not None and mask.shape[-1] != k.shape[2]:
        mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]))

    if not need_weights:
        return F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal).transpose(1, 2).flatten(2), None
    scores = q * layer.head_dim**-0.5 @ k.mT
    weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), rate)
    return (weights @ v).transpose(1, 2).flatten(2), weights
