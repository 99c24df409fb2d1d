"""Finds the places where a model holds its weights."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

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
