"""Finds the places where a model holds its weights, and which of them can be converted."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from sparse_compile.ops.backends import NotAcceleratedWarning

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class Slot(NamedTuple):
    """A place where a module holds a parameter."""

    module: nn.Module
    module_name: str
    attribute: str

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def key(self) -> str:
        return f"{self.module_name}.{self.attribute}".removeprefix(".")

    def __str__(self) -> str:
        return f"{self.module_name or type(self.module).__name__}: {self.attribute}"


def linear_weights(model: nn.Module) -> Iterator[Slot]:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            yield Slot(module, name, "weight")
        elif isinstance(module, nn.MultiheadAttention):
            yield from (Slot(module, name, a) for a in _ATTENTION_WEIGHTS if getattr(module, a) is not None)


def holders(model: nn.Module) -> dict[int, list[Slot]]:
    """All the places of each parameter, by its id: more than one where weights are tied."""
    found: dict[int, list[Slot]] = {}
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            found.setdefault(id(parameter), []).append(Slot(module, name, attribute))
    return found


def select(model: nn.Module, filter: Filter | None, caller: str) -> list[Slot]:
    chosen = [s for s in linear_weights(model) if filter is None or filter(s.module, s.module_name)]
    if not chosen:
        message = f"{caller} changed nothing: no nn.Linear or nn.MultiheadAttention was selected"
        warnings.warn(message, NotAcceleratedWarning, stacklevel=3)
    return chosen


def untied(model: nn.Module, chosen: list[Slot]) -> list[Slot]:
    """Those whose weight is held nowhere else than among them."""
    places, selected, free = holders(model), set(chosen), []
    for slot in chosen:
        if others := [other for other in places.get(id(slot.weight), []) if other not in selected]:
            message = f"{slot} stays dense, because it is tied to {others[0]}, which is not converted"
            warnings.warn(message, NotAcceleratedWarning, stacklevel=3)
        else:
            free.append(slot)
    return free


def check_plain(slot: Slot, needs_values: bool) -> None:
    weight = slot.weight
    if not isinstance(weight, nn.Parameter):
        raise ValueError(
            f"{slot} is computed by a hook or a parametrization; make it permanent first, "
            "with torch.nn.utils.prune.remove or parametrize.remove_parametrizations"
        )
    if (needs_values and weight.is_meta) or nn.parameter.is_lazy(weight):
        raise ValueError(f"{slot} has no values yet; load or initialise it first")
    if hasattr(weight, "device_mesh"):
        raise ValueError(f"{slot} is sharded; convert the model before it is sharded")
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() < 2:
        kind = f"{type(weight).__name__} of {weight.dtype}"
        raise ValueError(f"{slot} is a {kind}, not a plain float weight; leave it out with filter=")
