"""The sparse products of an FX graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from sparse_compile.ops.backends import BACKENDS
from sparse_compile.ops.linear import fused24, linear24


def value(node: Any) -> Any:
    """The fake tensor that stands for a node's result."""
    return node.meta.get("val") if isinstance(node, fx.Node) else None


class Call(NamedTuple):
    """The arguments of `fused24`, of which `linear24` has the first five."""

    x: fx.Node
    packed: fx.Node
    bias: fx.Node | None
    out_features: int
    backend: str
    x_scale: fx.Node | None = None
    w_scale: fx.Node | None = None
    dtype: torch.dtype | None = None
    activation: str = "none"
    residual: fx.Node | None = None
    tiling: str = ""

    @classmethod
    def of(cls, node: fx.Node) -> Call:
        arguments: Any = node.args
        return cls(*arguments, **node.kwargs)._replace(dtype=value(node).dtype)  # type: ignore[arg-type]

    def write_to(self, node: fx.Node) -> None:
        node.target, node.args, node.kwargs = fused24, tuple(self), {}

    @property
    def is_tunable(self) -> bool:
        """With a dynamic size, the heuristic chooses anew for each call."""
        x = value(self.x)
        is_static = all(isinstance(size, int) and size for size in (*x.shape, self.out_features))
        return BACKENDS[self.backend].has_kernels and is_static


def products(graph: fx.Graph) -> list[tuple[fx.Node, Call]]:
    return [(node, Call.of(node)) for node in graph.nodes if node.target in (linear24, fused24)]
