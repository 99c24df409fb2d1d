"""`sparsify_` and `densify_`, which convert a model in place."""

import warnings

import torch
from torch import nn

from sparse_compile.nn import checkpoints, slots, trainable
from sparse_compile.nn.reasons import shortfall
from sparse_compile.nn.recipes import prunes_weight
from sparse_compile.nn.slots import Filter, Model, Slot
from sparse_compile.nn.training import convert, pruned_part, pruned_weights, pruning_recipe
from sparse_compile.nn.weight import Sparse24Weight
from sparse_compile.ops import pattern
from sparse_compile.ops.backends import NotAcceleratedWarning
from sparse_compile.ops.tiles import prune_tiles


def _pruned(slot: Slot, prune: bool) -> torch.Tensor:
    slots.check_plain(slot, needs_values=True)
    weight = slot.weight.detach()
    if prunes_weight(trainable.recipe_of(slot.module)):
        return pattern.prune(
            prune_tiles(weight)
        )  # which has more to drop only from tiles that are not finite
    if not prune and (where := pattern.violation(weight)):
        raise ValueError(f"{slot} is not 2:4 ({where}); pass prune=True")
    return pattern.prune(weight) if prune else weight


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
    filter: Filter | None = None,
    backend: str | None = None,
    quantize: str | None = None,
    training: bool = False,
    operand: str = "weight",
) -> Model:
    """Replaces the weights of `nn.Linear` and `nn.MultiheadAttention` layers by frozen, packed 2:4 weights.

    A weight that was pruned in training keeps its mask.

    Args:
        prune: keep the two largest magnitudes in each four columns. Without it, weights must be 2:4 already.
        filter: given a layer and its name, says whether to convert it. The default is every layer.
        backend: "sm90", "sm80", "cusparselt", "dense" or "reference". By default, each weight's best.
        quantize: "int8" or "fp8": weights get a scale for each output, and inputs one for each token.
        training: keep the dense weights, and prune them afresh in each step.
        operand: what training prunes: "weight", or each layer's "input".

    Raises:
        ValueError: naming the first layer that cannot be converted. The model is then unchanged.
    """
    if training and quantize:
        raise ValueError("training is either 2:4 or int8; for int8, call train_in_int8_")
    if operand != "weight" and not training:
        raise ValueError(f"operand={operand!r} goes with training=True")
    chosen = slots.select(model, filter, "sparsify_")
    if training:
        recipe = pruning_recipe(operand, backend)
        convert(model, slots.untied(model, chosen) if operand == "weight" else chosen, recipe)
        return model

    for slot in chosen:
        if isinstance(slot.weight, Sparse24Weight) and quantize not in (None, slot.weight.quantize):
            raise ValueError(f"{slot} is packed already, and not as {quantize}; call densify_ first")
    chosen = slots.untied(model, chosen)
    holders, packed = slots.holders(model), dict[int, Sparse24Weight]()
    for slot in chosen:
        if isinstance(slot.weight, Sparse24Weight) or id(slot.weight) in packed:
            continue
        dense = _pruned(slot, prune)
        try:
            packed[id(slot.weight)] = Sparse24Weight.from_dense(dense, backend, quantize)
        except ValueError as error:
            raise ValueError(f"{slot}: {error}") from None
    if backend is None:
        _warn_if_slow({holders[key][0].key: weight for key, weight in packed.items()})

    # Nothing below can fail, so a refusal above has left the model as it was.
    trainable.assign(model, {slot.module: None for slot in chosen})
    for key, weight in packed.items():
        _install(nn.Parameter(weight, requires_grad=False), holders[key])
    return model


def densify_(model: Model, *, masked: bool = True) -> Model:
    """Makes every converted layer plain again. A packed weight becomes a trainable one, zeros included.

    Args:
        masked: zero what training prunes at present, so that the model computes what it did. With False,
            the master weights stay whole.
    """
    with torch.no_grad():
        for master in pruned_weights(model) if masked else []:
            master.sub_(pruned_part(master))
    trainable.assign(model, {slot.module: None for slot in slots.linear_weights(model)})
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
