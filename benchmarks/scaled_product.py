"""The 8-bit product alone: the input is quantised already, and the result is 16-bit, with scales and bias."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import sparse_compile
from sparse_compile.harness import Suite, Unsupported, Variant, Where, Workload, parse_dtype, require

from ._common import LARGE, LINEAR_SMOKE, compiler_of, mask_, ours_8_bit, tolerance_of, torchao

_TORCHAO_PRODUCT = "torchao.ops:rowwise_scaled_linear_sparse_cutlass_f8f8"


def _quantize(matrix: torch.Tensor, variant: str) -> tuple[torch.Tensor, torch.Tensor]:
    scale = matrix.abs().amax(1, keepdim=True).float() / (127 if "int8" in variant else 448)
    q = matrix / scale
    return q.round().to(torch.int8) if "int8" in variant else q.to(torch.float8_e4m3fn), scale


def _product(variant: str, weight: torch.Tensor, bias: torch.Tensor) -> Callable[..., torch.Tensor]:
    """A function of the quantised input and its scales."""
    if variant.startswith("sparse24"):
        packed = sparse_compile.Sparse24Weight.from_dense(weight, quantize=variant.removeprefix("sparse24-"))
        return lambda q, scale: packed.scaled_linear(q, scale, bias)
    w, w_scale = _quantize(weight + 0, variant)  # which turns the mask's -0 into 0
    if variant == "torch-fp8":
        if torch.cuda.get_device_capability() < (8, 9):
            raise Unsupported("fp8 products need compute capability 8.9")
        return lambda q, scale: torch._scaled_mm(
            q, w.t(), scale, w_scale.t(), bias, out_dtype=bias.dtype, use_fast_accum=True
        )
    if torch.cuda.get_device_capability() != (9, 0):
        raise Unsupported("torchao's fp8 + 2:4 kernel needs compute capability 9.0")
    kept = require("torchao.ops").to_sparse_semi_structured_cutlass_sm9x_f8(w)
    product = require(_TORCHAO_PRODUCT)
    return lambda q, scale: product(q, scale.flatten(), *kept, w_scale.flatten(), bias, bias.dtype)


class ScaledProduct(Suite):
    shapes = [LINEAR_SMOKE, *LARGE]
    shape_names = ("M", "K", "N")
    parameters = {"dtype": ["fp16", "bf16"]}
    variants = [
        "dense",
        ours_8_bit("sparse24-int8"),
        ours_8_bit("sparse24-fp8"),
        Variant("torch-fp8", peer="torch", cuda_only=True),
        torchao("torchao-fp8-2:4", needs=_TORCHAO_PRODUCT),
    ]
    sizes = {
        "smoke": [
            Where(shape=LINEAR_SMOKE, dtype="bf16", mode=["eager", "cudagraph"]),
            Where(shape=LINEAR_SMOKE, dtype="bf16", variant="sparse24-int8"),
        ],
        "quick": [Where(shape=LARGE[0], dtype="bf16", variant=["dense", "sparse24-int8"], mode="cudagraph")],
        "full": LARGE,
    }

    def build(self, shape: tuple[int, int, int], variant: str, device: torch.device, dtype: str) -> Workload:
        m, k, n = shape
        x = torch.randn(m, k, device=device, dtype=parse_dtype(dtype))
        linear = nn.Linear(k, n, device=device, dtype=x.dtype).requires_grad_(False)
        weight, bias, rows, is_dense = mask_(linear.weight), linear.bias, min(m, 4096), variant == "dense"
        return Workload(
            linear if is_dense else _product(variant, weight, bias),
            x if is_dense else _quantize(x, variant),
            reference=F.linear(x[:rows].float(), weight.float(), bias.float()),
            check_rows=rows,
            tolerance=tolerance_of(variant, 1e-3 if x.dtype is torch.float16 else 5e-3),
            backend=compiler_of(variant),
            flops=2 * m * k * n,
            ideal_speedup=None if is_dense else 2 if variant == "torch-fp8" else 4,
        )
