"""How the kernels read and write tiles of a tensor with four axes, of which the first two choose a matrix.

On Hopper the copy engine moves the tiles, and elsewhere the threads do. Either way, what lies outside the
matrix is read as zeros and is not written.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from sparse_compile.kernels import cards


class Pointer(NamedTuple):
    """What the threads need of a tensor."""

    address: Any
    strides: Any  # of three axes, in units
    unit: Any  # 8 numbers if every row starts on 16 bytes, and otherwise 1
    height: Any
    width: Any
    block_shape: Any  # a tile's, named as in a descriptor


def _is_aligned(x: torch.Tensor) -> bool:
    return x.stride(3) == 1 and not x.data_ptr() % 16 and math.gcd(8, x.size(3), *_strides(x)) == 8


def _strides(x: torch.Tensor) -> tuple[int, int, int]:
    """An axis of length 1 may have any stride."""
    (batch, heads, height, _), (first, second, third, _) = x.shape, x.stride()
    return first if batch > 1 else 8, second if heads > 1 else 8, third if height > 1 else 8


def aligned(x: torch.Tensor) -> torch.Tensor:
    """Rows that do not lie on 16 bytes are copied. They would be loaded number by number."""
    return x if _is_aligned(x) else torch.nn.functional.pad(x, (0, -x.shape[3] % 8)).contiguous()


def pointer(x: torch.Tensor, rows: int, columns: int) -> Pointer:
    unit, height, constant = 8 if _is_aligned(x) else 1, x.shape[2], tl.constexpr
    strides, tile = tuple(n // unit for n in _strides(x)), tuple(map(constant, (1, 1, rows, columns)))
    return Pointer(x, strides, constant(unit), height, constant(x.shape[3]), tile)


def tiled(x: torch.Tensor, rows: int, columns: int) -> TensorDescriptor | Pointer:
    """An input must be `aligned`, and a result contiguous."""
    if cards.is_hopper(x.device) and _is_aligned(x):
        return TensorDescriptor(x, list(x.shape), [*_strides(x), 1], [1, 1, rows, columns])
    return pointer(x, rows, columns)


@triton.jit
def _locate(x, matrix, row, column):
    rows = row + tl.arange(0, x.block_shape[2])[:, None]
    columns = column + tl.arange(0, x.block_shape[3])[None, :]
    inside = rows < x.height
    if x.width % x.block_shape[3]:
        inside &= columns < x.width
    first = matrix[0].to(tl.int64) * x.strides[0] + matrix[1].to(tl.int64) * x.strides[1]
    return x.address + first * x.unit + rows.to(tl.int64) * x.strides[2] * x.unit + columns, inside


@triton.jit
def load(x, matrix, row, column=0):
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([matrix[0], matrix[1], row, column]).reshape(x.block_shape[2], x.block_shape[3])
    else:
        addresses, inside = _locate(x, matrix, row, column)
        tile = tl.load(addresses, inside, 0)
    return tile


@triton.jit
def store(x, tile, matrix, row, column=0):
    if isinstance(x, tl.tensor_descriptor):
        x.store([matrix[0], matrix[1], row, column], tile.to(x.dtype).reshape(x.block_shape))
    else:
        addresses, inside = _locate(x, matrix, row, column)
        tl.store(addresses, tile, inside)
