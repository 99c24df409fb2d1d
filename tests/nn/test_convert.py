import copy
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


def sparse_and_masked(model, target):
    sparse = sparsify_(model.to(target.device, target.dtype).eval(), prune=True, backend=target.backend)
    return sparse, densify_(copy.deepcopy(sparse)).float()


def sparse_products(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = run()
    nested = lambda event: event and (event.name == "sparse_compile::linear24" or nested(event.cpu_parent))  # noqa: E731
    events = [event for event in profile.events() if event.name == "sparse_compile::linear24"]
    return result, sum(not nested(event.cpu_parent) for event in events)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("batch_first", [False, True])
def test_every_weight_of_a_transformer_encoder_runs_sparse(target, context, batch_first):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=batch_first)
    sparse, masked = sparse_and_masked(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), target)
    x = target.randn(3, 5, 32)
    with context():
        y, products = sparse_products(lambda: sparse(x))
    assert products == 8
    target.assert_close(y, masked(x.float()), slack=4)


@pytest.mark.parametrize(("width", "key_width", "same_kv"), [(24, 24, True), (64, 64, False), (24, 20, True)])
def test_cross_attention_runs_sparse(target, width, key_width, same_kv):
    attention = nn.MultiheadAttention(width, 4, kdim=key_width, vdim=key_width, batch_first=True)
    nn.init.normal_(attention.in_proj_bias)
    sparse, masked = sparse_and_masked(attention, target)
    query, key = target.randn(2, 5, width), target.randn(2, 7, key_width)
    value = key if same_kv else target.randn(2, 7, key_width)
    (y, _), products = sparse_products(lambda: sparse(query, key, value))
    assert products >= 3
    target.assert_close(y, masked(query.float(), key.float(), value.float())[0], slack=4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(32, 70), nn.GELU(), nn.Linear(70, 32, bias=False)),
        lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
    ],
    ids=["mlp", "encoder"],
)
def test_compiles_with_no_graph_break(target, make):
    torch.compiler.reset()
    sparse, masked = sparse_and_masked(make(), target)
    compiled, x = torch.compile(sparse, fullgraph=True), target.randn(3, 5, 32)
    with torch.no_grad():
        compiled(x)
        y, products = sparse_products(lambda: compiled(x))
    assert products == len(packed_names(sparse))
    target.assert_close(y, masked(x.float()), slack=4)


@pytest.mark.gpu
def test_replays_in_a_cuda_graph(target):
    if target.device.type != "cuda":
        pytest.skip("graphs need a GPU")
    sparse, masked = sparse_and_masked(mlp(), target)
    x, graph = target.randn(9, 8), torch.cuda.CUDAGraph()
    with torch.no_grad():
        sparse(x)
        with torch.cuda.graph(graph):
            y = sparse(x)
    x.normal_()
    graph.replay()
    target.assert_close(y, masked(x.float()), slack=4)


PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(("mask", "padding"), [(None, None), (None, PADDING), (CAUSAL, PADDING)])
def test_the_fused_eval_paths_honour_masks_under_compile(mask, padding):
    torch.compiler.reset()
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True, norm_first=True)
    sparse = sparsify_(layer.eval(), prune=True)
    masked, x = densify_(copy.deepcopy(sparse)), torch.randn(2, 5, 32)

    def run(layer):
        attention = layer.self_attn(x, x, x, attn_mask=mask, key_padding_mask=padding)
        return layer(x, mask, padding), *attention

    with torch.no_grad():
        actual = torch.compile(run, fullgraph=True, backend="aot_eager")(sparse)
    torch.testing.assert_close(actual, run(masked))
