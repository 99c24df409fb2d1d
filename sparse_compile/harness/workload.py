"""What `Suite.build` returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from sparse_compile.harness.errors import UsageError

if TYPE_CHECKING:
    import torch

_DTYPES = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float"),
}


@dataclass(frozen=True)
class Workload:
    """One step of work: `model(*inputs)`, then as much of a training step as is asked for."""

    model: Callable[..., Any]
    inputs: Any  # one argument, or a tuple of them
    _: KW_ONLY

    # Training. A loss or an optimizer implies backward; with no loss, the output gradient is random.
    backward: bool = False
    loss: Callable[[Any], torch.Tensor] | None = None
    optimizer: torch.optim.Optimizer | None = None
    max_grad_norm: float | None = None
    autocast: torch.dtype | None = None

    # The check. The reference is the expected output, or a model that is run eagerly on fp32 inputs and
    # whose parameters have the same names. The default is `model` itself, in eager mode.
    reference: torch.Tensor | Callable[..., Any] | None = None
    tolerance: float | None = None  # of the relative error; the default goes by dtype
    check_rows: int | None = None  # compare only this much of the batch, along axis 0
    must_run: str | Sequence[str] | None = None  # regexes of kernels or ops; the default goes by variant name

    # max-autotune.
    backend: str = "inductor"
    regions: Sequence[torch.nn.Module] = ()  # parts of the model: if given, nothing else is compiled

    flops: float | None = None  # that count in a step: the same for every variant
    bytes: float | None = None  # the least that a step must move
    ideal_speedup: float | None = None  # over the baseline variant, such as 1 / density
    ideal_saving: float | None = None  # of the baseline's peak memory over this one's
    mask: torch.Tensor | None = None  # a matrix, True where work is kept: the site draws it

    def __post_init__(self) -> None:
        for name in "flops", "bytes", "ideal_speedup", "ideal_saving":
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise UsageError(f"the workload's {name} is {value}; give a finite number from 0 up, or none")
        if self.mask is not None and (self.mask.ndim != 2 or not self.mask.numel()):
            raise UsageError(f"the workload's mask is {list(self.mask.shape)}; give a matrix, or none")

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.inputs if isinstance(self.inputs, tuple) else (self.inputs,)

    @property
    def trains(self) -> bool:
        return self.backward or self.loss is not None or self.optimizer is not None


def dtype_name(spelling: str) -> str | None:
    """fp16, bf16 or fp32, from "bfloat16", "torch.half" and the like."""
    word = spelling.strip().lower().removeprefix("torch.")
    return next((others[0] for name, others in _DTYPES.items() if word == name or word in others), None)


def parse_dtype(spelling: str) -> torch.dtype:
    """The dtype behind such a spelling."""
    import torch

    for name, others in _DTYPES.items():
        if others[0] == dtype_name(spelling):
            return getattr(torch, name)
    raise ValueError(f"{spelling!r} is not a dtype; use fp16, bf16 or fp32")
