"""Packs and unpacks a model's weights in place."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from sparse_compile.nn.weight import Sparse24Weight
from sparse_compile.ops import pattern
from sparse_compile.ops.backends import BACKENDS

Model = TypeVar("Model", bound=nn.Module)

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class NotAcceleratedWarning(UserWarning):
    """Some weights were left dense, or run on a slower back end than their GPU could have had."""


class _Slot(NamedTuple):
    """A place where a module holds a parameter."""

    module: nn.Module
    module_name: str
    attribute: str

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    def __str__(self) -> str:
        return f"{self.module_name or type(self.module).__name__}: {self.attribute}"


def _linear_weights(model: nn.Module) -> Iterator[_Slot]:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            yield _Slot(module, name, "weight")
        elif isinstance(module, nn.MultiheadAttention):
            yield from (_Slot(module, name, a) for a in _ATTENTION_WEIGHTS if getattr(module, a) is not None)


def _holders(model: nn.Module) -> dict[int, list[_Slot]]:
    """All the places of each parameter, by its id: more than one where weights are tied."""
    holders: dict[int, list[_Slot]] = {}
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(id(parameter), []).append(_Slot(module, name, attribute))
    return holders


def _check(slot: _Slot, prune: bool) -> None:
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


def _warn_if_slow(weights: list[Sparse24Weight]) -> None:
    for device, dtype, backend in {(weight.device, weight.dtype, weight.backend) for weight in weights}:
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
        if backend == "reference":
            reason = BACKENDS["cusparselt"].obstacle(device, dtype)
            message = f"2:4 weights use the reference back end, which is not accelerated: {reason}"
        elif backend == "cusparselt" and is_hopper:
            reason = BACKENDS["sm90"].obstacle(device, dtype)
            message = f"2:4 weights use cuSPARSELt, not the faster kernel for this card: {reason}"
        else:
            continue
        warnings.warn(message, NotAcceleratedWarning, stacklevel=3)


def sparsify_(
    model: Model,
    *,
    prune: bool = False,
    filter: Callable[[nn.Module, str], bool] | None = None,
    backend: str | None = None,
) -> Model:
    """Replaces the weights of `nn.Linear` and `nn.MultiheadAttention` layers by frozen, packed 2:4 weights.

    Args:
        prune: keep the two largest magnitudes in each four columns. Without it, weights must be 2:4 already.
        filter: given a layer and its name, says whether to convert it. The default is every layer.
        backend: "sm90", "cusparselt" or "reference". The default is the best that each weight's device has.

    Raises:
        ValueError: naming the first layer that cannot be converted. The model is then unchanged.
    """
    chosen = [
        slot for slot in _linear_weights(model) if filter is None or filter(slot.module, slot.module_name)
    ]
    if not chosen:
        message = "sparsify_ changed nothing: no nn.Linear or nn.MultiheadAttention was selected"
        warnings.warn(message, NotAcceleratedWarning, stacklevel=2)
    holders, selected = _holders(model), set(chosen)
    packed: dict[int, Sparse24Weight] = {}
    for slot in chosen:
        weight = slot.weight
        if isinstance(weight, Sparse24Weight) or id(weight) in packed:
            continue
        if others := [other for other in holders.get(id(weight), []) if other not in selected]:
            message = f"{slot} stays dense, because it is tied to {others[0]}, which is not converted"
            warnings.warn(message, NotAcceleratedWarning, stacklevel=2)
            continue
        _check(slot, prune)
        try:
            dense = pattern.prune(weight.detach()) if prune else weight
            packed[id(weight)] = Sparse24Weight.from_dense(dense, backend)
        except ValueError as error:
            raise ValueError(f"{slot}: {error}") from None
    if backend is None:
        _warn_if_slow(list(packed.values()))

    # Nothing below can fail, so a refusal above has left the model as it was.
    for key, weight in packed.items():
        _install(nn.Parameter(weight, requires_grad=False), holders[key])
    return model


def densify_(model: Model) -> Model:
    """Replaces each packed weight by a trainable dense parameter with the same values, zeros included."""
    for slots in _holders(model).values():
        if isinstance(weight := slots[0].weight, Sparse24Weight):
            _install(nn.Parameter(weight.to_dense()), slots)
    return model


def _install(parameter: nn.Parameter, slots: list[_Slot]) -> None:
    for slot in slots:
        setattr(slot.module, slot.attribute, parameter)
