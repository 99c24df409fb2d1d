"""Flash attention over the kept blocks, for heads of up to 128.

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
    load_tokens,
    padded,
    store_tokens,
    strided,
    tokens_at,
)


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile


def tiles_for(block: int, size: int, device: torch.device) -> Tiles:
    warps = 2 if block == 32 else 4
    if not cards.is_hopper(device):  # fits any card's shared memory
        return Tiles(Tile(64, 64, warps, 2), Tile(64, 32, warps, 2), Tile(64, 32, warps, 2))
    return Tiles(Tile(64, 64, warps, 3), Tile(64, 64, warps, 3), Tile(64, 64 if size <= 64 else 32, warps, 3))


@kernel
def block_sparse_attention(starts, others, places, layouts, length, other_length, heads, q, k, v, out, logs,
                           factor, SIZE: tl.constexpr, DEPTH: tl.constexpr, CAUSAL: tl.constexpr,
                           BLOCK: tl.constexpr, RAGGED: tl.constexpr, OWN: tl.constexpr,
                           STEP: tl.constexpr):  # fmt: skip
    CUT: tl.constexpr = RAGGED or STEP > BLOCK
    pair, own, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    queries = load_tokens(q, pair, heads, own, length, RAGGED, SIZE, DEPTH)

    # The largest exponent starts finite, so that a step with all its keys hidden adds zeros.
    mixed, total = tl.zeros((OWN, DEPTH), tl.float32), tl.zeros((OWN,), tl.float32)
    top = tl.full((OWN,), -3e38, tl.float32)
    for step in range(tl.cdiv(count * BLOCK, STEP)):
        tokens = tokens_at(others + first, count, step, other_length, BLOCK, STEP)
        keys = load_tokens(k, pair, heads, tokens, other_length, CUT, SIZE, DEPTH)
        values = load_tokens(v, pair, heads, tokens, other_length, CUT, SIZE, DEPTH)
        scores = hide(
            tl.dot(queries, tl.trans(keys)), own[:, None], tokens[None, :], other_length, CUT, CAUSAL
        )
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights, fade = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])
        total, top = total * fade + tl.sum(weights, 1), new_top

    is_empty = total == 0
    total = tl.where(is_empty, 1, total)
    store_tokens(out, pair, own, length, mixed * (1 / total)[:, None], SIZE, DEPTH)
    tl.store(logs + pair * length + own, tl.where(is_empty, float("inf"), top + tl.log2(total)), own < length)


@kernel
def block_sparse_attention_queries(starts, others, places, layouts, length, other_length, heads, q, k, v,
                                   d_out, logs, expectations, factor, scale, out, d_q, SIZE: tl.constexpr,
                                   DEPTH: tl.constexpr, CAUSAL: tl.constexpr, BLOCK: tl.constexpr,
                                   RAGGED: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """Also leaves each query's expected gradient of a weight, for the keys' kernel."""
    CUT: tl.constexpr = RAGGED or STEP > BLOCK
    pair, own, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    queries = load_tokens(q, pair, heads, own, length, RAGGED, SIZE, DEPTH)
    changes = load_tokens(d_out, pair, heads, own, length, RAGGED, SIZE, DEPTH)
    expected = tl.sum(
        load_tokens(out, pair, heads, own, length, RAGGED, SIZE, DEPTH).to(tl.float32) * changes, 1
    )
    tl.store(expectations + pair * length + own, expected, own < length)
    log = tl.load(logs + pair * length + own, own < length, 0)

    sums = tl.zeros((OWN, DEPTH), tl.float32)
    for step in range(tl.cdiv(count * BLOCK, STEP)):
        tokens = tokens_at(others + first, count, step, other_length, BLOCK, STEP)
        keys = load_tokens(k, pair, heads, tokens, other_length, CUT, SIZE, DEPTH)
        values = load_tokens(v, pair, heads, tokens, other_length, CUT, SIZE, DEPTH)
        scores = hide(
            tl.dot(queries, tl.trans(keys)), own[:, None], tokens[None, :], other_length, CUT, CAUSAL
        )
        d_weights = tl.dot(changes, tl.trans(values))
        d_scores = tl.exp2(scores * factor - log[:, None]) * (d_weights - expected[:, None])
        sums = tl.dot(d_scores.to(keys.dtype), keys, sums)
    store_tokens(d_q, pair, own, length, sums * scale, SIZE, DEPTH)


@kernel
def block_sparse_attention_keys(starts, others, places, layouts, length, other_length, heads, q, k, v, d_out,
                                logs, expectations, factor, scale, d_k, d_v, SIZE: tl.constexpr,
                                DEPTH: tl.constexpr, CAUSAL: tl.constexpr, BLOCK: tl.constexpr,
                                RAGGED: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """Everything is transposed here: keys by queries."""
    CUT: tl.constexpr = RAGGED or STEP > BLOCK
    pair, own, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    keys = load_tokens(k, pair, heads, own, length, RAGGED, SIZE, DEPTH)
    values = load_tokens(v, pair, heads, own, length, RAGGED, SIZE, DEPTH)

    key_sums, value_sums = tl.zeros((OWN, DEPTH), tl.float32), tl.zeros((OWN, DEPTH), tl.float32)
    for step in range(tl.cdiv(count * BLOCK, STEP)):
        tokens = tokens_at(others + first, count, step, other_length, BLOCK, STEP)
        queries = load_tokens(q, pair, heads, tokens, other_length, CUT, SIZE, DEPTH)
        changes = load_tokens(d_out, pair, heads, tokens, other_length, CUT, SIZE, DEPTH)
        inside = tokens < other_length if CUT else tl.full((STEP,), True, tl.int1)
        log = tl.load(logs + pair * other_length + tokens, inside, 0)
        expected = tl.load(expectations + pair * other_length + tokens, inside, 0)
        scores = hide(tl.dot(keys, tl.trans(queries)), tokens[None, :], own[:, None], length, False, CAUSAL)
        weights = tl.exp2(scores * factor - log[None, :])
        value_sums = tl.dot(weights.to(keys.dtype), changes, value_sums)
        d_scores = weights * (tl.dot(values, tl.trans(changes)) - expected[None, :])
        key_sums = tl.dot(d_scores.to(keys.dtype), queries, key_sums)
    store_tokens(d_k, pair, own, length, key_sums * scale, SIZE, DEPTH)
    store_tokens(d_v, pair, own, length, value_sums, SIZE, DEPTH)


Tensors = tuple[torch.Tensor, ...]


def forward(rows: Lines, qkv: Tensors, scale: float, causal: bool, results: Tensors) -> None:
    """Fills the output and the logs, which are contiguous."""
    (batch, heads, _, size), device = qkv[0].shape, qkv[0].device
    arguments = heads, *map(strided, qkv), *results, scale / math.log(2)
    tile, constants = tiles_for(rows.block, size, device).forward, (size, padded(size), causal)
    launch(block_sparse_attention, rows, tile, batch * heads, *arguments, *constants)


def backward(
    rows: Lines, columns: Lines, qkv: Tensors, scale: float, causal: bool, saved: Tensors, gradients: Tensors
) -> None:
    """`saved` is the output, the logs and the output's gradient. Fills the contiguous gradients."""
    (batch, heads, _, size), (out, logs, d_out), (d_q, d_k, d_v) = qkv[0].shape, saved, gradients
    logs = logs.contiguous()
    shared = heads, *map(strided, (*qkv, d_out)), logs, torch.empty_like(logs), scale / math.log(2), scale
    tiles, constants, pairs = (
        tiles_for(rows.block, size, out.device),
        (size, padded(size), causal),
        batch * heads,
    )
    launch(block_sparse_attention_queries, rows, tiles.queries, pairs, *shared, strided(out), d_q, *constants)
    launch(block_sparse_attention_keys, columns, tiles.keys, pairs, *shared, d_k, d_v, *constants)
