"""One linear layer with bias, forward and backward in fp16; and the pruning of its operands, alone."""

import torch
from torch import nn

from sparse_compile.harness import Suite, Where, Workload, require

from ._common import DINO_VIT_L, LINEAR_SMOKE, fp32_copy, mask_, torchao_training


class _Training(Suite):
    shapes = [LINEAR_SMOKE, *DINO_VIT_L]
    shape_names = ("M", "K", "N")


class LinearTraining(_Training):
    variants = ["dense", torchao_training("torchao-2:4-weight"), torchao_training("torchao-2:4-input")]
    sizes = {
        "smoke": [LINEAR_SMOKE],
        "quick": [Where(shape=DINO_VIT_L[0], variant="dense", mode="cudagraph")],
        "full": DINO_VIT_L,
    }

    def build(self, shape: tuple[int, int, int], variant: str, device: torch.device) -> Workload:
        m, k, n = shape
        x = torch.randn(m, k, device=device, dtype=torch.float16)
        layer = nn.Linear(k, n, device=device, dtype=x.dtype)
        if variant != "dense":
            mask_(layer.weight if variant.endswith("weight") else x)
        reference = fp32_copy(layer)
        if variant != "dense":
            name = "SemiSparseLinear" if variant.endswith("weight") else "SemiSparseActivationLinear"
            layer = require(f"torchao.sparsity.training:{name}").from_dense(layer)
        return Workload(
            layer,
            x.requires_grad_(),
            backward=True,
            reference=reference,
            tolerance=2e-3,
            flops=6 * m * k * n,
            bytes=2 * 2 * (m * k + m * n + k * n),  # each matrix, and its gradient
        )


class Pruning(_Training):
    """Prunes and packs one operand for both directions. The baseline only copies it."""

    parameters = {"operand": ["weight", "input"]}
    variants = ["copy", torchao_training("torchao-2:4")]
    sizes = {
        "smoke": [Where(shape=LINEAR_SMOKE, operand="weight")],
        "quick": [Where(shape=DINO_VIT_L[0], operand="weight", variant="copy", mode="cudagraph")],
        "full": DINO_VIT_L,
    }

    def build(
        self, shape: tuple[int, int, int], variant: str, device: torch.device, operand: str
    ) -> Workload:
        m, k, n = shape
        matrix = mask_(torch.randn(n if operand == "weight" else m, k, device=device, dtype=torch.float16))
        if variant == "copy":
            return Workload(lambda x: x.clone(), matrix, reference=matrix.float(), tolerance=0)
        sparsify = require("torchao.sparsity.training:semi_structured_sparsify")
        return Workload(
            lambda x: sparsify(x, backend="cusparselt"), matrix, reference=matrix.float(), tolerance=0
        )
