"""Flash attention on a grid of H x W tokens, with terms in each score for the key's row and column.

    qkv [batch, tokens, 3, HEADS, C]      out [batch, tokens, HEADS, C]
    terms [batch, tokens, HEADS, 2, P], from `position_terms`: of each query, for each row and each column

The tensor cores add the terms, as a product with each key's row and column in one-hot form. Where a block of
keys is just one row of the grid, which is ROWWISE, the columns' terms start the sum instead, and in a program
of queries the row's shifts the softmax. The backward pass has one kernel for the queries and one for the
keys, so that nothing is added atomically and results repeat.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparse_compile.kernels import cards, position_terms
from sparse_compile.kernels.position_terms import Grid, load_rows, store_rows

_LOG2_E = 1.4426950408889634


class Blocks(NamedTuple):
    own: int  # the tokens of a program
    step: int  # those that it meets at a time
    warps: int
    stages: int
    registers: int | None = None  # a limit, that lets another program share the multiprocessor


class Blocking(NamedTuple):
    forward: Blocks
    queries: Blocks
    keys: Blocks


def blocking_for(grid: Grid, device: torch.device) -> Blocking:
    """Hopper's are chosen for SAM's shapes. The others fit any card's shared memory."""
    if grid.D > 64 or not cards.is_hopper(device):
        return Blocking(Blocks(64, 64, 4, 2), Blocks(64, 64, 4, 1), Blocks(64, 32, 4, 2))
    if grid.H * grid.W > 512:
        return Blocking(Blocks(64, 64, 4, 3, 168), Blocks(64, 64, 4, 3), Blocks(64, 64, 4, 3, 168))
    return Blocking(Blocks(64, 64, 4, 2), Blocks(64, 64, 4, 2), Blocks(64, 64, 4, 2, 168))


@triton.jit
def _place(OWN: tl.constexpr, S: tl.constexpr, HEADS: tl.constexpr):
    """This program's first token among all the batch's, its head, and its own first token."""
    blocks: tl.constexpr = (S + OWN - 1) // OWN
    pair = tl.program_id(0) // blocks
    return (pair // HEADS).to(tl.int64) * S, pair % HEADS, tl.program_id(0) % blocks * OWN


@triton.jit
def grid_one_hot(hot, W: tl.constexpr, P: tl.constexpr):
    keys, places = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 2 * P)[None, :]
    is_hot = places == tl.where(places < P, keys // W, P + keys % W)
    tl.store(hot + keys * 2 * P + places, is_hot.to(tl.float32))


@triton.jit
def _query_terms(terms, rows, S: tl.constexpr, HEADS: tl.constexpr, P: tl.constexpr, ROWWISE: tl.constexpr):
    if ROWWISE:
        held = load_rows(terms + P, rows, HEADS * 2 * P, S, P, P).to(tl.float32)
    else:
        held = load_rows(terms, rows, HEADS * 2 * P, S, 2 * P, 2 * P)
    return held


@triton.jit
def _scores(q, held, k, terms, hot, rows, start, S: tl.constexpr, HEADS: tl.constexpr, P: tl.constexpr,
            ROWWISE: tl.constexpr, IS_LAST: tl.constexpr):  # fmt: skip
    """Before the scale: a block of them, what each query adds to all, and the keys in one-hot form."""
    keys = start + tl.arange(0, k.shape[0])
    if ROWWISE:
        shift = tl.load(terms + rows * (HEADS * 2 * P) + start // P, rows < S, 0).to(tl.float32)
        scores, places = tl.dot(q, tl.trans(k), held), k
    else:
        shift, places = tl.zeros(rows.shape, tl.float32), load_rows(hot, keys, 2 * P, None, 2 * P, 2 * P)
        scores = tl.dot(q, tl.trans(k), tl.dot(held, tl.trans(places)))
    if IS_LAST:
        scores = tl.where(keys[None, :] < S, scores, -float("inf"))
    return scores, shift, places


@triton.jit
def _keys_and_values(qkv, start, COUNT: tl.constexpr, S: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr,
                     D: tl.constexpr):  # fmt: skip
    keys = start + tl.arange(0, COUNT)
    k = load_rows(qkv + HEADS * C, keys, 3 * HEADS * C, S, C, D)
    return k, load_rows(qkv + 2 * HEADS * C, keys, 3 * HEADS * C, S, C, D)


@triton.jit
def _mix(mixed, top, total, scores, shift, v, factor):
    """One step of the softmax, in base 2. `top` is the largest exponent so far."""
    new_top = tl.maximum(top, (tl.max(scores, 1) + shift) * factor)
    weights = tl.exp2(scores * factor - (new_top - shift * factor)[:, None])
    fade = tl.exp2(top - new_top)
    return tl.dot(weights.to(v.dtype), v, mixed * fade[:, None]), new_top, total * fade + tl.sum(weights, 1)


@triton.jit
def grid_attention_forward(qkv, terms, hot, out, logs, factor, H: tl.constexpr, W: tl.constexpr,
                           HEADS: tl.constexpr, C: tl.constexpr, D: tl.constexpr, P: tl.constexpr,
                           ROWWISE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
                           LAST: tl.constexpr):  # fmt: skip
    S: tl.constexpr = H * W
    WHOLE: tl.constexpr = S // STEP * STEP
    first, head, own = _place(OWN, S, HEADS)
    rows = own + tl.arange(0, OWN)
    qkv += (first * 3 * HEADS + head) * C
    terms += (first * HEADS + head) * 2 * P
    q, held = load_rows(qkv, rows, 3 * HEADS * C, S, C, D), _query_terms(terms, rows, S, HEADS, P, ROWWISE)

    mixed, total = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN,), tl.float32)
    top = total - float("inf")
    for start in range(0, WHOLE, STEP):
        k, v = _keys_and_values(qkv, start, STEP, None, HEADS, C, D)
        scores, shift, _ = _scores(q, held, k, terms, hot, rows, start, S, HEADS, P, ROWWISE, False)
        mixed, top, total = _mix(mixed, top, total, scores, shift, v, factor)
    if LAST:
        k, v = _keys_and_values(qkv, WHOLE, LAST, S, HEADS, C, D)
        scores, shift, _ = _scores(q, held, k, terms, hot, rows, WHOLE, S, HEADS, P, ROWWISE, True)
        mixed, top, total = _mix(mixed, top, total, scores, shift, v, factor)

    store_rows(out + (first * HEADS + head) * C, rows, HEADS * C, S, C, mixed * (1 / total)[:, None])
    tl.store(logs + first * HEADS + head * S + rows, top + tl.log2(total), rows < S)


@triton.jit
def _to_queries(
    d_q, d_held, scores, shift, places, k, v, d_out, log, expected, factor, ROWWISE: tl.constexpr
):
    weights = tl.exp2(scores * factor - (log - shift * factor)[:, None])
    d_scores = weights * (tl.dot(d_out, tl.trans(v)) - expected[:, None])
    narrow = d_scores.to(k.dtype)
    if ROWWISE:
        d_held += d_scores
    else:
        d_held = tl.dot(narrow, places, d_held)
    return tl.dot(narrow, k, d_q), d_held, tl.sum(d_scores, 1)


@triton.jit
def grid_attention_queries(qkv, terms, hot, out, logs, d_outs, d_qkv, d_terms, expectations, factor, scale,
                           H: tl.constexpr, W: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr,
                           D: tl.constexpr, P: tl.constexpr, ROWWISE: tl.constexpr, OWN: tl.constexpr,
                           STEP: tl.constexpr, LAST: tl.constexpr):  # fmt: skip
    """Also leaves each query's expected gradient of a weight, for the keys' kernel."""
    S: tl.constexpr = H * W
    WHOLE: tl.constexpr = S // STEP * STEP
    first, head, own = _place(OWN, S, HEADS)
    rows, pair = own + tl.arange(0, OWN), first * HEADS + head
    qkv += (first * 3 * HEADS + head) * C
    terms += pair * 2 * P
    d_terms += pair * 2 * P
    q, held = load_rows(qkv, rows, 3 * HEADS * C, S, C, D), _query_terms(terms, rows, S, HEADS, P, ROWWISE)
    d_out = load_rows(d_outs + pair * C, rows, HEADS * C, S, C, D)
    expected = tl.sum(load_rows(out + pair * C, rows, HEADS * C, S, C, D).to(tl.float32) * d_out, 1)
    tl.store(expectations + first * HEADS + head * S + rows, expected, rows < S)
    log = tl.load(logs + first * HEADS + head * S + rows, rows < S, 0)

    d_q, d_held = tl.zeros((OWN, D), tl.float32), tl.zeros(held.shape, tl.float32)
    for start in range(0, WHOLE, STEP):
        k, v = _keys_and_values(qkv, start, STEP, None, HEADS, C, D)
        scores, shift, places = _scores(q, held, k, terms, hot, rows, start, S, HEADS, P, ROWWISE, False)
        d_q, d_held, d_shift = _to_queries(
            d_q, d_held, scores, shift, places, k, v, d_out, log, expected, factor, ROWWISE
        )
        if ROWWISE:
            tl.store(d_terms + rows * (HEADS * 2 * P) + start // P, d_shift, rows < S)
    if LAST:
        k, v = _keys_and_values(qkv, WHOLE, LAST, S, HEADS, C, D)
        scores, shift, places = _scores(q, held, k, terms, hot, rows, WHOLE, S, HEADS, P, ROWWISE, True)
        d_q, d_held, _ = _to_queries(
            d_q, d_held, scores, shift, places, k, v, d_out, log, expected, factor, ROWWISE
        )

    store_rows(d_qkv + (first * 3 * HEADS + head) * C, rows, 3 * HEADS * C, S, C, d_q * scale)
    store_rows(d_terms + ROWWISE * P, rows, HEADS * 2 * P, S, d_held.shape[1], d_held)


@triton.jit
def _to_keys(d_k, d_v, k, v, hot_rows, hot_columns, qkv, row_terms, column_terms, d_outs, logs, expectations,
             factor, start, COUNT: tl.constexpr, S: tl.constexpr, HEADS: tl.constexpr,
             C: tl.constexpr, ROWWISE: tl.constexpr):  # fmt: skip
    """Everything is transposed here: keys by queries. S is None where these queries all exist."""
    D: tl.constexpr = k.shape[1]
    P: tl.constexpr = hot_columns.shape[1]
    ROWS: tl.constexpr = hot_rows.shape[1]
    rows = start + tl.arange(0, COUNT)
    q, d_out = load_rows(qkv, rows, 3 * HEADS * C, S, C, D), load_rows(d_outs, rows, HEADS * C, S, C, D)
    inside = tl.full((COUNT,), True, tl.int1) if S is None else rows < S
    log, expected = tl.load(logs + rows, inside, 0), tl.load(expectations + rows, inside, 0)
    by_column = tl.trans(load_rows(column_terms, rows, HEADS * 2 * P, S, P, P))
    scores = by_column.to(tl.float32) if ROWWISE else tl.dot(hot_columns, by_column)
    scores = tl.dot(hot_rows, tl.trans(load_rows(row_terms, rows, HEADS * 2 * P, S, ROWS, ROWS)), scores)
    weights = tl.exp2(tl.dot(k, tl.trans(q), scores) * factor - log[None, :])
    d_v = tl.dot(weights.to(k.dtype), d_out, d_v)
    d_scores = weights * (tl.dot(v, tl.trans(d_out)) - expected[None, :])
    return tl.dot(d_scores.to(k.dtype), q, d_k), d_v


@triton.jit
def grid_attention_keys(qkv, terms, logs, d_outs, d_qkv, expectations, factor, scale, H: tl.constexpr,
                        W: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
                        P: tl.constexpr, ROWWISE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
                        LAST: tl.constexpr):  # fmt: skip
    S: tl.constexpr = H * W
    WHOLE: tl.constexpr = S // STEP * STEP
    ROWS: tl.constexpr = 16 if ROWWISE else P  # of the grid, among which these keys lie
    first, head, own = _place(OWN, S, HEADS)
    keys, pair, top_row = own + tl.arange(0, OWN), first * HEADS + head, own // W // ROWS * ROWS
    qkv += (first * 3 * HEADS + head) * C
    d_qkv += (first * 3 * HEADS + head) * C
    d_outs += pair * C
    logs += first * HEADS + head * S
    expectations += first * HEADS + head * S
    row_terms, column_terms = terms + pair * 2 * P + top_row, terms + pair * 2 * P + P
    k, v = _keys_and_values(qkv, own, OWN, S, HEADS, C, D)
    hot_rows = tl.where((keys // W - top_row)[:, None] == tl.arange(0, ROWS)[None, :], 1.0, 0.0).to(k.dtype)
    hot_columns = tl.where((keys % W)[:, None] == tl.arange(0, P)[None, :], 1.0, 0.0).to(k.dtype)

    d_k, d_v = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for start in range(0, WHOLE, STEP):
        d_k, d_v = _to_keys(d_k, d_v, k, v, hot_rows, hot_columns, qkv, row_terms, column_terms, d_outs, logs,
                            expectations, factor, start, STEP, None, HEADS, C, ROWWISE)  # fmt: skip
    if LAST:
        d_k, d_v = _to_keys(d_k, d_v, k, v, hot_rows, hot_columns, qkv, row_terms, column_terms, d_outs, logs,
                            expectations, factor, WHOLE, LAST, S, HEADS, C, ROWWISE)  # fmt: skip
    store_rows(d_qkv + HEADS * C, keys, 3 * HEADS * C, S, C, d_k * scale)
    store_rows(d_qkv + 2 * HEADS * C, keys, 3 * HEADS * C, S, C, d_v)


def _launch(kernel: Any, grid: Grid, blocks: Blocks, qkv: torch.Tensor, *arguments: object) -> None:
    batch, tokens = qkv.shape[:2]
    rest = tokens % blocks.step
    kernel[(batch * grid.HEADS * triton.cdiv(tokens, blocks.own),)](
        qkv,
        *arguments,
        **grid._asdict(),
        ROWWISE=int(grid.W == 64),
        OWN=blocks.own,
        STEP=blocks.step,
        LAST=rest and max(16, triton.next_power_of_2(rest)),  # 14 x 14 tokens are three steps and a short one
        num_warps=blocks.warps,
        num_stages=blocks.stages,
        maxnreg=blocks.registers,
    )


def _one_hot(grid: Grid, like: torch.Tensor) -> torch.Tensor:
    blocks = triton.cdiv(grid.H * grid.W, 64)
    hot = like.new_empty((64 * blocks, 2 * grid.P))
    grid_one_hot[(blocks,)](hot, grid.W, grid.P)
    return hot


def forward(
    qkv: torch.Tensor,
    tables: tuple[torch.Tensor, torch.Tensor],
    scale: float,
    results: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
) -> None:
    """Fills the output, the terms, and the logarithm of each softmax's sum. All are contiguous."""
    grid, (out, terms, logs) = Grid.of(qkv, tables), results
    position_terms.forward(grid, qkv, tables, 1 / scale, terms)
    arguments = qkv, terms, _one_hot(grid, qkv), out, logs, scale * _LOG2_E
    _launch(grid_attention_forward, grid, blocking_for(grid, qkv.device).forward, *arguments)


def backward(
    qkv: torch.Tensor,
    tables: tuple[torch.Tensor, torch.Tensor],
    scale: float,
    results: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    d_out: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """The gradients of qkv and of the tables."""
    grid, (out, terms, logs) = Grid.of(qkv, tables), results
    d_qkv, d_terms, expectations = map(torch.empty_like, (qkv, terms, logs))
    blocking, last = blocking_for(grid, qkv.device), (expectations, scale * _LOG2_E, scale)
    arguments = qkv, terms, _one_hot(grid, qkv), out, logs, d_out, d_qkv, d_terms, *last
    _launch(grid_attention_queries, grid, blocking.queries, *arguments)
    _launch(grid_attention_keys, grid, blocking.keys, qkv, terms, logs, d_out, d_qkv, *last)
    return d_qkv, *position_terms.backward(grid, qkv, tables, d_terms, d_qkv)
