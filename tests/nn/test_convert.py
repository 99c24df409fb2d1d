import subprocess
import sys

import pytest
import torch
from torch import nn

from sparse_compile import NotAcceleratedWarning, Sparse24Weight, densify_, sparsify_
from sparse_compile.ops import pattern

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Sequential(nn.Linear(12, 4, bias=False)))


def packed_names(model):
    return [name for name, parameter in model.named_parameters() if isinstance(parameter, Sparse24Weight)]


def test_importing_the_package_does_not_import_torch():
    code = "import sys, sparse_compile; assert 'torch' not in sys.modules; sparse_compile.sparsify_"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_sparsify_then_densify_gives_the_masked_model():
    model = mlp()
    expected = {
        name: pattern.prune(p) if p.ndim == 2 else p.clone() for name, p in model.state_dict().items()
    }
    assert sparsify_(model, prune=True) is model
    assert packed_names(model) == ["0.weight", "2.0.weight"]
    assert densify_(sparsify_(model)) is model
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    assert packed_names(sparsify_(model)) == ["0.weight", "2.0.weight"]


def test_a_weight_that_is_not_2_4_is_refused_by_name_and_nothing_changes():
    model = densify_(sparsify_(mlp(), prune=True))
    model[2][0].weight.data[1, 4:8] = torch.tensor([1, 0, 2, 3])
    before = list(model.parameters())
    with pytest.raises(ValueError) as refusal:  # noqa: PT011
        sparsify_(model)
    assert (
        str(refusal.value) == "2.0: weight is not 2:4 (row 1, columns 4-7 hold 3 non-zeros); pass prune=True"
    )
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: layer.to("meta"), "2.0: weight has no values yet"),
        (nn.utils.parametrizations.weight_norm, "2.0: weight is computed by a hook"),
        (lambda layer: layer.to(torch.float8_e4m3fn), "2.0: weight is a Parameter of torch.float8"),
    ],
)
def test_other_refusals_leave_earlier_layers_unpruned(spoil, message):
    model = mlp()
    spoil(model[2][0])
    first = model[0].weight.clone()
    with pytest.raises(ValueError, match=message):
        sparsify_(model, prune=True)
    assert torch.equal(model[0].weight, first)


def test_a_back_end_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match=r"0: weight: the sm90 back end cannot run here: .* this is cpu"):
        sparsify_(mlp(), prune=True, backend="sm90")


def test_filter_gets_the_layer_and_its_name():
    model = sparsify_(mlp(), prune=True, filter=lambda layer, name: name == "2.0" and layer.bias is None)
    assert packed_names(model) == ["2.0.weight"]
    with pytest.warns(NotAcceleratedWarning, match="changed nothing"):
        sparsify_(mlp(), filter=lambda layer, name: False)


def test_the_reference_back_end_says_that_it_is_not_accelerated():
    with pytest.warns(NotAcceleratedWarning, match="not accelerated: .* this is cpu"):
        layer = sparsify_(nn.Linear(8, 8), prune=True)
    assert "not accelerated" in repr(layer.weight)


def test_tied_linears_stay_tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    assert isinstance(sparsify_(model, prune=True)[0].weight, Sparse24Weight)
    assert model[1].weight is model[0].weight
    assert densify_(model)[1].weight is model[0].weight


def test_a_weight_tied_to_an_embedding_stays_dense_and_says_so():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    with pytest.warns(NotAcceleratedWarning, match="2: weight stays dense, because it is tied to 0: weight"):
        sparsify_(model, prune=True)
    assert packed_names(model) == ["1.weight"]


def test_quantising_is_checked_like_the_rest():
    with pytest.raises(ValueError, match="0: weight: quantize must be one of 'int8', 'fp8', not 'int4'"):
        sparsify_(mlp(), prune=True, quantize="int4")
    with pytest.raises(ValueError, match="0: weight is packed already, and not as int8; call densify_"):
        sparsify_(sparsify_(mlp(), prune=True), quantize="int8")


@pytest.mark.gpu
def test_a_layer_that_cannot_gain_stays_dense_and_says_so():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 10)).cuda().half()
    with pytest.warns(NotAcceleratedWarning, match=r"\(1.weight\) use a dense product: .* too small to gain"):
        sparsify_(model, prune=True)
    assert [layer.weight.backend == "dense" for layer in model] == [False, True]
    assert model.cpu()[1].weight.backend == "reference"


@pytest.mark.gpu
@pytest.mark.parametrize(("quantize", "share"), [(None, 0.57), ("int8", 0.32)])
def test_a_converted_layer_frees_the_rest_of_its_memory(quantize, share):
    before = torch.cuda.memory_allocated()
    layer = nn.Linear(4096, 4096, device="cuda", dtype=torch.float16)
    dense = torch.cuda.memory_allocated() - before
    sparsify_(layer, prune=True, quantize=quantize)(torch.randn(16, 4096, device="cuda").half())
    assert torch.cuda.memory_allocated() - before <= share * dense
