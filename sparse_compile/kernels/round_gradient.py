"""The host side of round_gradient.cu."""

import ctypes
import functools
from collections.abc import Sequence

import torch

from sparse_compile.kernels import jit
from sparse_compile.kernels.launch import Kernel, Launch, gpu_of
from sparse_compile.kernels.matrix import Matrix, element_for, matrix_defines, readable
from sparse_compile.kernels.product import ceil_div

SOURCE = "round_gradient"
_EDGE, _THREADS = 128, 256
_PASSES = "measure_gradient", "round_gradient"


class _Side(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("largest", "weights", "q", "scale"))


class _Rounding(ctypes.Structure):
    _fields_ = (("matrix", Matrix), ("rows", _Side), ("columns", _Side))


def defines(dtype: torch.dtype, number: int) -> dict[str, object]:
    return {"NAME": _PASSES[number], **matrix_defines(dtype), "PASS": number}


@functools.cache
def _load(dtype: torch.dtype, number: int, device: int) -> Kernel:
    cubin = jit.cached_cubin(SOURCE, gpu_of(device).arch, defines(dtype, number))
    return Kernel(cubin, _PASSES[number], device, _THREADS)


def round_gradient(
    matrix: torch.Tensor, rows: Sequence[torch.Tensor], columns: Sequence[torch.Tensor]
) -> None:
    """A side is empty, or its weights, and its q and scales to fill, all contiguous. No size may be 0."""
    (down, across), device = (ceil_div(size, _EDGE) for size in matrix.shape), matrix.get_device()
    held, described = readable(matrix, element_for(matrix.dtype))
    largest = matrix.new_zeros(_EDGE * (down + across), dtype=torch.int32)
    sides = (
        _Side(largest.data_ptr() + 4 * offset, *(part.data_ptr() for part in side))
        for side, offset in ((rows, 0), (columns, _EDGE * down))
    )
    job, stream = _Rounding(described, *sides), torch._C._cuda_getCurrentRawStream(device)
    for number in range(len(_PASSES)):
        Launch(_load(held.dtype, number, device), down * across, stream, job)()
