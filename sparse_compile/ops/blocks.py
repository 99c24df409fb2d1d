"""The packed layout that sparse tensor cores read: bytes of shape [n / 64, k / width, block].

A block covers 64 rows and `width` columns, with zeros beyond the weight's edges: 128 columns of an 8-bit
weight, and 64 of any other. It holds
- the kept values, as core matrices of 8 rows, ordered by (k half, row band, column band);
- their positions, as 32-bit words for each thread of a warpgroup, where thread 4g + t of warp w serves rows
  16w + g and 16w + g + 8. In an 8-bit weight it has a word for each k half, which describes 32 columns from
  32 * (t // 2), of its row number t % 2. In any other its one word describes 16 columns from 16t: of the
  first row in the low half, and of the second in the high half.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from sparse_compile.ops import pattern

EDGE = 64


class _Arrangement(NamedTuple):
    """How a block's rows and columns split into axes, and the order of those axes in memory."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    order: tuple[int, ...]  # of (block row, *rows, block column, *columns)

    def apply(self, matrix: torch.Tensor, down: int, across: int) -> torch.Tensor:
        return matrix.reshape(down, *self.rows, across, *self.columns).permute(self.order).flatten(2)

    def undo(self, blocks: torch.Tensor) -> torch.Tensor:
        down, across, _ = blocks.shape
        sizes = down, *self.rows, across, *self.columns
        split = blocks.reshape([sizes[axis] for axis in self.order])
        return split.movedim(tuple(range(len(sizes))), self.order).flatten(len(self.rows) + 1).flatten(0, -2)


def _width(dtype: torch.dtype) -> int:
    return 128 if dtype.itemsize == 1 else 64


def _values(dtype: torch.dtype) -> _Arrangement:
    # (row band, row), (k half, column band, column)
    return _Arrangement((8, 8), (2, 2, _width(dtype) // 8), (0, 3, 4, 1, 5, 2, 6))


def _positions(dtype: torch.dtype) -> _Arrangement:
    if dtype.itemsize == 1:  # (w, t % 2, g), (k half, t // 2, byte)
        return _Arrangement((4, 2, 8), (2, 2, 4), (0, 4, 1, 3, 6, 2, 5, 7))
    return _Arrangement((4, 2, 8), (4, 2), (0, 4, 1, 3, 5, 2, 6))  # (w, half of the word, g), (t, byte)


def packed_shape(n: int, k: int, dtype: torch.dtype) -> tuple[int, int, int]:
    width = _width(dtype)
    return -(-n // EDGE), -(-k // width), EDGE * width * (4 * dtype.itemsize + 1) // 8


def pack(weight: torch.Tensor) -> torch.Tensor:
    (n, k), dtype = weight.shape, weight.dtype
    down, across, _ = packed_shape(n, k, dtype)
    values, nibbles = pattern.compress(F.pad(weight, (0, -k % _width(dtype), 0, -n % EDGE)))
    positions = _positions(dtype).apply(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, down, across)
    return torch.cat([_values(dtype).apply(values, down, across).view(torch.uint8), positions], -1)


def _split(packed: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    value_bytes = EDGE * _width(dtype) // 2 * dtype.itemsize
    return packed[..., :value_bytes].view(dtype), packed[..., value_bytes:]


def cast(packed: torch.Tensor, old: torch.dtype, new: torch.dtype) -> torch.Tensor:
    """The same weight in another type. Neither may be 8-bit."""
    values, positions = _split(packed, old)
    return torch.cat([values.to(new).view(torch.uint8), positions], -1)


def unpack(packed: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    values, positions = _split(packed, dtype)
    values, positions = _values(dtype).undo(values), _positions(dtype).undo(positions)
    nibbles = torch.stack([positions & 15, positions >> 4], -1).flatten(1)
    dense = pattern.expand(values.unflatten(1, (-1, 2)), nibbles)
    return dense[:n, :k].clone(memory_format=torch.contiguous_format)
