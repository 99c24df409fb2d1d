"""A linear layer's three products, with the gradient passing straight through pruning and rounding.

Each takes x[m, k] and a bias in the dtype of the products, and the master weight [n, k] in any.
"""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from sparse_compile.ops.backends import runs_kernels
from sparse_compile.ops.int8 import int8_product, round_gradient, transpose_int8
from sparse_compile.ops.linear import linear24
from sparse_compile.ops.quantize import quantize_input
from sparse_compile.ops.tiles import pack_tiles, tile_mask
from sparse_compile.ops.turned import packed_by_dense, turned_by_packed

Gradients = tuple[torch.Tensor | None, ...]


def masked(matrix: torch.Tensor) -> torch.Tensor:
    """With zeros for what is pruned, for a dense product."""
    return matrix.where(tile_mask(matrix.detach()), matrix - matrix.detach())


def _bias_gradient(ctx: Any, grad: torch.Tensor) -> torch.Tensor | None:
    return grad.sum(0) if ctx.needs_input_grad[2] else None


class PrunedWeightProducts(torch.autograd.Function):
    """The result and the input's gradient are sparse products."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, backend: str
    ) -> torch.Tensor:
        packed, transposed = pack_tiles(weight.detach(), x.dtype, backend)
        ctx.save_for_backward(x if weight.requires_grad else None, transposed if x.requires_grad else None)
        ctx.backend, ctx.inputs = backend, weight.shape[1]
        return linear24(x, packed, bias, weight.shape[0], backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        x, transposed = ctx.saved_tensors
        # First, so that Inductor writes `grad` out once. For an op that it does not know, it makes a copy.
        grad_weight = None if x is None else grad.t() @ x
        grad_x = None if transposed is None else linear24(grad, transposed, None, ctx.inputs, ctx.backend)
        return grad_x, grad_weight, _bias_gradient(ctx, grad), None


class PrunedInputProducts(torch.autograd.Function):
    """The result and the weight's gradient are sparse products, in which x takes the place of the weight."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, backend: str
    ) -> torch.Tensor:
        (packed, transposed), cast = pack_tiles(x.detach(), x.dtype, backend), weight.to(x.dtype)
        ctx.save_for_backward(transposed if weight.requires_grad else None, cast if x.requires_grad else None)
        ctx.backend, ctx.inputs = backend, weight.shape[1]
        return packed_by_dense(packed, x.shape[0], cast, bias, backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        transposed, cast = ctx.saved_tensors
        grad_x = None if cast is None else grad @ cast  # the dense product first, as above
        grad_weight = (
            None if transposed is None else turned_by_packed(grad, transposed, ctx.inputs, ctx.backend)
        )
        return grad_x, grad_weight, _bias_gradient(ctx, grad), None


def _rounded(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    has_kernel = matrix.is_cuda and matrix.itemsize <= 4 and not torch.compiler.is_compiling()
    return quantize_input(matrix.detach(), torch.int8, has_kernel and runs_kernels(matrix.device))


class Int8Products(torch.autograd.Function):
    """x and the weight are rounded once, with a scale for each row, and serve both directions.

    In the backward products those scales lie along the sum, so they move into the gradient before that is
    rounded. Scales for the columns of x would do too, but then a token with a large gradient and a small
    input, such as silence before a norm, would drown the others and add nothing itself.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, all_in_int8: bool
    ) -> torch.Tensor:
        rounded_x, rounded_weight, nothing = _rounded(x), _rounded(weight), (None, None)
        ctx.save_for_backward(
            *(nothing if not weight.requires_grad else rounded_x if all_in_int8 else (x, None)),
            *(rounded_weight if x.requires_grad else nothing),
        )
        return int8_product(*rounded_x, *rounded_weight, bias, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        (x, x_scale, weight, w_scale), grad_x, grad_weight = ctx.saved_tensors, None, None
        rounded = round_gradient(grad, w_scale, x_scale)
        if weight is not None:
            grad_x = int8_product(*rounded[:2], transpose_int8(weight), None, None, grad.dtype)
        if x_scale is not None:
            grad_weight = int8_product(*rounded[2:], transpose_int8(x), None, None, grad.dtype)
        elif x is not None:
            grad_weight = grad.t() @ x
        return grad_x, grad_weight, _bias_gradient(ctx, grad), None
