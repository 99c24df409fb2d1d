"""Loads machine code and launches it, through the CUDA driver."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from sparse_compile.kernels.jit import checked


class Gpu(NamedTuple):
    """What the choice of a kernel depends on."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that a block may have

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability) + "a" * self.is_hopper


@functools.cache
def gpu_of(device: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(device)
    return Gpu((card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin)


class PrimaryContext:
    """Makes a GPU's context current. torch does that lazily, so a new thread may have none."""

    def __init__(self, device: int) -> None:
        torch.cuda.init()
        self._handle = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))
        self.address = int(self._handle)

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        checked(driver.cuCtxPopCurrent())


primary_context = functools.cache(PrimaryContext)


class Kernel:
    """A kernel loaded on one GPU."""

    def __init__(self, cubin: bytes, name: str, device: int, threads: int, shared_bytes: int = 0) -> None:
        self.device, self._threads, self._shared_bytes = device, threads, shared_bytes
        with primary_context(device):
            self._module = checked(driver.cuModuleLoadData(cubin))
            self.function = checked(driver.cuModuleGetFunction(self._module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))
        self.config = functools.lru_cache(256)(self._config)
        self.capacity = functools.cache(self._capacity)

    def _config(self, blocks: int, stream: int | None) -> driver.CUlaunchConfig:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, self._threads, self._shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        if stream is not None:
            config.hStream = stream
        if stream is not None and gpu_of(self.device).is_hopper:  # see wait_for_earlier_kernels in ptx.cuh
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        return config

    def _capacity(self, cluster: int) -> int:
        """How many of its blocks run at once. A cluster must lie within one group of multiprocessors."""
        with primary_context(self.device):
            if cluster > 1:
                config = self._config(cluster, None)
                return cluster * checked(driver.cuOccupancyMaxActiveClusters(self.function, config))
            each = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                self.function, self._threads, self._shared_bytes
            )
        return checked(each) * gpu_of(self.device).multiprocessors


class Launch:
    """A kernel with its grid, stream and arguments, which takes the host little time to start again."""

    def __init__(
        self, kernel: Kernel, blocks: int, stream: int, *arguments: ctypes.Structure | ctypes.Array
    ) -> None:
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._keep_alive = arguments, pointers
        self._call = kernel.config(blocks, stream), kernel.function, ctypes.addressof(pointers), 0
        self._context = primary_context(kernel.device)

    def __call__(self) -> None:
        if int(driver.cuCtxGetCurrent()[1]) == self._context.address:
            reply = driver.cuLaunchKernelEx(*self._call)
        else:
            with self._context:
                reply = driver.cuLaunchKernelEx(*self._call)
        if reply[0]:
            checked(reply)


NO_MAP = bytes(128)


@functools.lru_cache(maxsize=4096)
def tensor_map(
    device: int, address: int, item_bytes: int, shape: tuple[int, int], stride: int, box: tuple[int, int]
) -> bytes:
    """Describes a matrix to the copy engine. `stride` is in bytes. Boxes of several rows are swizzled."""
    u32, u64, swizzles = driver.cuuint32_t, driver.cuuint64_t, driver.CUtensorMapSwizzle
    with primary_context(device):
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_bytes}"),
                2,
                address,
                [u64(size) for size in shape[::-1]],
                [u64(stride)],
                [u32(size) for size in box[::-1]],
                [u32(1), u32(1)],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzles.CU_TENSOR_MAP_SWIZZLE_128B if box[0] > 1 else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(encoded.getPtr(), len(NO_MAP))
