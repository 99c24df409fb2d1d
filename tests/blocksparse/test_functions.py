"""How the functions behave in a program. tests/kernels has their arithmetic."""

import pytest
import torch

from sparse_compile import NotAcceleratedWarning, blocksparse
from sparse_compile.ops.blocksparse.attention import block_attention
from sparse_compile.ops.blocksparse.products import block_sddmm, block_spmm
from sparse_compile.ops.blocksparse.softmax import block_softmax
from sparse_compile.ops.blocksparse.steps import block_steps

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def tokens(device, batch=2, length=128, size=64):
    dtype = torch.float16 if device == "cuda" else torch.float32
    return [
        torch.randn(batch, 2, length, size, device=device, dtype=dtype, requires_grad=True) for _ in "qkv"
    ]


class Both(torch.nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def forward(self, q, k, v):
        weights = blocksparse.softmax(blocksparse.sddmm(q, k, self.layout, scale=0.125), self.layout)
        return blocksparse.spmm(weights, v, self.layout), blocksparse.attention(q, k, v, self.layout)


def step(model, inputs):
    results = model(*inputs)
    return *(x.detach() for x in results), *torch.autograd.grad(results, inputs, results)


def test_an_empty_layout_or_batch_gives_zeros_and_zero_gradients(device):
    results = step(Both(blocksparse.random(128, 64, 0)).to(device), tokens(device))
    assert not any(result.any() for result in results)
    results = step(Both(blocksparse.causal(128, 64)).to(device), tokens(device, batch=0))
    assert {result.shape for result in results} == {(0, 2, 128, 64)}


@pytest.mark.parametrize(("block", "densities"), [(64, (0.5, 0.8, 0.3)), (32, (0.7, 1, 0.6))])
def test_it_compiles_whole_for_any_batch_and_any_layout(device, block, densities):
    torch.compiler.reset()
    model = Both(blocksparse.causal(128, block)).to(device)
    compiled = torch.compile(
        model, fullgraph=True, backend="sparse_compile" if device == "cuda" else "aot_eager"
    )
    for batch, density in zip((2, 3, 5), densities, strict=True):
        model.layout = blocksparse.random(128, block, density, heads=2).to(device)
        inputs = tokens(device, batch)
        with torch._dynamo.config.patch(error_on_recompile=batch == 5):
            torch.testing.assert_close(step(compiled, inputs), step(model, inputs), rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
def test_a_captured_step_runs_our_kernels_on_new_data_and_holds_no_dense_scores():
    model, inputs = Both(blocksparse.local(4096, 64)).cuda(), tokens("cuda", length=4096)
    torch.cuda.reset_peak_memory_stats()
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(model, inputs)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before < 2 * 2 * 4096**2 * 2 * 0.6
    with torch.cuda.graph(graph):
        results = step(model, inputs)
    inputs[0].detach().normal_()
    with torch.profiler.profile() as profile:
        graph.replay()
        torch.cuda.synchronize()
    assert {"block_sparse_sddmm", "block_sparse_attention_keys"} <= {event.name for event in profile.events()}
    assert all(map(torch.equal, results, step(model, inputs)))


def test_autocast_chooses_the_dtype_and_the_reference_says_that_it_runs(device):
    layout, inputs = blocksparse.causal(128, 64).to(device), [x.float() for x in tokens(device)]
    with pytest.warns(
        NotAcceleratedWarning, match="not float32" if device == "cuda" else "need an NVIDIA GPU"
    ):
        expected = blocksparse.attention(*inputs, layout)
    with torch.autocast(device, torch.float16):
        actual = blocksparse.attention(*inputs, layout)
    torch.testing.assert_close(actual, expected.half(), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("trained", range(3))
def test_attention_gives_one_operand_its_gradient_while_the_others_are_frozen(device, trained):
    layout, inputs = blocksparse.causal(128, 64).to(device), tokens(device, size=136)
    frozen = [x if number == trained else x.detach() for number, x in enumerate(inputs)]
    alone, together = (
        torch.autograd.grad(blocksparse.attention(*operands, layout), inputs[trained], inputs[0])[0]
        for operands in (frozen, inputs)
    )
    assert alone.any()
    assert torch.equal(alone, together)


@pytest.mark.parametrize(("trained", "products"), [("q", 2), ("k", 2), ("v", 1), ("qv", 3), ("qkv", 4)])
def test_attention_in_steps_runs_no_product_for_a_frozen_operand(trained, products):
    inputs = [
        x.requires_grad_(name in trained) for name, x in zip("qkv", tokens("cpu", batch=1), strict=True)
    ]
    out = blocksparse.attention(*inputs, blocksparse.causal(128, 64))
    with torch.profiler.profile() as profile:
        out.backward(out)
    assert [event.name for event in profile.events()].count("aten::matmul") == products


def test_the_products_have_second_derivatives():
    layout, (q, k, v) = blocksparse.causal(40, 32), torch.randn(3, 1, 1, 40, 2, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda q, k, v: blocksparse.spmm(blocksparse.sddmm(q, k, layout), v, layout),
        [x.requires_grad_() for x in (q, k, v)],
        fast_mode=True,
    )


def test_opcheck(device):
    layout, (q, k, v) = blocksparse.causal(128, 64).to(device), tokens(device)
    scores, index = blocksparse.sddmm(q, k, layout).detach().requires_grad_(), (layout.table, layout.sizes)
    torch.library.opcheck(block_sddmm, (q, k, *index, 0.5))
    torch.library.opcheck(block_spmm, (scores, v, *index, 0.5, True))
    torch.library.opcheck(block_softmax, (scores, *index, False))
    torch.library.opcheck(block_steps, (q, k, v, *index, 0.5, True))
    torch.library.opcheck(block_steps, (q.detach(), k, v.detach(), *index, 0.5, False))
    torch.library.opcheck(block_attention, (q, k, v, *index, 0.5, False))
    small = blocksparse.causal(128, 32).to(device)
    torch.library.opcheck(block_attention, (q, k, v, small.table, small.sizes, 0.5, False, small.pairs))


def test_the_op_needs_no_pairs_and_neither_does_a_pickled_layout(device):
    layout, inputs = blocksparse.causal(128, 32).to(device), tokens(device)
    expected = step(Both(layout), inputs)
    del layout.pairs
    torch.testing.assert_close(step(Both(layout.to(device)), inputs), expected, rtol=1e-2, atol=1e-2)
    if device == "cuda":
        out, _ = torch.ops.sparse_compile.block_flash(*inputs, layout.table, layout.sizes, 0.125, False)
        assert torch.autograd.grad(out, inputs, out)[0].any()


def test_operands_that_do_not_fit_are_refused_with_their_sizes(device):
    (q, k, v), layout = tokens(device), blocksparse.random(128, 64, 1, heads=2).to(device)
    scores = blocksparse.sddmm(q, k, layout)
    for function, operands, said in [
        (
            "attention",
            (q, k, v[:, :, 1:]),
            r"v is \[2, 2, 127, 64\], but a layout of 128 queries and 128 keys",
        ),
        ("attention", (q[:, :1], k, v), r"in 2 heads takes \[batch, 2, 128, size\]"),
        ("attention", (q, k[:1], v), r"k is \[1, 2, 128, 64\], and differs in batch or heads from \[2, 2,"),
        ("attention", (q, k.double(), v), "k: torch.float64, but the operands must be floats of one dtype"),
        ("attention", (q, k[..., :8], v), "the heads of q have 64 numbers, and those of k 8"),
        ("sddmm", (q[0], k[0]), r"q is \[2, 128, 64\], but"),
        ("sddmm", (q.long(), k.long()), "q: torch.int64, but"),
        ("sddmm", (q.to("meta"), k.to("meta")), f"q: on meta, but the layout is on {device}"),
        ("spmm", (scores[:, 1:], v), r"the scores are \[2, 7, 64, 64\], not \[2, 8, 64, 64\]"),
        ("softmax", (scores[..., 1:],), "keeps 8 blocks of 64"),
    ]:
        with pytest.raises(RuntimeError, match=said):
            getattr(blocksparse, function)(*operands, layout)
