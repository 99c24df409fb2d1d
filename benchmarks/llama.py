"""One decoding step through blocks of Llama 3's shape, in bf16 with random weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from sparse_compile.harness import Suite, Where, Workload

from ._common import (
    OURS_IN_EACH_PRECISION,
    compiler_of,
    fp32_copy,
    linears,
    mask_,
    sparsify_as,
    tolerance_of,
)


class Llama(NamedTuple):
    width: int
    hidden: int
    heads: int
    kv_heads: int
    blocks: int
    context: int  # tokens in the cache, the new one included


LLAMAS = {
    "tiny": Llama(256, 512, 4, 2, blocks=1, context=16),
    "8b": Llama(4096, 14336, 32, 8, blocks=4, context=1024),
}


class _Block(nn.Module):
    def __init__(self, llama: Llama, batch: int) -> None:
        super().__init__()
        width, hidden, heads, kv_heads, _, context = llama
        self.head = head = width // heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.k, self.v, self.out = (
            nn.Linear(width, n * head, False) for n in (heads, kv_heads, kv_heads, heads)
        )
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)
        self.keys, self.values = (nn.Buffer(torch.randn(batch, kv_heads, context, head)) for _ in "kv")
        angles = (context - 1) * 500_000 ** -(torch.arange(0, head, 2) / head)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return torch.cat([low * self.cos - high * self.sin, high * self.cos + low * self.sin], -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # [batch, width]
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).unflatten(1, (-1, self.head)) for layer in (self.q, self.k, self.v))
        self.keys[:, :, -1], self.values[:, :, -1] = self._rotate(k), v
        mixed = F.scaled_dot_product_attention(
            self._rotate(q)[:, :, None], self.keys, self.values, enable_gqa=True
        )
        x = x + self.out(mixed.flatten(1))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class DecodeStep(Suite):
    shapes = list(LLAMAS)
    parameters = {"batch": [1, 16]}
    variants = ["dense", *OURS_IN_EACH_PRECISION]
    sizes = {
        "smoke": [
            Where(shape="tiny", batch=1, mode=["eager", "cudagraph"]),
            Where(shape="tiny", batch=1, variant="sparse24"),
        ],
        "quick": [Where(shape="8b", batch=1, variant=["dense", "sparse24"], mode="cudagraph")],
        "full": ["8b"],
    }

    def build(self, shape: str, variant: str, device: torch.device, batch: int) -> Workload:
        llama = LLAMAS[shape]
        with device:
            model = nn.Sequential(*(_Block(llama, batch) for _ in range(llama.blocks))).bfloat16()
            x = torch.randn(batch, llama.width).bfloat16()
        for layer in linears(model).values():  # so large that the residual hides no fault of theirs
            mask_(nn.init.normal_(layer.weight, std=(2 / layer.in_features) ** 0.5))
        reference = fp32_copy(model)
        if variant != "dense":
            sparsify_as(variant, model)
        tolerance = tolerance_of(variant, 2e-2, layers=4 * llama.blocks)
        return Workload(model, x, reference=reference, tolerance=tolerance, backend=compiler_of(variant))
