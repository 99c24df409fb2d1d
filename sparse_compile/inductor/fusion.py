"""Moves what follows a sparse product into its kernel: a bias, then an activation, then a residual add."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from sparse_compile.inductor.activations import find_activation
from sparse_compile.inductor.calls import Call, products, value
from sparse_compile.ops.backends import SIXTEEN_BITS

aten = torch.ops.aten

_RESHAPES = aten.view.default, aten.reshape.default, aten._unsafe_view.default


def _is_contiguous(tensor: torch.Tensor) -> bool:
    stride = 1
    for size, actual in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(actual == stride)):
            return False
        stride *= size
    return True


class _Chain:
    """A product, and the nodes after it that it has taken over. Reshapes in between are done afterwards."""

    def __init__(self, node: fx.Node) -> None:
        self.call, self._nodes = Call.of(node), [node]
        self._reshapes: list[fx.Node] = []

    def _only_user(self) -> fx.Node | None:
        users = list(self._nodes[-1].users)
        return users[0] if len(users) == 1 else None

    def _pass_reshapes(self) -> fx.Node:
        while (user := self._only_user()) and user.target in _RESHAPES:
            if not statically_known_true(sym_eq(tuple(value(user).shape[-1:]), (self.call.out_features,))):
                break
            self._nodes.append(user)
            self._reshapes.append(user)
        return self._nodes[-1]

    def _addend(self, is_bias: bool) -> fx.Node | None:
        """Takes over an add of a tensor in the shape of a row, or of the whole, and returns that tensor."""
        last, add = self._pass_reshapes(), self._only_user()
        if add is None or add.target is not aten.add.Tensor or add.kwargs or len(add.all_input_nodes) != 2:
            return None
        (other,) = (node for node in add.all_input_nodes if node is not last)
        own, addend = value(last), value(other)
        if not isinstance(addend, torch.Tensor) or addend.dtype != own.dtype:
            return None
        fits = statically_known_true(
            sym_eq(tuple(addend.shape), tuple(own.shape[-1:] if is_bias else own.shape))
        )
        if not (fits and _is_contiguous(addend) and _is_contiguous(value(add))):
            return None
        self._nodes.append(add)
        return other

    def extend(self) -> None:
        if self.call.bias is None:
            self.call = self.call._replace(bias=self._addend(is_bias=True))
        if match := find_activation(self._pass_reshapes()):
            self.call = self.call._replace(activation=match.activation)
            self._nodes += match.nodes
        self.call = self.call._replace(residual=self._addend(is_bias=False))

    def replace(self) -> None:
        product, *_, last = self._nodes
        graph = product.graph
        with graph.inserting_before(last):  # by then the bias and the residual exist
            result = graph.node_copy(product)
            self.call.write_to(result)
            for reshape in self._reshapes:
                result, source = graph.node_copy(reshape), result
                result.update_arg(0, source)
        last.replace_all_uses_with(result)
        for node in reversed(self._nodes):
            graph.erase_node(node)


def fuse_epilogues(graph: fx.Graph) -> None:
    for node, _ in products(graph):
        call = Call.of(node)  # afresh: its input may have been another product's result
        # cuSPARSELt would run them as separate kernels, where Inductor makes one.
        is_open = call.backend != "cusparselt" and call.activation == "none" and call.residual is None
        if is_open and call.dtype in SIXTEEN_BITS:
            chain = _Chain(node)
            chain.extend()
            if chain.call != call:
                chain.replace()
