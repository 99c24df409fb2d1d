"""torch's ways to use a block layout.

Its sparse matrices need one count of blocks in a whole batch, so the heads lie along one matrix's diagonal.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def to_tokens(mask: Tensor, block: int) -> Tensor:
    return mask.repeat_interleave(block, -2).repeat_interleave(block, -1)


def _compressed(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row starts, and each entry's column, with the heads of the mask on a diagonal."""
    heads, _, columns = mask.nonzero(as_tuple=True)
    starts = torch.nn.functional.pad(mask.sum(2).flatten().cumsum(0), (1, 0))
    return starts.int(), (heads * mask.shape[2] + columns).int()


def bsr(mask: Tensor, blocks: Tensor) -> Tensor:
    """[batch, heads * length, heads * length], from the mask of blocks and [batch, kept, block, block]."""
    batch, side = len(blocks), mask.shape[:2].numel() * blocks.shape[2]
    starts, columns = (part.repeat(batch, 1) for part in _compressed(mask))
    return torch.sparse_bsr_tensor(starts, columns, blocks, (batch, side, side), check_invariants=False)


def csr(mask: Tensor, values: Tensor) -> Tensor:
    """From the mask of tokens and [batch, kept tokens]. Here the batch lies on the diagonal too."""
    (starts, columns), (batch, kept), side = _compressed(mask), values.shape, mask.shape[:2].numel()
    steps = torch.arange(batch, device=mask.device, dtype=torch.int32)[:, None]
    starts = torch.cat([starts[:1], (starts[1:] + steps * kept).flatten()])
    indices = starts, (columns + steps * side).flatten()
    return torch.sparse_csr_tensor(*indices, values.flatten(), (batch * side,) * 2, check_invariants=False)


def uncompiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch.compile fails on these sparse tensors. The outer function keeps it from undoing `disable`."""
    skipped = torch.compiler.disable(function)
    return lambda *inputs: skipped(*inputs)


def _tiling(block: int, size: int) -> dict[str, int]:
    """The quickest that were tried on Hopper, where the copy engine made it slower."""
    if block >= 128 and size <= 256:
        return {}
    tile = min(block, 64 if size <= 256 else 32)
    tiles = {f"BLOCK_{name}": tile for name in ("M", "N", "M1", "N1", "M2", "N2")}
    if size > 256:
        rows = min(block, 64)
        forward = {"BLOCK_M": rows, "fwd_num_warps": rows // 8, "fwd_num_stages": 2}
        return tiles | forward | {"bwd_num_warps": 8, "bwd_num_stages": 1}
    if block == 32 and size <= 128:
        return tiles | {"fwd_num_warps": 1, "bwd_num_warps": 2, "num_stages": 3 if size <= 64 else 2}
    return tiles | {"num_warps": 4, "num_stages": 3 if size <= 128 else 2}


def flex(mask: Tensor, block: int, size: int, trains: bool) -> Callable[..., Tensor]:
    """`flex_attention` as a careful user sets it up: compiled in every mode, with tiles that fit."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask[head, query // block, key // block]

    heads, length = len(mask), mask.shape[1] * block
    block_mask = create_block_mask(sees, None, heads, length, length, mask.device, block)
    # Inductor's one backward tiling for small heads is of 128, and is dropped before the options are read.
    tunes = trains and block < 128 and size <= 128
    compiled: Any = torch.compile(flex_attention, dynamic=False, options={"max_autotune": tunes})
    return functools.partial(compiled, block_mask=block_mask, kernel_options=_tiling(block, size))
