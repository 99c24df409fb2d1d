"""A training MLP's products in 8 bits, quantising and dequantising included."""

from functools import partial
from typing import Any

import torch
from torch import nn

from sparse_compile.harness import Suite, Unsupported, Variant, Where, Workload, require

from ._common import fp32_copy, linears, ours_training, torchao, train_as

SMOKE = (64, 128, 256)
FULL = [(1024, 4096, 12288), (1024, 5120, 15360), (1024, 12288, 49152)]

_INT8_CONFIG = "torchao.prototype.quantized_training:Int8MixedPrecisionTrainingConfig"
_torchao_int8 = partial(torchao, needs=_INT8_CONFIG, cuda_only=False)


def _bitsandbytes_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b.T, with a scale for each row of either."""
    ops = torch.ops.bitsandbytes
    (a8, a_scales, _), (b8, b_scales, _) = (ops.int8_vectorwise_quant(x.contiguous()) for x in (a, b))
    return ops.int8_mm_dequant(ops.int8_linear_matmul(a8, b8), a_scales, b_scales, dtype=a.dtype)


class _BitsandbytesProducts(torch.autograd.Function):
    """Its own layer keeps the backward pass in 16 bits, so this one is made of its ops."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return _bitsandbytes_product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = ctx.saved_tensors
        return _bitsandbytes_product(gradient, weight.T), _bitsandbytes_product(gradient.T, x.T)


class BitsandbytesLinear(nn.Module):
    def __init__(self, original: nn.Linear) -> None:
        super().__init__()
        self.weight = original.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _BitsandbytesProducts.apply(x, self.weight)


def _convert(model: nn.Sequential, variant: str, device: torch.device) -> None:
    if variant.startswith("int8"):
        train_as(variant, model)
    elif variant == "bitsandbytes-int8":
        for name, layer in linears(model).items():
            model.set_submodule(name, BitsandbytesLinear(layer))
    elif variant.startswith("torchao-int8"):
        config = require(_INT8_CONFIG)(module_swap=True) if "swap" in variant else require(_INT8_CONFIG)()
        require("torchao.quantization:quantize_")(model, config)
    elif variant == "torchao-fp8":
        if torch.cuda.get_device_capability(device) < (8, 9):
            raise Unsupported("fp8 products need compute capability 8.9 or later")
        require("torchao.float8:convert_to_float8_training")(model)


class Mlp(Suite):
    """`first` is the first product alone. `step` has six: two forward, and four for the gradients."""

    shapes = [SMOKE, *FULL]
    shape_names = ("tokens", "model", "hidden")
    parameters = {"products": ["first", "step"]}
    variants = [
        "fp16",
        ours_training("int8"),
        ours_training("int8-fp16-wgrad"),
        Variant(
            "bitsandbytes-int8", peer="bitsandbytes", needs="bitsandbytes", install="pip install bitsandbytes"
        ),
        # From 0.15 on, it multiplies in 16 bits.
        _torchao_int8("torchao-int8", known_failure="shows no int8 kernel"),
        _torchao_int8("torchao-int8-swap"),
        torchao("torchao-fp8", needs="torchao.float8"),
    ]
    sizes = {
        "smoke": [
            Where(shape=SMOKE, mode=["eager", "cudagraph"]),
            Where(shape=SMOKE, products="first", variant="fp16"),
        ],
        "quick": [Where(shape=FULL[0], products="step", variant=["fp16", "int8"], mode="cudagraph")],
        "full": FULL,
    }

    def build(
        self, shape: tuple[int, int, int], variant: str, device: torch.device, products: str
    ) -> Workload:
        tokens, width, hidden = shape
        # Without Triton, torchao turns the int32 sums into the input's dtype, and they overflow fp16.
        dtype = torch.bfloat16 if device.type == "cpu" and "torchao" in variant else torch.float16
        linear = partial(nn.Linear, bias=False, device=device, dtype=dtype)
        trains = products == "step"
        model = nn.Sequential(linear(width, hidden), *([nn.GELU(), linear(hidden, width)] if trains else []))
        reference = fp32_copy(model)
        _convert(model, variant, device)
        return Workload(
            model,
            torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=trains),
            backward=trains,
            reference=reference,
            tolerance=2e-3 if variant == "fp16" else 0.12 if "fp8" in variant else 4e-2,
            must_run="aten::_scaled_mm|e4m3|nvjet.*_[qr][qr]" if "fp8" in variant else None,
            flops=(6 if trains else 1) * 2 * tokens * width * hidden,
            # The input, the weights and the output; in a step, their gradients too.
            bytes=8 * width * (tokens + hidden)
            if trains
            else 2 * (tokens * (width + hidden) + width * hidden),
        )
