"""SDDMM and SpMM. Scores are [batch, kept, BLOCK, BLOCK], contiguous, in the order of the layout's rows."""

import torch
import triton
import triton.language as tl

from sparse_compile.kernels import cards
from sparse_compile.kernels.blocksparse.lines import (
    Lines,
    Tile,
    find_line,
    find_step,
    kernel,
    launch,
    padded,
    scores_at,
    tokens_at,
)
from sparse_compile.kernels.blocksparse.operands import aligned, gather, load, pointer, store, tiled


def sddmm_tile(block: int, size: int, device: torch.device) -> Tile:
    """Where its depth holds a whole head, the queries are loaded once."""
    if not cards.is_hopper(device):  # fits any card's shared memory
        return Tile(64, 64, 4, 3, padded(size) if size <= 128 else 64).within(block)
    if size > 256:
        return Tile(min(block, 128), 128, 8 if block > 64 else 4, 4 if block == 64 else 3, 64)
    return Tile(64, 64, 2 if block == 32 else 4, 5 if size <= 64 else 3, padded(size)).within(block)


def spmm_tile(block: int, size: int, device: torch.device) -> Tile:
    if not cards.is_hopper(device):
        return Tile(64, 64, 4, 3, min(padded(size), 128)).within(block)
    if size <= 128:
        return Tile(64, 64, 2 if block == 32 else 4, 5, padded(size)).within(block)
    return Tile(128, 64, 8, 7, 256) if block > 64 else Tile(block, 32, 4, 7 if block == 64 else 5, 256)


@triton.jit
def _without_padding(scores, queries, keys, length, other_length, RAGGED: tl.constexpr):
    if RAGGED:  # zero times NaN is no zero
        scores = tl.where((queries[:, None] < length) & (keys[None, :] < other_length), scores, 0)
    return scores


@kernel
def block_sparse_sddmm(starts, others, places, layouts, length, other_length, heads, a, b, scores, scale,
                       BLOCK: tl.constexpr, RAGGED: tl.constexpr, OWN: tl.constexpr,
                       STEP: tl.constexpr):  # fmt: skip
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    head, own = (pair // heads, pair % heads), row + tl.arange(0, OWN)
    mine = load(a, head, row)
    for step in range(count * (BLOCK // STEP)):
        number, within, token = find_step(others, first, step, BLOCK, STEP)
        values = tl.dot(mine, tl.trans(load(b, head, token))) * scale
        values = _without_padding(values, own, token + tl.arange(0, STEP), length, other_length, RAGGED)
        store(scores, values, (pair // layouts, number), row % BLOCK, within)


@kernel
def block_sparse_sddmm_deep(starts, others, places, layouts, length, other_length, heads, a, b, scores, scale,
                            kept, DEPTH: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr,
                            OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """The queries are loaded anew for each step, which therefore has several blocks where those are small."""
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    head, own = (pair // heads, pair % heads), row + tl.arange(0, OWN)
    scores += ((pair // layouts).to(tl.int64) * kept + first) * (BLOCK * BLOCK)
    for step in range(tl.cdiv(count * BLOCK, STEP)):
        tokens = tokens_at(others + first, count, step, other_length, BLOCK, STEP)
        sums = tl.zeros((OWN, STEP), tl.float32)
        for column in range(0, b.width, DEPTH):
            sums = tl.dot(load(a, head, row, column), tl.trans(gather(b, head, tokens, column)), sums)
        offsets, inside = scores_at(own, count, step, BLOCK, STEP)
        values = _without_padding(sums * scale, own, tokens, length, other_length, RAGGED)
        tl.store(scores + offsets, values, inside)


@kernel
def block_sparse_spmm(starts, others, places, layouts, length, other_length, heads, scores, x, out, scale,
                      PARTS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr,
                      OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """Along columns, the scores are transposed."""
    pair, row, first, count = find_line(tl.program_id(0) // PARTS, starts, layouts, length, BLOCK, OWN)
    head, column = (pair // heads, pair % heads), tl.program_id(0) % PARTS * DEPTH
    sums = tl.zeros((OWN, DEPTH), tl.float32)
    for step in range(count * (BLOCK // STEP)):
        number, within, token = find_step(others, first, step, BLOCK, STEP)
        if places is None:
            weights = load(scores, (pair // layouts, number), row % BLOCK, within)
        else:
            weights = tl.trans(load(scores, (pair // layouts, tl.load(places + number)), within, row % BLOCK))
        if RAGGED:  # whatever the padding holds
            weights = tl.where(token + tl.arange(0, STEP)[None, :] < other_length, weights, 0).to(
                weights.dtype
            )
        sums = tl.dot(weights, load(x, head, token, column), sums)
    store(out, sums * scale, head, row, column)


def _by_user(scores: torch.Tensor, lines: Lines) -> torch.Tensor:
    """[users of the layout, its kept blocks, block, block]"""
    return scores.view(-1, len(lines.others), lines.block, lines.block)


def sddmm(rows: Lines, a: torch.Tensor, b: torch.Tensor, scale: float, scores: torch.Tensor) -> None:
    batch, heads, _, size = a.shape
    own, step, *_, depth = tile = sddmm_tile(rows.block, size, a.device)
    a, b = aligned(a), aligned(b)
    if size <= depth:
        operands = tiled(a, own, depth), tiled(b, step, depth), tiled(_by_user(scores, rows), own, step)
        launch(block_sparse_sddmm, rows, tile, batch * heads, heads, *operands, scale)
    else:
        arguments = pointer(a, own, depth), pointer(b, step, depth), scores, scale, len(rows.others), depth
        launch(block_sparse_sddmm_deep, rows, tile, batch * heads, heads, *arguments)


def spmm(lines: Lines, scores: torch.Tensor, x: torch.Tensor, scale: float, out: torch.Tensor) -> None:
    batch, heads, _, size = x.shape
    own, step, *_, depth = tile = spmm_tile(lines.block, size, x.device)
    scores, parts = aligned(_by_user(scores.contiguous(), lines)), triton.cdiv(size, depth)
    weights = tiled(scores, own, step) if lines.places is None else tiled(scores, step, own)
    arguments = heads, weights, tiled(aligned(x), step, depth), tiled(out, own, depth), scale, parts, depth
    launch(block_sparse_spmm, lines, tile, batch * heads, *arguments, parts=parts)
