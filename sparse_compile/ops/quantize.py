"""Symmetric 8-bit quantising, with one scale for each row."""

import torch

from sparse_compile.ops.direct import is_unobserved

SCHEMES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def quantize_rows(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """x[..., k] as q of `dtype` and fp32 scales [..., 1], such that q * scale is about x.

    These are plain ops, so that Inductor fuses them into whatever computes x. A row that holds NaN or
    infinity gets such a scale.
    """
    wide, largest = x.float(), 127.0 if dtype is torch.int8 else 448.0
    scale = wide.abs().amax(-1, keepdim=True).clamp_min(1e-30) * (1 / largest)
    q = (wide * scale.reciprocal()).clamp(-largest, largest)
    return (q if dtype.is_floating_point else q.round()).to(dtype), scale


def quantize_input(
    x: torch.Tensor, dtype: torch.dtype, has_kernel: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same, in a single launch where nothing is going to compile it."""
    if has_kernel and x.is_cuda and not torch.compiler.is_compiling() and is_unobserved(x) and x.numel():
        from sparse_compile.kernels import quantize_rows as kernel  # needs NVIDIA's packages

        return kernel.quantize_rows(x, dtype)
    return quantize_rows(x, dtype)
