"""Loads machine code and launches it on torch's current stream, through the CUDA driver."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver

from sparse_compile.kernels.jit import checked


class PrimaryContext:
    """Makes a GPU's context current. torch does that lazily, so a new thread may have none."""

    def __init__(self, device: int) -> None:
        torch.cuda.init()
        self._handle = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        checked(driver.cuCtxPopCurrent())


primary_context = functools.cache(PrimaryContext)


class Kernel:
    """A kernel loaded on one GPU. `signature` has each argument's ctypes type, or None for a tensor map."""

    def __init__(
        self, cubin: bytes, name: str, signature: Sequence[type | None], device: int, shared_bytes: int
    ) -> None:
        self._signature = tuple(signature)
        self._device = device
        self._shared_bytes = shared_bytes
        with primary_context(device):
            self._module = checked(driver.cuModuleLoadData(cubin))
            self._function = checked(driver.cuModuleGetFunction(self._module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def __call__(self, blocks: int, threads: int, *arguments: object) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        geometry = (blocks, 1, 1, threads, 1, 1, self._shared_bytes)
        with primary_context(self._device):
            checked(driver.cuLaunchKernel(self._function, *geometry, stream, (arguments, self._signature), 0))


POINTER, INT = ctypes.c_void_p, ctypes.c_int


def tensor_map(matrix: torch.Tensor, box_rows: int) -> Any:
    """Describes a 16-bit matrix to the copy engine, in swizzled boxes of `box_rows` x 64."""
    rows, columns = matrix.shape
    return _encode(matrix.get_device(), matrix.data_ptr(), rows, columns, matrix.stride(0), box_rows)


# A map holds nothing but these numbers, and torch's allocator keeps handing out the same addresses.
@functools.lru_cache(maxsize=4096)
def _encode(device: int, address: int, rows: int, columns: int, stride: int, box_rows: int) -> Any:
    u32, u64 = driver.cuuint32_t, driver.cuuint64_t
    with primary_context(device):
        return checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                address,
                [u64(columns), u64(rows)],
                [u64(2 * stride)],
                [u32(64), u32(box_rows)],
                [u32(1), u32(1)],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
