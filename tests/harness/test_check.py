import random

import pytest
import torch

from sparse_compile.harness import Workload, check, parse_dtype, steps


def test_the_error_is_that_of_the_worst_tensor():
    rng = random.Random(0)
    for _ in range(20):
        expected = {name: torch.randn(rng.randint(1, 9), 7) for name in ("the output", "the gradient of w")}
        worst, size = rng.choice(list(expected)), rng.uniform(1e-3, 1)
        actual = {**expected, worst: expected[worst] * (1 + size)}
        assert check.compare(actual, expected, None, 1.01 * size) == check.Verdict(
            pytest.approx(size, rel=1e-3), None
        )
        assert check.compare(actual, expected, None, 0.99 * size).complaint.startswith(worst)


def test_a_gradient_that_is_zero_in_theory_may_be_noise_but_no_more():
    expected = {
        "the output": torch.ones(9),
        "the gradient of w": torch.ones(9),
        "the gradient of b": torch.zeros(9),
    }
    assert (
        check.compare(
            {**expected, "the gradient of b": torch.full((9,), 1e-7)}, expected, None, 1e-3
        ).complaint
        is None
    )
    assert check.compare(
        {**expected, "the gradient of b": torch.full((9,), 1e-3)}, expected, None, 1e-3
    ).complaint


@pytest.mark.parametrize(
    ("actual", "complaint"),
    [
        ({"the output": torch.ones(1, 3)}, "the output has shape (1, 3), not (2, 3)"),
        ({}, "the output is missing"),
        (
            {"the output": torch.tensor([[1.0] * 3] * 2 + [[torch.inf] * 3])},
            "the output holds NaN or infinity",
        ),
    ],
)
def test_what_no_tolerance_excuses(actual, complaint):
    assert check.compare(actual, {"the output": torch.ones(2, 3)}, 2, 1e9).complaint == complaint


def test_the_default_tolerance_follows_the_coarsest_dtype():
    x = torch.ones(2)
    assert check.tolerance(Workload(abs, x), x) == 1e-3
    assert check.tolerance(Workload(abs, x.half()), x) == 1e-2
    assert check.tolerance(Workload(abs, x, autocast=torch.bfloat16), x) == 5e-2


def test_the_fingerprint_sees_a_reordering_that_keeps_the_norm():
    x = torch.randn(300, 64)
    assert check.fingerprint(x) == check.fingerprint(x.t().contiguous().t())
    assert check.fingerprint(x)[1:] != check.fingerprint(x.flip(1))[1:]


def test_dropout_is_off_only_within_the_check():
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5), torch.randn(3, 2, 8)
    with steps.without_dropout(layer) as was_on:
        assert was_on
        assert torch.equal(layer(x), layer(x))
    assert (layer.dropout.p, layer.self_attn.dropout) == (0.5, 0.5)


def test_dtypes_have_their_usual_spellings():
    assert {parse_dtype(word) for word in ("bf16", "bfloat16", "torch.bfloat16", "BF16")} == {torch.bfloat16}
    with pytest.raises(ValueError, match="'bfloat' is not a dtype"):
        parse_dtype("bfloat")
