"""How the kernels walk a layout.

A line is a row of blocks, or a column. Its kept blocks, side by side, are a dense strip. A program has OWN
tokens of one line in one head, and goes along the strip STEP tokens at a time: part of a block, or several.

    starts [layout's heads * lines + 1]   where each line begins in the two below
    others [kept]                         each block's number on the other axis
    places [kept]                         for columns, where each block is among the scores

An operand comes as its address and the strides of its batch, head and token, in eights of numbers.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Tile(NamedTuple):
    own: int
    step: int
    warps: int
    stages: int
    depth: int = 0  # of a head at a time, in the products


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


def strided(x: torch.Tensor) -> tuple[object, ...]:
    """Tokens that do not lie on 16 bytes are copied. Triton would load their numbers one by one."""
    if x.stride(3) != 1 or x.data_ptr() % 16 or any(n % 8 for n in (*x.stride()[:3], x.shape[3])):
        x = torch.nn.functional.pad(x, (0, -x.shape[3] % 8)).contiguous()
    return x, *(stride // 8 for stride in x.stride()[:3])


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
    own, (length, other_length, block) = min(tile.own, lines.block), lines[4:]
    function[(pairs * triton.cdiv(length, block) * (block // own) * parts,)](
        *lines[:6],
        *arguments,
        **constants,
        BLOCK=block,
        RAGGED=bool(length % block or other_length % block),
        OWN=own,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def find_line(program, starts, layouts, length, BLOCK: tl.constexpr, OWN: tl.constexpr):
    """A program's head among all the batch's, its tokens, and its line's first block and count of them."""
    tiles = tl.cdiv(length, BLOCK) * (BLOCK // OWN)
    pair, tile = program // tiles, program % tiles
    starts += (pair % layouts * tiles + tile) // (BLOCK // OWN)
    first = tl.load(starts)
    return pair.to(tl.int64), tile * OWN + tl.arange(0, OWN), first, tl.load(starts + 1) - first


@triton.jit
def look_up(table, count, step, beyond, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """The table's entry for a step's block, or if it has several, for each of its tokens."""
    if STEP <= BLOCK:
        entries = tl.load(table + step // (BLOCK // STEP))
    else:
        numbers = (step * STEP + tl.arange(0, STEP)) // BLOCK
        entries = tl.load(table + numbers, numbers < count, beyond)
    return entries


@triton.jit
def tokens_at(others, count, step, other_length, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """Past the strip's end, they are past the last token too."""
    blocks = look_up(others, count, step, tl.cdiv(other_length, BLOCK), BLOCK, STEP)
    firsts, within = blocks * BLOCK, (step * STEP + tl.arange(0, STEP)) % BLOCK
    # With several blocks, Triton can take every sum for a multiple of BLOCK, and then drops comparisons.
    return firsts + within if STEP <= BLOCK else firsts | within


@triton.jit
def scores_at(own, count, step, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """A step's offsets from the first block of a row, and which of them are within the strip."""
    along = step * STEP + tl.arange(0, STEP)[None, :]
    inside = along // BLOCK < count if STEP > BLOCK else tl.full((1, 1), True, tl.int1)
    return (along // BLOCK).to(tl.int64) * (BLOCK * BLOCK) + own[
        :, None
    ] % BLOCK * BLOCK + along % BLOCK, inside


@triton.jit
def load_tokens(x, pair, heads, tokens, length, CUT: tl.constexpr, SIZE: tl.constexpr, DEPTH: tl.constexpr,
                start=0):  # fmt: skip
    """DEPTH of each one's SIZE numbers, from `start`. Only with CUT may tokens be past `length`."""
    columns = start + tl.arange(0, DEPTH)[None, :]
    inside = tokens[:, None] < length if CUT else tl.full((1, 1), True, tl.int1)
    if SIZE % DEPTH:
        inside &= columns < (SIZE + 7) // 8 * 8
    head = x[0] + (pair // heads * x[1] + pair % heads * x[2]) * 8
    return tl.load(head + tokens.to(tl.int64)[:, None] * x[3] * 8 + columns, inside, 0)


@triton.jit
def store_tokens(out, pair, tokens, length, values, SIZE: tl.constexpr, DEPTH: tl.constexpr, start=0):
    """`out` is contiguous."""
    columns, inside = start + tl.arange(0, DEPTH)[None, :], tokens[:, None] < length
    if SIZE % DEPTH:
        inside &= columns < SIZE
    tl.store(out + (pair * length + tokens[:, None]) * SIZE + columns, values, inside)


@triton.jit
def hide(scores, queries, keys, length, CUT: tl.constexpr, CAUSAL: tl.constexpr):
    """Takes the keys past `length` out of a softmax, and with CAUSAL those after their query."""
    if CUT:
        scores = tl.where(keys < length, scores, -float("inf"))
    if CAUSAL:
        scores = tl.where(keys <= queries, scores, -float("inf"))
    return scores
