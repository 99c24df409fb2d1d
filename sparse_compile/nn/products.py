"""torch's matrix products, with a packed weight as the right factor."""

import torch

from sparse_compile.nn import unfused
from sparse_compile.nn.weight import Sparse24Weight, handles, refusal

aten = torch.ops.aten

handles(aten._native_multi_head_attention.default)(unfused.multi_head_attention)
handles(aten._transformer_encoder_layer_fwd.default)(unfused.encoder_layer)


@handles(aten.mm.default, aten.bmm.default)
def _product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if isinstance(left, Sparse24Weight):
        raise refusal("being the left factor of a product")
    assert isinstance(right, Sparse24Weight)
    if right.reads.transposed:
        return right.linear(left, bias)
    # x @ W sums along the axis that is not 2:4. Autograd asks for it, to reach a frozen layer's input.
    y = left @ right.to_dense()
    return y if bias is None else y + bias


@handles(aten.addmm.default)
def _addmm(
    bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    if beta == alpha == 1 and bias.shape == right.shape[1:]:
        return _product(left, right, bias)
    y = alpha * _product(left, right)
    return y + beta * bias if beta else y
