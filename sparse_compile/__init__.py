"""2:4, block sparsity and int8 for PyTorch. Names load on first use, so this does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparse_compile import blocksparse
    from sparse_compile.inductor.explanation import explain
    from sparse_compile.nn import (
        NotAcceleratedWarning,
        Sparse24Weight,
        decay_pruned_,
        densify_,
        sparsify_,
        train_in_int8_,
    )

__all__ = [
    "NotAcceleratedWarning",
    "Sparse24Weight",
    "blocksparse",
    "decay_pruned_",
    "densify_",
    "explain",
    "sparsify_",
    "train_in_int8_",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "blocksparse":
        return importlib.import_module(f"{__name__}.{name}")
    module = "inductor.explanation" if name == "explain" else "nn"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
