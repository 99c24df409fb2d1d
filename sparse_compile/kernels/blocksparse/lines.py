"""How the kernels walk a layout.

A line is a row of blocks, or a column. Its kept blocks, side by side, are a dense strip. A program has OWN
tokens of one line in one head, and goes along the strip STEP tokens at a time.

    starts [layout's heads * lines + 1]   where each line begins in the two below
    others [kept]                         each block's number on the other axis
    places [kept]                         for columns, where each block is among the scores
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Tile(NamedTuple):
    own: int
    step: int
    warps: int
    stages: int  # a block's number is loaded before its tokens, so 3 stages have two buffers, and 5 three
    depth: int = 0  # of a head at a time, in the products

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


# One build serves every layout.
kernel = triton.jit(
    do_not_specialize=["starts", "others", "places", "layouts", "length", "other_length", "heads", "kept"]
)


def padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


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
    length, other_length, block = lines[4:]
    if lines.starts.is_cuda:  # a descriptor needs a current context, which a new thread lacks
        torch.cuda.set_device(lines.starts.device)
    function[(pairs * triton.cdiv(length, block) * (block // tile.own) * parts,)](
        *lines[:6],
        *arguments,
        **constants,
        BLOCK=block,
        RAGGED=bool(length % block or other_length % block),
        OWN=tile.own,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def find_line(program, starts, layouts, length, BLOCK: tl.constexpr, OWN: tl.constexpr):
    """A program's head among all the batch's, its first token, and its line's first block and their count."""
    tiles = tl.cdiv(length, BLOCK) * (BLOCK // OWN)
    pair, tile = program // tiles, program % tiles
    starts += (pair % layouts * tiles + tile) // (BLOCK // OWN)
    first = tl.load(starts)
    return pair, tile * OWN, first, tl.load(starts + 1) - first


@triton.jit
def find_step(others, first, step, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """For a step within one block: which block of the layout that is, where in it, and the first token."""
    number, within = first + step // (BLOCK // STEP), step % (BLOCK // STEP) * STEP
    return number, within, tl.load(others + number) * BLOCK + within


@triton.jit
def tokens_at(others, count, step, other_length, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """For a step that may have several blocks. Past the strip's end, they are past the last token too."""
    along = step * STEP + tl.arange(0, STEP)
    blocks = tl.load(others + along // BLOCK, along // BLOCK < count, tl.cdiv(other_length, BLOCK))
    # With a sum here, Triton can take every token for a multiple of BLOCK, and then drops comparisons.
    return blocks * BLOCK | along % BLOCK


@triton.jit
def scores_at(own, count, step, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """Such a step's offsets from the first block of a row, and which of them are within the strip."""
    along = step * STEP + tl.arange(0, STEP)[None, :]
    blocks = along // BLOCK
    return blocks.to(tl.int64) * (BLOCK * BLOCK) + own[
        :, None
    ] % BLOCK * BLOCK + along % BLOCK, blocks < count


@triton.jit
def hide(scores, queries, keys, length, CUT: tl.constexpr, CAUSAL: tl.constexpr):
    """Takes the keys past `length` out of a softmax, and with CAUSAL those after their query."""
    if CUT:
        scores = tl.where(keys < length, scores, -float("inf"))
    if CAUSAL:
        scores = tl.where(keys <= queries, scores, -float("inf"))
    return scores
