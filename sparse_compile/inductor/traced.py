"""Reads Dynamo's graph, whose nodes are calls as the model spells them."""

import operator
from typing import Any

import torch
from torch import fx

SUMS = {"add", operator.add, torch.add}

_IN_PLACE = {operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow}
_IN_PLACE |= {operator.ifloordiv, operator.imod, operator.imatmul}


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def is_call(node: Any, targets: set[Any]) -> bool:
    return isinstance(node, fx.Node) and node.op.startswith("call_") and node.target in targets


def works_in_place(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    is_named_so = node.op.startswith("call_") and name.endswith("_")
    return is_named_so or node.target in _IN_PLACE or bool({"out", "inplace"} & node.kwargs.keys())


def graphs_of(module: fx.GraphModule) -> list[fx.GraphModule]:
    """A checkpointed region is a graph of its own."""
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]
