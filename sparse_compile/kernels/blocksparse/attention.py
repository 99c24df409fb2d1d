"""Flash attention over the kept blocks, for heads of up to 128, and on Hopper 256.

`logs` [batch, heads, queries] has the base-2 logarithm of each softmax's sum, or infinity where it is empty.
The backward pass has one kernel along rows and one along columns, so that results repeat.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from sparse_compile.kernels import cards
from sparse_compile.kernels.blocksparse.lines import (
    Lines,
    Tile,
    find_line,
    hide,
    kernel,
    launch,
    look_up,
    padded,
    take_shared_step,
)
from sparse_compile.kernels.blocksparse.operands import aligned, load, store, tiled


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile


_SMALL_FORWARD, _SMALL_KEYS = Tile(64, 64, 4, 2, registers=96), Tile(64, 32, 4, 3, registers=128)
# By the largest head and block that each is for. A block of 256 has the tiles of 128.
_HOPPER = {
    (64, 32): Tiles(Tile(32, 32, 1, 2), Tile(32, 32, 1, 2), Tile(32, 32, 2, 2)),
    (64, 64): Tiles(_SMALL_FORWARD, Tile(64, 64, 4, 2), _SMALL_KEYS),
    (64, 128): Tiles(_SMALL_FORWARD, Tile(128, 64, 8, 3), _SMALL_KEYS),
    (128, 32): Tiles(Tile(32, 32, 1, 2), Tile(32, 32, 2, 2), Tile(32, 32, 2, 2)),
    (128, 64): Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    (128, 128): Tiles(Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 2)),
    (256, 32): Tiles(Tile(32, 32, 2, 2), Tile(32, 32, 2, 2), Tile(32, 32, 4, 2)),
    (256, 64): Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 64, 8, 2)),
    (256, 128): Tiles(Tile(128, 64, 8, 2), Tile(64, 64, 4, 2), Tile(64, 64, 8, 2)),
}
# For pairs of lines of 32, by the largest head. Only a tile of 64 tokens gets Hopper's quickest products.
_PAIRED = {
    64: Tiles(Tile(64, 32, 4, 4), Tile(64, 32, 4, 3), _SMALL_KEYS),
    128: Tiles(Tile(64, 32, 4, 2), Tile(64, 32, 4, 3), Tile(64, 32, 4, 3)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 8, 2)),
}


def tiles_for(block: int, size: int, device: torch.device, paired: bool = False) -> Tiles:
    if paired:
        return _PAIRED[max(padded(size), 64)]
    if cards.is_hopper(device):
        return _HOPPER[max(padded(size), 64), min(block, 128)]
    warps = 2 if block == 32 else 4
    return Tiles(*(Tile(64, step, warps, 2).within(block) for step in (64, 32, 32)))  # these fit any card


@kernel
def block_sparse_attention(starts, others, places, layouts, length, other_length, heads, q, out, k, v, logs,
                           factor, CAUSAL: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr,
                           OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    head, own = (pair // heads, pair % heads), row + tl.arange(0, OWN)
    queries = load(q, head, row)

    # The largest exponent starts finite, so that a step with all its keys hidden adds zeros.
    mixed, total = tl.zeros(queries.shape, tl.float32), tl.zeros((OWN,), tl.float32)
    top = tl.full((OWN,), -3e38, tl.float32)
    block = look_up(others + first, count, 0, BLOCK, STEP)
    for step in range(count * (BLOCK // STEP)):
        token, keeps, block = take_shared_step(others + first, count, step, block, BLOCK, OWN, STEP)
        keys, values, tokens = load(k, head, token), load(v, head, token), token + tl.arange(0, STEP)
        scores = tl.dot(queries, tl.trans(keys))
        scores = hide(scores, own[:, None], tokens[None, :], other_length, RAGGED, CAUSAL)
        new_top = tl.where(keeps, tl.maximum(top, tl.max(scores, 1) * factor), top)
        shift = tl.where(keeps, new_top, float("inf"))
        weights, fade = tl.exp2(scores * factor - shift[:, None]), tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])
        total, top = total * fade + tl.sum(weights, 1), new_top

    is_empty = total == 0
    total = tl.where(is_empty, 1, total)
    store(out, mixed * (1 / total)[:, None], head, row)
    log = tl.where(is_empty, float("inf"), top + tl.log2(total))
    tl.store(logs + pair.to(tl.int64) * length + own, log, own < length)


@kernel
def block_sparse_attention_queries(starts, others, places, layouts, length, other_length, heads, q, out,
                                   d_out, d_q, k, v, logs, expectations, factor, scale, CAUSAL: tl.constexpr,
                                   BLOCK: tl.constexpr, RAGGED: tl.constexpr, OWN: tl.constexpr,
                                   STEP: tl.constexpr):  # fmt: skip
    """Also leaves each query's expected gradient of a weight, for the keys' kernel."""
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    head, own = (pair // heads, pair % heads), row + tl.arange(0, OWN)
    queries, changes = load(q, head, row), load(d_out, head, row)
    expected = tl.sum(load(out, head, row).to(tl.float32) * changes, 1)
    tl.store(expectations + pair.to(tl.int64) * length + own, expected, own < length)
    log = tl.load(logs + pair.to(tl.int64) * length + own, own < length, 0)

    sums = tl.zeros(queries.shape, tl.float32)
    block = look_up(others + first, count, 0, BLOCK, STEP)
    for step in range(count * (BLOCK // STEP)):
        token, keeps, block = take_shared_step(others + first, count, step, block, BLOCK, OWN, STEP)
        keys, values, tokens = load(k, head, token), load(v, head, token), token + tl.arange(0, STEP)
        scores, d_weights = tl.dot(queries, tl.trans(keys)), tl.dot(changes, tl.trans(values))
        scores = hide(scores, own[:, None], tokens[None, :], other_length, RAGGED, CAUSAL)
        shift = tl.where(keeps, log, float("inf"))
        d_scores = tl.exp2(scores * factor - shift[:, None]) * (d_weights - expected[:, None])
        sums = tl.dot(d_scores.to(keys.dtype), keys, sums)
    store(d_q, sums * scale, head, row)


@kernel
def block_sparse_attention_keys(starts, others, places, layouts, length, other_length, heads, k, v, d_k, d_v,
                                q, d_out, logs, expectations, factor, scale, CAUSAL: tl.constexpr,
                                BLOCK: tl.constexpr, RAGGED: tl.constexpr, OWN: tl.constexpr,
                                STEP: tl.constexpr):  # fmt: skip
    """Everything is transposed here: keys by queries."""
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    head, own = (pair // heads, pair % heads), row + tl.arange(0, OWN)
    keys, values = load(k, head, row), load(v, head, row)
    if not RAGGED:  # then these lie on 16 bytes, and are loaded four at a time
        other_length = other_length // BLOCK * BLOCK
    logs += pair.to(tl.int64) * other_length
    expectations += pair.to(tl.int64) * other_length

    key_sums, value_sums = tl.zeros(keys.shape, tl.float32), tl.zeros(keys.shape, tl.float32)
    block = look_up(others + first, count, 0, BLOCK, STEP)
    for step in range(count * (BLOCK // STEP)):
        token, keeps, block = take_shared_step(others + first, count, step, block, BLOCK, OWN, STEP)
        queries, changes, tokens = load(q, head, token), load(d_out, head, token), token + tl.arange(0, STEP)
        inside = tokens < other_length if RAGGED else tl.full((STEP,), True, tl.int1)
        log, expected = tl.load(logs + tokens, inside, 0), tl.load(expectations + tokens, inside, 0)
        scores, d_weights = tl.dot(keys, tl.trans(queries)), tl.dot(values, tl.trans(changes))
        scores = hide(scores, tokens[None, :], own[:, None], length, False, CAUSAL)
        weights = tl.where(keeps[:, None], tl.exp2(scores * factor - log[None, :]), 0)
        value_sums = tl.dot(weights.to(keys.dtype), changes, value_sums)
        key_sums = tl.dot((weights * (d_weights - expected[None, :])).to(keys.dtype), queries, key_sums)
    store(d_k, key_sums * scale, head, row)
    store(d_v, value_sums, head, row)


Tensors = tuple[torch.Tensor, ...]


def _run(function: object, lines: Lines, tile: Tile, own: Tensors, others: Tensors, *more: object) -> None:
    """A program has one tile of each tensor in `own`, and steps through the `others`."""
    batch, heads, _, size = own[0].shape
    width = padded(size)
    operands = [tiled(x, tile.own, width) for x in own] + [tiled(x, tile.step, width) for x in others]
    launch(function, lines, tile, batch * heads, heads, *operands, *more)


def forward(rows: Lines, qkv: Tensors, scale: float, causal: bool, results: Tensors) -> None:
    """Fills the output and the logs, which are contiguous."""
    (q, k, v), (out, logs) = map(aligned, qkv), results
    tile = tiles_for(rows.block, q.shape[3], q.device, rows.paired).forward
    _run(block_sparse_attention, rows, tile, (q, out), (k, v), logs, scale / math.log(2), causal)


def backward(
    rows: Lines, columns: Lines, qkv: Tensors, scale: float, causal: bool, saved: Tensors, gradients: Tensors
) -> None:
    """`saved` is the output, the logs and the output's gradient. Fills the contiguous gradients."""
    (out, logs, d_out), (d_q, d_k, d_v) = saved, gradients
    (q, k, v, out, d_out), logs = map(aligned, (*qkv, out, d_out)), logs.contiguous()
    tiles = tiles_for(rows.block, q.shape[3], q.device, rows.paired)
    shared = logs, torch.empty_like(logs), scale / math.log(2), scale, causal
    _run(block_sparse_attention_queries, rows, tiles.queries, (q, out, d_out, d_q), (k, v), *shared)
    _run(block_sparse_attention_keys, columns, tiles.keys, (k, v, d_k, d_v), (q, d_out), *shared)
