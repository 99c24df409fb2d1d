"""A converted model does what its masked dense self does, wherever that may be used."""

import copy
import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from sparse_compile import densify_, sparsify_

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")


def mlp():
    return nn.Sequential(nn.Linear(67, 131), nn.GELU(), nn.Linear(131, 45, bias=False))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_inputs_of_any_rank_and_layout(target, convert, context):
    sparse, masked = convert(mlp())
    base = target.randn(150, 140)
    for x in [
        base[0, :67],
        base[:1, :67],
        base[:0, :67],
        base[:67].t(),
        base[::2, 3:137:2],
        base[:, 8:75],
        base[0, :67].expand(3, 67),
        base[:, :67].unflatten(0, (5, 2, 15)).transpose(0, 2),
        base[:0, :67].expand(4, 0, 67),
    ]:
        with context():
            target.assert_close(sparse(x), masked(x.float()), slack=3)


def test_groups_with_fewer_than_two_non_zeros(target, quantize):
    layer = densify_(sparsify_(nn.Linear(200, 72, device=target.device, dtype=target.dtype), prune=True))
    layer.weight.data *= torch.rand_like(layer.weight) < 0.3
    layer.weight.data[5] = 0
    masked, x = copy.deepcopy(layer).float(), target.randn(70, 200)
    sparsify_(layer, backend=target.backend, quantize=quantize)
    target.assert_close(layer(x), masked(x.float()), slack=2)


def test_gradients_pass_through_frozen_layers(target, convert):
    sparse, masked = convert(mlp())
    x, grad = target.randn(2, 9, 67).requires_grad_(), target.randn(2, 9, 45)
    wide = x.detach().float().requires_grad_()
    sparse(x).backward(grad)
    masked(wide).backward(grad.float())
    target.assert_close(x.grad, wide.grad, slack=3)
    target.assert_close(torch.func.vjp(sparse, x)[1](grad)[0], wide.grad, slack=3)
    target.assert_close(sparse[0].bias.grad, masked[0].bias.grad, slack=3)


def test_autocast_runs_sparse_in_its_dtype(target, convert, sparse_products):
    sparse, masked = convert(nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 64)))
    x = torch.randn(9, 128, device=target.device)
    with torch.autocast(target.device.type, torch.bfloat16):
        y, products = sparse_products(lambda: sparse(x))
    assert (y.dtype, products) == (torch.bfloat16, 2)
    assert (y - masked(x)).norm() <= max(2 * target.tolerance, 1e-2) * masked(x).norm()


def test_a_changing_batch_size_compiles_twice(target, convert):
    torch.compiler.reset()
    (sparse, masked), counter = convert(mlp()), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(sparse, backend=counter, fullgraph=True)
    for rows in 2, 3, 17, 64, 65, 300:
        x = target.randn(rows, 67)
        with torch.no_grad():
            target.assert_close(compiled(x), masked(x.float()), slack=3)
    assert counter.frame_count == 2


def test_an_exported_program_is_saved_and_runs_sparse(target, convert, sparse_products):
    if target.device.type == "cpu" and target.dtype is torch.float32:
        pytest.skip("bf16 takes the same path")
    (sparse, masked), file = convert(nn.Sequential(nn.Linear(120, 250), nn.Linear(250, 60))), io.BytesIO()
    program = torch.export.export(
        sparse, (target.randn(5, 120),), dynamic_shapes=({0: torch.export.Dim("m")},)
    )
    assert target.backend not in str(program.graph)
    torch.export.save(program, file)
    file.seek(0)
    x = target.randn(11, 120)
    for module in torch.export.load(file).module(), program.run_decompositions().module():
        y, products = sparse_products(lambda module=module: module(x))
        assert products == 2
        target.assert_close(y, masked(x.float()), slack=3)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [9, 300])
def test_side_streams_and_cuda_graphs(target, convert, rows):
    if target.device.type != "cuda":
        pytest.skip("needs streams")
    sparse, masked = convert(mlp())
    x, stream, graph = target.randn(rows, 67), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        sparse(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)  # a kernel on another stream would read x too soon
            y = sparse(x.normal_())
        stream.synchronize()
        target.assert_close(y, masked(x.float()), slack=3)
        with torch.cuda.graph(graph):
            y = sparse(x)
    x.normal_()
    graph.replay()
    target.assert_close(y, masked(x.float()), slack=3)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("batch_first", [False, True])
def test_every_weight_of_a_transformer_encoder_runs_sparse(
    target, convert, sparse_products, context, batch_first
):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=batch_first)
    sparse, masked = convert(nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first))
    x = target.randn(5, 5, 32)
    padding = torch.arange(5, device=target.device) > torch.arange(5, device=target.device)[:, None]
    with context():
        y, products = sparse_products(lambda: sparse(x, src_key_padding_mask=padding))
    assert products == 8
    target.assert_close(y, masked(x.float(), src_key_padding_mask=padding), slack=4)


@pytest.mark.parametrize(("width", "key_width", "same_kv"), [(24, 24, True), (64, 64, False), (24, 20, True)])
def test_cross_attention_runs_sparse(target, convert, sparse_products, width, key_width, same_kv):
    attention = nn.MultiheadAttention(width, 4, kdim=key_width, vdim=key_width, batch_first=True)
    nn.init.normal_(attention.in_proj_bias)
    sparse, masked = convert(attention)
    query, key = target.randn(2, 5, width), target.randn(2, 7, key_width)
    value = key if same_kv else target.randn(2, 7, key_width)
    (y, _), products = sparse_products(lambda: sparse(query, key, value))
    assert products >= 3
    target.assert_close(y, masked(query.float(), key.float(), value.float())[0], slack=4)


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
