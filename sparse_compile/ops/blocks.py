"""The packed layout that Hopper's sparse tensor cores read: bytes of shape [n / 64, k / 64, block].

A block covers 64x64 entries, with zeros beyond the weight's edges. It holds
- the 64x32 kept values, as 8x8 core matrices ordered by (k half, row band, column band);
- one 32-bit word of positions for each of a warpgroup's threads. Thread 4g + t of warp w describes columns
  16t to 16t + 15, of row 16w + g in the low half and of row 16w + g + 8 in the high half.
"""

import torch
import torch.nn.functional as F

from sparse_compile.ops import pattern

EDGE = 64
_POSITION_BYTES = 512

# (block row, row band, row, block column, k half, column band, column)
_VALUE_AXES = (0, 3, 4, 1, 5, 2, 6)
# (block row, warp, half of the word, g, block column, t, byte of the half)
_POSITION_AXES = (0, 4, 1, 3, 5, 2, 6)


def packed_shape(n: int, k: int, dtype: torch.dtype) -> tuple[int, int, int]:
    return -(-n // EDGE), -(-k // EDGE), EDGE * EDGE // 2 * dtype.itemsize + _POSITION_BYTES


def pack(weight: torch.Tensor) -> torch.Tensor:
    n, k = weight.shape
    down, across, _ = packed_shape(n, k, weight.dtype)
    values, nibbles = pattern.compress(F.pad(weight, (0, -k % EDGE, 0, -n % EDGE)))
    positions = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    values = values.reshape(down, 8, 8, across, 2, 2, 8).permute(_VALUE_AXES).flatten(2)
    positions = positions.reshape(down, 4, 2, 8, across, 4, 2).permute(_POSITION_AXES).flatten(2)
    return torch.cat([values.view(torch.uint8), positions], -1)


def unpack(packed: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    down, across, _ = packed.shape
    values = packed[..., :-_POSITION_BYTES].view(dtype).reshape(down, across, 2, 8, 2, 8, 8)
    values = values.movedim(tuple(range(7)), _VALUE_AXES).reshape(down * EDGE, across * 16, 2)
    positions = packed[..., -_POSITION_BYTES:].reshape(down, across, 4, 8, 4, 2, 2)
    positions = positions.movedim(tuple(range(7)), _POSITION_AXES).reshape(down * EDGE, across * 8)
    nibbles = torch.stack([positions & 15, positions >> 4], -1).flatten(1)
    return pattern.expand(values, nibbles)[:n, :k].clone(memory_format=torch.contiguous_format)
