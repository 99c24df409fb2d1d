import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparse_compile import Sparse24Weight, sparsify_
from sparse_compile.ops import pattern
from sparse_compile.ops.quantize import SCHEMES, quantize_rows


@pytest.fixture
def layer(target, quantize):
    dense = nn.Linear(70, 33, device=target.device, dtype=target.dtype)
    return sparsify_(dense, prune=True, backend=target.backend, quantize=quantize)


@pytest.mark.parametrize(("scheme", "sixteenths"), [(None, 9), ("int8", 5), ("fp8", 5)])
def test_takes_its_share_of_the_memory(scheme, sixteenths):
    dense = pattern.prune(torch.randn(128, 256, dtype=torch.float16))
    assert Sparse24Weight.from_dense(dense, quantize=scheme).packed.nbytes == dense.nbytes * sixteenths // 16


@pytest.mark.parametrize(("scheme", "error"), [("int8", 8e-3), ("fp8", 3e-2)])
def test_each_row_is_quantised_on_its_own_scale(scheme, error):
    dense = pattern.prune(torch.randn(12, 300)) * torch.logspace(-6, 5, 12)[:, None]
    dense[3] = 0
    rounded = Sparse24Weight.from_dense(dense, quantize=scheme).to_dense()
    assert ((rounded - dense).norm(dim=1) <= error * dense.norm(dim=1)).all()


def test_an_input_that_is_quantised_already_gives_the_same(target, quantize, layer):
    x = target.randn(2, 3, 70)
    if quantize is None:
        with pytest.raises(ValueError, match="packed with quantize="):
            layer.weight.scaled_linear(x, x)
        return
    q, scale = quantize_rows(x, SCHEMES[quantize])
    with torch.no_grad():
        target.assert_close(layer.weight.scaled_linear(q, scale, layer.bias), layer(x), slack=0.1)
    with pytest.raises(RuntimeError, match="x_scale must be 6 values"):
        layer.weight.scaled_linear(q, scale[0])


def test_the_dense_back_end_behaves_like_the_others():
    layer, x = sparsify_(nn.Linear(70, 10), prune=True, backend="dense"), torch.randn(3, 70)
    weight = layer.weight.to_dense()
    assert pattern.violation(weight) is None
    torch.testing.assert_close(x @ layer.weight[2:7].t(), x @ weight[2:7].t())
    layer.load_state_dict(layer.state_dict())
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), F.linear(x, weight, layer.bias))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w, b: F.linear(x, weight=w, bias=b),
        lambda x, w, b: x @ w.T,
        lambda x, w, b: x.view(2, 3, 70).transpose(0, 1) @ w.t(),
        lambda x, w, b: torch.addmm(b, x, w.transpose(0, 1), beta=2, alpha=0.5),
        lambda x, w, b: F.linear(x, w[5:20], b[5:20]),
        lambda x, w, b: F.linear(x, w.chunk(2)[1]),
    ],
)
def test_a_parent_may_use_the_weight_directly(target, layer, product):
    x = target.randn(6, 70).requires_grad_()
    x32 = x.detach().float().requires_grad_()
    y, expected = (
        product(x, layer.weight, layer.bias),
        product(x32, layer.weight.to_dense().float(), layer.bias.float()),
    )
    target.assert_close(y, expected, slack=2)
    y.sum().backward()
    expected.sum().backward()
    target.assert_close(x.grad, x32.grad, slack=2)


def test_wrong_inputs_raise_as_they_would_in_a_dense_layer(target, layer):
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(4x72 and 70x33\)"):
        layer(target.randn(4, 72))
    with pytest.raises(RuntimeError, match="must have the same dtype"):
        layer(target.randn(4, 70).double())
    with pytest.raises(RuntimeError, match="device"):
        layer(target.randn(4, 70).to("cpu" if target.device.type == "cuda" else "meta"))


def test_other_ops_are_refused_rather_than_run_dense(layer):
    with pytest.raises(NotImplementedError, match=r"aten\.mul.*densify_"):
        layer.weight * 2
    with pytest.raises(NotImplementedError, match=r"assigning to \.data"):
        layer.weight.data = layer.weight.to_dense()


def test_copies_are_independent(target, layer):
    twin, before = copy.deepcopy(layer), layer.weight.to_dense()
    twin.weight.copy_(torch.zeros_like(before))
    assert isinstance(twin.weight, nn.Parameter)
    assert not twin.weight.to_dense().any()
    assert torch.equal(layer.weight.to_dense(), before)


def test_moves_between_devices_and_dtypes(target, layer):
    dense = layer.weight.to_dense()
    layer.to("cpu", torch.float64)
    x = torch.randn(3, 70, dtype=torch.float64)
    assert layer.weight.backend == "reference"
    target.assert_close(layer(x).to(target.dtype), F.linear(x, dense.cpu().double(), layer.bias))
    layer.to(target.device, target.dtype)
    assert torch.equal(layer.weight.to_dense(), dense)


def test_shared_memory_holds_the_packed_bytes():
    layer = sparsify_(nn.Linear(16, 8), prune=True, backend="reference")
    before = layer.weight.to_dense()
    assert layer.share_memory().weight.is_shared()
    assert torch.equal(layer.weight.to_dense(), before)


def test_training_a_packed_weight_is_refused_rather_than_skipped():
    layer = sparsify_(nn.Linear(16, 8), prune=True, backend="reference").requires_grad_()
    layer(torch.randn(3, 16)).sum().backward()
    with pytest.raises(NotImplementedError, match="densify_"):
        torch.optim.SGD(layer.parameters(), 0.1).step()
