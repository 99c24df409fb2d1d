"""The host side of transpose_bytes.cu."""

import ctypes
import functools

import torch

from sparse_compile.kernels import jit
from sparse_compile.kernels.launch import Kernel, Launch, gpu_of
from sparse_compile.kernels.product import ceil_div

SOURCE = "transpose_bytes"
DEFINES = {"NAME": SOURCE, "ELEMENT": "f16"}  # ptx.cuh needs some type
_EDGE, _THREADS = 128, 256


class _Transposing(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("source", "result")),
        *((name, ctypes.c_int) for name in ("rows", "columns")),
    )


@functools.cache
def _load(device: int) -> Kernel:
    return Kernel(jit.cached_cubin(SOURCE, gpu_of(device).arch, DEFINES), SOURCE, device, _THREADS)


def transpose_bytes(source: torch.Tensor, result: torch.Tensor) -> None:
    """Both are contiguous, with rows padded to 16 bytes. No size may be 0."""
    rows, columns, device = len(source), len(result), source.get_device()
    Launch(
        _load(device),
        ceil_div(rows, _EDGE) * ceil_div(columns, _EDGE),
        torch._C._cuda_getCurrentRawStream(device),
        _Transposing(source.data_ptr(), result.data_ptr(), rows, columns),
    )()
