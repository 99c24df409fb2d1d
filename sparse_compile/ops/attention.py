"""Attention with decomposed relative positions, as in SAM and MViTv2, without the tensor of its bias.

    qkv [batch, H * W, 3, heads, C]      rows [H, H, C]      columns [W, W, C]

The query at (r, c) scores the key at (i, j) as q . (scale * k + rows[r, i] + columns[c, j]). The result is
[batch, H * W, heads, C].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.ops.triton_support import triton_obstacle

_library = torch.library.Library("sparse_compile", "FRAGMENT")
_OPERANDS = "Tensor qkv, Tensor rows, Tensor columns, float scale"
_THREE, _TAGS = "(Tensor, Tensor, Tensor)", (torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides)
_library.define(f"grid_attention({_OPERANDS}) -> Tensor", tags=_TAGS[:1])
_library.define(f"grid_flash({_OPERANDS}) -> {_THREE}", tags=_TAGS)
_library.define(
    f"grid_flash_backward({_OPERANDS}, Tensor out, Tensor terms, Tensor logs, Tensor d_out) -> {_THREE}",
    tags=_TAGS,
)

# On the kernels where they can run, and otherwise folded.
grid_attention = torch.ops.sparse_compile.grid_attention.default
# The kernels: the result, and what their backward pass needs.
grid_flash = torch.ops.sparse_compile.grid_flash.default
_grid_flash_backward = torch.ops.sparse_compile.grid_flash_backward.default


def obstacle(device: torch.device, dtype: torch.dtype, side: int, head_size: int) -> str | None:
    """Why the kernels cannot run, for a grid whose longer side is that."""
    if side > 64 or head_size > 128:
        return "the kernels take grids of up to 64x64 tokens, and heads of up to 128"
    return triton_obstacle(device, dtype)


def _check(qkv: Tensor, rows: Tensor, columns: Tensor, scale: float) -> None:
    height, width, size = rows.shape[0], columns.shape[0], qkv.shape[-1]
    fits = qkv.ndim == 5 and qkv.shape[1:3] == (height * width, 3)
    if not (fits and rows.shape == (height, height, size) and columns.shape == (width, width, size)):
        shapes = ", ".join(str(tuple(x.shape)) for x in (qkv, rows, columns))
        raise RuntimeError(f"{shapes} are not [batch, H * W, 3, heads, C], [H, H, C] and [W, W, C]")
    if any(table.dtype != qkv.dtype or table.device != qkv.device for table in (rows, columns)):
        raise RuntimeError(f"the tables must be {qkv.dtype} on {qkv.device}, as qkv is")
    if not scale > 0:
        raise RuntimeError(f"the scale must be positive, not {scale}")


def folded(qkv: Tensor, rows: Tensor, columns: Tensor, scale: float) -> Tensor:
    """On torch's attention: the queries get their terms appended, and the keys their place, one-hot."""
    (q, k, v), height, width = qkv.permute(2, 0, 3, 1, 4), rows.shape[0], columns.shape[0]
    on_grid = q.unflatten(2, (height, width))
    terms = (
        torch.einsum("bnhwc,hkc->bnhwk", on_grid, rows),
        torch.einsum("bnhwc,wkc->bnhwk", on_grid, columns),
    )
    hot_rows, hot_columns = (torch.eye(n, device=q.device, dtype=q.dtype) for n in (height, width))
    hot = torch.cat([hot_rows.repeat_interleave(width, 0), hot_columns.repeat(height, 1)], 1)
    q = torch.cat([on_grid * scale, *terms], -1).flatten(2, 3)
    k = torch.cat([k, hot.expand(*k.shape[:2], -1, -1)], -1)
    size = (q.shape[-1] + 7) // 8 * 8  # torch's fused kernels want one such size for all three
    q, k, v = (F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
    return (
        F.scaled_dot_product_attention(q, k, v, scale=1.0)[..., : qkv.shape[-1]].transpose(1, 2).contiguous()
    )


def _grid_attention(qkv: Tensor, rows: Tensor, columns: Tensor, scale: float) -> Tensor:
    _check(qkv, rows, columns, scale)
    if obstacle(qkv.device, qkv.dtype, max(rows.shape[0], columns.shape[0]), qkv.shape[-1]):
        return folded(qkv, rows, columns, scale)
    return grid_flash(qkv, rows, columns, scale)[0]


@torch.library.register_fake(grid_flash, lib=_library)
def _empty_results(qkv: Tensor, rows: Tensor, columns: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    (batch, tokens, _, heads, size), side = qkv.shape, max(rows.shape[0], columns.shape[0])
    return (
        qkv.new_empty((batch, tokens, heads, size)),
        qkv.new_empty((batch, tokens, heads, 2, 16 if side <= 16 else 32 if side <= 32 else 64)),
        qkv.new_empty((batch, heads, tokens), dtype=torch.float32),
    )


def _grid_flash(qkv: Tensor, rows: Tensor, columns: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    from sparse_compile.kernels import grid_attention as kernels  # needs Triton

    _check(qkv, rows, columns, scale)
    if max(len(rows), len(columns)) > 64:
        raise RuntimeError(f"grid_flash takes up to 64x64 tokens, not {len(rows)}x{len(columns)}")
    results = _empty_results(qkv, rows, columns, scale)
    if qkv.numel():
        with torch.cuda.device_of(qkv):
            kernels.forward(qkv.contiguous(), (rows.contiguous(), columns.contiguous()), scale, results)
    return results


def _kernel_gradients(qkv: Tensor, rows: Tensor, columns: Tensor, scale: float, *others: Tensor) -> Any:
    from sparse_compile.kernels import grid_attention as kernels

    if not qkv.numel():
        return tuple(gradient.zero_() for gradient in _empty_gradients(qkv, rows, columns))
    qkv, rows, columns, out, terms, logs, d_out = (x.contiguous() for x in (qkv, rows, columns, *others))
    with torch.cuda.device_of(qkv):
        return kernels.backward(qkv, (rows, columns), scale, (out, terms, logs), d_out)


@torch.library.register_fake(_grid_flash_backward, lib=_library)
def _empty_gradients(qkv: Tensor, rows: Tensor, columns: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (qkv, rows, columns))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *operands, ctx.scale = inputs
    ctx.save_for_backward(*operands, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return *_grid_flash_backward(*saved[:3], ctx.scale, *saved[3:], d_out), None


_library.impl("grid_attention", _grid_attention, "CompositeImplicitAutograd")
_library.impl("grid_flash", _grid_flash, "CompositeExplicitAutograd")
_library.impl("grid_flash_backward", _kernel_gradients, "CompositeExplicitAutograd")
torch.library.register_autograd(grid_flash, _backward, setup_context=_save, lib=_library)
