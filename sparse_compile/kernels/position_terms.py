"""The two terms that `grid_attention` adds to its scores, read straight from qkv.

A query in row r of the grid has the term q . table[r, j] for the keys in row j, and likewise for columns. So
the queries of one LINE of the grid, in every image and head, share one product.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_QUERIES = 64  # at a time
_PROGRAMS = 2048  # about that many share a gradient of a table


class Grid(NamedTuple):
    """The sizes for which the kernels are built."""

    H: int
    W: int
    HEADS: int
    C: int  # of a head
    D: int  # the same, padded
    P: int  # the longer side, padded

    @classmethod
    def of(cls, qkv: torch.Tensor, tables: tuple[torch.Tensor, torch.Tensor]) -> "Grid":
        (height, width), (heads, size) = map(len, tables), qkv.shape[3:]
        padded = (max(16, triton.next_power_of_2(n)) for n in (size, max(height, width)))
        return cls(height, width, heads, size, *padded)


@triton.jit
def load_rows(first, rows, stride, count, COLUMNS: tl.constexpr, PADDED: tl.constexpr):
    """Zeros lie beyond COLUMNS, and beyond `count` rows unless that is None."""
    columns = tl.arange(0, PADDED)[None, :]
    inside = tl.full((1, 1), True, tl.int1) if count is None else rows[:, None] < count
    if COLUMNS < PADDED:
        inside &= columns < COLUMNS
    return tl.load(first + rows[:, None] * stride + columns, inside, 0)


@triton.jit
def store_rows(first, rows, stride, count, COLUMNS: tl.constexpr, values):
    columns, inside = tl.arange(0, values.shape[1])[None, :], rows[:, None] < count
    if values.shape[1] > COLUMNS:
        inside &= columns < COLUMNS
    tl.store(first + rows[:, None] * stride + columns, values, inside)


@triton.jit
def _queries(numbers, line, AXIS: tl.constexpr, H: tl.constexpr, W: tl.constexpr, HEADS: tl.constexpr):
    """The row in qkv and in the terms, of those with these numbers on a line. Both grow with the number."""
    head, place = numbers % HEADS, numbers // HEADS
    token = (place // W * H + line) * W + place % W if AXIS == 0 else place * W + line
    return token.to(tl.int64) * 3 * HEADS + head, token.to(tl.int64) * HEADS + head


@triton.jit(do_not_specialize=["pairs"])
def position_terms(qkv, table, terms, pairs, factor, AXIS: tl.constexpr, QUERIES: tl.constexpr,
                   H: tl.constexpr, W: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
                   P: tl.constexpr):  # fmt: skip
    LINES: tl.constexpr = W if AXIS else H
    line, numbers = tl.program_id(0) % LINES, tl.program_id(0) // LINES * QUERIES + tl.arange(0, QUERIES)
    in_qkv, in_terms = _queries(numbers, line, AXIS, H, W, HEADS)
    keys = load_rows(table + line * LINES * C, tl.arange(0, P), C, LINES, C, D)
    products = tl.dot(load_rows(qkv, in_qkv, C, 3 * pairs.to(tl.int64), C, D), tl.trans(keys))
    store_rows(terms + AXIS * P, in_terms, 2 * P, pairs, P, products * factor)


@triton.jit(do_not_specialize=["pairs"])
def position_gradients(qkv, table, d_terms, d_qkv, d_tables, pairs, AXIS: tl.constexpr, QUERIES: tl.constexpr,
                       H: tl.constexpr, W: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr,
                       D: tl.constexpr, P: tl.constexpr, STEPS: tl.constexpr):  # fmt: skip
    """Adds to the queries' gradient, and leaves this program's part of the table's."""
    LINES: tl.constexpr = W if AXIS else H
    line, part, end = tl.program_id(0) % LINES, tl.program_id(0) // LINES, 3 * pairs.to(tl.int64)
    keys = load_rows(table + line * LINES * C, tl.arange(0, P), C, LINES, C, D)
    d_keys = tl.zeros((D, P), tl.float32)
    for step in range(STEPS):
        numbers = (part * STEPS + step) * QUERIES + tl.arange(0, QUERIES)
        in_qkv, in_terms = _queries(numbers, line, AXIS, H, W, HEADS)
        d_products = load_rows(d_terms + AXIS * P, in_terms, 2 * P, pairs, P, P)
        if H < P and W == P and AXIS == 0:  # the rowwise kernel leaves the padding unwritten
            d_products = tl.where(tl.arange(0, P)[None, :] < LINES, d_products, 0).to(keys.dtype)
        d_keys = tl.dot(tl.trans(load_rows(qkv, in_qkv, C, end, C, D)), d_products, d_keys)
        d_q = tl.dot(d_products, keys).to(keys.dtype) + load_rows(d_qkv, in_qkv, C, end, C, D)
        store_rows(d_qkv, in_qkv, C, end, C, d_q)
    store_rows(d_tables + tl.program_id(0) * LINES * C, tl.arange(0, P), C, LINES, C, tl.trans(d_keys))


def forward(
    grid: Grid,
    qkv: torch.Tensor,
    tables: tuple[torch.Tensor, torch.Tensor],
    factor: float,
    terms: torch.Tensor,
) -> None:
    pairs = terms.shape[:3].numel()  # of a token and a head
    for axis, table in enumerate(tables):
        programs = len(table) * triton.cdiv(pairs // len(table), _QUERIES)
        position_terms[(programs,)](qkv, table, terms, pairs, factor, axis, _QUERIES, *grid)


def backward(
    grid: Grid,
    qkv: torch.Tensor,
    tables: tuple[torch.Tensor, torch.Tensor],
    d_terms: torch.Tensor,
    d_qkv: torch.Tensor,
) -> list[torch.Tensor]:
    """Adds to `d_qkv`, and returns the tables' gradients."""
    pairs, gradients = d_terms.shape[:3].numel(), []
    for axis, table in enumerate(tables):
        steps = triton.next_power_of_2(triton.cdiv(pairs, _QUERIES * _PROGRAMS))
        parts = triton.cdiv(pairs // len(table), _QUERIES * steps)
        d_tables = table.new_empty((parts, *table.shape), dtype=torch.float32)
        arguments = qkv, table, d_terms, d_qkv, d_tables, pairs, axis, _QUERIES, *grid, steps
        position_gradients[(parts * len(table),)](*arguments)
        gradients.append(d_tables.sum(0).to(table.dtype))
    return gradients
