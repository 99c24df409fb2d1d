"""One linear layer with bias, for inference. Shapes are tokens M, inputs K, outputs N."""

import torch
from torch import nn

from sparse_compile.harness import Suite, Unsupported, Variant, Where, Workload, parse_dtype, require

from ._common import (
    DINO_VIT_L,
    LINEAR_SMOKE,
    OURS_IN_EACH_PRECISION,
    compiler_of,
    fp32_copy,
    mask_,
    sparsify_as,
    tolerance_of,
    torchao,
    torchao_inference,
)
from ._cusparselt import TunedCuSparseLt

LLAMA3_8B = [(16, 4096, 4096), (16, 4096, 1024), (16, 4096, 14336), (16, 14336, 4096)]
SAM_VIT_B = [
    (32768, 3072, 768),
    *((32768, 768, n) for n in (2304, 3072, 768)),
    (39200, 768, 2304),
    (39200, 768, 768),
]
FIXED_K = [(m, 10240, m) for m in range(3072, 20480 + 1, 1024)]
FIXED_MN = [(10240, k, 10240) for k in range(2560, 20480 + 1, 1280)]
ANY_M = [
    (m, k, n)
    for k, n in [(2048, 2048), (4096, 11008), (11008, 4096), (8192, 8192)]
    for m in (1, 8, 64, 256, 1024, 4096)
]
FULL = list(dict.fromkeys(LLAMA3_8B + DINO_VIT_L + SAM_VIT_B + FIXED_K + FIXED_MN + ANY_M))


def _convert(layer: nn.Sequential, variant: str, x: torch.Tensor) -> None:
    linear = layer[0]
    assert isinstance(linear, nn.Linear)
    capability = torch.cuda.get_device_capability() if linear.weight.is_cuda else None
    multiple = (
        1 if variant == "dense" or variant.startswith("sparse24") else 64 if "cutlass" in variant else 16
    )
    if linear.in_features % multiple or linear.out_features % multiple:
        raise Unsupported(f"this peer needs K and N to be multiples of {multiple}")
    if variant.startswith("sparse24"):
        sparsify_as(variant, layer)
        if getattr(linear.weight, "backend", None) == "dense":
            raise Unsupported("the layer is too small to gain, so it stays dense")
    elif variant == "cusparselt-tuned":
        layer[0] = TunedCuSparseLt(linear, x)
    elif variant == "torch-cusparselt":
        weight = torch.sparse.SparseSemiStructuredTensorCUSPARSELT.from_dense(linear.weight.detach())
        linear.weight = nn.Parameter(weight, requires_grad=False)
    elif variant == "torch-cutlass-2:4":
        if capability is None or capability[0] != 8:
            raise Unsupported("torch's CUTLASS 2:4 kernels need compute capability 8.x")
        packed = torch.sparse.SparseSemiStructuredTensorCUTLASS.from_dense(linear.weight.detach())
        linear.weight = nn.Parameter(packed, requires_grad=False)
    elif variant == "torchao-2:4":
        sparsity = require("torchao.sparsity")
        sparsity.sparsify_(layer, sparsity.semi_sparse_weight())
    elif variant == "torchao-fp8-2:4":
        if capability != (9, 0):
            raise Unsupported("torchao's fp8 + 2:4 kernel needs compute capability 9.0")
        quantization = require("torchao.quantization")
        config = quantization.Float8DynamicActivationFloat8WeightConfig(
            granularity=quantization.PerRow(), packing_format=require(_FP8_PACKING)
        )
        quantization.quantize_(layer, config)


_FP8_PACKING = "torchao.quantization.quantize_.workflows:Float8PackingFormat.SPARSE_CUTLASS"


class LinearInference(Suite):
    shapes = [LINEAR_SMOKE, *FULL]
    shape_names = ("M", "K", "N")
    parameters = {"dtype": ["fp16", "bf16"]}
    variants = [
        "dense",
        *OURS_IN_EACH_PRECISION,
        Variant("torch-cusparselt", peer="torch", cuda_only=True),
        Variant("cusparselt-tuned", peer="torch", cuda_only=True),
        Variant("torch-cutlass-2:4", peer="torch", cuda_only=True),
        torchao_inference("torchao-2:4"),
        torchao("torchao-fp8-2:4", needs=_FP8_PACKING, install="pip install 'torchao>=0.16,<0.19'"),
    ]
    sizes = {
        "smoke": [
            Where(shape=LINEAR_SMOKE, dtype="bf16", mode=["eager", "cudagraph"]),
            Where(shape=LINEAR_SMOKE, dtype="bf16", variant=["dense", "sparse24"]),
        ],
        "quick": [
            Where(
                shape=[(13008, 1024, 4096), (16, 4096, 14336)],
                dtype="bf16",
                variant=["dense", "sparse24", "torch-cusparselt"],
            )
        ],
        "full": FULL,
    }

    def build(self, shape: tuple[int, int, int], variant: str, device: torch.device, dtype: str) -> Workload:
        m, k, n = shape
        x = torch.randn(m, k, device=device, dtype=parse_dtype(dtype))
        linear = nn.Linear(k, n, device=device, dtype=x.dtype)
        mask_(linear.weight)  # the dense variant too: the same function, and zeros spare it some power
        layer = nn.Sequential(linear)
        reference = fp32_copy(layer)
        _convert(layer, variant, x)
        narrowing = 2 if "int8" in variant or "fp8" in variant else 1
        # The kept values, and 2 bits for each. Decoding is bound by these bytes, and the rest by products.
        weight_share = 1 if variant == "dense" else (8 / narrowing + 1) / 16
        ideal = 1 / weight_share if m <= 64 else 2 * narrowing
        return Workload(
            layer,
            x,
            reference=reference,
            tolerance=tolerance_of(variant, 1e-3 if x.dtype is torch.float16 else 5e-3),
            backend=compiler_of(variant),
            check_rows=4096 if m * n > 2**27 else None,
            flops=2 * m * k * n,
            bytes=2 * (m * k + m * n + k * n * weight_share),
            ideal_speedup=None if variant == "dense" else ideal,
        )
