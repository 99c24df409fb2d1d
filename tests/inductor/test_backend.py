"""Real compiles, with Inductor."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code

from sparse_compile import explain, sparsify_
from sparse_compile.inductor.backend import rewrite
from sparse_compile.inductor.calls import products

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def only_on(target, *backends):
    """A CPU takes seconds for each kernel that Inductor generates."""
    if target.backend not in backends or target.dtype is torch.float32:
        pytest.skip(f"is for {backends} in 16 bits")


@pytest.mark.parametrize("quantize", [None], indirect=True)
def test_an_mlp_is_two_kernels_for_any_batch_and_no_setting_changes(target, convert):
    only_on(target, "reference", "sm90", "sm80")
    (sparse, masked), settings = convert(Block()), config.get_config_copy()
    compiled = torch.compile(sparse, backend="sparse_compile", fullgraph=True, dynamic=True)
    with torch.no_grad():
        _, (code,) = run_and_get_code(compiled, target.randn(3, 7, 64))
        with torch.compiler.set_stance("fail_on_recompile"):
            y = compiled(x := target.randn(40, 9, 64))
    assert len(re.findall(r"= torch.ops.sparse_compile.fused24", code)) == 2
    assert not re.search(r"cpp_fused|triton_poi", code)
    target.assert_close(y, masked(x.float()), slack=2)
    assert config.get_config_copy() == settings


@pytest.mark.parametrize("backend", ["inductor", "sparse_compile"])
def test_a_transformer_layer_compiles_whole(target, quantize, convert, sparse_products, backend):
    only_on(target, "reference", "sm90")
    if target.backend == "reference" and (backend, quantize) != ("sparse_compile", "int8"):
        pytest.skip("one such compile is enough for a CPU")
    sparse, masked = convert(nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True))
    compiled, x = torch.compile(sparse, backend=backend, fullgraph=True), target.randn(3, 50, 64)
    with torch.no_grad():
        _, (code,) = run_and_get_code(compiled, x)
        y, count = sparse_products(lambda: compiled(x))
    assert count == 4
    assert ("'gelu'" in code) == (backend == "sparse_compile")
    target.assert_close(y, masked(x.float()), slack=4)


@pytest.mark.gpu
def test_gradients_pass_through_a_compiled_model(target, convert):
    only_on(target, "sm90")
    sparse, masked = convert(Block())
    x = target.randn(70, 64).requires_grad_()
    wide = x.detach().float().requires_grad_()
    torch.compile(sparse, backend="sparse_compile", fullgraph=True)(x).square().sum().backward()
    masked(wide).square().sum().backward()
    target.assert_close(x.grad, wide.grad, slack=3)


def test_options_reach_inductor_and_a_pass_among_them_still_runs():
    model, graphs = sparsify_(Block().bfloat16(), prune=True), []
    x, options = (
        torch.randn(5, 64).bfloat16(),
        {"joint_custom_pre_pass": lambda graph: graphs.append(str(graph))},
    )
    with torch.no_grad():
        _, (code,) = run_and_get_code(torch.compile(model, backend="sparse_compile", options=options), x)
        with pytest.raises(Exception, match="Unexpected optimization option no_such"):
            torch.compile(model, backend="sparse_compile", options={"no_such": 1})(x)
    assert ["linear24" in graph for graph in graphs] == [True]
    assert "fused24" in code


def test_projections_of_one_input_quantise_it_once():
    layers = sparsify_(
        nn.ModuleList(nn.Linear(64, 64) for _ in "qkv").bfloat16(), prune=True, quantize="int8"
    )
    inputs = []

    def spy(module, _):
        rewrite(module.graph)
        inputs.extend((call.x, call.x_scale) for _, call in products(module.graph))
        return make_boxed_func(fx.Interpreter(module).run)

    def project(x):
        return [layer(x) for layer in layers]

    x, backend = (
        torch.randn(2, 5, 64).bfloat16(),
        aot_autograd(fw_compiler=spy, decompositions=select_decomp_table()),
    )
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(project, backend=backend)(x), project(x))
    assert (len(inputs), len(set(inputs))) == (3, 1)


def test_a_second_compile_hits_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = sparsify_(Block().bfloat16(), prune=True), torch.randn(6, 64).bfloat16()
    for expected in "fxgraph_cache_miss", "fxgraph_cache_hit":
        torch.compiler.reset()
        counters.clear()
        with torch.no_grad():
            torch.compile(model, backend="sparse_compile")(x)
        assert counters["inductor"][expected] == 1
    assert [layer.products[0].fused for layer in explain(model, x)] == [
        ("bias", "gelu"),
        ("bias", "residual"),
    ]


@pytest.mark.gpu
def test_max_autotune_measures_once_and_runs_in_a_cuda_graph(target, convert, tmp_path, monkeypatch):
    only_on(target, "sm90")
    from sparse_compile.inductor import tuning

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (sparse, masked), x = convert(Block(256)), target.randn(300, 256)
    assert not any(layer.products[0].tuned for layer in explain(sparse, x))
    compiled, random_state = (
        torch.compile(sparse, backend="sparse_compile", mode="max-autotune"),
        torch.cuda.get_rng_state(),
    )
    with torch.no_grad():
        for _ in range(3):
            compiled(x)
        with torch.profiler.profile() as profile:
            y = compiled(x)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert any("GraphLaunch" in event.name for event in profile.events())
    target.assert_close(y, masked(x.float()), slack=2)

    stored = [json.loads(path.read_text()) for path in tmp_path.glob("sparse_compile/*.json")]
    assert all(len(entry["milliseconds"]) > 1 for entry in stored)
    chosen = [layer.products[0] for layer in explain(sparse, x)]
    assert sorted(product.tiling for product in chosen if product.tuned) == sorted(
        e["tiling"] for e in stored
    )
    assert len(stored) == 2

    monkeypatch.delattr(tuning, "_measure")
    with torch.no_grad():
        torch.compile(sparse, backend="sparse_compile", mode="max-autotune-no-cudagraphs")(x)


@pytest.mark.gpu
def test_a_candidate_with_wrong_results_is_never_chosen(tmp_path, monkeypatch):
    from sparse_compile.inductor import tuning
    from sparse_compile.kernels import heuristics
    from sparse_compile.kernels.product import Form

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    problem = tuning.Problem("sm80", Form(torch.float16, torch.float16), 16, 512, 512, 0)
    favourite, real = problem.candidates()[0], tuning.sparse_gemm

    def spoilt(tiling, *operands):
        y = real(tiling, *operands)
        return y.index_fill(0, torch.tensor(7, device="cuda"), 0) if tiling == favourite else y

    monkeypatch.setattr(tuning, "sparse_gemm", spoilt)
    with pytest.warns(UserWarning, match="gives wrong results"):
        assert tuning.best_tiling(problem) != heuristics.name_of(favourite)
