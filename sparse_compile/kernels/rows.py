"""Tensors as the kernels want them: rows that each start on 16 bytes."""

import torch


def empty_rows(like: torch.Tensor, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    padding = -columns % (16 // dtype.itemsize)
    matrix = like.new_empty((rows, columns + padding), dtype=dtype)
    return matrix[:, :columns] if padding else matrix


def as_rows(tensor: torch.Tensor, columns: int) -> tuple[torch.Tensor, int]:
    """`tensor`, or a copy if it must be, and the bytes from one of its rows to the next."""
    item = tensor.itemsize
    if tensor.is_contiguous():
        stride = columns * item
    else:
        tensor = tensor.reshape(-1, columns)
        stride = tensor.stride(0) * item if tensor.stride(1) == 1 else 0
    if stride < columns * item or (stride | tensor.data_ptr()) % 16:
        matrix = tensor.view(-1, columns)
        tensor = empty_rows(tensor, len(matrix), columns, tensor.dtype).copy_(matrix)
        stride = tensor.stride(0) * item
    return tensor, stride
