"""Runs the product of product.cuh on torch's tensors and current stream."""

import functools
from dataclasses import dataclass

import torch

from sparse_compile.kernels import jit
from sparse_compile.kernels.heuristics import Tiling, parse, ranked
from sparse_compile.kernels.launch import Gpu, Kernel, Launch, gpu_of
from sparse_compile.kernels.product import LARGEST, Form, Product
from sparse_compile.kernels.rows import as_rows, empty_rows


def cubin(tiling: Tiling, form: Form, gpu: Gpu) -> bytes:
    return jit.cached_cubin(tiling.SOURCE, gpu.arch, tiling.defines(form))


@functools.cache
def _load(tiling: Tiling, form: Form, device: int) -> Kernel:
    code, name = cubin(tiling, form, gpu_of(device)), form.kernel_name(tiling.SOURCE)
    return Kernel(code, name, device, tiling.threads, tiling.shared_bytes(form))


@dataclass(frozen=True, eq=False)
class Plan:
    """A product, but for its addresses."""

    tiling: Tiling
    form: Form
    kernel: Kernel
    sizes: tuple[int, ...]  # the fields of Product after the addresses


@functools.lru_cache(maxsize=4096)
def plan_for(choice: Tiling | str, form: Form, device: int, *sizes: int) -> Plan:
    (*_, m, n, k_bytes), gpu = sizes, gpu_of(device)
    if max(m, n, k_bytes) > LARGEST:
        raise ValueError(f"the sparse kernels take sizes up to {LARGEST}, not {m} x {k_bytes} bytes x {n}")
    if isinstance(choice, str):
        choice = parse(choice) if ":" in choice else ranked(choice, form, m, n, k_bytes, gpu)[0]
    if not choice.fits(form, k_bytes, gpu):
        raise ValueError(f"{choice} cannot run {form} with {k_bytes} bytes of K on this GPU")
    return Plan(choice, form, _load(choice, form, device), sizes)


# torch's allocator keeps handing out the same addresses.
@functools.lru_cache(maxsize=8192)
def launch_at(plan: Plan, stream: int, *addresses: int) -> Launch:
    return plan.tiling.bind(plan.kernel, plan.form, Product(*addresses, *plan.sizes), stream)


def sparse_gemm(
    choice: Tiling | str,
    x: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    n: int,
    scales: tuple[torch.Tensor, torch.Tensor | None] | None = None,
    dtype: torch.dtype | None = None,
    activation: str = "none",
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """x[..., k] with the first n rows of the packed weight. No size may be 0.

    `choice` is a tiling, its name, or the back end among whose tilings to choose. 8-bit operands come with
    `scales`, those of x and of the weight, and with the result's `dtype`. A weight of int8, and not of
    bytes, is dense: its rows are aligned, with the stride of those of x, and need no scales.
    """
    *batch, k = x.shape
    m, device, dtype = x.numel() // k, x.get_device(), dtype or x.dtype
    x, x_stride = as_rows(x, k)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual, n)
    if bias is not None:
        bias = bias.contiguous()
    if scales is not None:
        x_scale, w_scale = scales[0].contiguous(), None if scales[1] is None else scales[1].contiguous()
        scales = x_scale.clone() if x_scale.data_ptr() % 16 else x_scale, w_scale
    y = empty_rows(x, m, n, dtype) if n % 8 else x.new_empty((*batch, n), dtype=dtype)

    form = Form(x.dtype, dtype, activation, residual is not None, packed.dtype is torch.int8)
    strides = x_stride, residual_stride, 2 * (n + -n % 8)
    tensors = x, packed, bias, residual, *(scales or (None, None)), y
    launch_at(
        plan_for(choice, form, device, *strides, m, n, k * x.itemsize),
        torch._C._cuda_getCurrentRawStream(device),
        *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
    )()
    return y.clone(memory_format=torch.contiguous_format).view(*batch, n) if n % 8 else y


def _run_turned(
    choice: Tiling | str, turned: str, x: torch.Tensor, packed: torch.Tensor, bias: int, y: torch.Tensor
) -> torch.Tensor:
    (m, k), n = x.shape[:: -1 if turned == "x" else 1], y.shape[turned == "x"]
    (x, x_stride), device = as_rows(x, x.shape[1]), x.get_device()
    plan = plan_for(
        choice, Form(x.dtype, x.dtype, turned=turned), device, x_stride, 0, 2 * y.stride(0), m, n, 2 * k
    )
    stream = torch._C._cuda_getCurrentRawStream(device)
    launch_at(plan, stream, x.data_ptr(), packed.data_ptr(), 0, 0, bias, 0, y.data_ptr())()
    return y if y.stride(0) == y.shape[1] else y.clone(memory_format=torch.contiguous_format)


def packed_by_dense(
    choice: Tiling | str, packed: torch.Tensor, rows: int, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """The packed matrix's first rows @ weight.T + bias, on Hopper. No size may be 0."""
    wide = weight.new_zeros(len(weight), dtype=torch.float32) if bias is None else bias.float()
    y = empty_rows(weight, rows, len(weight), weight.dtype)
    return _run_turned(choice, "y", weight, packed, wide.data_ptr(), y)


def turned_by_packed(choice: Tiling | str, x: torch.Tensor, packed: torch.Tensor, n: int) -> torch.Tensor:
    """`sparse_gemm` of x.T, without a copy of it, on Hopper. No size may be 0."""
    return _run_turned(choice, "x", x, packed, 0, empty_rows(x, x.shape[1], n, x.dtype))
