"""Layers that train by a recipe.

Such a layer gets a subclass of its class, with another `forward`. Its parameters stay plain tensors, so that
optimizers, checkpoints, DDP and FSDP see nothing new.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparse_compile.nn import multihead
from sparse_compile.nn.recipes import Recipe


class _Trainable(nn.Module):
    recipe: Recipe | None  # None where only a child has one
    plain_class: type

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias) if self.recipe is None else self.recipe.linear(x, weight, bias)

    def extra_repr(self) -> str:
        return ", ".join(
            filter(None, [super().extra_repr(), f"training={self.recipe}" if self.recipe else ""])
        )

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return blank_layer, (self.plain_class,), self.__getstate__()  # pickle finds classes by name


# Without gradients, nn.TransformerEncoder hands its layers a padded batch as a nested tensor.
def _nested(sequences: list[Tensor], like: Tensor) -> Tensor:
    return torch.nested.as_nested_tensor(sequences, layout=like.layout)


class _Linear(_Trainable, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return _nested([self._linear(part, self.weight, self.bias) for part in input.unbind()], input)
        return self._linear(input, self.weight, self.bias)


class _Attention(_Trainable, nn.MultiheadAttention):
    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        inputs, whole, bias = (query, key, value), self.in_proj_weight, self.in_proj_bias
        if whole is not None and query is key and key is value:
            return list(self._linear(query, whole, bias).chunk(3, -1))
        if whole is not None and self.embed_dim % 4:  # a third of the weight would be tiled another way
            return [self._linear(x, whole, bias).chunk(3, -1)[i] for i, x in enumerate(inputs)]
        weights = (
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if whole is None else whole.chunk(3)
        )
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return [self._linear(*operands) for operands in zip(inputs, weights, biases, strict=True)]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:
            if not (query is key is value) or need_weights or attn_mask is not None:
                raise RuntimeError("a nested tensor takes only self-attention, with no mask and no weights")
            return _nested(
                [self.forward(x, x, x, need_weights=False)[0] for x in query.unbind()], query
            ), None

        is_batched, projections = query.ndim == 3, self._project(query, key, value)
        if not is_batched:
            projections = [x[None] for x in projections]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        elif not self.batch_first:
            projections = [x.transpose(0, 1) for x in projections]
        mixed, weights = multihead.attend(
            self, projections, key_padding_mask, attn_mask, is_causal, need_weights
        )

        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        mixed = mixed[0] if not is_batched else mixed if self.batch_first else mixed.transpose(0, 1)
        return self.out_proj(mixed), weights


@functools.cache
def _subclass(plain: Any) -> type[nn.Module]:
    ours = _Linear if issubclass(plain, nn.Linear) else _Attention
    return type(plain.__name__, (ours, plain), {"plain_class": plain})


def blank_layer(plain: type) -> nn.Module:
    """Pickles of whole models name this function, and the hook below: both keep their names and module."""
    return object.__new__(_subclass(plain))


def shun_fast_path(module: nn.Module, inputs: object) -> None:
    """Unless a layer has a hook, nn.TransformerEncoderLayer in eval mode multiplies by its weight itself."""


def recipe_of(module: nn.Module) -> Recipe | None:
    return module.recipe if isinstance(module, _Trainable) else None


def has_own_forward(module: nn.Module) -> bool:
    known = nn.Linear, nn.MultiheadAttention, _Linear, _Attention
    return "forward" in vars(module) or type(module).forward not in [kind.forward for kind in known]


def _assign(module: Any, recipe: Recipe | None, is_needed: bool) -> None:
    hooks, plain = module._forward_pre_hooks, module.__class__
    if is_needed and not isinstance(module, _Trainable):
        module.__class__ = _subclass(plain)
        module.register_forward_pre_hook(shun_fast_path)
    if not isinstance(module, _Trainable):
        return
    module.recipe = recipe
    if not is_needed and type(module) is _subclass(module.plain_class):  # FSDP may have subclassed it again
        module.__class__ = module.plain_class
        del module.recipe, hooks[next(number for number, hook in hooks.items() if hook is shun_fast_path)]


def assign(model: nn.Module, recipes: dict[nn.Module, Recipe | None]) -> None:
    """Gives these layers of the model their recipes. None makes one plain again."""
    for module, recipe in recipes.items():
        _assign(module, recipe, recipe is not None)
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):  # its own forward never calls out_proj
            recipe = recipe_of(module)
            _assign(module, recipe, recipe is not None or recipe_of(module.out_proj) is not None)
