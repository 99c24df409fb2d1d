"""Packs and unpacks a model's weights in place."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from sparse_compile.nn import checkpoints, slots
from sparse_compile.nn.reasons import shortfall
from sparse_compile.nn.slots import Slot
from sparse_compile.nn.weight import Sparse24Weight
from sparse_compile.ops import pattern

Model = TypeVar("Model", bound=nn.Module)


class NotAcceleratedWarning(UserWarning):
    """Some weights were left dense, or run on a slower back end than their GPU could have had."""


def _check(slot: Slot, prune: bool) -> None:
    weight = slot.weight
    if not isinstance(weight, nn.Parameter):
        raise ValueError(
            f"{slot} is computed by a hook or a parametrization; make it permanent first, "
            "with torch.nn.utils.prune.remove or parametrize.remove_parametrizations"
        )
    if weight.is_meta or nn.parameter.is_lazy(weight):
        raise ValueError(f"{slot} has no values yet; load or initialise it first")
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() < 2:
        kind = f"{type(weight).__name__} of {weight.dtype}"
        raise ValueError(f"{slot} is a {kind}, not a plain float weight; leave it out with filter=")
    if not prune and (where := pattern.violation(weight.detach())):
        raise ValueError(f"{slot} is not 2:4 ({where}); pass prune=True")


def _warn_if_slow(weights: dict[str, Sparse24Weight]) -> None:
    names: dict[str, list[str]] = {}
    for key, weight in weights.items():
        if reason := shortfall(weight):
            names.setdefault(reason, []).append(key)
    for reason, keys in names.items():
        listed = ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
        warnings.warn(f"2:4 weights ({listed}) use {reason}", NotAcceleratedWarning, stacklevel=3)


def sparsify_(
    model: Model,
    *,
    prune: bool = False,
    filter: Callable[[nn.Module, str], bool] | None = None,
    backend: str | None = None,
    quantize: str | None = None,
) -> Model:
    """Replaces the weights of `nn.Linear` and `nn.MultiheadAttention` layers by frozen, packed 2:4 weights.

    Args:
        prune: keep the two largest magnitudes in each four columns. Without it, weights must be 2:4 already.
        filter: given a layer and its name, says whether to convert it. The default is every layer.
        backend: "sm90", "sm80", "cusparselt", "dense" or "reference". By default, each weight's best.
        quantize: "int8" or "fp8": weights get a scale for each output, and inputs one for each token.

    Raises:
        ValueError: naming the first layer that cannot be converted. The model is then unchanged.
    """
    chosen = [
        slot
        for slot in slots.linear_weights(model)
        if filter is None or filter(slot.module, slot.module_name)
    ]
    if not chosen:
        message = "sparsify_ changed nothing: no nn.Linear or nn.MultiheadAttention was selected"
        warnings.warn(message, NotAcceleratedWarning, stacklevel=2)
    holders, selected = slots.holders(model), set(chosen)
    packed: dict[int, Sparse24Weight] = {}
    for slot in chosen:
        weight = slot.weight
        if isinstance(weight, Sparse24Weight) and quantize not in (None, weight.quantize):
            raise ValueError(f"{slot} is packed already, and not as {quantize}; call densify_ first")
        if isinstance(weight, Sparse24Weight) or id(weight) in packed:
            continue
        if others := [other for other in holders.get(id(weight), []) if other not in selected]:
            message = f"{slot} stays dense, because it is tied to {others[0]}, which is not converted"
            warnings.warn(message, NotAcceleratedWarning, stacklevel=2)
            continue
        _check(slot, prune)
        try:
            dense = pattern.prune(weight.detach()) if prune else weight
            packed[id(weight)] = Sparse24Weight.from_dense(dense, backend, quantize)
        except ValueError as error:
            raise ValueError(f"{slot}: {error}") from None
    if backend is None:
        _warn_if_slow({holders[key][0].key: weight for key, weight in packed.items()})

    # Nothing below can fail, so a refusal above has left the model as it was.
    for key, weight in packed.items():
        _install(nn.Parameter(weight, requires_grad=False), holders[key])
    return model


def densify_(model: Model) -> Model:
    """Replaces each packed weight by a trainable dense parameter with the same values, zeros included."""
    for places in slots.holders(model).values():
        if isinstance(weight := places[0].weight, Sparse24Weight):
            _install(nn.Parameter(weight.to_dense()), places)
    return model


def _install(parameter: nn.Parameter, places: list[Slot]) -> None:
    for slot in places:
        setattr(slot.module, slot.attribute, parameter)
        if isinstance(parameter, Sparse24Weight):
            checkpoints.add_hooks(slot.module)
        else:
            checkpoints.remove_hooks(slot.module)
