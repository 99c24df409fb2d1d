"""Segment Anything's image encoder in fp16: 1024x1024 images to 256x64x64 embeddings."""

import torch

from sparse_compile.harness import Suite, Variant, Where, Workload, require

from ._common import (
    OURS_IN_EACH_PRECISION,
    compiler_of,
    fp32_copy,
    linears,
    mask_,
    ours,
    ours_training,
    sparsify_as,
    tolerance_of,
    torchao_inference,
    torchao_training,
    train_as,
)
from ._sam_models import ENCODERS, VITS, make_encoder

SHAPES = ["vit-b", "vit-l", "vit-h"]
# What our back end gains apart from sparsity, mostly in attention. Uncompiled, it would be `dense` again.
FUSED = Variant("dense-fused-attention", needs="sparse_compile.ops.attention", cuda_only=True)
FIRST_LOOK = {"shape": "vit-b", "batch": 1, "encoder": "transformers"}


def _sizes(variants: list[str | Variant], quick: list[Where]) -> dict[str, list[Where]]:
    in_any_mode = [getattr(variant, "name", variant) for variant in variants if variant is not FUSED]
    return {
        "smoke": [
            Where(shape="tiny", batch=1, variant=in_any_mode, mode=["eager", "cudagraph"]),
            Where(shape="tiny", batch=1, encoder="transformers", variant="dense"),
        ],
        "quick": quick,
        "full": [Where(shape=SHAPES, variant=in_any_mode), Where(shape=SHAPES, mode="max-autotune")],
    }


class _Sam(Suite):
    shapes = list(VITS)
    parameters = {"batch": [1, 8], "encoder": list(ENCODERS)}
    imports = ["transformers.models.sam.modeling_sam"]
    timeout = 3600

    def _workload(
        self, shape: str, variant: str, device: torch.device, batch: int, encoder: str, trains: bool
    ) -> Workload:
        vit = VITS[shape]
        model = make_encoder(encoder, vit, device, trains)
        images = torch.randn(batch, 3, vit.image, vit.image, device=device, dtype=torch.float16)
        for layer in linears(model).values():  # in every variant, so that all compute the same function
            mask_(layer.weight)
        reference = fp32_copy(model)

        chosen = linears(model, lambda name: ".mlp." in name or not variant.endswith("mlp"))
        if variant.startswith("sparse24"):
            (train_as if trains else sparsify_as)(variant, model, lambda name: name in chosen)
        elif variant.startswith("torchao") and trains:
            training = require("torchao.sparsity.training")
            training.swap_linear_with_semi_sparse_linear(
                model, dict.fromkeys(chosen, training.SemiSparseLinear)
            )
        elif variant.startswith("torchao"):
            sparsity = require("torchao.sparsity")
            sparsity.sparsify_(model, sparsity.semi_sparse_weight(), lambda _, name: name in chosen)

        # Batch 8 compiles the whole model. Batch 1 is a first look, and compiles each kind of block once.
        # A CPU takes seconds for each kernel, so the smoke test compiles just the MLPs.
        regions = (
            []
            if batch > 1
            else [block.get_submodule("mlp" if shape == "tiny" else "") for block in model.blocks()]
        )
        return Workload(
            model,
            images,
            backward=trains,
            reference=reference,
            tolerance=tolerance_of(variant, 2e-2, layers=4),
            check_rows=1,
            must_run="grid_attention" if variant == FUSED.name else None,
            regions=regions,
            backend=compiler_of(variant),
        )


class SamInference(_Sam):
    variants: list[str | Variant] = [
        "dense",
        FUSED,
        ours("sparse24-mlp"),
        *OURS_IN_EACH_PRECISION,
        torchao_inference("torchao-2:4-mlp"),
        torchao_inference("torchao-2:4"),
    ]
    sizes = _sizes(
        variants,
        [
            Where(**FIRST_LOOK, variant=["dense", "sparse24"]),
            Where(**FIRST_LOOK, variant="torchao-2:4", mode=["eager", "cudagraph"]),
        ],
    )

    def build(self, shape: str, variant: str, device: torch.device, batch: int, encoder: str) -> Workload:
        return self._workload(shape, variant, device, batch, encoder, trains=False)


class SamTraining(_Sam):
    """Forward and backward."""

    variants: list[str | Variant] = [
        "dense",
        FUSED,
        ours_training("sparse24-mlp"),
        ours_training("sparse24"),
        torchao_training("torchao-2:4-mlp"),
        torchao_training("torchao-2:4"),
    ]
    sizes = _sizes(variants, [Where(**FIRST_LOOK, variant="dense", mode="cudagraph")])

    def build(self, shape: str, variant: str, device: torch.device, batch: int, encoder: str) -> Workload:
        return self._workload(shape, variant, device, batch, encoder, trains=True)
