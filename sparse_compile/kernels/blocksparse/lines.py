"""How the kernels walk a layout.

A line is a row of blocks, or a column. Its kept blocks, side by side, are a dense strip. A program has OWN
tokens of one line in one head, and goes along the strip STEP tokens at a time: a block, or part of one.

    starts [layout's heads * lines + 1]   where each line begins in the two below
    others [kept]                         each block's number on the other axis
    places [kept]                         for columns, where each block is among the scores

Attention can also walk a pair of neighbouring lines as one: then OWN is twice BLOCK. Its strip has the blocks
that either keeps, and an entry of `others` is four times a block's number, plus a bit for each that keeps it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparse_compile.kernels.product import ceil_div


class Tile(NamedTuple):
    own: int
    step: int
    warps: int
    stages: int
    depth: int = 0  # of a head at a time, in the products
    group: int = 1  # steps that share one load of the program's own tokens
    registers: int | None = None  # a limit that lets one more program share the multiprocessor

    def within(self, block: int) -> "Tile":
        return self._replace(own=min(self.own, block), step=min(self.step, block))


class Lines(NamedTuple):
    """A layout along one axis."""

    starts: torch.Tensor
    others: torch.Tensor
    places: torch.Tensor | None
    heads: int  # 1 if all share it
    length: int  # of this axis, in tokens
    other_length: int
    block: int
    paired: bool = False


# One build serves every layout.
kernel = triton.jit(
    do_not_specialize=["starts", "others", "places", "layouts", "length", "other_length", "heads", "kept"]
)


def padded(size: int) -> int:
    """To a power of two. Triton's helper for that, like its `cdiv`, takes the host microseconds a call."""
    return max(16, 1 << (size - 1).bit_length())


def launch(
    function: Any,
    lines: Lines,
    tile: Tile,
    pairs: int,
    *arguments: object,
    parts: int = 1,
    **constants: object,
) -> None:
    """`pairs` counts the heads of the whole batch. Each tile of tokens gets `parts` programs."""
    length, other_length, block = lines[4:7]
    height = max(block, tile.own)
    if lines.starts.is_cuda:  # a descriptor needs a current context, which a new thread lacks
        torch.cuda.set_device(lines.starts.device)
    function[(pairs * ceil_div(length, height) * (height // tile.own) * parts,)](
        *lines[:6],
        *arguments,
        **constants,
        BLOCK=block,
        RAGGED=bool(length % block or other_length % block),
        OWN=tile.own,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )


@triton.jit
def find_line(program, starts, layouts, length, BLOCK: tl.constexpr, OWN: tl.constexpr):
    """A program's head among all the batch's, its first token, and its line's first block and their count."""
    HEIGHT: tl.constexpr = max(BLOCK, OWN)
    tiles = tl.cdiv(length, HEIGHT) * (HEIGHT // OWN)
    pair, tile = program // tiles, program % tiles
    starts += (pair % layouts * tiles + tile) // (HEIGHT // OWN)
    first = tl.load(starts)
    return pair, tile * OWN, first, tl.load(starts + 1) - first


@triton.jit
def look_up(table, count, step, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """A line's entry for a step's block, or 0 past the strip's end."""
    number = step // (BLOCK // STEP)
    return tl.load(table + number, number < count, 0)


@triton.jit
def take_step(others, count, step, block, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """A step's first token, from its block, and the next step's block.

    Were a step to look up its own, Triton would give it half the buffers or all, by what else uses it.
    """
    return block * BLOCK + step % (BLOCK // STEP) * STEP, look_up(others, count, step + 1, BLOCK, STEP)


@triton.jit
def take_shared_step(others, count, step, entry, BLOCK: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):
    """As `take_step`, for a line or a pair. Also gives which of the program's tokens keep the block."""
    token, following = take_step(others, count, step, entry >> 2 if OWN > BLOCK else entry, BLOCK, STEP)
    keeps = (entry & (1 + tl.arange(0, OWN) // BLOCK)) != 0 if OWN > BLOCK else tl.full((OWN,), True, tl.int1)
    return token, keeps, following


@triton.jit
def hide(scores, queries, keys, length, CUT: tl.constexpr, CAUSAL: tl.constexpr):
    """Takes the keys past `length` out of a softmax, and with CAUSAL those after their query."""
    if CUT:
        scores = tl.where(keys < length, scores, -float("inf"))
    if CAUSAL:
        scores = tl.where(keys <= queries, scores, -float("inf"))
    return scores
