import random

import pytest
import torch

from sparse_compile.ops.int8 import int8_product, round_gradient, transpose_int8
from sparse_compile.ops.quantize import quantize_input


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def sizes():
    rng = random.Random(0)
    return [(1, 1), (128, 256), *((rng.randint(1, 700), rng.randint(1, 700)) for _ in range(4))]


def rounded(matrix):
    return quantize_input(matrix, torch.int8, has_kernel=True)


def assert_nearest(q, scale, lines):
    """Each line has a scale of its own, and each value the nearest step of that."""
    length, scale = lines.shape[1], scale.view(-1, 1)
    torch.testing.assert_close(scale, lines.abs().amax(1, keepdim=True) / 127, rtol=1e-6, atol=1e-31)
    assert (q[:, :length] - lines / scale).abs().max() <= 0.5001
    assert not q[:, length:].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_operands_and_gradients_are_rounded_to_the_nearest_step(device, dtype):
    for m, n in sizes():
        matrix = (torch.randn(m, n) * torch.randn(m, 1).exp() * torch.randn(n).exp()).to(device, dtype)
        matrix[m // 2] = 0
        assert_nearest(*rounded(matrix), matrix.float())
        w_scale, x_scale = torch.rand(n, device=device), torch.rand(m, device=device)
        for scales in (w_scale, x_scale), (w_scale, None), (None, x_scale):
            parts = round_gradient(matrix, *scales)
            for lines, weights, q, scale in zip(
                (matrix, matrix.t()), scales, parts[::2], parts[1::2], strict=True
            ):
                if weights is None:
                    assert not len(q)
                else:
                    assert_nearest(q, scale, lines * weights)


def test_a_transpose_is_filled_up_with_zeros(device):
    for m, n in sizes():
        q = torch.randint(-127, 128, (m, n), device=device, dtype=torch.int8)
        assert torch.equal(transpose_int8(q), torch.nn.functional.pad(q.t(), (0, -m % 16)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_product_is_exact_before_its_last_rounding(device, dtype):
    for m, k, n in (1, 3, 5), (0, 16, 4), (257, 64, 513), (700, 520, 264):
        (a, a_scale), (b, b_scale) = (rounded(torch.randn(rows, k, device=device)) for rows in (m, n))
        bias, plain = torch.randn(n, device=device, dtype=dtype), a.double() @ b.double().t() * a_scale
        for extras, expected in ((b_scale, bias), plain * b_scale.t() + bias), ((None, None), plain):
            y = int8_product(a, a_scale, b, *extras, dtype)
            assert y.dtype is dtype
            torch.testing.assert_close(y.double(), expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-4)


def test_a_sum_over_very_many_tokens_does_not_wrap_around(device):
    ones = rounded(torch.ones(8, 140_000, device=device))
    y = int8_product(*ones, *ones, None, torch.bfloat16)
    torch.testing.assert_close(y, torch.full_like(y, 140_000))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_just_their_row_and_column(device, poison):
    matrix = torch.randn(150, 144, device=device, dtype=torch.float16)
    matrix[131, 7] = poison
    parts = round_gradient(matrix, *(torch.ones(size, device=device) for size in (144, 150)))
    for line, lines in (131, parts[:2]), (7, parts[2:]), (131, rounded(matrix)):
        y = int8_product(*lines, *lines, None, matrix.dtype)
        assert not y[line].isfinite().any()
        assert (~y.isfinite()).sum() == 2 * len(y) - 1


def test_opcheck_and_refusals(device):
    matrix = torch.randn(70, 32, device=device, dtype=torch.bfloat16)
    q, scale = rounded(matrix)
    torch.library.opcheck(transpose_int8, (q,))
    torch.library.opcheck(round_gradient, (matrix, None, scale))
    torch.library.opcheck(int8_product, (q, scale, q, scale, None, matrix.dtype))
    with pytest.raises(RuntimeError, match="b must be 2240 values"):
        int8_product(q, scale, q[:, 1:], scale, None, matrix.dtype)
    with pytest.raises(RuntimeError, match="w_scale must be 32 values"):
        round_gradient(matrix, scale, None)
