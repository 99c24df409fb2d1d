"""A transformer's MLP with its GELU and residual: what fusing them into the sparse kernel is worth."""

import torch
import torch.nn.functional as F
from torch import nn

from sparse_compile.harness import Suite, Where, Workload, parse_dtype

from ._common import (
    OURS_IN_EACH_PRECISION,
    compiler_of,
    fp32_copy,
    mask_,
    sparsify_as,
    tolerance_of,
)

SMOKE, FULL = (64, 128, 512), (32768, 1024, 4096)


class _Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        for layer in self.up, self.down:  # so large that the residual hides no fault of theirs
            mask_(nn.init.normal_(layer.weight, std=2 / layer.in_features**0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(x)))


class MlpInference(Suite):
    shapes = [SMOKE, FULL]
    shape_names = ("tokens", "width", "hidden")
    parameters = {"dtype": ["fp16", "bf16"]}
    variants = ["dense", *OURS_IN_EACH_PRECISION]
    sizes = {
        "smoke": [
            Where(shape=SMOKE, dtype="bf16", mode=["eager", "cudagraph"]),
            Where(shape=SMOKE, dtype="bf16", variant="sparse24"),
        ],
        "quick": [Where(shape=FULL, dtype="bf16", variant=["dense", "sparse24"], mode="cudagraph")],
        "full": [FULL],
    }

    def build(self, shape: tuple[int, int, int], variant: str, device: torch.device, dtype: str) -> Workload:
        tokens, width, hidden = shape
        with device:
            model, x = (
                _Mlp(width, hidden).to(parse_dtype(dtype)),
                torch.randn(tokens, width).to(parse_dtype(dtype)),
            )
        reference = fp32_copy(model)
        if variant != "dense":
            sparsify_as(variant, model)
        return Workload(
            model,
            x,
            reference=reference,
            tolerance=tolerance_of(variant, 2e-3 if x.dtype is torch.float16 else 1e-2, layers=2),
            check_rows=min(tokens, 4096),
            backend=compiler_of(variant),
            flops=4 * tokens * width * hidden,
        )
