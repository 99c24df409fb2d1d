"""SDDMM and SpMM. Scores are [batch, kept, BLOCK, BLOCK], contiguous, in the order of the layout's rows."""

import torch
import triton
import triton.language as tl

from sparse_compile.kernels import cards
from sparse_compile.kernels.blocksparse.lines import (
    Lines,
    Tile,
    find_line,
    kernel,
    launch,
    load_tokens,
    look_up,
    padded,
    scores_at,
    store_tokens,
    strided,
    tokens_at,
)


def sddmm_tile(block: int, size: int, device: torch.device) -> Tile:
    if not cards.is_hopper(device):  # fits any card's shared memory
        return Tile(64, 64, 4, 3, min(padded(size), 64))
    if size > 128:
        return Tile(128, 128, 8 if block > 64 else 4, 4, 64)
    return Tile(64, 64, 4, 3, padded(size))


def spmm_tile(block: int, size: int, device: torch.device) -> Tile:
    if not cards.is_hopper(device):
        return Tile(64, 64, 4, 3, min(padded(size), 128))
    if size > 128:
        return Tile(128, 64, 8 if block > 64 else 4, 3, 256)
    return Tile(64, 64, 4, 4, padded(size))


@kernel
def block_sparse_sddmm(starts, others, places, layouts, length, other_length, heads, kept, a, b, scores,
                       scale, SIZE: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
                       RAGGED: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    PARTS: tl.constexpr = (SIZE + DEPTH - 1) // DEPTH
    pair, own, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    scores += (pair // layouts * kept + first) * (BLOCK * BLOCK)
    if PARTS == 1:
        mine = load_tokens(a, pair, heads, own, length, RAGGED, SIZE, DEPTH)

    # One loop over the steps and the parts of a head, so that a step's loads overlap the store before it.
    sums = tl.zeros((OWN, STEP), tl.float32)
    for turn in range(tl.cdiv(count * BLOCK, STEP) * PARTS):
        step, start = turn // PARTS, turn % PARTS * DEPTH
        tokens = tokens_at(others + first, count, step, other_length, BLOCK, STEP)
        theirs = load_tokens(b, pair, heads, tokens, other_length, RAGGED or STEP > BLOCK, SIZE, DEPTH, start)
        if PARTS == 1:
            sums = tl.dot(mine, tl.trans(theirs))
        else:
            part = load_tokens(a, pair, heads, own, length, RAGGED, SIZE, DEPTH, start)
            sums = tl.dot(part, tl.trans(theirs), sums)
        if PARTS == 1 or turn % PARTS == PARTS - 1:
            values = sums * scale
            if RAGGED:  # zero times NaN is no zero
                values = tl.where((own[:, None] < length) & (tokens[None, :] < other_length), values, 0)
            offsets, inside = scores_at(own, count, step, BLOCK, STEP)
            tl.store(scores + offsets, values, inside)
            sums = tl.zeros((OWN, STEP), tl.float32)


@kernel
def block_sparse_spmm(starts, others, places, layouts, length, other_length, heads, kept, scores, x, out,
                      scale, SIZE: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
                      RAGGED: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """Along columns, the scores are transposed."""
    PARTS: tl.constexpr = (SIZE + DEPTH - 1) // DEPTH
    pair, own, first, count = find_line(tl.program_id(0) // PARTS, starts, layouts, length, BLOCK, OWN)
    start = tl.program_id(0) % PARTS * DEPTH
    scores += pair // layouts * kept * (BLOCK * BLOCK)

    sums = tl.zeros((OWN, DEPTH), tl.float32)
    for step in range(tl.cdiv(count * BLOCK, STEP)):
        tokens = tokens_at(others + first, count, step, other_length, BLOCK, STEP)
        offsets, inside = scores_at(own, count, step, BLOCK, STEP)
        if places is None:
            weights = tl.load(scores + first.to(tl.int64) * (BLOCK * BLOCK) + offsets, inside, 0)
        else:
            blocks = look_up(places + first, count, step, 0, BLOCK, STEP).to(tl.int64)
            rows = (blocks * BLOCK + (step * STEP + tl.arange(0, STEP)) % BLOCK) * BLOCK
            weights = tl.trans(tl.load(scores + rows[:, None] + own[None, :] % BLOCK, tl.trans(inside), 0))
        if RAGGED:  # whatever the padding holds
            weights = tl.where(tokens[None, :] < other_length, weights, 0).to(weights.dtype)
        theirs = load_tokens(x, pair, heads, tokens, other_length, RAGGED or STEP > BLOCK, SIZE, DEPTH, start)
        sums = tl.dot(weights, theirs, sums)
    store_tokens(out, pair, own, length, sums * scale, SIZE, DEPTH, start)


def sddmm(rows: Lines, a: torch.Tensor, b: torch.Tensor, scale: float, scores: torch.Tensor) -> None:
    batch, heads, _, size = a.shape
    tile = sddmm_tile(rows.block, size, a.device)
    arguments = heads, len(rows.others), strided(a), strided(b), scores, scale
    launch(block_sparse_sddmm, rows, tile, batch * heads, *arguments, SIZE=size, DEPTH=tile.depth)


def spmm(lines: Lines, scores: torch.Tensor, x: torch.Tensor, scale: float, out: torch.Tensor) -> None:
    batch, heads, _, size = x.shape
    tile = spmm_tile(lines.block, size, x.device)
    arguments = heads, len(lines.others), scores.contiguous(), strided(x), out, scale
    parts = triton.cdiv(size, tile.depth)
    launch(
        block_sparse_spmm, lines, tile, batch * heads, *arguments, parts=parts, SIZE=size, DEPTH=tile.depth
    )
