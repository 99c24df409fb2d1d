"""The host's view of matrix.cuh."""

import ctypes

import torch

from sparse_compile.kernels.product import LARGEST, TYPES
from sparse_compile.kernels.rows import as_rows, empty_rows


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("stride", ctypes.c_uint64),
        ("rows", ctypes.c_int),
        ("columns", ctypes.c_int),
    )


def readable(matrix: torch.Tensor, element: torch.dtype) -> tuple[torch.Tensor, Matrix]:
    """`matrix`, or a copy if it must be, in `element` or fp32. Hold on to it until the launch."""
    if max(matrix.shape) > LARGEST:
        raise ValueError(f"the kernels take sizes up to {LARGEST}, not {tuple(matrix.shape)}")
    held = matrix if matrix.dtype is element else matrix.float()
    if matrix.shape[1] * held.itemsize % 16:  # a view's last row may have no padding
        held = empty_rows(held, len(held), held.shape[1], held.dtype).copy_(held)
    held, stride = as_rows(held, matrix.shape[1])
    return held, Matrix(held.data_ptr(), stride, *matrix.shape)


def element_for(dtype: torch.dtype) -> torch.dtype:
    """For a kernel that writes no floats, and so reads its input as it is."""
    return dtype if dtype.itemsize == 2 else torch.bfloat16


def matrix_defines(dtype: torch.dtype, element: torch.dtype | None = None) -> dict[str, object]:
    return {"ELEMENT": TYPES[element or element_for(dtype)], "WIDE": int(dtype is torch.float32)}
