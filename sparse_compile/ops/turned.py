"""The two sparse products of a pruned input. Only Hopper's kernel does them without transposing a copy."""

import torch
from torch import Tensor

from sparse_compile.ops.linear import check_operand, check_packed, linear24

_library = torch.library.Library("sparse_compile", "FRAGMENT")
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides
_library.define(
    "packed_by_dense(Tensor packed, SymInt rows, Tensor weight, Tensor? bias, str backend) -> Tensor",
    tags=_TAGS,
)
_library.define("turned_by_packed(Tensor x, Tensor packed, SymInt rows, str backend) -> Tensor", tags=_TAGS)

# The packed matrix's first rows @ weight.T + bias. Neither op has a gradient.
packed_by_dense = torch.ops.sparse_compile.packed_by_dense.default
# x.T @ the transpose of those rows.
turned_by_packed = torch.ops.sparse_compile.turned_by_packed.default


def _has_kernel(matrix: Tensor, packed: Tensor, rows: int, backend: str) -> bool:
    if matrix.ndim != 2:
        raise RuntimeError(f"the dense factor must be a matrix, not {tuple(matrix.shape)}")
    check_packed(matrix, packed, rows, backend)
    return backend == "sm90" and matrix.itemsize == 2 and rows * matrix.numel() > 0


def _packed_by_dense(packed: Tensor, rows: int, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    if bias is not None:
        check_operand("bias", bias, weight, len(weight), weight.dtype)
    if _has_kernel(weight, packed, rows, backend):
        from sparse_compile.kernels import sparse_gemm  # needs NVIDIA's packages

        return sparse_gemm.packed_by_dense(backend, packed, rows, weight, bias)
    y = linear24(weight, packed, None, rows, backend).t().clone(memory_format=torch.contiguous_format)
    return y if bias is None else y.add_(bias)


def _turned_by_packed(x: Tensor, packed: Tensor, rows: int, backend: str) -> Tensor:
    if _has_kernel(x.t(), packed, rows, backend):
        from sparse_compile.kernels import sparse_gemm

        return sparse_gemm.turned_by_packed(backend, x, packed, rows)
    return linear24(x.t(), packed, None, rows, backend)


_library.impl("packed_by_dense", _packed_by_dense, "CompositeExplicitAutograd")
_library.impl("turned_by_packed", _turned_by_packed, "CompositeExplicitAutograd")


@torch.library.register_fake(packed_by_dense, lib=_library)
def _empty_result(packed: Tensor, rows: int, weight: Tensor, *_: object) -> Tensor:
    return weight.new_empty((rows, weight.shape[0]))


@torch.library.register_fake(turned_by_packed, lib=_library)
def _empty_gradient(x: Tensor, packed: Tensor, rows: int, backend: str) -> Tensor:
    return x.new_empty((x.shape[1], rows))
