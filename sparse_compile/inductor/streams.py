"""Keeps each token's features together along a transformer's residual stream.

A vision transformer's tokens are a transposed view of a convolution's result, and a sum takes its layout from
its first operand. So the whole stream is stored feature by feature: every norm reads it across, every
gradient is copied before its products, and no kernel can add the residual. This pass turns the stream once,
where it begins. Whatever reads it, other than its own sums and norms, gets the layout that it had.

It has been timed only in training, so a stream that needs no gradient stays as it is.
"""

import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sparse_compile.inductor.traced import SUMS, example, graphs_of, is_call

_NORMS = {F.layer_norm, torch.layer_norm}  # their results are contiguous, whatever they are given


def _is_turned_sum(node: fx.Node) -> bool:
    """Of a sum that was written to later, a copy would go its own way."""
    value = example(node)
    if not (is_call(node, SUMS) and type(value) is FakeTensor and value.layout is torch.strided):
        return False
    is_turned = value.ndim > 1 and statically_known_true(value.stride(-1) > 1)
    return is_turned and value.requires_grad and value._version == 0


def _as_it_was(node: fx.Node) -> fx.Node:
    order = list(example(node).dim_order())
    stored = node.graph.call_method("contiguous", (node.graph.call_method("permute", (node, order)),))
    return node.graph.call_method("permute", (stored, [order.index(axis) for axis in range(len(order))]))


def _straighten(graph: fx.Graph) -> bool:
    sums = [node for node in graph.nodes if _is_turned_sum(node)]
    stream = dict.fromkeys(node for node in sums if any(is_call(user, _NORMS) for user in node.users))
    if len(stream) < 2:
        return False
    for node in stream:
        users = list(node.users)
        with graph.inserting_before(node.next):
            straight = graph.call_method("contiguous", (node,))  # after the first, it has nothing to do
            straight.meta.update(node.meta)
            others = [user for user in users if user not in stream and not is_call(user, _NORMS)]
            turned = _as_it_was(straight) if others else straight
        for user in users:
            user.replace_input_with(node, turned if user in others else straight)
    return True


def straighten_streams(module: fx.GraphModule) -> None:
    for part in graphs_of(module):
        if _straighten(part.graph):
            part.recompile()
