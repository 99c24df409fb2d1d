import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparse_compile import Sparse24Weight, sparsify_
from sparse_compile.nn.weight import load_weight
from sparse_compile.ops import pattern


@pytest.fixture
def layer(target):
    dense = nn.Linear(70, 33, device=target.device, dtype=target.dtype)
    return sparsify_(dense, prune=True, backend=target.backend)


def test_takes_nine_sixteenths_of_the_memory():
    dense = pattern.prune(torch.randn(128, 256, dtype=torch.float16))
    assert Sparse24Weight.from_dense(dense).packed.nbytes == dense.nbytes * 9 // 16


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
    torch.testing.assert_close(layer(x), F.linear(x, dense.cpu().double(), layer.bias))
    layer.to(target.device, target.dtype)
    assert torch.equal(layer.weight.to_dense(), dense)


def test_autocast_is_honoured():
    layer, x = sparsify_(nn.Linear(16, 8), prune=True, backend="reference"), torch.randn(3, 16)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x), F.linear(x, layer.weight.to_dense(), layer.bias))


def test_a_checkpoint_loads_into_sparse_and_dense_layers(target, layer):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    state = torch.load(file, map_location="cpu", weights_only=True)
    dense = nn.Linear(70, 33, device=target.device, dtype=target.dtype)
    for other in (sparsify_(copy.deepcopy(dense), prune=True, backend=target.backend), dense):
        other.load_state_dict(state)
        assert torch.equal(other.weight.to_dense(), layer.weight.to_dense())


def test_a_dense_checkpoint_that_is_not_2_4_does_not_load(layer):
    before = layer.weight.to_dense()
    with pytest.raises(RuntimeError, match="not 2:4"):
        layer.load_state_dict(nn.Linear(70, 33).state_dict())
    assert torch.equal(layer.weight.to_dense(), before)


def test_stored_format_1_keeps_its_meaning():
    stored = (
        torch.tensor([[[1.0, 2.0], [3.0, 0.0]]]),
        torch.tensor([[0b1101, 0b0100]], dtype=torch.uint8),
        5,
        False,
    )
    assert load_weight(1, *stored).to_dense().tolist() == [[0, 1, 0, 2, 3]]
    with pytest.raises(ValueError, match="stored in format 2; upgrade"):
        load_weight(2, *stored)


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
