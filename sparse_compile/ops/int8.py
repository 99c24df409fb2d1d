"""The ops of int8 training. None has a gradient, and those that give int8 fill its rows up to sixteens."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.ops.backends import BACKENDS, runs_kernels
from sparse_compile.ops.linear import check_operand
from sparse_compile.ops.quantize import quantize_rows

_ALIGNMENT = 16
_LONGEST_SUM = 2**17  # of products of up to 127 * 127, that int32 holds

_library = torch.library.Library("sparse_compile", "FRAGMENT")
for _schema in (
    "int8_product(Tensor a, Tensor a_scale, Tensor b, Tensor? b_scale, Tensor? bias, ScalarType dtype) "
    "-> Tensor",
    "transpose_int8(Tensor q) -> Tensor",
    "round_gradient(Tensor grad, Tensor? w_scale, Tensor? x_scale) -> (Tensor, Tensor, Tensor, Tensor)",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides))

# a @ b.T, with a scale for each row of either, plus bias.
int8_product = torch.ops.sparse_compile.int8_product.default
transpose_int8 = torch.ops.sparse_compile.transpose_int8.default
# grad * w_scale in int8 and its rows' scales, then the same of grad.T * x_scale. For None, there are no rows.
round_gradient = torch.ops.sparse_compile.round_gradient.default


@functools.cache
def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this project's int8 product cannot run there. torch's then does, and is rescaled apart."""
    if device.type != "cuda":
        return f"the kernel needs a Hopper GPU, and this is {device.type}"
    if dtype.itemsize != 2:
        return f"the kernel gives float16 or bfloat16, not {str(dtype).removeprefix('torch.')}"
    return BACKENDS["sm90"].obstacle(device, dtype)


def _empty_lines(like: Tensor, lines: int, length: int) -> Tensor:
    return like.new_empty((lines, (length + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT), dtype=torch.int8)


def _aligned(q: Tensor) -> Tensor:
    if q.shape[1] % _ALIGNMENT or not q.is_contiguous() or q.data_ptr() % _ALIGNMENT:
        return F.pad(q, (0, -q.shape[1] % _ALIGNMENT)).contiguous()
    return q


def _check_matrix(name: str, matrix: Tensor, is_int8: bool) -> None:
    """The kernels get bare addresses, so whatever would take them out of bounds stops before them."""
    is_floats = matrix.is_floating_point() and matrix.itemsize > 1
    if matrix.ndim != 2 or not (matrix.dtype is torch.int8 if is_int8 else is_floats):
        kind = "int8" if is_int8 else "floats"
        raise RuntimeError(f"{name} must be a matrix of {kind}, not {tuple(matrix.shape)} of {matrix.dtype}")


@torch.library.register_fake(transpose_int8, lib=_library)
def _empty_transpose(q: Tensor) -> Tensor:
    return _empty_lines(q, q.shape[1], q.shape[0])


def _transpose_int8(q: Tensor) -> Tensor:
    _check_matrix("q", q, is_int8=True)
    if not (q.numel() and runs_kernels(q.device)):
        return F.pad(q.t(), (0, -len(q) % _ALIGNMENT)).clone(memory_format=torch.contiguous_format)
    from sparse_compile.kernels.transpose_bytes import transpose_bytes  # needs NVIDIA's packages

    transpose_bytes(_aligned(q), result := _empty_transpose(q))
    return result


@torch.library.register_fake(round_gradient, lib=_library)
def _empty_rounded(grad: Tensor, w_scale: Tensor | None, x_scale: Tensor | None) -> tuple[Tensor, ...]:
    (m, n), parts = grad.shape, list[Tensor]()
    for lines, length in (0 if w_scale is None else m, n), (0 if x_scale is None else n, m):
        parts += _empty_lines(grad, lines, length), grad.new_empty(lines, dtype=torch.float32)
    return tuple(parts)


def _round_gradient(grad: Tensor, w_scale: Tensor | None, x_scale: Tensor | None) -> tuple[Tensor, ...]:
    _check_matrix("grad", grad, is_int8=False)
    parts, sides = _empty_rounded(grad, w_scale, x_scale), list[tuple[Tensor, ...]]()
    for name, weights, axis, results in (
        ("w_scale", w_scale, 1, parts[:2]),
        ("x_scale", x_scale, 0, parts[2:]),
    ):
        if weights is not None:
            check_operand(name, weights, grad, grad.shape[axis], torch.float32)
        sides.append(() if weights is None else (weights.contiguous().view(-1), *results))
    if not (grad.numel() and any(sides)):
        return tuple(part.zero_() for part in parts)
    if runs_kernels(grad.device):
        from sparse_compile.kernels import round_gradient as kernel

        kernel.round_gradient(grad, *sides)
        return parts
    for side, lines in zip(sides, (grad, grad.t()), strict=True):
        if side:
            q, scale = quantize_rows(lines * side[0], torch.int8)
            side[1].copy_(_aligned(q))
            side[2].copy_(scale.view(-1))
    return parts


def _parts(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(_aligned(a).split(_LONGEST_SUM, 1), _aligned(b).split(_LONGEST_SUM, 1), strict=True)


def _torch_sums(a: Tensor, b: Tensor) -> Tensor:
    m, n = len(a), len(b)
    if not (a.numel() and n):
        return a.new_zeros((m, n), dtype=torch.int32)
    if a.is_cuda:  # cuBLAS wants over 16 rows, and all else in eights
        a, b = F.pad(a, (0, 0, 0, -m % 32)), F.pad(b, (0, 0, 0, -n % 8))
    return torch._int_mm(a.contiguous(), b.contiguous().t())[:m, :n]


def _int8_product(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    _check_matrix("a", a, is_int8=True)
    _check_matrix("b", b, is_int8=True)
    (m, k), n, y = a.shape, len(b), None
    check_operand("b", b, a, n * k, torch.int8)
    check_operand("a_scale", a_scale, a, m, torch.float32)
    for name, vector, kind in ("b_scale", b_scale, torch.float32), ("bias", bias, dtype):
        if vector is not None:
            check_operand(name, vector, a, n, kind)

    if m * n * k and obstacle(a.device, dtype) is None:
        from sparse_compile.kernels.sparse_gemm import sparse_gemm

        for part in _parts(a, b):
            y = sparse_gemm(
                "sm90", *part, bias if y is None else None, n, (a_scale, b_scale), dtype, residual=y
            )
        assert y is not None
        return y
    with torch.profiler.record_function("sparse_compile int8 on torch's product: not accelerated"):
        y = sum(_torch_sums(*part).float() for part in _parts(a, b)) * a_scale.reshape(m, 1)
        y = y if b_scale is None else y * b_scale.reshape(n)
        return (y if bias is None else y + bias).to(dtype).contiguous()


@torch.library.register_fake(int8_product, lib=_library)
def _empty_product(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Any, bias: Any, dtype: torch.dtype
) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


for _implementation in _int8_product, _transpose_int8, _round_gradient:
    _library.impl(_implementation.__name__[1:], _implementation, "CompositeExplicitAutograd")
