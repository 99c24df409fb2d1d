"""Tells sparse and int8 kernels by their names."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    variants: str  # a regex of the variant names that promise such kernels
    kernels: str

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if re.search(self.kernels, name, re.IGNORECASE)]


# Inductor names its pointwise and reduction kernels after neighbouring ops, so those prove nothing.
KINDS = (
    Kind("sparse", "sparse|2:4", "^(?!triton_(poi|red|per)_).*(sparse|spmm)"),
    Kind("int8", "int8", "^(?!triton_(poi|red|per)_).*(int8|int_mm|i8|s8|igemm|imma)"),
)

GENERATED = "Inductor's generated code"  # stands for its C++ kernels, which a profile does not name
