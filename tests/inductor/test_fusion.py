"""What the back end fuses, as `explain` tells it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparse_compile import explain, sparsify_

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")


def spelt_out_gelu(y):
    return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0))))


# What follows a layer's result y, given its input x, and what of that its kernel must take.
CASES = {
    "gelu": (lambda y, x: F.gelu(y), "gelu"),
    "gelu_tanh": (lambda y, x: F.gelu(y, approximate="tanh"), "gelu_tanh"),
    "spelt_out": (lambda y, x: spelt_out_gelu(y), "gelu_tanh"),
    "relu_in_place": (lambda y, x: y.relu_(), "relu"),
    "silu": (lambda y, x: F.silu(y) * x, "silu"),
    "then_more": (lambda y, x: F.relu(y).square(), "relu"),
    "residual": (lambda y, x: x + F.dropout(y, training=False), "residual"),
    "all": (lambda y, x: F.gelu(y + x[0, 0]).flatten(0, 1) + x.flatten(0, 1), "bias gelu residual"),
    "later_residual": (lambda y, x: y + x.sin(), "residual"),
    "relu6": (lambda y, x: F.relu6(y), ""),
    "far_bound": (lambda y, x: y.clamp(0, 6e4), ""),
    "quick_gelu": (lambda y, x: y * torch.sigmoid(1.702 * y), ""),
    "used_twice": (lambda y, x: (F.gelu(y), y), ""),
    "inner_used": (lambda y, x: (y * (s := y.sigmoid()), s), ""),
    "scaled_add": (lambda y, x: torch.add(y, x, alpha=2), ""),
    "to_itself": (lambda y, x: y + y, ""),
    "broadcast": (lambda y, x: y + x[:1], ""),
    "wider": (lambda y, x: y + x.float(), ""),
    "transposed": (lambda y, x: x.transpose(0, 1) + y, ""),
    "through_int": (lambda y, x: y.int().to(y.dtype).relu(), ""),
}


class Cases(nn.ModuleDict):
    def __init__(self):
        super().__init__({name: nn.Linear(64, 64, bias=False) for name in CASES})

    def forward(self, x):
        return {name: CASES[name][0](layer(x), x) for name, layer in self.items()}


def test_fuses_what_it_may_and_nothing_else():
    model, x = sparsify_(Cases().bfloat16(), prune=True), torch.randn(3, 3, 64).bfloat16()
    fused = {
        layer.name.removesuffix(".weight"): " ".join(layer.products[0].fused) for layer in explain(model, x)
    }
    assert fused == {name: expected for name, (_, expected) in CASES.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_each_case_keeps_its_result(scheme):
    torch.compiler.reset()
    model = sparsify_(Cases().cuda().half(), prune=True, quantize=scheme)
    x = 3 * torch.randn(9, 9, 64, device="cuda").half()
    with torch.no_grad():
        actual, expected = torch.compile(model, backend="sparse_compile", fullgraph=True)(x), model(x)
    del actual["through_int"], expected["through_int"]  # a step, which rounding can move
    torch.testing.assert_close(actual, expected, atol=0.05 if scheme else 0.01, rtol=0.01)


def test_explain_says_why_a_layer_is_as_it_is():
    model = nn.Sequential(nn.Embedding(64, 64), *(nn.Linear(64, 64) for _ in range(4))).bfloat16()
    model[4].weight = model[0].weight
    sparsify_(model[1], prune=True, quantize="int8")
    sparsify_(model[2], prune=True, backend="dense")
    layers = explain(torch.compile(model))
    assert [(layer.name, layer.format, layer.backend) for layer in layers] == [
        ("1.weight", "2:4 int8", "reference"),
        ("2.weight", "dense bfloat16", "dense"),
        ("3.weight", "dense bfloat16", None),
        ("4.weight", "dense bfloat16", None),
    ]
    reasons = (
        "not accelerated: sparse tensor cores need",
        "asked for",
        "has not converted",
        "tied to 0.weight",
    )
    assert all(reason in layer.reason for reason, layer in zip(reasons, layers, strict=True))
    assert "5 rows: reference + bias" in str(explain(model, torch.arange(5)))


def test_explain_shows_the_cast_that_autocast_costs():
    layer = sparsify_(nn.Linear(64, 64), prune=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert "3 rows: reference + bias, after a cast" in str(explain(layer, torch.randn(3, 64)))
