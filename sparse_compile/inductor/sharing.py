"""Quantises an input once, where several 8-bit layers read it, as the q, k and v projections do."""

import torch
from torch import fx

from sparse_compile.inductor.calls import products

aten = torch.ops.aten

# All that `quantize_rows` and a linear's reshapes trace to.
_OPS = {
    *(aten.abs, aten.amax, aten.clamp, aten.clamp_max, aten.clamp_min, aten.mul, aten.reciprocal, aten.round),
    *(aten.reshape, aten.view, torch.ops.prims.convert_element_type),
}


def share_quantized_inputs(graph: fx.Graph) -> None:
    calls = [call for _, call in products(graph) if call.x_scale is not None]
    wanted: set[fx.Node | None] = {node for call in calls for node in (call.x, call.x_scale)}
    steps: list[fx.Node] = []
    for node in reversed(graph.nodes):
        is_returned = any(
            user.op == "output" for user in node.users
        )  # two results must not become one tensor
        if node in wanted and getattr(node.target, "overloadpacket", None) in _OPS and not is_returned:
            steps.append(node)
            wanted.update(node.all_input_nodes)

    first: dict[str, fx.Node] = {}
    for node in reversed(steps):
        twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)
