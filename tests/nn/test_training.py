"""Training with 2:4 and int8, against an fp32 model with the same masks."""

import contextlib
import copy
import io
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparse_compile import NotAcceleratedWarning, decay_pruned_, densify_, explain, sparsify_, train_in_int8_
from sparse_compile.ops.tiles import reference_mask

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")

GPU = pytest.mark.gpu


class Way:
    """A recipe on a device, with the dtype of its products."""

    def __init__(self, recipe, device, dtype, backend=None):
        self.recipe, self.device, self.dtype, self.backend = recipe, device, dtype, backend
        rounding = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}[dtype]
        self.tolerance = rounding + 1.5e-2 * recipe.startswith("int8")

    def convert(self, model):
        if self.recipe.startswith("int8"):
            return train_in_int8_(model, weight_gradient=self.recipe == "int8")
        return sparsify_(model, training=True, operand=self.recipe, backend=self.backend)

    def both(self, model, master=None):
        """The converted model, and the fp32 one that it must match."""
        model = self.convert(model.to(self.device, master or self.dtype))
        reference = densify_(copy.deepcopy(model)).float()
        for layer in reference.modules() if self.recipe == "input" else []:
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(lambda _, inputs: straight_through(*inputs))
        return model, reference

    def randn(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def autocast(self):
        return torch.autocast(self.device, self.dtype, enabled=self.dtype is not torch.float32)

    def assert_close(self, actual, expected, slack=1):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert actual[name].shape == value.shape, name
            assert (actual[name] - value).norm() <= slack * self.tolerance * value.norm(), name


def straight_through(x):
    kept = reference_mask(x.flatten(0, -2) if x.ndim > 1 else x[None]).view(x.shape)
    return x - (x * ~kept).detach()


def results(model, x, run=None):
    """The output and every gradient, for a fixed random gradient of the output."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = (run or model)(x)
    noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    y.backward(noise.to(y))
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
    return {"output": y.detach().clone(), "input": x.grad.clone(), **gradients}


def ways(*recipes):
    places = [
        (("cpu", torch.float32, None), ()),
        (("cpu", torch.bfloat16, "reference"), ()),
        (("cuda", torch.float16, None), GPU),
        (("cuda", torch.bfloat16, "sm80"), GPU),
    ]
    chosen = [
        pytest.param(Way(recipe, *place), id=f"{recipe}-{place[0]}-{str(place[1])[6:]}", marks=marks)
        for recipe, (place, marks) in itertools.product(recipes, places)
    ]
    return pytest.mark.parametrize("way", chosen)


EVERY = ways("weight", "input", "int8", "int8-partly")
# A pruned input's mask turns on its last bits, so past the first layer no reference has the same.
DEEP = ways("weight", "int8")


def mlp(width=128):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


def encoder():
    layer = nn.TransformerEncoderLayer(128, 4, 256, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 1)


@EVERY
def test_a_layer_and_its_gradients_are_right_for_any_shape(way):
    for batch, k, n, has_bias in [((), 64, 128, True), ((3, 43), 131, 250, True), ((260,), 256, 192, False)]:
        model, reference = way.both(nn.Linear(k, n, bias=has_bias))
        x = way.randn(*batch, 2 * k)[..., ::2]
        way.assert_close(results(model, x), results(reference, x.float()))
    empty = results(model, x[:0])
    assert empty["output"].shape == (0, n)
    assert not empty["weight"].any()


@ways("int8")
def test_a_silent_token_with_a_large_gradient_drowns_no_other(way):
    (model, reference), x, grad = way.both(nn.Linear(128, 128)), way.randn(64, 128), way.randn(64, 128)
    x[0], grad[0] = 0, 1000
    model(x).backward(grad)
    reference(x.float()).backward(grad.float())
    way.assert_close({"weight": model.weight.grad}, {"weight": reference.weight.grad})


@EVERY
def test_what_is_frozen_gets_no_gradient_and_the_rest_does(way):
    model, reference = way.both(nn.Linear(128, 128))
    x, expected = way.randn(40, 128), {}
    for each in model, reference:
        each(x.to(each.weight.dtype)).sum().backward()
        expected[each] = {"weight": each.weight.grad}
        each.weight.requires_grad_(False)
    way.assert_close(expected[model], expected[reference])
    way.assert_close(results(model, x), results(reference, x.float()))
    with torch.inference_mode():
        way.assert_close({"y": model(x)}, {"y": reference(x.float())})


@DEEP
@pytest.mark.parametrize("manner", ["plain", "accumulated", "checkpointed", "reentrant"])
def test_fp32_weights_train_under_autocast(way, manner):
    (model, reference), x = way.both(encoder(), torch.float32), way.randn(4, 24, 128).float()

    def run(x):
        with way.autocast():
            if manner == "accumulated":
                return torch.cat([model(part) for part in x.chunk(2)])
            return (
                model(x) if manner == "plain" else checkpoint(model, x, use_reentrant=manner == "reentrant")
            )

    actual = results(model, x, run)
    assert {value.dtype for value in actual.values()} == {torch.float32}
    way.assert_close(actual, results(reference, x), slack=3)


@EVERY
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_the_loss_and_the_scaler(way, poison):
    model, x = way.both(mlp(), torch.float32)[0], way.randn(9, 128).float()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler(way.device, 1.0)
    before = copy.deepcopy(model.state_dict())
    with way.autocast():
        y = model(x)
    y.register_hook(lambda grad: grad.index_put((torch.tensor(3), torch.tensor(5)), grad.new_tensor(poison)))
    scaler.scale(y.float().sum()).backward()
    assert not any(p.grad.isfinite().all() for p in model.parameters())
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 0.5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    for spoilt in x, model[2].weight.data:
        kept, spoilt[:4, 7] = spoilt.clone(), poison  # more than a column of a tile can keep
        with way.autocast():
            is_finite = model(x).isfinite()
        if spoilt is not x and way.recipe == "input":  # a token that drops that input never meets the weight
            is_finite = is_finite.all(0, keepdim=True)
        assert not (is_finite[:4].all(1) if spoilt is x else is_finite[:, :4]).any()
        spoilt.copy_(kept)


@EVERY
def test_it_compiles_whole_for_any_batch(way):
    """A CPU takes seconds for each kernel that Inductor generates, so there the graphs run as traced."""
    if way.dtype is torch.float32 and way.recipe != "weight":
        pytest.skip("the same graph in 16 bits stands for it")
    torch.compiler.reset()
    model = way.both(mlp()[: 1 if way.recipe == "input" else 3], torch.float32)[0]
    backend = "aot_eager" if way.device == "cpu" else "sparse_compile"
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows, stance in (70, "default"), (203, "fail_on_recompile"):
        x = way.randn(rows, 128).float()
        with way.autocast():
            expected = results(model, x)
            with torch.compiler.set_stance(stance):
                way.assert_close(results(model, x, compiled), expected, slack=2)


@DEEP
def test_a_checkpointed_transformer_compiles_whole(way):
    if way.device == "cpu" and (way.recipe, way.backend) != ("weight", "reference"):
        pytest.skip("one such compile is enough for a CPU")
    torch.compiler.reset()
    (model, reference), x = way.both(encoder(), torch.float32), way.randn(4, 24, 128).float()

    @torch.compile(backend="aot_eager" if way.device == "cpu" else "sparse_compile", fullgraph=True)
    def run(x):
        with way.autocast():
            return checkpoint(model, x, use_reentrant=False)

    way.assert_close(results(model, x, run), results(reference, x), slack=3)


@GPU
@pytest.mark.parametrize(
    ("recipe", "kernel", "launches"),
    [("weight", "sparse_gemm", 4), ("input", "sparse_gemm", 4), ("int8", "dense_gemm", 6)],
)
def test_a_captured_step_prunes_afresh_on_our_kernels(recipe, kernel, launches):
    way = Way(recipe, "cuda", torch.bfloat16)
    eager, x = way.both(mlp(256), torch.float32)[0], way.randn(300, 256).requires_grad_()
    captured, graph, stream = copy.deepcopy(eager), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step(model):
        with way.autocast():
            loss = model(x).square().mean()
        gradients = torch.autograd.grad(loss, [*model.parameters(), x])
        torch._foreach_add_([p.data for p in model.parameters()], gradients[:-1], alpha=-5)

    for model in eager, captured:
        with (
            torch.cuda.stream(stream),
            warnings.catch_warnings(action="error", category=NotAcceleratedWarning),
        ):
            torch.cuda.synchronize()
            step(model)
    with torch.cuda.graph(graph, stream=stream):
        step(captured)
    for _ in range(3):
        graph.replay()
        with torch.profiler.profile() as profile:
            step(eager)
            torch.cuda.synchronize()
    assert sum(kernel in event.name for event in profile.events()) == launches
    torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 8, "vdim": 20, "add_bias_kv": True, "add_zero_attn": True},
    ],
    ids=["plain", "batch-first", "extras"],
)
@pytest.mark.parametrize("width", [16, 18])
def test_attention_does_all_that_torchs_does(options, width):
    way = Way("weight", "cpu", torch.float32, "dense")
    model, reference = way.both(nn.MultiheadAttention(width, 2, **options))
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    for batch in (), (3,):
        order = (*batch, 5) if options.get("batch_first") else (5, *batch)
        x, key, value = (torch.randn(*order, size) for size in (width, model.kdim, model.vdim))
        padding = (torch.arange(5) > 2).expand(*batch, 5)
        masks = [
            {},
            {"attn_mask": causal, "is_causal": True},
            {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding},
            {"attn_mask": torch.randn(2 * max(batch, default=1), 5, 5), "average_attn_weights": False},
        ]
        for mask, need_weights, crosses in itertools.product(masks, [False, True], {True, "kdim" in options}):

            def attend(layer, x, others=(key, value) if crosses else None, mask=mask, weighs=need_weights):
                y, weights = layer(x, *(others or (x, x)), need_weights=weighs, **mask)
                return torch.cat([y.flatten(), weights.flatten()]) if weighs else y

            actual, expected = (
                results(each, x, lambda x, m=each: attend(m, x)) for each in (model, reference)
            )
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(RuntimeError, match=r"attn_mask is \(1, 5\), and must be \(5, 5\)"):
        model(x, key, value, attn_mask=causal[:1])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("chosen", ["", "out_proj", "linear1"])
def test_evaluation_sees_the_pruned_weights(chosen):
    """That is where torch's fast paths read a layer's weights themselves."""
    model = sparsify_(encoder(), training=True, filter=lambda _, name: chosen in name).eval()
    x, padding = torch.randn(2, 6, 128), torch.arange(6) > torch.tensor([[5], [2]])
    reference = densify_(copy.deepcopy(model))
    with torch.no_grad():
        for mask in None, padding:
            torch.testing.assert_close(
                model(x, src_key_padding_mask=mask), reference(x, src_key_padding_mask=mask)
            )
        assert not torch.allclose(model(x), densify_(copy.deepcopy(model), masked=False)(x), atol=1e-3)


def test_parameters_optimizers_and_checkpoints_carry_on_through_each_conversion():
    model, x = encoder(), torch.randn(2, 6, 128)
    named, classes = dict(model.named_parameters()), [type(module) for module in model.modules()]
    optimizer, dense = torch.optim.AdamW(model.parameters(), 1e-2), copy.deepcopy(model.state_dict())
    sparsify_(model, training=True).load_state_dict(dense)
    torch.testing.assert_close(model.state_dict(), dense, rtol=0, atol=0)
    model(x)[..., 0].sum().backward()
    optimizer.step()
    assert all(named[name] is p for name, p in model.named_parameters())
    assert (named["layers.0.linear1.weight"] != dense["layers.0.linear1.weight"]).float().mean() > 0.99

    torch.save(model, file := io.BytesIO())
    loaded, y = torch.load(io.BytesIO(file.getvalue()), weights_only=False), model(x)
    assert torch.equal(loaded(x), y)
    assert [layer.format for layer in explain(loaded)] == ["training, 2:4 weights"] * 4
    torch.testing.assert_close(sparsify_(loaded)(x), y)
    assert [layer.format for layer in explain(loaded)] == ["2:4 float32"] * 4
    torch.testing.assert_close(densify_(model)(x), y)
    assert all(named[name] is p for name, p in model.named_parameters())
    for plain in model, loaded:
        assert [type(module) for module in plain.modules()] == classes
        assert not any(module._forward_pre_hooks for module in plain.modules())


@ways("weight")
def test_decay_pulls_at_the_pruned_weights_alone(way):
    model, reference = way.both(mlp(), torch.float32)
    model[0].weight.grad = torch.zeros_like(model[0].weight)
    decay_pruned_(model, 0.25)
    assert torch.equal(model[0].weight.grad, 0.25 * (model[0].weight - reference[0].weight))
    assert model[2].weight.grad is None


def test_a_path_without_the_kernels_says_so():
    for model, said in [
        (
            sparsify_(nn.Linear(8, 8), training=True),
            "dense products, because sparse tensor cores need an NVIDIA",
        ),
        (train_in_int8_(nn.Linear(8, 8)), "torch's product, because the kernel needs a Hopper"),
    ]:
        with pytest.warns(NotAcceleratedWarning, match=said):
            model(torch.randn(2, 8))
        assert said in explain(model)[0].reason


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * F.linear(x, self.weight)


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (Doubled(8, 8), {}, "1: weight: Doubled has a forward of its own"),
        (nn.LazyLinear(8), {}, "1: weight has no values yet"),
        (train_in_int8_(nn.Linear(8, 8)), {}, "1: weight trains with int8 already"),
        (
            sparsify_(nn.Linear(8, 8), prune=True, backend="reference"),
            {},
            "1: weight is packed for inference",
        ),
        (nn.Linear(8, 8), {"quantize": "int8"}, "call train_in_int8_"),
        (nn.Linear(8, 8), {"operand": "both"}, "operand must be 'weight' or 'input'"),
        (nn.Linear(8, 8), {"backend": "cusparselt"}, "training has no back end 'cusparselt'"),
        (nn.Linear(8, 8), {"training": False, "operand": "input"}, "goes with training=True"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(last, options, message):
    model = nn.Sequential(nn.Linear(8, 8), last)
    with pytest.raises(ValueError, match=message):
        sparsify_(model, **{"training": True} | options)
    assert type(model[0]) is nn.Linear
    with pytest.raises(ValueError, match="no weight of this model is pruned"):
        decay_pruned_(model, 1e-4)


@EVERY
def test_wrong_inputs_raise_as_in_torch_and_second_derivatives_are_right_or_refused(way):
    model, x = way.both(nn.Linear(128, 64))[0], way.randn(8, 128).requires_grad_()
    with pytest.raises(RuntimeError, match="must have the same dtype"):
        model(x.double())
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(8x127 and 128x64\)"):
        model(x[:, 1:])
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    is_plain = explain(model)[0].backend == "dense"
    with contextlib.nullcontext() if is_plain else pytest.raises(RuntimeError, match="differentiate twice"):
        slope.sum().backward()
