"""The ways in which a layer can train on dense master weights."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sparse_compile.ops import int8, training
from sparse_compile.ops.backends import BACKENDS, NotAcceleratedWarning, backend_for
from sparse_compile.ops.linear import check_input


class Choice(NamedTuple):
    backend: str
    shortfall: str | None = None  # why it is not accelerated, unless it was asked for


def _warned(choice: Choice) -> str:
    if choice.shortfall:
        warnings.warn(f"training is not accelerated: {choice.shortfall}", NotAcceleratedWarning, stacklevel=1)
    return choice.backend


def _choose_sparse(asked: str | None, n: int, k: int, device: torch.device, dtype: torch.dtype) -> Choice:
    if asked and (obstacle := BACKENDS[asked].obstacle(device, dtype)):
        raise RuntimeError(f"the {asked} back end cannot run here: {obstacle}")
    backend = asked or backend_for(n, k, device, dtype, None)
    if asked or BACKENDS[backend].has_kernels:
        return Choice(backend)
    cause = BACKENDS["sm80"].obstacle(device, dtype) or f"a {n}x{k} weight is too small to gain"
    return Choice("dense", f"the pruned matrices go through dense products, because {cause}")


def _choose_int8(device: torch.device, dtype: torch.dtype) -> Choice:
    if obstacle := int8.obstacle(device, dtype):
        return Choice("torch", f"int8 goes through torch's product, because {obstacle}")
    return Choice("sm90")


# The device and the dtype are known only at a call: a model may yet be moved, or run under autocast.
@torch.compiler.assume_constant_result
def _sparse_backend(asked: str | None, n: int, k: int, device: torch.device, dtype: torch.dtype) -> str:
    return _warned(_choose_sparse(asked, n, k, device, dtype))


@torch.compiler.assume_constant_result
def _int8_backend(device: torch.device, dtype: torch.dtype) -> str:
    return _warned(_choose_int8(device, dtype))


class Recipe:
    def choice(self, weight: torch.Tensor, dtype: torch.dtype) -> Choice:
        raise NotImplementedError

    def product(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        raise NotImplementedError

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """As `F.linear`. Under autocast, the weight is cast by the kernel that prunes or rounds it."""
        dtype, kind = weight.dtype, weight.device.type
        if not weight.is_meta and torch.is_autocast_enabled(kind) and dtype.itemsize < 8:
            dtype = torch.get_autocast_dtype(kind)
            x = x.to(dtype) if x.is_floating_point() and x.dtype.itemsize < 8 else x
            bias = None if bias is None else bias.to(dtype)
        check_input(x, dtype, *weight.shape)
        rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
        return self.product(rows, weight, bias).view(*x.shape[:-1], weight.shape[0])


@dataclass(frozen=True)
class Pruned(Recipe):
    operand: str  # "weight" or "input"
    backend: str | None = None

    def __str__(self) -> str:
        return f"2:4 {self.operand}s"

    def choice(self, weight: torch.Tensor, dtype: torch.dtype) -> Choice:
        return _choose_sparse(self.backend, weight.shape[0], weight.shape[1], weight.device, dtype)

    def product(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        backend = _sparse_backend(self.backend, weight.shape[0], weight.shape[1], weight.device, x.dtype)
        if self.operand == "weight":
            if backend == "dense":
                return F.linear(x, training.masked(weight), bias)
            return training.PrunedWeightProducts.apply(x, weight, bias, backend)
        if backend == "dense":
            return F.linear(training.masked(x), weight, bias)
        return training.PrunedInputProducts.apply(x, weight, bias, backend)


@dataclass(frozen=True)
class Int8(Recipe):
    weight_gradient: bool

    def __str__(self) -> str:
        return "int8" if self.weight_gradient else "int8, but for the weight's gradient"

    def choice(self, weight: torch.Tensor, dtype: torch.dtype) -> Choice:
        return _choose_int8(weight.device, dtype)

    def product(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        _int8_backend(weight.device, x.dtype)
        return training.Int8Products.apply(x, weight, bias, self.weight_gradient)


def prunes_weight(recipe: Recipe | None) -> bool:
    return isinstance(recipe, Pruned) and recipe.operand == "weight"
