"""The softmax over each query's kept scores, and its gradient. Each reads its strip twice, then from L2.

The result may take an operand's place: a program stores only what it has just loaded for the last time.
"""

import torch
import triton
import triton.language as tl

from sparse_compile.kernels.blocksparse.lines import Lines, Tile, find_line, hide, kernel, launch

_TILE = Tile(own=16, step=256, warps=4, stages=1)


@triton.jit
def _load(scores, own, others, count, step, other_length, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """Here a step may have several blocks. Past the strip's end, the keys are past the last token too."""
    along = step * STEP + tl.arange(0, STEP)[None, :]
    numbers, within = along // BLOCK, along % BLOCK
    offsets, inside = (
        numbers.to(tl.int64) * (BLOCK * BLOCK) + own[:, None] % BLOCK * BLOCK + within,
        numbers < count,
    )
    # With a sum here, Triton can take every key for a multiple of BLOCK, and then drops comparisons.
    keys = tl.load(others + numbers, inside, tl.cdiv(other_length, BLOCK)) * BLOCK | within
    return tl.load(scores + offsets, inside, 0).to(tl.float32), keys, offsets, inside


@kernel
def block_sparse_softmax(starts, others, places, layouts, length, other_length, kept, scores, weights,
                         CAUSAL: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr, OWN: tl.constexpr,
                         STEP: tl.constexpr):  # fmt: skip
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    own, steps = row + tl.arange(0, OWN), tl.cdiv(count * BLOCK, STEP)
    strip = ((pair // layouts).to(tl.int64) * kept + first) * (BLOCK * BLOCK)

    total, top = tl.zeros((OWN,), tl.float32), tl.full((OWN,), -3e38, tl.float32)
    for step in range(steps):
        values, keys, _, _ = _load(
            scores + strip, own, others + first, count, step, other_length, BLOCK, STEP
        )
        values = hide(values, own[:, None], keys, other_length, True, CAUSAL)
        new_top = tl.maximum(top, tl.max(values, 1))
        total, top = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top[:, None]), 1), new_top

    share = 1 / tl.where(total == 0, 1, total)
    for step in range(steps):
        values, keys, offsets, inside = _load(
            scores + strip, own, others + first, count, step, other_length, BLOCK, STEP
        )
        values = tl.exp(hide(values, own[:, None], keys, other_length, True, CAUSAL) - top[:, None])
        tl.store(
            weights + strip + offsets, tl.where(own[:, None] < length, values * share[:, None], 0), inside
        )


@kernel
def block_sparse_softmax_backward(starts, others, places, layouts, length, other_length, kept, weights,
                                  d_weights, d_scores, BLOCK: tl.constexpr, RAGGED: tl.constexpr,
                                  OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    pair, row, first, count = find_line(tl.program_id(0), starts, layouts, length, BLOCK, OWN)
    own, steps = row + tl.arange(0, OWN), tl.cdiv(count * BLOCK, STEP)
    strip = ((pair // layouts).to(tl.int64) * kept + first) * (BLOCK * BLOCK)

    expected = tl.zeros((OWN,), tl.float32)
    for is_second in tl.static_range(2):
        for step in range(steps):
            values, keys, offsets, inside = _load(
                weights + strip, own, others + first, count, step, other_length, BLOCK, STEP
            )
            changes = tl.load(d_weights + strip + offsets, inside, 0).to(tl.float32)
            if RAGGED:
                changes = tl.where((own[:, None] < length) & (keys < other_length), changes, 0)
            if is_second:
                tl.store(d_scores + strip + offsets, values * (changes - expected[:, None]), inside)
            else:
                expected += tl.sum(values * changes, 1)


def _pairs(rows: Lines, scores: torch.Tensor) -> int:
    return scores.shape[:2].numel() // len(rows.others) * rows.heads


def forward(rows: Lines, scores: torch.Tensor, causal: bool, weights: torch.Tensor) -> None:
    arguments = len(rows.others), scores.contiguous(), weights
    launch(block_sparse_softmax, rows, _TILE, _pairs(rows, scores), *arguments, CAUSAL=causal)


def backward(rows: Lines, weights: torch.Tensor, d_weights: torch.Tensor, d_scores: torch.Tensor) -> None:
    arguments = len(rows.others), weights.contiguous(), d_weights.contiguous(), d_scores
    launch(block_sparse_softmax_backward, rows, _TILE, _pairs(rows, weights), *arguments)
