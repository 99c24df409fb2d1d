"""Recognises activations by what they compute.

By the time our pass runs, GELU is half a dozen ops, which differ between torch versions, and many models
spell it out themselves. But a 16-bit input has only 65,536 values, so the ops are tried on all of them.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from sparse_compile.inductor.calls import value
from sparse_compile.ops.backends import ACTIVATIONS

_CONVERT = torch.ops.prims.convert_element_type.default
_MOST_OPS = 24


class Match(NamedTuple):
    activation: str
    nodes: list[fx.Node]  # in order; the last has the result


@functools.cache
def _table(dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Each activation of each finite value, in float64."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cpu").view(dtype)
    return {name: function(every[every.isfinite()].double()) for name, function in ACTIVATIONS.items()}


def _is_exact_elementwise(node: fx.Node, dtype: torch.dtype) -> bool:
    if node.target is _CONVERT:
        return node.args[1] in (dtype, torch.float32, torch.float64)
    tags = getattr(node.target, "tags", ())
    is_pure = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_pure and not node.target._schema.is_mutable and isinstance(value(node), torch.Tensor)  # type: ignore[union-attr]


def _functions_of(source: fx.Node) -> list[fx.Node]:
    """The elementwise nodes that depend on nothing but `source` and plain numbers."""
    found = [source]
    for node in found:
        for user in node.users:
            is_ready = user not in found and all(argument in found for argument in user.all_input_nodes)
            if is_ready and len(found) <= _MOST_OPS and _is_exact_elementwise(user, value(source).dtype):
                found.append(user)
    return sorted(found[1:])


def find_activation(source: fx.Node) -> Match | None:
    """The activation that is the only use of `source`, if there is one."""
    dtype, nodes = value(source).dtype, _functions_of(source)
    with unset_fake_temporarily():
        table = _table(dtype)
        results: dict[fx.Node, Any] = {source: table["none"]}
        for count, node in enumerate(nodes, 1):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            result: Any = args[0] if node.target is _CONVERT else node.target(*args, **kwargs)  # type: ignore[operator]
            results[node] = result
            is_closed = all(user in results for inner in results if inner is not node for user in inner.users)
            if is_closed and value(node).dtype == dtype and result.dtype == torch.float64:
                for name, expected in table.items():
                    if name != "none" and torch.allclose(result, expected, rtol=1e-6, atol=1e-9):
                        return Match(name, nodes[:count])
    return None
