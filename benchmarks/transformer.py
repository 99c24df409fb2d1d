"""A whole training step of two post-norm encoder layers: bf16 autocast, dropout, clipping and Adam."""

import torch
import torch.nn.functional as F
from torch import nn

from sparse_compile.harness import Suite, Variant, Where, Workload, require

from ._common import compiler_of, fp32_copy, mask_, ours_training, train_as

SMOKE = (2, 16, 32)
QUICK = (2, 1024, 1024)
FULL = [(16, 128, 128), QUICK, (1, 1024, 2048), (8, 2048, 2048)]


class XformersAttention(nn.Module):
    """Self-attention on xformers' kernel, with the parameters of the layer that it replaces."""

    batch_first = True

    def __init__(self, original: nn.MultiheadAttention) -> None:
        super().__init__()
        self.in_proj_weight, self.in_proj_bias = original.in_proj_weight, original.in_proj_bias
        self.out_proj, self.heads, self.dropout = original.out_proj, original.num_heads, original.dropout
        self.attend = require("xformers.ops:memory_efficient_attention")

    def forward(self, x: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, None]:
        q, k, v = (
            F.linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(-1, (3, self.heads, -1)).unbind(2)
        )
        return self.out_proj(self.attend(q, k, v, p=self.dropout).flatten(2)), None


class TransformerStep(Suite):
    shapes = [SMOKE, *FULL]
    shape_names = ("batch", "sequence", "width")
    variants = [
        "dense",
        ours_training("sparse24"),
        ours_training("int8"),
        Variant(
            "xformers",
            peer="xformers",
            needs="xformers.ops",
            install="pip install xformers==0.0.35",
            cuda_only=True,
        ),
    ]
    sizes = {
        "smoke": [Where(shape=SMOKE, variant="dense"), Where(shape=SMOKE, mode=["eager", "cudagraph"])],
        "quick": [
            Where(shape=QUICK, variant="dense"),
            Where(shape=QUICK, variant=["sparse24", "xformers"], mode=["eager", "cudagraph"]),
        ],
        "full": FULL,
    }
    timeout = 1200

    def build(self, shape: tuple[int, int, int], variant: str, device: torch.device) -> Workload:
        batch, sequence, width = shape
        heads = 16 if shape == (8, 2048, 2048) else 8
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.1, "gelu", batch_first=True, device=device
        )
        model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        for matrix in (p for p in model.parameters() if p.ndim == 2 and variant == "sparse24"):
            mask_(matrix)  # so that the check's weights, which are these, lose nothing to pruning
        reference = fp32_copy(model)
        if variant in ("sparse24", "int8"):
            train_as(variant, model)
        elif variant == "xformers":
            for block in model.layers:
                block.self_attn = XformersAttention(block.self_attn)

        # Tell `batch` silent sequences from as many of noise.
        targets = (torch.randperm(2 * batch, device=device) < batch).float()[:, None].repeat(1, sequence)
        x = 8 * torch.rand(2 * batch, sequence, width, device=device) * targets[..., None]
        return Workload(
            model,
            x,
            loss=lambda output: (output.mean(-1) - targets).norm(),
            optimizer=torch.optim.Adam(model.parameters(), 1e-3, capturable=device.type == "cuda"),
            max_grad_norm=10,
            autocast=torch.bfloat16,
            reference=reference,
            tolerance=0.1 if variant == "int8" else None,
            backend=compiler_of(variant),
            # The other shapes compile the whole step, loss and optimizer included.
            regions={SMOKE: [model.layers[-1]], QUICK: [model]}.get(shape, []),
        )
