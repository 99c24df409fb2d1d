"""One linear layer with bias, forward and backward in fp16; and the pruning of its operands, alone."""

from collections.abc import Callable

import torch
from torch import nn

from sparse_compile.harness import Suite, Unsupported, Where, Workload, require

from ._common import (
    DINO_VIT_L,
    LINEAR_SMOKE,
    compiler_of,
    fp32_copy,
    mask_,
    ours_training,
    torchao_training,
    train_as,
)


class _Training(Suite):
    shapes = [LINEAR_SMOKE, *DINO_VIT_L]
    shape_names = ("M", "K", "N")


class LinearTraining(_Training):
    variants = [
        "dense",
        ours_training("sparse24-weight"),
        ours_training("sparse24-input"),
        torchao_training("torchao-2:4-weight"),
        torchao_training("torchao-2:4-input"),
    ]
    sizes = {
        "smoke": [
            Where(shape=LINEAR_SMOKE, mode=["eager", "cudagraph"]),
            Where(shape=LINEAR_SMOKE, variant="dense"),
        ],
        "quick": [Where(shape=DINO_VIT_L[0], variant=["dense", "sparse24-weight"], mode="cudagraph")],
        "full": DINO_VIT_L,
    }

    def build(self, shape: tuple[int, int, int], variant: str, device: torch.device) -> Workload:
        m, k, n = shape
        x = torch.randn(m, k, device=device, dtype=torch.float16)
        layer = nn.Linear(k, n, device=device, dtype=x.dtype)
        if variant != "dense":
            mask_(layer.weight if variant.endswith("weight") else x)
        reference = fp32_copy(layer)
        if variant.startswith("sparse24"):
            train_as(variant, layer)
        elif variant != "dense":
            name = "SemiSparseLinear" if variant.endswith("weight") else "SemiSparseActivationLinear"
            layer = require(f"torchao.sparsity.training:{name}").from_dense(layer)
        return Workload(
            layer,
            x.requires_grad_(),
            backward=True,
            reference=reference,
            tolerance=2e-3,
            backend=compiler_of(variant),
            flops=6 * m * k * n,
            bytes=2 * 2 * (m * k + m * n + k * n),  # each matrix, and its gradient
        )


def _pack_both(like: torch.Tensor) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    """Training's op, with its bytes wrapped so that the check can unpack them."""
    from sparse_compile.nn.weight import Sparse24Weight, View
    from sparse_compile.ops.backends import BACKENDS, best_backend
    from sparse_compile.ops.tiles import pack_tiles

    backend = best_backend(like.device, like.dtype)
    if like.is_cuda and not BACKENDS[backend].has_kernels:
        raise Unsupported("the pruning kernel is for Ampere, Ada and Hopper")
    views = View(backend, like.dtype, *like.shape), View(backend, like.dtype, *like.t().shape)
    return lambda x: [
        Sparse24Weight(*pair) for pair in zip(pack_tiles(x, x.dtype, backend), views, strict=True)
    ]


class Pruning(_Training):
    """Prunes and packs one operand for both directions. The baseline only copies it."""

    parameters = {"operand": ["weight", "input"]}
    variants = ["copy", ours_training("sparse24"), torchao_training("torchao-2:4")]
    sizes = {
        "smoke": [
            Where(shape=LINEAR_SMOKE, operand="weight", mode=["eager", "cudagraph"]),
            Where(shape=LINEAR_SMOKE, operand="weight", variant="copy"),
        ],
        "quick": [
            Where(shape=DINO_VIT_L[0], operand="weight", variant=["copy", "sparse24"], mode="cudagraph")
        ],
        "full": DINO_VIT_L,
    }

    def build(
        self, shape: tuple[int, int, int], variant: str, device: torch.device, operand: str
    ) -> Workload:
        m, k, n = shape
        matrix = mask_(torch.randn(n if operand == "weight" else m, k, device=device, dtype=torch.float16))
        if variant == "copy":
            return Workload(lambda x: x.clone(), matrix, reference=matrix.float(), tolerance=0)
        if variant == "sparse24":
            must_run = "prune_tiles" if matrix.is_cuda else "::pack_tiles"
            return Workload(
                _pack_both(matrix), matrix, reference=lambda x: (x, x.t()), tolerance=0, must_run=must_run
            )
        sparsify = require("torchao.sparsity.training:semi_structured_sparsify")
        return Workload(
            lambda x: sparsify(x, backend="cusparselt"), matrix, reference=matrix.float(), tolerance=0
        )
