"""Converts a model for training: by `sparsify_(training=True)` for 2:4, and by `train_in_int8_`."""

import math
from typing import Any

import torch
from torch import nn

from sparse_compile.nn import slots, trainable
from sparse_compile.nn.recipes import Int8, Pruned, Recipe, prunes_weight
from sparse_compile.nn.slots import Filter, Model, Slot
from sparse_compile.nn.weight import Sparse24Weight
from sparse_compile.ops.backends import BACKENDS
from sparse_compile.ops.tiles import tile_mask

_BACKENDS = [name for name in BACKENDS if name != "cusparselt"]  # whose layout only NVIDIA's library writes


def pruning_recipe(operand: str, backend: str | None) -> Pruned:
    if operand not in ("weight", "input"):
        raise ValueError(f"operand must be 'weight' or 'input', not {operand!r}")
    if backend not in (None, *_BACKENDS):
        raise ValueError(f"training has no back end {backend!r}; choose from {', '.join(_BACKENDS)}")
    return Pruned(operand, backend)


def convert(model: nn.Module, chosen: list[Slot], recipe: Recipe) -> None:
    attention = {m.out_proj: m for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    for slot in chosen:
        if isinstance(slot.weight, Sparse24Weight):
            raise ValueError(f"{slot} is packed for inference; call densify_ first")
        slots.check_plain(slot, needs_values=False)
        for module in slot.module, attention.get(slot.module, slot.module):  # type: ignore[call-overload]
            if trainable.has_own_forward(module):
                cause = f"{type(module).__name__} has a forward of its own, which training would replace"
                raise ValueError(f"{slot}: {cause}; leave it out with filter=")
        if (earlier := trainable.recipe_of(slot.module)) not in (None, recipe):
            raise ValueError(f"{slot} trains with {earlier} already; call densify_ first")
    trainable.assign(model, {slot.module: recipe for slot in chosen})


def train_in_int8_(model: Model, *, filter: Filter | None = None, weight_gradient: bool = True) -> Model:
    """Runs the products of `nn.Linear` and `nn.MultiheadAttention` in int8. The weights stay as they are.

    Args:
        filter: given a layer and its name, says whether to convert it. The default is every layer.
        weight_gradient: False leaves that one of the three products in the model's own precision.

    Raises:
        ValueError: naming the first layer that cannot be converted. The model is then unchanged.
    """
    convert(model, slots.select(model, filter, "train_in_int8_"), Int8(weight_gradient))
    return model


def pruned_weights(model: nn.Module) -> list[torch.Tensor]:
    chosen = (s.weight for s in slots.linear_weights(model) if prunes_weight(trainable.recipe_of(s.module)))
    return list({id(weight): weight for weight in chosen}.values())


def pruned_part(weight: Any) -> torch.Tensor:
    """What the mask drops of a master weight, with zeros for what it keeps."""
    if not hasattr(weight, "device_mesh"):
        return weight.masked_fill(tile_mask(weight), 0)
    from torch.distributed.tensor import distribute_tensor

    whole = pruned_part(weight.full_tensor())  # FSDP's shards may cut through tiles
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)


@torch.no_grad()
def decay_pruned_(model: nn.Module, rate: float) -> None:
    """Adds `rate` times each weight that is pruned at present to its gradient, which settles the masks.

    Call it where gradients are clipped: once a step, and after a gradient scaler's `unscale_`.
    """
    if not 0 <= rate < math.inf:
        raise ValueError(f"the rate of decay is {rate}; give a finite number from 0 up")
    if not (weights := pruned_weights(model)):
        raise ValueError(
            "no weight of this model is pruned in training; call sparsify_(model, training=True)"
        )
    for weight in weights:
        if weight.grad is not None:
            weight.grad.add_(pruned_part(weight), alpha=rate)
