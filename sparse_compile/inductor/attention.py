"""Finds attention whose bias is made of decomposed relative positions, and has `grid_attention` compute it.

This pass reads Dynamo's graph: in Inductor's, attention has become one of several back ends, and the bias a
dozen ops. What it looks for, through any reshapes, is

    by_row, by_column = einsum("bhwc,hkc->bhwk", q, rows), einsum("bhwc,wkc->bhwk", q, columns)
    scaled_dot_product_attention(q, k, v, by_row[..., :, None] + by_column[..., None, :])
"""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from sparse_compile.inductor.traced import SUMS, example, graphs_of, is_call, works_in_place
from sparse_compile.ops.attention import grid_attention, obstacle
from sparse_compile.ops.backends import NotAcceleratedWarning

_RESHAPES: set[Any] = {"view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "contiguous"}
_RESHAPES |= {"view_as", "reshape_as", torch.reshape, torch.flatten, torch.unsqueeze}
_REORDERINGS = {"permute", "transpose", operator.getitem, torch.permute, torch.transpose}
_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def _same(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    return statically_known_true(sym_eq(tuple(sizes), tuple(others)))


def _only_reshapes(node: fx.Node) -> bool:
    source = example(node.args[0]) if node.args else None
    if not isinstance(source, torch.Tensor):
        return False
    if is_call(node, {operator.getitem}):
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return all(part is None or part is ... or part == slice(None) for part in index)
    return is_call(node, _RESHAPES) and example(node).dtype == source.dtype


def _origin(node: Any) -> Any:
    """The first node that has the same values in the same order."""
    while _only_reshapes(node):
        node = node.args[0]
    return node


def _table(term: Any, q: fx.Node, grid: Sequence[Any], axis: str) -> fx.Node | None:
    """The table of a term that is the product of q with one for this axis, "h" or "w"."""
    product = _origin(term)
    if not is_call(product, {torch.einsum}) or len(product.args) != 3:
        return None
    equation, queries, table = product.args
    letters = equation.replace(" ", "")
    renamed = letters.translate(
        dict(zip(map(ord, dict.fromkeys(filter(str.isalpha, letters))), "bhwck", strict=False))
    )
    if renamed != f"bhwc,{axis}kc->bhwk" or _origin(queries) is not _origin(q):
        return None
    side, size = grid["hw".index(axis)], example(q).shape[-1]
    fits = _same(example(queries).shape[1:], (*grid, size)) and _same(
        example(table).shape, (side, side, size)
    )
    return table if fits else None


def _may_be_written(node: fx.Node, first: fx.Node) -> bool:
    """Whether anything works in place between `first` and `node`, such as `bias += mask`."""
    between = first
    while (between := between.next) is not node:
        if works_in_place(between):
            return True
    return False


def _common_source(qkv: Sequence[fx.Node]) -> fx.Node | None:
    """The tensor [3, batch, heads, tokens, C] that they were cut from, before a reshape copied it."""
    parts = [_origin(node) for node in qkv]
    if not all(is_call(part, {operator.getitem}) and part.args[1] == i for i, part in enumerate(parts)):
        return None
    (whole, *others), wanted = {part.args[0] for part in parts}, (3, *example(qkv[0]).shape)
    if is_call(whole, {"unbind", torch.unbind}) and (*whole.args[1:], *whole.kwargs.values()) in [(), (0,)]:
        whole = whole.args[0]
    if others or not isinstance(example(whole), torch.Tensor) or not _same(example(whole).shape[:1], (3,)):
        return None
    while not _same(example(whole).shape, wanted):
        if not _only_reshapes(whole):
            return None
        whole = whole.args[0]
    return whole


class _Match(NamedTuple):
    qkv: tuple[fx.Node, ...]
    whole: fx.Node | None
    rows: fx.Node
    columns: fx.Node
    scale: float


def _match(node: fx.Node) -> _Match | None:
    given: dict[str, Any] = (
        {"attn_mask": None} | dict(zip(_ARGUMENTS, node.args, strict=False)) | dict(node.kwargs)
    )
    q, k, v, bias = (given[name] for name in _ARGUMENTS[:4])
    if bias is None or given.get("dropout_p") or given.get("is_causal") or example(q).ndim != 4:
        return None
    shape, total = example(q).shape, _origin(bias)
    scale = int(shape[-1]) ** -0.5 if given.get("scale") is None else given["scale"]
    is_square = all(_same(example(x).shape, shape) for x in (k, v))
    is_square &= _same(example(bias).shape, (*shape[:3], shape[2])) and example(bias).is_floating_point()
    if not (is_square and is_call(total, SUMS) and len(total.all_input_nodes) == len(total.args) == 2):
        return None
    if total.kwargs or not isinstance(scale, int | float) or scale <= 0 or example(total).ndim < 3:
        return None

    *queries, height, width = example(total).shape
    for by_row, by_column in total.args, total.args[::-1]:
        shapes = (getattr(example(term), "shape", ()) for term in (by_row, by_column))
        if all(map(_same, shapes, [(*queries, height, 1), (*queries, 1, width)])):
            rows, columns = (
                _table(by_row, q, (height, width), "h"),
                _table(by_column, q, (height, width), "w"),
            )
            whole = _common_source((q, k, v))
            if rows and columns and not _may_be_written(node, whole or _origin(q)):
                return _Match((q, k, v), whole, rows, columns, float(scale))
    return None


def _allow_other_strides(node: fx.Node) -> None:
    """The new result has its tokens outermost, which spares SAM a copy, but may not fit a `view`."""
    for user in node.users:
        if _only_reshapes(user) or is_call(user, _REORDERINGS):
            if user.target in ("view", "view_as"):
                user.target = str(user.target).replace("view", "reshape")
            _allow_other_strides(user)


def _erase_unused(node: fx.Node) -> None:
    """Inductor would drop the bias too, but only after tracing it."""
    is_pure = _only_reshapes(node) or is_call(node, {*SUMS, torch.einsum, F.scaled_dot_product_attention})
    if is_pure and not node.users and not node._erased:
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)


def _replace(node: fx.Node, match: _Match) -> None:
    graph, result = node.graph, example(node)
    side = max(example(match.rows).shape[0], example(match.columns).shape[0])
    if cause := obstacle(result.device, result.dtype, side, result.shape[-1]):
        message = f"attention with relative positions is folded into torch's attention, because {cause}"
        warnings.warn(message, NotAcceleratedWarning, stacklevel=1)

    _allow_other_strides(node)
    with graph.inserting_before(node):
        whole = match.whole or graph.call_function(torch.stack, (list(match.qkv),))
        operands = graph.call_method("permute", (whole, 1, 3, 0, 2, 4)), match.rows, match.columns
        cast = [graph.call_method("to", (operand, result.dtype)) for operand in operands]  # as autocast would
        mixed = graph.call_function(grid_attention, (*cast, match.scale))
        by_head = graph.call_method("transpose", (mixed, 1, 2))
    by_head.meta.update(node.meta)
    node.replace_all_uses_with(by_head)
    _erase_unused(node)


def fuse_relative_attention(module: fx.GraphModule) -> None:
    for part in graphs_of(module):
        for node in part.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            if match := _match(node):
                _replace(node, match)
                part.recompile()
