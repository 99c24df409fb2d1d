"""Block-sparse attention in fp16: its two products alone, and the whole of it.

Every variant is credited with the useful FLOPs only. The first of the batch is checked.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sparse_compile
from sparse_compile.harness import Suite, Variant, Where, Workload, require

from . import _block_peers as peers
from ._block_shapes import ATTENTION, FULL, QUICK, SMOKE, Shape

OURS = Variant("block-sparse", needs="sparse_compile.blocksparse")
_TRITON_OPS = "torch.sparse._triton_ops"
_PRODUCTS: list[str | Variant] = [
    "dense",
    OURS,
    Variant(
        "torch-bsr",
        peer="torch",
        needs=f"{_TRITON_OPS}:bsr_dense_mm",
        cuda_only=True,
        known_failure="out of resource: shared memory",  # its tiles are whole blocks, even those of 256
    ),
    Variant("torch-csr-fp32", peer="torch"),
]


class _Problem:
    def __init__(self, shape: Shape, variant: str, device: torch.device) -> None:
        require(str(OURS.needs))  # for the masks
        self.shape, self.variant, self.layout = shape, variant, shape.layout().to(device)
        self.batch, heads, self.length, self.size = shape.tokens
        self.blocks = self.layout.mask.expand(heads, -1, -1)
        dtype = torch.float32 if variant.endswith("fp32") else torch.float16
        self.randn = functools.partial(torch.randn, device=device, dtype=dtype)

    def mask(self) -> Tensor:
        return peers.to_tokens(self.blocks, self.shape.block)

    def kept(self, matrices: Tensor) -> Tensor:
        """Of [batch, heads, length, length], what the variant stores."""
        if self.variant == "dense":
            return matrices
        if "csr" in self.variant:
            return matrices[:, self.mask()]
        tiles = matrices.unflatten(3, (-1, self.shape.block)).unflatten(2, (-1, self.shape.block))
        return tiles.transpose(3, 4)[:, self.blocks]

    def workload(
        self, model: Callable[..., Tensor], inputs: tuple[Tensor, ...], products: int, **more: Any
    ) -> Workload:
        """A product alone moves two tensors of tokens and the scores. In attention, no scores need move."""
        is_dense, density, useful = (
            self.variant == "dense",
            self.layout.density,
            self.shape.useful_scores(self.layout),
        )
        tokens, all_scores = math.prod(self.shape.tokens), self.batch * len(self.blocks) * self.length**2
        scores = all_scores * (products == 1)
        numbers = 2 * products * tokens + scores * (1 if is_dense else density)
        return Workload(
            peers.uncompiled(model) if self.variant.startswith("torch") else model,
            inputs,
            tolerance=2e-3,
            check_rows=1,
            flops=2 * products * useful * self.size,
            bytes=numbers * inputs[-1].itemsize,
            ideal_speedup=None if is_dense else all_scores / useful,
            ideal_saving=None if is_dense or not scores else all_scores / useful,
            mask=self.blocks[0],
            **more,
        )


class _BlockSparse(Suite):
    shapes = [SMOKE, *FULL]
    shape_names = Shape._fields
    sizes = {
        "smoke": [
            Where(shape=[SMOKE], mode=["eager", "cudagraph"]),
            Where(shape=[SMOKE], variant=[OURS.name, "torch-bsr", "torch-csr-fp32"]),
        ],
        "quick": [Where(shape=[QUICK], variant=["dense", OURS.name], mode="cudagraph")],
        "full": FULL,
    }


class Sddmm(_BlockSparse):
    """Q K^T at the kept blocks."""

    variants = _PRODUCTS

    def build(self, shape: Shape, variant: str, device: torch.device) -> Workload:
        problem = _Problem(shape, variant, device)
        q, k = problem.randn(shape.tokens), problem.randn(shape.tokens)
        expected = problem.kept(q[:1].float() @ k[:1].float().mT)
        pattern = (
            expected.new_zeros((problem.batch, *expected.shape[1:]), dtype=q.dtype)
            if "torch" in variant
            else q
        )
        if variant == "torch-bsr":
            pattern, sampled = peers.bsr(problem.blocks, pattern), require(f"{_TRITON_OPS}:sampled_addmm")
        elif variant == "torch-csr-fp32":
            pattern, sampled = peers.csr(problem.mask(), pattern), torch.sparse.sampled_addmm

        def in_pattern(q: Tensor, k: Tensor) -> Tensor:
            """Without `out`, torch would first copy the pattern's values."""
            return sampled(pattern, q, k.mT, beta=0, out=pattern).values()

        ways: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "dense": lambda q, k: q @ k.mT,
            OURS.name: functools.partial(sparse_compile.blocksparse.sddmm, layout=problem.layout),
            "torch-bsr": lambda q, k: in_pattern(q.flatten(1, 2), k.flatten(1, 2)),
            "torch-csr-fp32": lambda q, k: in_pattern(q.flatten(0, 2), k.flatten(0, 2)).view(len(q), -1),
        }
        return problem.workload(ways[variant], (q, k), 1, reference=expected)


class Spmm(_BlockSparse):
    """The kept scores times V. The dense variant multiplies the zeros too."""

    variants = _PRODUCTS

    def build(self, shape: Shape, variant: str, device: torch.device) -> Workload:
        problem = _Problem(shape, variant, device)
        v, first = problem.randn(shape.tokens), problem.randn(1, *problem.mask().shape) * problem.mask()
        scores = problem.randn(problem.batch, *problem.kept(first).shape[1:])
        scores[:1] = problem.kept(first)
        if variant == "dense":
            scores *= problem.mask()
        elif variant == "torch-bsr":
            scores, multiply = peers.bsr(problem.blocks, scores), require(f"{_TRITON_OPS}:bsr_dense_mm")
        elif variant == "torch-csr-fp32":
            scores = peers.csr(problem.mask(), scores)

        ways: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "dense": lambda scores, v: scores @ v,
            OURS.name: functools.partial(sparse_compile.blocksparse.spmm, layout=problem.layout),
            "torch-bsr": lambda scores, v: multiply(scores, v.flatten(1, 2)).reshape(v.shape),
            "torch-csr-fp32": lambda scores, v: (scores @ v.flatten(0, 2)).reshape(v.shape),
        }
        return problem.workload(ways[variant], (scores, v), 1, reference=first.float() @ v[:1].float())


class Attention(_BlockSparse):
    """The baseline is SDPA with no mask at all, which is its fastest."""

    shapes = [SMOKE, *ATTENTION]
    parameters = {"passes": ["forward", "both"]}
    variants = ["dense", OURS, Variant("flex_attention", peer="torch", cuda_only=True)]
    sizes = {
        "smoke": [
            Where(shape=[SMOKE], mode=["eager", "cudagraph"], passes="both"),
            Where(shape=[SMOKE], variant=OURS.name, passes="forward"),
        ],
        "quick": [Where(shape=[QUICK], variant=["dense", OURS.name], mode="cudagraph", passes="forward")],
        "full": ATTENTION,
    }

    def build(self, shape: Shape, variant: str, device: torch.device, passes: str) -> Workload:
        problem, trains = _Problem(shape, variant, device), passes == "both"

        def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            seen = problem.mask() | (variant == "dense")
            return ((q @ k.mT / problem.size**0.5).masked_fill(~seen, -1e30).softmax(-1) * seen) @ v

        model: Callable[..., Tensor] = F.scaled_dot_product_attention
        if variant == OURS.name:
            model = functools.partial(sparse_compile.blocksparse.attention, layout=problem.layout)
        elif variant == "flex_attention":
            model = peers.flex(problem.blocks, shape.block, problem.size, trains)
        inputs = tuple(problem.randn(shape.tokens, requires_grad=trains) for _ in "qkv")
        return problem.workload(model, inputs, 6 if trains else 2, backward=trains, reference=reference)
