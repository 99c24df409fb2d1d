"""The host side of quantize_rows.cu."""

import ctypes
import functools
from typing import NamedTuple

import torch

from sparse_compile.kernels import jit
from sparse_compile.kernels.launch import Kernel, Launch, gpu_of
from sparse_compile.kernels.matrix import matrix_defines
from sparse_compile.kernels.product import TYPES, ceil_div
from sparse_compile.kernels.rows import as_rows, empty_rows

SOURCE = "quantize_rows"
_THREADS = 256


class _Rows(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("x", "q", "scale", "x_stride", "q_stride")),
        *((name, ctypes.c_int) for name in ("m", "k")),
    )


def defines(element: torch.dtype, operand: torch.dtype, row_threads: int) -> dict[str, object]:
    return {"NAME": SOURCE, **matrix_defines(element), "OPERAND": TYPES[operand], "ROW_THREADS": row_threads}


@functools.cache
def _load(element: torch.dtype, operand: torch.dtype, row_threads: int, device: int) -> Kernel:
    cubin = jit.cached_cubin(SOURCE, gpu_of(device).arch, defines(element, operand, row_threads))
    return Kernel(cubin, SOURCE, device, _THREADS)


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    sizes: tuple[int, ...]  # the fields of _Rows after the addresses


def plan_for(element: torch.dtype, operand: torch.dtype, device: int, *sizes: int) -> Plan:
    *_, m, k = sizes
    row_threads = 32 if k < 2048 else _THREADS
    return Plan(_load(element, operand, row_threads, device), ceil_div(m, _THREADS // row_threads), sizes)


@functools.lru_cache(maxsize=8192)
def launch_at(plan: Plan, stream: int, *addresses: int) -> Launch:
    return Launch(plan.kernel, plan.blocks, stream, _Rows(*addresses, *plan.sizes))


def quantize_rows(x: torch.Tensor, operand: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """x[..., k] as `operand`, and its scales [..., 1]. No size may be 0."""
    *batch, k = x.shape
    m, device = x.numel() // k, x.get_device()
    x, x_stride = as_rows(x, k)
    q = empty_rows(x, m, k, operand).view(*batch, k) if k % 16 else x.new_empty((*batch, k), dtype=operand)
    scale = x.new_empty((*batch, 1), dtype=torch.float32)
    plan = plan_for(x.dtype, operand, device, x_stride, k + -k % 16, m, k)
    launch_at(
        plan, torch._C._cuda_getCurrentRawStream(device), x.data_ptr(), q.data_ptr(), scale.data_ptr()
    )()
    return q, scale
