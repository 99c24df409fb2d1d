"""Tells sparse and int8 kernels by their names."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple


@functools.lru_cache(2**14)  # the same long names come up in record after record
def _matches(pattern: str, name: str) -> bool:
    return re.search(pattern, name, re.IGNORECASE) is not None


class Kind(NamedTuple):
    name: str
    variants: str  # a regex of the variant names that promise such kernels
    kernels: str

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if _matches(self.kernels, name)]


# Inductor names its pointwise and reduction kernels after neighbouring ops, so those prove nothing.
KINDS = (
    Kind("sparse", "sparse|2:4", "^(?!triton_(poi|red|per)_).*(sparse|spmm)"),
    Kind("int8", "int8", "^(?!triton_(poi|red|per)_).*(int8|int_mm|i8|s8|igemm|imma)"),
)

GENERATED = "Inductor's generated code"  # stands for its C++ kernels, which a profile does not name
