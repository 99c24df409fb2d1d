"""What the suites share. References and masks use nothing of the library, which is what they check."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import sparse_compile
from sparse_compile.harness import Variant, require

LINEAR_SMOKE = (64, 128, 256)
DINO_VIT_L = [(13008, 1024, 4096), (13008, 4096, 1024)]
LARGE = [
    *DINO_VIT_L,
    *((32768, k, n) for k, n in [(768, 3072), (3072, 768), (768, 768)]),
    (39200, 768, 2304),
    (3072, 10240, 3072),
    (8192, 10240, 8192),
]

# Every 4x4 mask that keeps two of each row and two of each column.
_ROWS = [row for row in itertools.product([False, True], repeat=4) if sum(row) == 2]
_TILES = [
    tile for tile in itertools.product(_ROWS, repeat=4) if set(map(sum, zip(*tile, strict=True))) == {2}
]

ours = partial(Variant, needs="sparse_compile:sparsify_")
ours_8_bit = partial(Variant, needs="sparse_compile:Sparse24Weight.scaled_linear")
ours_training = partial(Variant, needs="sparse_compile:train_in_int8_")
OURS_IN_EACH_PRECISION = [ours("sparse24"), ours_8_bit("sparse24-int8"), ours_8_bit("sparse24-fp8")]
torchao = partial(Variant, peer="torchao", install="pip install 'torchao<0.19'", cuda_only=True)
torchao_inference = partial(torchao, needs="torchao.sparsity:semi_sparse_weight")
torchao_training = partial(
    torchao,
    needs="torchao.sparsity.training:SemiSparseLinear",
    # It refuses a token count that is no multiple of 128, trips an assert of torch's, and where it gets past
    # both, takes cuSPARSELt's layout for another.
    known_failure=r"multiples of 128|compressed_A\.dim\(\) == 2|relative error",
)


def sparsify_as(variant: str, model: nn.Module, keep: Callable[[str], bool] = lambda name: True) -> None:
    """Converts the model as one of our variants' names says: sparse24, and then maybe int8 or fp8."""
    scheme = variant.rpartition("-")[2]
    options: dict[str, Any] = {"quantize": scheme} if scheme in ("int8", "fp8") else {}  # old commits lack it
    sparse_compile.sparsify_(model, filter=lambda _, name: keep(name), **options)


def train_as(variant: str, model: nn.Module, keep: Callable[[str], bool] = lambda name: True) -> None:
    """The same for training: sparse24, maybe of the input, or int8, maybe but for the weight's gradient."""
    if variant.startswith("int8"):
        sparse_compile.train_in_int8_(model, weight_gradient=variant == "int8")
        return
    operand = "input" if variant.endswith("input") else "weight"
    sparse_compile.sparsify_(model, filter=lambda _, name: keep(name), training=True, operand=operand)


def compiler_of(variant: str) -> str:
    """Ours compile with our back end, in the commits that have it: those with `explain`."""
    if not variant.startswith(("sparse24", "dense-fused")) or "explain" not in dir(sparse_compile):
        return "inductor"
    if (
        "sparse_compile" not in torch.compiler.list_backends()
    ):  # a tree that is not installed has no entry point
        torch._dynamo.register_backend(require("sparse_compile.inductor.backend:backend"), "sparse_compile")
    return "sparse_compile"


def tolerance_of(variant: str, in_16_bits: float, layers: int = 1) -> float:
    """Rounding both operands costs about 1% a layer in int8, and 4% in fp8."""
    return in_16_bits + layers**0.5 * (2e-2 if "int8" in variant else 6e-2 if "fp8" in variant else 0)


def fp32_copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).float()


@torch.no_grad()
def mask_(matrix: torch.Tensor) -> torch.Tensor:
    """Zeroes a random half: 2:4 along rows and along columns, so that any pruner has nothing left to drop."""
    rows, columns = matrix.shape
    down, across = -(-rows // 4), -(-columns // 4)
    choice = torch.randint(len(_TILES), (down, across), device=matrix.device)
    tiles = torch.tensor(_TILES, device=matrix.device)[choice]
    return matrix.mul_(tiles.transpose(1, 2).reshape(4 * down, 4 * across)[:rows, :columns])


def linears(model: nn.Module, keep: Callable[[str], bool] = lambda name: True) -> dict[str, nn.Linear]:
    return {
        name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and keep(name)
    }
