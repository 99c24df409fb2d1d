"""The usual layouts of self-attention. Each is made on the CPU, and draws only from its own seed."""

import math

import torch
from torch import Tensor

from sparse_compile.blocksparse.layout import BlockLayout, count_blocks


def _numbers(length: int, block: int) -> Tensor:
    return torch.arange(count_blocks(length, block), device="cpu")


def _draws(length: int, block: int, heads: int, seed: int) -> Tensor:
    if heads < 1:
        raise ValueError(f"a layout has at least one head, not {heads}")
    side, generator = count_blocks(length, block), torch.Generator().manual_seed(seed)
    return torch.rand(heads, side, side, generator=generator, dtype=torch.float32, device="cpu")


def _near(places: Tensor, window: int) -> Tensor:
    if window < 1 or window % 2 == 0:
        raise ValueError(f"a window is an odd number of blocks, not {window}")
    return (places[:, None] - places).abs() <= window // 2


def _on_grid(name: str, length: int, block: int) -> tuple[Tensor, Tensor]:
    numbers = _numbers(length, block)
    if (side := math.isqrt(len(numbers))) ** 2 != len(numbers):
        raise ValueError(
            f"the {name} mask needs a square grid, but {length} tokens make {len(numbers)} blocks of "
            f"{block}; {side**2 * block} or {(side + 1) ** 2 * block} tokens would do"
        )
    return numbers // side, numbers % side


def random(length: int, block: int, density: float, *, heads: int = 1, seed: int = 0) -> BlockLayout:
    """Keeps each block with that probability."""
    if not 0 <= density <= 1:
        raise ValueError(f"a density is from 0 to 1, not {density}")
    return BlockLayout(_draws(length, block, heads, seed) < density, block, length)


def causal(length: int, block: int) -> BlockLayout:
    """The lower triangle, with whole blocks on the diagonal: `attention(is_causal=True)` cuts those."""
    numbers = _numbers(length, block)
    return BlockLayout(numbers[:, None] >= numbers, block, length)


def bigbird(
    length: int,
    block: int,
    *,
    heads: int = 1,
    seed: int = 0,
    global_blocks: int = 2,
    random_blocks: int = 3,
    window: int = 3,
) -> BlockLayout:
    """The first rows and columns, a window on the diagonal, and in each row some of the rest, at random."""
    if min(global_blocks, random_blocks) < 0:
        raise ValueError(f"{global_blocks} global and {random_blocks} random blocks: neither may be negative")
    numbers = _numbers(length, block)
    fixed = _near(numbers, window) | (numbers[:, None] < global_blocks) | (numbers < global_blocks)
    chosen = _draws(length, block, heads, seed).masked_fill(fixed, -1).topk(min(random_blocks, len(numbers)))
    return BlockLayout(fixed.repeat(heads, 1, 1).scatter(2, chosen.indices, True), block, length)


def axial(length: int, block: int) -> BlockLayout:
    """With the blocks on a square grid, each sees those of its row and of its column."""
    rows, columns = _on_grid("axial", length, block)
    return BlockLayout(_near(rows, 1) | _near(columns, 1), block, length)


def local(length: int, block: int, *, window: int = 3) -> BlockLayout:
    """With the blocks on a square grid, each sees the square of that many around it."""
    rows, columns = _on_grid("local", length, block)
    return BlockLayout(_near(rows, window) & _near(columns, window), block, length)
