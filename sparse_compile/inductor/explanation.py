"""`explain`: what each linear layer of a model runs, and why."""

import contextvars
import functools
import textwrap
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tabulate import tabulate
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.decomposition import select_decomp_table

from sparse_compile.inductor.backend import rewrite
from sparse_compile.inductor.calls import Call
from sparse_compile.nn import slots, trainable
from sparse_compile.nn.reasons import why_backend
from sparse_compile.nn.weight import Sparse24Weight
from sparse_compile.ops.linear import fused24, linear24, unpack24


@dataclass(frozen=True)
class Product:
    """One way in which a weight was used."""

    rows: int | None  # of the input; None where the weight was unpacked instead
    kernel: str
    fused: tuple[str, ...] = ()
    tiling: str | None = None
    tuned: bool = False  # max-autotune has measured it; otherwise the tiling is the heuristic's
    cast: bool = False  # each call first converts the weight, as under autocast

    def __str__(self) -> str:
        if self.rows is None:
            return self.kernel
        tiling = f" as {self.tiling} ({'tuned' if self.tuned else 'heuristic'})" if self.tiling else ""
        cast = ", after a cast of the weight" * self.cast
        return f"{self.rows} rows: {' + '.join([self.kernel, *self.fused])}{tiling}{cast}"


@dataclass(frozen=True)
class Layer:
    name: str  # of the weight, as in `named_parameters`
    shape: tuple[int, ...]
    format: str
    backend: str | None  # None if the layer is not converted
    reason: str
    products: tuple[Product, ...] = ()


class Explanation(tuple[Layer, ...]):
    """The layers, which print as a table."""

    def __repr__(self) -> str:
        table = [
            {
                "Weight": layer.name,
                "Shape": "x".join(map(str, layer.shape)),
                "Format": layer.format,
                "Back end": layer.backend,
                "Why": textwrap.fill(layer.reason, 40),
                **({"Runs": "\n".join(map(str, layer.products))} if layer.products else {}),
            }
            for layer in self
        ]
        return tabulate(table, "keys", disable_numparse=True)


def _product(call: Call, x: torch.Tensor) -> Product:
    rows = x.shape[:-1].numel()
    parts = {"bias": call.bias, call.activation: call.activation != "none" or None, "residual": call.residual}
    fused = tuple(name for name, part in parts.items() if part is not None)
    if not call.is_tunable:
        return Product(rows, call.backend, fused)

    from sparse_compile.inductor import tuning  # these need NVIDIA's packages
    from sparse_compile.kernels import heuristics

    problem = tuning.Problem.of(call)
    tuned = tuning.stored_tiling(problem)
    name = tuned or heuristics.name_of(problem.candidates()[0])
    return Product(rows, heuristics.parse(name).SOURCE, fused, name, tuned is not None)


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


_seen: contextvars.ContextVar[list[tuple[torch.Tensor, Product]]] = contextvars.ContextVar("products")


class _Recorder(fx.Interpreter):
    """Notes each product under the input of the graph that its weight comes from."""

    def run(self, *inputs: Any) -> Any:  # type: ignore[override]
        self._inputs = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))
        return super().run(*inputs)

    def _note(self, node: fx.Node, product: Product) -> None:
        packed = self.env[node]
        while node.all_input_nodes:
            node = node.all_input_nodes[0]
        source = self._inputs.get(node, packed)
        _seen.get().append((source, replace(product, cast=not _share_memory(source, packed))))

    def run_node(self, node: fx.Node) -> Any:
        if node.target in (linear24, fused24):
            call = Call.of(node)
            self._note(call.packed, _product(call, self.env[call.x]))
        elif node.target is unpack24:
            self._note(node.all_input_nodes[0], Product(None, "unpacked for a dense op"))
        return super().run_node(node)


def _record(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    rewrite(module.graph)
    return make_boxed_func(_Recorder(module).run)


@functools.cache
def _recording_backend() -> Callable[..., Any]:
    return aot_autograd(fw_compiler=_record, decompositions=select_decomp_table())


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _trace(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[torch.Tensor, Product]]:
    """Runs the back end's passes itself: a real compile that hits Inductor's cache never gets to them."""
    call = types.FunctionType(
        _call.__code__.replace(), globals()
    )  # Dynamo keeps what it compiles on the code
    token = _seen.set([])
    try:
        with torch.no_grad():
            torch.compile(call, backend=_recording_backend(), dynamic=False)(model, args, kwargs)
        return _seen.get()
    finally:
        _seen.reset(token)


def _layer(
    slot: slots.Slot, partners: list[slots.Slot], seen: list[tuple[torch.Tensor, Product]] | None
) -> Layer:
    weight, dtype = slot.weight, str(slot.weight.dtype).removeprefix("torch.")
    if recipe := trainable.recipe_of(slot.module):
        needs_autocast = weight.is_cuda and weight.dtype is torch.float32
        backend, shortfall = recipe.choice(weight, torch.bfloat16 if needs_autocast else weight.dtype)
        reason = shortfall or ("under autocast" if needs_autocast else "as asked, or the best for this GPU")
        used = (
            replace(product, cast=False) for source, product in seen or [] if _share_memory(source, weight)
        )
        return Layer(
            slot.key, tuple(weight.shape), f"training, {recipe}", backend, reason, (*dict.fromkeys(used),)
        )
    if not isinstance(weight, Sparse24Weight):
        reason = f"tied to {partners[0].key}" if partners else "sparsify_ has not converted it"
        return Layer(slot.key, tuple(weight.shape), f"dense {dtype}", None, reason)
    products = [product for packed, product in seen or [] if _share_memory(packed, weight.packed)]
    reason = why_backend(weight)
    if seen is not None and not products and weight.backend != "dense":
        reason += "; no compiled graph used it for this input"
    form = "dense" if weight.backend == "dense" else "2:4"
    unique = tuple(dict.fromkeys(products))
    return Layer(
        slot.key, tuple(weight.shape), f"{form} {weight.quantize or dtype}", weight.backend, reason, unique
    )


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """For each linear weight: its format, its back end and the reason, or why it is dense.

    Given example inputs, it also runs the model once, without gradients, and adds what the "sparse_compile"
    back end makes of each product: the kernel, what is fused into it, and the tiling.
    """
    model = getattr(model, "_orig_mod", model)
    seen = _trace(model, args, kwargs) if args or kwargs else None
    holders, linears = slots.holders(model), list(slots.linear_weights(model))
    partners = [[other for other in holders.get(id(slot.weight), []) if other != slot] for slot in linears]
    return Explanation(_layer(slot, others, seen) for slot, others in zip(linears, partners, strict=True))
