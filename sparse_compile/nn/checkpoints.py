"""Makes a converted module's `state_dict` plain tensors, which any file format can hold, and reads it back.

Under a weight's own key stand its kept values. Their shape fits no dense layer, so that a model which was not
converted refuses them, even with `strict=False`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sparse_compile.nn.copies import packed_like
from sparse_compile.nn.stored import FORMAT, Stored, check_format
from sparse_compile.nn.weight import Sparse24Weight


def _packed(module: nn.Module, prefix: str) -> Iterator[tuple[str, Sparse24Weight]]:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(parameter, Sparse24Weight):
            yield prefix + name, parameter


def _save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for key, weight in _packed(module, prefix):
        if state[key] is weight:  # keep_vars=True asks for the parameters themselves
            continue
        state[key], state[f"{key}.positions"], columns, scale = weight.to_stored()
        state[f"{key}.format"] = torch.tensor([FORMAT, columns], device=weight.device)
        if scale is not None:
            state[f"{key}.scale"] = scale


def _read(state: dict[str, Any], key: str, like: Sparse24Weight) -> Sparse24Weight:
    positions, header, scale = (state.pop(f"{key}.{part}", None) for part in ("positions", "format", "scale"))
    source = state[key]
    if positions is not None or header is not None or scale is not None:
        if positions is None or header is None:
            raise ValueError(f"{key}.{'format' if header is None else 'positions'} is missing")
        numbers = header.flatten().long().tolist()
        check_format(numbers[0] if numbers else FORMAT)
        if len(numbers) != 2:
            raise ValueError(f"{key}.format must hold a version and a number of columns")
        scale = None if scale is None else scale.to(like.device, copy=True)
        entries = Stored(source.to(like.device), positions.to(like.device), numbers[1], scale).entries()
        if entries.dtype is like.reads.quantized and entries.shape == like.shape:
            return Sparse24Weight.from_entries(entries, scale, like.dtype, like.backend)
        source = entries if scale is None else entries.float() * scale[:, None]
    if source.shape != like.shape:
        raise ValueError(
            f"the checkpoint's shape is {tuple(source.shape)}, and the model's {tuple(like.shape)}"
        )
    return packed_like(source, like)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Whatever form a weight comes in, torch gets it packed: `assign=True` would install it as it is."""
    errors = others[-1]
    for key, weight in _packed(module, prefix):
        if isinstance(state.get(key), torch.Tensor):
            try:
                state[key] = _read(state, key, weight)
            except ValueError as error:
                errors.append(f"{key}: {error}")
                state[key] = weight


def remove_hooks(module: nn.Module) -> None:
    # Handles would not survive a copy or a pickle of the module.
    for hooks in module._state_dict_hooks, module._load_state_dict_pre_hooks:
        for number in [n for n, hook in hooks.items() if getattr(hook, "hook", hook) in (_save, _load)]:
            del hooks[number]


def add_hooks(module: nn.Module) -> None:
    remove_hooks(module)
    module.register_state_dict_post_hook(_save)
    module.register_load_state_dict_pre_hook(_load)
