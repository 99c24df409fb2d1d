"""Runs the product of product.cuh on torch's tensors and current stream."""

import functools
from dataclasses import dataclass

import torch

from sparse_compile.kernels import jit
from sparse_compile.kernels.heuristics import Tiling, parse, ranked
from sparse_compile.kernels.launch import Gpu, Kernel, Launch, gpu_of
from sparse_compile.kernels.product import Form, Product
from sparse_compile.kernels.rows import as_rows, empty_rows

_LARGEST = 2**30  # the kernels count rows and columns in 32 bits, and tiles reach past the end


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
    if max(m, n, k_bytes) > _LARGEST:
        raise ValueError(f"the sparse kernels take sizes up to {_LARGEST}, not {m} x {k_bytes} bytes x {n}")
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
    scales: tuple[torch.Tensor, torch.Tensor] | None = None,
    dtype: torch.dtype | None = None,
    activation: str = "none",
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """x[..., k] with the first n rows of the packed weight. No size may be 0.

    `choice` is a tiling, its name, or the back end among whose tilings to choose. 8-bit operands come with
    `scales`, those of x and of the weight, and with the result's `dtype`.
    """
    *batch, k = x.shape
    m, device, dtype = x.numel() // k, x.get_device(), dtype or x.dtype
    x, x_stride = as_rows(x, k)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual, n)
    if bias is not None:
        bias = bias.contiguous()
    if scales is not None:
        x_scale, w_scale = scales[0].contiguous(), scales[1].contiguous()
        scales = x_scale.clone() if x_scale.data_ptr() % 16 else x_scale, w_scale
    y = empty_rows(x, m, n, dtype) if n % 8 else x.new_empty((*batch, n), dtype=dtype)

    form, strides = (
        Form(x.dtype, dtype, activation, residual is not None),
        (x_stride, residual_stride, 2 * (n + -n % 8)),
    )
    tensors = x, packed, bias, residual, *(scales or (None, None)), y
    launch_at(
        plan_for(choice, form, device, *strides, m, n, k * x.itemsize),
        torch._C._cuda_getCurrentRawStream(device),
        *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
    )()
    return y.clone(memory_format=torch.contiguous_format).view(*batch, n) if n % 8 else y
