"""What the suites share. It uses nothing of the library, which is what the suites check."""

import copy
import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from sparse_compile.harness import Variant

LINEAR_SMOKE = (64, 128, 256)
DINO_VIT_L = [(13008, 1024, 4096), (13008, 4096, 1024)]

# Every 4x4 mask that keeps two of each row and two of each column.
_ROWS = [row for row in itertools.product([False, True], repeat=4) if sum(row) == 2]
_TILES = [
    tile for tile in itertools.product(_ROWS, repeat=4) if set(map(sum, zip(*tile, strict=True))) == {2}
]

ours = partial(Variant, needs="sparse_compile:sparsify_")
torchao = partial(Variant, peer="torchao", install="pip install 'torchao<0.19'", cuda_only=True)
torchao_inference = partial(torchao, needs="torchao.sparsity:semi_sparse_weight")
torchao_training = partial(
    torchao,
    needs="torchao.sparsity.training:SemiSparseLinear",
    # It refuses a token count that is no multiple of 128, trips an assert of torch's, and where it gets past
    # both, takes cuSPARSELt's layout for another.
    known_failure=r"multiples of 128|compressed_A\.dim\(\) == 2|relative error",
)


def fp32_copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).float()


@torch.no_grad()
def mask_(matrix: torch.Tensor) -> torch.Tensor:
    """Zeroes a random half: 2:4 along rows and along columns, so that any pruner has nothing left to drop."""
    rows, columns = matrix.shape
    choice = torch.randint(len(_TILES), (rows // 4, columns // 4), device=matrix.device)
    tiles = torch.tensor(_TILES, device=matrix.device)[choice]
    return matrix.mul_(tiles.transpose(1, 2).reshape(rows, columns))


def linears(model: nn.Module, keep: Callable[[str], bool] = lambda name: True) -> dict[str, nn.Linear]:
    return {
        name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and keep(name)
    }
