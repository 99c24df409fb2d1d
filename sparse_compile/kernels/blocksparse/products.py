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
    look_up,
    padded,
    take_step,
)
from sparse_compile.kernels.blocksparse.operands import aligned, load, pointer, store, tiled
from sparse_compile.kernels.product import ceil_div


def sddmm_tile(block: int, size: int, device: torch.device) -> Tile:
    """Where its depth holds a whole head, the queries are loaded once."""
    if not cards.is_hopper(device):  # fits any card's shared memory
        return Tile(64, 64, 4, 3, padded(size) if size <= 128 else 64).within(block)
    if size > 256:
        deep = {32: Tile(32, 32, 2, 3, 64, group=4), 64: Tile(64, 64, 4, 3, 64, group=3)}
        return deep.get(block, Tile(128, 128, 8, 4, 64, group=2))
    if size > 128:
        return Tile(128, 64, 8, 3, 256) if block > 64 else Tile(block, 32, block // 16, 4, 256)
    stages = 4 if block == 64 and size <= 64 else 3
    return Tile(64, 128, 1 if block == 32 else 4, stages, padded(size)).within(block)


def spmm_tile(block: int, size: int, device: torch.device) -> Tile:
    if not cards.is_hopper(device):
        return Tile(64, 64, 4, 3, min(padded(size), 128)).within(block)
    if size <= 128:
        return Tile(64, 64, 2 if block == 32 else 4, 3, padded(size)).within(block)
    return Tile(128, 64, 8, 4, 256) if block > 64 else Tile(block, 32, 4, 5 if block == 64 else 3, 256)


@triton.jit
def _place(first, step, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """A step's block among the layout's, and where in it the step begins."""
    return first + step // (BLOCK // STEP), step % (BLOCK // STEP) * STEP


@triton.jit
def _without_padding(scores, query, key, length, other_length, RAGGED: tl.constexpr):
    if RAGGED:  # zero times NaN is no zero
        queries, keys = query + tl.arange(0, scores.shape[0]), key + tl.arange(0, scores.shape[1])
        scores = tl.where((queries[:, None] < length) & (keys[None, :] < other_length), scores, 0)
    return scores


@kernel
def block_sparse_sddmm(starts, others, places, layouts, length, other_length, heads, a, b, scores, scale,
                       BLOCK: tl.constexpr, RAGGED: tl.constexpr, OWN: tl.constexpr,
                       STEP: tl.constexpr):  # fmt: skip
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    head = pair // heads, pair % heads
    mine, block = load(a, head, row), look_up(others + first, count, 0, BLOCK, STEP)
    for step in range(count * (BLOCK // STEP)):
        token, block = take_step(others + first, count, step, block, BLOCK, STEP)
        values = tl.dot(mine, tl.trans(load(b, head, token))) * scale
        values = _without_padding(values, row, token, length, other_length, RAGGED)
        number, within = _place(first, step, BLOCK, STEP)
        store(scores, values, (pair // layouts, number), row % BLOCK, within)


@kernel
def block_sparse_sddmm_deep(starts, others, places, layouts, length, other_length, heads, a, b, scores, scale,
                            SIZE: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
                            RAGGED: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """Whole heads would leave no room for a second program, so the queries are loaded anew for each group."""
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    head, steps = (pair // heads, pair % heads), count * (BLOCK // STEP)
    for start in range(0, steps, GROUP):
        tokens, sums = (), ()
        for i in tl.static_range(GROUP):  # a step past the strip's end loads zeros, and no bytes
            token = look_up(others + first, count, start + i, BLOCK, STEP) * BLOCK
            token += _place(first, start + i, BLOCK, STEP)[1]
            tokens += (tl.where(start + i < steps, token, other_length),)  # type: ignore[assignment]
            sums += (tl.zeros((OWN, STEP), tl.float32),)  # type: ignore[assignment]
        for column in range(0, SIZE, DEPTH):
            mine, added = load(a, head, row, column), ()
            for i in tl.static_range(GROUP):
                theirs = load(b, head, tokens[i], column)
                added += (tl.dot(mine, tl.trans(theirs), sums[i]),)  # type: ignore[assignment]
            sums = added
        for i in tl.static_range(GROUP):
            if start + i < steps:
                values = _without_padding(sums[i] * scale, row, tokens[i], length, other_length, RAGGED)
                number, within = _place(first, start + i, BLOCK, STEP)
                store(scores, values, (pair // layouts, number), row % BLOCK, within)


@kernel
def block_sparse_spmm(starts, others, places, layouts, length, other_length, heads, scores, x, out, scale,
                      PARTS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr,
                      OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """Along columns, the scores are transposed."""
    pair, row, first, count = find_line(tl.program_id(0) // PARTS, starts, layouts, length, BLOCK, OWN)
    head, column = (pair // heads, pair % heads), tl.program_id(0) % PARTS * DEPTH
    sums, block = tl.zeros((OWN, DEPTH), tl.float32), look_up(others + first, count, 0, BLOCK, STEP)
    if places is not None:
        place = look_up(places + first, count, 0, BLOCK, STEP)
    for step in range(count * (BLOCK // STEP)):
        token, block = take_step(others + first, count, step, block, BLOCK, STEP)
        number, within = _place(first, step, BLOCK, STEP)
        if places is None:
            weights = load(scores, (pair // layouts, number), row % BLOCK, within)
        else:
            weights = tl.trans(load(scores, (pair // layouts, place), within, row % BLOCK))
            place = look_up(places + first, count, step + 1, BLOCK, STEP)
        weights = _without_padding(weights, row, token, length, other_length, RAGGED).to(weights.dtype)
        sums = tl.dot(weights, load(x, head, token, column), sums)
    store(out, sums * scale, head, row, column)


def _by_user(scores: torch.Tensor, lines: Lines) -> torch.Tensor:
    """[users of the layout, its kept blocks, block, block]"""
    return scores.view(-1, len(lines.others), lines.block, lines.block)


def sddmm(rows: Lines, a: torch.Tensor, b: torch.Tensor, scale: float, scores: torch.Tensor) -> None:
    batch, heads, _, size = a.shape
    tile = sddmm_tile(rows.block, size, a.device)
    operands = tiled(aligned(a), tile.own, tile.depth), tiled(aligned(b), tile.step, tile.depth)
    results = tiled if tile.step <= 64 else pointer  # the copy engine writes wider tiles more slowly
    arguments = heads, *operands, results(_by_user(scores, rows), tile.own, tile.step), scale
    if size <= tile.depth:
        launch(block_sparse_sddmm, rows, tile, batch * heads, *arguments)
    else:
        launch(block_sparse_sddmm_deep, rows, tile, batch * heads, *arguments, size, tile.depth, tile.group)


def spmm(lines: Lines, scores: torch.Tensor, x: torch.Tensor, scale: float, out: torch.Tensor) -> None:
    batch, heads, _, size = x.shape
    tile = spmm_tile(lines.block, size, x.device)
    own, step, depth, parts = tile.own, tile.step, tile.depth, ceil_div(size, tile.depth)
    scores = aligned(_by_user(scores.contiguous(), lines))
    weights = tiled(scores, own, step) if lines.places is None else tiled(scores, step, own)
    arguments = heads, weights, tiled(aligned(x), step, depth), tiled(out, own, depth), scale, parts, depth
    launch(block_sparse_spmm, lines, tile, batch * heads, *arguments, parts=parts)
