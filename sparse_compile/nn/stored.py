"""The form in which checkpoints hold a 2:4 weight. It is the same on every device and back end."""

from __future__ import annotations

from typing import NamedTuple

import torch

from sparse_compile.ops import pattern
from sparse_compile.ops.quantize import SCHEMES

FORMAT = 1


def check_format(number: int) -> None:
    if number != FORMAT:
        raise ValueError(f"this 2:4 weight is stored in format {number}; upgrade sparse-compile to read it")


class Stored(NamedTuple):
    values: torch.Tensor  # [rows, groups, 2]: what each group of four columns keeps
    positions: torch.Tensor  # [rows, groups] bytes: their columns in the group, as `first | second << 2`
    columns: int
    scale: torch.Tensor | None  # [rows] in fp32, if the values are 8-bit

    @classmethod
    def of(cls, entries: torch.Tensor, scale: torch.Tensor | None) -> Stored:
        return cls(*pattern.compress(entries), entries.shape[1], scale)

    def entries(self) -> torch.Tensor:
        """The matrix, with its zeros. Parts that do not fit together raise ValueError."""
        values, positions, columns, scale = self
        groups = (*values.shape[:1], -(-columns // 4))
        if values.shape != (*groups, 2) or positions.shape != groups or positions.dtype != torch.uint8:
            raise ValueError(
                f"values {tuple(values.shape)} and positions {tuple(positions.shape)} of {positions.dtype} "
                f"are not those of a 2:4 weight with {columns} columns"
            )
        if values.dtype in SCHEMES.values():
            if scale is None or scale.shape != groups[:1] or scale.dtype != torch.float32:
                raise ValueError(f"values of {values.dtype} need one float32 scale for each row")
        elif scale is not None or not values.is_floating_point() or values.itemsize == 1:
            raise ValueError(
                f"values of {values.dtype} must be int8 or float8_e4m3fn with scales, or floats without"
            )
        if len(wrong := ((positions > 15) | (positions & 3 >= positions >> 2)).nonzero()):
            row, group = wrong[0].tolist()
            raise ValueError(
                f"weight is not 2:4 (row {row}, columns {4 * group}-{4 * group + 3} have bad positions)"
            )
        return pattern.expand(values, positions)[:, :columns]
