"""The host side of prune_tiles.cu. No size may be 0."""

import ctypes
import functools

import torch

from sparse_compile.kernels import jit
from sparse_compile.kernels.launch import Kernel, Launch, gpu_of
from sparse_compile.kernels.matrix import Matrix, element_for, matrix_defines, readable
from sparse_compile.kernels.product import Form, ceil_div

SOURCE = "prune_tiles"
_EDGE = _THREADS = 64


class _Pruning(ctypes.Structure):
    _fields_ = (("matrix", Matrix), ("packed", ctypes.c_uint64), ("transposed", ctypes.c_uint64))


def defines(dtype: torch.dtype, element: torch.dtype, mask: bool) -> dict[str, object]:
    return {"NAME": SOURCE, **matrix_defines(dtype, element), "MASK": int(mask)}


@functools.cache
def _load(dtype: torch.dtype, element: torch.dtype, mask: bool, device: int) -> Kernel:
    cubin = jit.cached_cubin(SOURCE, gpu_of(device).arch, defines(dtype, element, mask))
    return Kernel(cubin, SOURCE, device, _THREADS)


def _blocks(matrix: torch.Tensor) -> tuple[int, int]:
    return ceil_div(matrix.shape[0], _EDGE), ceil_div(matrix.shape[1], _EDGE)


def _launch(matrix: torch.Tensor, element: torch.dtype, *results: torch.Tensor) -> None:
    (down, across), device = _blocks(matrix), matrix.get_device()
    held, described = readable(matrix, element)
    Launch(
        _load(held.dtype, element, len(results) == 1, device),
        down * across,
        torch._C._cuda_getCurrentRawStream(device),
        _Pruning(described, *(result.data_ptr() for result in results)),
    )()


def pack_both(matrix: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The pruned matrix and its transpose, in 16 bits."""
    (down, across), size = _blocks(matrix), Form(dtype, dtype).block_bytes
    packed = matrix.new_empty((down, across, size), dtype=torch.uint8)
    transposed = matrix.new_empty((across, down, size), dtype=torch.uint8)
    _launch(matrix, dtype, packed, transposed)
    return packed, transposed


def mask(matrix: torch.Tensor) -> torch.Tensor:
    padded = matrix.new_empty([_EDGE * blocks for blocks in _blocks(matrix)], dtype=torch.bool)
    _launch(matrix, element_for(matrix.dtype), padded)
    return padded[: matrix.shape[0], : matrix.shape[1]].contiguous()
