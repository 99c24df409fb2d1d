import random

import pytest
import torch
import torch.nn.functional as F

from sparse_compile.ops import pattern
from sparse_compile.ops.backends import BACKENDS
from sparse_compile.ops.linear import fused24, linear24, unpack24
from sparse_compile.ops.quantize import SCHEMES, quantize_input, quantize_rows


def packed_weight(target, n, k):
    weight = pattern.prune(target.randn(n, k))
    return weight, BACKENDS[target.backend].pack(weight)


@pytest.mark.parametrize("with_bias", [False, True])
def test_opcheck(target, with_bias):
    _, packed = packed_weight(target, 70, 36)
    bias = target.randn(70).requires_grad_() if with_bias else None
    torch.library.opcheck(
        linear24, (target.randn(2, 5, 36).requires_grad_(), packed, bias, 70, target.backend)
    )
    torch.library.opcheck(unpack24, (packed, 70, 36, target.dtype, target.backend))


def fused_operands(target, quantize, m, k, n):
    """The arguments of fused24 up to the dtype, and their product in fp32."""
    x, weight, bias = target.randn(m, k), pattern.prune(target.randn(n, k) / k**0.5), target.randn(n)
    x_scale = w_scale = None
    if quantize:
        (x, x_scale), (weight, w_scale) = (quantize_rows(t, SCHEMES[quantize]) for t in (x, weight))
        w_scale = w_scale.flatten()
    y = x.float() @ weight.float().t()
    packed = BACKENDS[target.backend].pack(weight)
    arguments = x, packed, bias, n, target.backend, x_scale, w_scale, target.dtype
    return arguments, (y * x_scale * w_scale if quantize else y) + bias


def test_the_fused_op_matches_fp32(target, quantize):
    target.tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 6e-3}[target.dtype]
    rng = random.Random(2)
    for m, k, n in [(1, 1, 9), *([rng.randint(1, 300) for _ in "mkn"] for _ in range(3))]:
        arguments, y = fused_operands(target, quantize, m, k, n)
        residual = target.randn(n, m).t()
        target.assert_close(fused24(*arguments, "gelu", residual, ""), F.gelu(y) + residual)
    if quantize != "fp8":  # opcheck cannot compare float8
        torch.library.opcheck(fused24, (*arguments, "gelu", residual, ""))
    with pytest.raises(RuntimeError, match=f"residual must be {m * n} values"):
        fused24(*arguments, "none", residual[1:], "")


def test_quantising_takes_each_row_on_its_own(target, quantize):
    dtype, has_kernel = SCHEMES.get(quantize, torch.int8), BACKENDS[target.backend].has_kernels
    for k in 5, 1281, 4104:
        x = target.randn(7, k + 1)[:, 1:] * torch.logspace(-3, 3, 7).to(target.device, target.dtype)[:, None]
        x[1], x[2, k // 2], x[3, -1] = 0, torch.nan, -torch.inf
        (q, scale), (plain_q, plain_scale) = quantize_input(x, dtype, has_kernel), quantize_rows(x, dtype)
        restored, finite = q.float() * scale, [0, 1, 4, 5, 6]
        assert ((restored - x).norm(dim=1) <= 0.04 * x.float().norm(dim=1))[finite].all()
        assert not restored[2:4].isfinite().any()
        torch.testing.assert_close(scale, plain_scale, equal_nan=True)
        assert (q.float() != plain_q.float())[finite].float().mean() < 0.01


def test_awkward_shapes_match_fp32(target):
    rng = random.Random(1)
    for m, k, n in [(1, 1, 9), (1, 64, 64), *([rng.randint(1, 300) for _ in "mkn"] for _ in range(10))]:
        weight, packed = packed_weight(target, n, k)
        x, bias = target.randn(m, k), target.randn(n)
        y = linear24(x, packed, bias, n, target.backend)
        assert y.is_contiguous()
        target.assert_close(y, F.linear(x.float(), weight.float(), bias.float()))
        assert torch.equal(unpack24(packed, n, k, target.dtype, target.backend), weight)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :64].t(),
        lambda x: x[:, 8:72],
        lambda x: x[:, 1:65],
        lambda x: x[::3, ::2],
        lambda x: x[0, :64],
        lambda x: x[0, :64].expand(7, 64),
        lambda x: x.view(4, 32, 64).transpose(0, 1),
        lambda x: x.flatten()[1:513].view(8, 64),
        lambda x: x[:0, :64],
    ],
)
def test_inputs_of_any_layout(target, view):
    weight, packed = packed_weight(target, 64, 64)
    x, bias = view(target.randn(64, 128)), target.randn(128)[::2]
    y = linear24(x, packed, bias, 64, target.backend)
    target.assert_close(y, F.linear(x.float(), weight.float(), bias.float()))


def test_gradients_reach_the_input_and_the_bias(target):
    weight, packed = packed_weight(target, 40, 72)
    x, bias = target.randn(3, 5, 72).requires_grad_(), target.randn(40).requires_grad_()
    grad = target.randn(3, 5, 40)
    linear24(x, packed, bias, 40, target.backend).backward(grad)
    target.assert_close(x.grad, grad.float() @ weight.float())
    target.assert_close(bias.grad, grad.float().sum((0, 1)))


def test_operands_that_would_read_out_of_bounds_are_refused(target):
    _, packed = packed_weight(target, 64, 64)
    with pytest.raises(RuntimeError, match="packed is not a 64x128"):
        linear24(target.randn(4, 128), packed, None, 64, target.backend)
    with pytest.raises(RuntimeError, match="packed is not a 65x64"):
        linear24(target.randn(4, 64), packed, None, 65, target.backend)
    with pytest.raises(RuntimeError, match="bias must be 64 values"):
        linear24(target.randn(4, 64), packed, target.randn(8), 64, target.backend)
