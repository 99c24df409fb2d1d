"""SDDMM, softmax, SpMM and attention against dense fp32: the reference, and the kernels."""

import functools
import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparse_compile import NotAcceleratedWarning, blocksparse
from sparse_compile.blocksparse import BlockLayout
from sparse_compile.kernels import cards

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")

FP16, BF16 = torch.float16, torch.bfloat16
TOLERANCE = {torch.float32: 1e-5, FP16: 2e-3, BF16: 1.5e-2}
MASKS = {
    "random": functools.partial(blocksparse.random, density=0.3, heads=2),
    "causal": blocksparse.causal,
    "bigbird": functools.partial(blocksparse.bigbird, heads=2, random_blocks=1),
    "axial": blocksparse.axial,
    "local": blocksparse.local,
}


def uneven(block, queries, keys, heads=2):
    """With an empty row and an empty column, where there is room."""
    mask = torch.rand(heads, -(-queries // block), -(-keys // block)) < 0.7
    mask[0, 1:2] = mask[-1, :, 1:2] = False
    mask[0, 0, -1] = True
    return BlockLayout(mask, block, (queries, keys))


def paired(queries, keys, heads=2):
    """Neighbours that share most of their blocks, but not all; one has none, and so has a whole pair."""
    rows, columns = -(-queries // 32), -(-keys // 32)
    mask = torch.rand(heads, rows, columns) < 0.8
    mask[0, 1:2] = mask[-1, :, 2:4] = False
    layout = BlockLayout(mask, 32, (queries, keys))
    assert layout.pairs is not None
    return layout


def scattered(queries, keys, heads=2):
    """Blocks of 32 on a chessboard, so that neighbours share none."""
    rows, columns = torch.arange(-(-queries // 32)), torch.arange(-(-keys // 32))
    layout = BlockLayout(
        (torch.arange(heads)[:, None, None] + rows[:, None] + columns) % 2 == 0, 32, (queries, keys)
    )
    assert layout.pairs is None
    return layout


def operands(layout, size, dtype, batch=2):
    """Strided, as a model has them."""
    lengths, device = (layout.queries, layout.keys, layout.keys), layout.mask.device
    return [torch.randn(batch, n, 2, size, device=device).to(dtype).transpose(1, 2) for n in lengths]


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return out, *torch.autograd.grad(out, inputs, noise.to(out))


def dense_softmax(scores, layout, is_causal):
    seen = layout.to_dense().tril() if is_causal else layout.to_dense()
    return scores.masked_fill(~seen, -1e30).softmax(-1) * seen


def steps(layout, size, dtype, is_causal):
    """Each one's name, function, dense equivalent and inputs. The scores' padding is not zero."""
    q, k, v = operands(layout, size, dtype)
    scores = torch.randn(2, 2 // layout.heads * layout.kept, layout.block, layout.block).to(q)
    spread, ours = functools.partial(layout.scatter, heads=2), {"layout": layout, "is_causal": is_causal}
    return {
        "sddmm": (
            lambda q, k: blocksparse.sddmm(q, k, layout, scale=0.3),
            lambda q, k: layout.gather(0.3 * q @ k.mT),
            (q, k),
        ),
        "softmax": (
            functools.partial(blocksparse.softmax, **ours),
            lambda s: layout.gather(dense_softmax(spread(s), **ours)),
            (scores,),
        ),
        "spmm": (lambda s, v: blocksparse.spmm(s, v, layout), lambda s, v: spread(s) @ v, (scores, v)),
        "attention": (
            functools.partial(blocksparse.attention, **ours),
            lambda q, k, v: dense_softmax(q @ k.mT / size**0.5, **ours) @ v,
            (q, k, v),
        ),
    }


def check(layout, size, dtype, is_causal=False, repeats=False):
    for name, (function, dense, inputs) in steps(layout, size, dtype, is_causal).items():
        actual, expected = (
            with_gradients(function, inputs),
            with_gradients(dense, [x.float() for x in inputs]),
        )
        for number, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert (one.shape, one.dtype) == (other.shape, dtype)
            limit = (
                TOLERANCE[dtype] * other.norm() + 1e-4 * other.any()
            )  # with one key, q's gradient is noise
            assert (one - other).norm() <= max(limit, 1e-3 * (layout.keys == 1)), (name, number, layout, size)
        if repeats:
            assert all(map(torch.equal, actual, with_gradients(function, inputs))), name
        if name == "attention" and size > 128:  # without gradients, it may be another kernel
            assert (function(*inputs) - expected[0]).norm() <= TOLERANCE[dtype] * expected[0].norm()


def check_any_strides(layout, size):
    """Keys that all heads share, values off 16 bytes, and any stride where there is one number."""
    q, k, v = operands(layout, size + 1, FP16, batch=1)
    q, k, v = q[..., 1:].contiguous(), k[:, :1, :, 1:].contiguous().expand(1, 2, -1, -1), v[..., 1:]
    inputs = q.as_strided(q.shape, (3, *q.stride()[1:])), k, v
    attention = functools.partial(blocksparse.attention, layout=layout)
    plain = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    assert all(map(torch.equal, with_gradients(attention, inputs), with_gradients(attention, plain)))


def check_padding_is_ignored(layout, dtype):
    (q, k, v), inside = operands(layout, 24, dtype), layout.to_dense().expand(2, 2, -1, -1)
    q[0, 0, 0, 0] = torch.nan
    scores, is_padding = blocksparse.sddmm(q, k, layout), ~layout.gather(inside)
    assert not scores[is_padding].any()
    assert blocksparse.attention(q, k, v, layout)[0, 0, 0].isnan().all()

    spoilt = torch.randn_like(scores).masked_fill(is_padding, torch.nan)
    for result in (
        *with_gradients(lambda s, v: blocksparse.spmm(s, v, layout), (spoilt, v)),
        *with_gradients(lambda s: blocksparse.softmax(s, layout), (spoilt,)),
    ):
        assert result.isfinite().all()


@pytest.mark.parametrize("block", [32, 64, 128, 256])
def test_the_reference_is_right_for_every_mask(block):
    for name, make in MASKS.items():
        check(make((9 if block < 128 else 4) * block - 7, block), 8, torch.float32, name == "causal")


def test_the_reference_is_right_for_any_sizes():
    rng = random.Random(0)
    for _ in range(20):
        layout = uneven(32, rng.randint(1, 130), rng.randint(2, 130), rng.randint(1, 2))
        check(layout, rng.randint(1, 40), rng.choice([torch.float32, FP16]), rng.random() < 0.5)
    check_padding_is_ignored(uneven(32, 70, 45), torch.float32)


def check_large_heads_hold_their_scores_once(layout):
    q, k, v = operands(layout, 136, FP16, batch=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        blocksparse.attention(q, k, v, layout)
    allocated = [event.self_cpu_memory_usage for event in profile.events() if "empty" in event.name]
    assert allocated.count(blocksparse.sddmm(q, k, layout).nbytes) == 1


def interpreted():
    warnings.simplefilter("error", NotAcceleratedWarning)
    check(uneven(32, 70, 45), 24, FP16, is_causal=True)
    check(uneven(32, 64, 96, heads=1), 136, FP16)
    check(uneven(32, 40, 300, heads=1), 136, FP16, is_causal=True)
    check(uneven(128, 128, 256, heads=1), 5, FP16)
    check_padding_is_ignored(uneven(32, 40, 33), FP16)
    check_large_heads_hold_their_scores_once(blocksparse.causal(64, 32))

    cards.is_hopper = lambda device: True
    check(uneven(64, 70, 130), 12, FP16, is_causal=True)
    check(paired(150, 130), 12, FP16, is_causal=True)
    check(paired(128, 192, heads=1), 12, FP16)
    check(scattered(70, 100), 12, FP16)
    check(uneven(64, 100, 128, heads=1), 136, FP16)
    check(uneven(32, 40, 70, heads=1), 264, FP16)
    check_padding_is_ignored(uneven(32, 40, 33), FP16)
    check_any_strides(uneven(32, 32, 64), 16)
    print("checked")


def compiled(capability):
    """The most shared memory is needed by the largest head that each kernel holds whole."""
    shapes = {
        80: [(32, 70, 24)],
        86: [(64, 128, 128)],
        89: [(256, 256, 512)],
        90: [(128, 130, 128), (64, 70, 256), (128, 130, 256), (128, 130, 512)],
    }
    for block, length, size in shapes[capability]:
        for function, _, inputs in steps(uneven(block, length, length), size, FP16, length % 32 > 0).values():
            with_gradients(function, inputs)
            function(*inputs)
    if capability == 90:
        attention, _, inputs = steps(paired(150, 130), 128, FP16, True)["attention"]
        with_gradients(attention, inputs)


def gathered(capability):
    if capability == 90:
        layout = uneven(32, 70, 45)
        blocksparse.softmax(torch.zeros(1, layout.kept, 32, 32, dtype=FP16), layout, is_causal=True)


def test_a_step_over_several_blocks_compares_every_key_with_its_own_query(without_gpu, tmp_path, monkeypatch):
    """The interpreter cannot show it if the compiler takes one comparison for several."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    without_gpu(gathered)
    (code,) = tmp_path.rglob("block_sparse_softmax.llir")
    hiding = re.findall(r"select (?:<(\d+) x )?i1>? (\S+), .*(?:0xFFF0000000000000|-inf)", code.read_text())
    comparisons = sum(int(lanes or 1) for lanes, _ in set(hiding))
    assert comparisons >= 2 * 16 * 256 / (4 * 32)  # a thread's scores, twice


def test_the_kernels_match_fp32_in_tritons_interpreter(without_gpu):
    assert "checked" in without_gpu(interpreted)


def test_the_kernels_compile_for_each_architecture_and_fit_its_shared_memory(without_gpu):
    built = without_gpu(compiled).split()
    assert built.count("block_sparse_attention_keys") == 4
    assert built.count("block_sparse_softmax_backward") == 12
    assert len(set(built)) == 8


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("block", [32, 64, 128, 256])
def test_the_kernels_are_right_for_every_mask(block, size):
    for make in MASKS.values():
        check(make(9 * block, block).cuda(), size, FP16, repeats=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "size", "is_causal"),
    [
        (32, 40, True),
        (32, 64, True),
        (32, 100, False),
        (32, 300, True),
        (64, 7, False),
        (64, 136, True),
        (64, 520, False),
        (128, 64, True),
        (128, 72, True),
        (256, 200, True),
    ],
)
def test_the_kernels_are_right_for_any_sizes(block, size, is_causal):
    rng = random.Random(0)
    for _ in range(8):
        layout = uneven(block, rng.randrange(1, 900, 2), rng.randint(2, 900), rng.randint(1, 2))
        check(layout.cuda(), size, BF16, is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("make", [paired, scattered])
def test_blocks_of_32_are_right_in_pairs_of_lines_and_alone(make, size):
    check(make(288, 352).cuda(), size, FP16, repeats=True)
    check(make(417, 390, heads=1).cuda(), size, BF16, is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_attention_with_large_heads_holds_little_but_its_operands_and_the_kept_blocks(trains):
    layout = blocksparse.causal(2048, 64).cuda()
    q, k, v = (x.requires_grad_(trains) for x in operands(layout, 264, FP16, batch=16))
    kept = blocksparse.sddmm(q, k, layout).nbytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = blocksparse.attention(q, k, v, layout)
    if trains:
        torch.autograd.grad(out, (q, k, v), out)
    # The backward pass's scratch is a share of all that it holds, the operands included.
    limit = 1.1 * (kept + 7 * q.nbytes) - 3 * q.nbytes if trains else 1.1 * (kept + out.nbytes)
    assert torch.cuda.max_memory_allocated() - before <= limit


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 512])
def test_the_kernels_take_any_strides(size):
    check_any_strides(uneven(64, 192, 256).cuda(), size)


@pytest.mark.gpu
def test_the_kernels_run_in_a_thread_that_has_not_used_the_gpu():
    layout = blocksparse.causal(128, 64).cuda()
    inputs = *operands(layout, 64, FP16), layout
    expected = blocksparse.attention(*inputs).cpu()
    with ThreadPoolExecutor() as pool:
        assert torch.equal(pool.submit(blocksparse.attention, *inputs).result().cpu(), expected)


@pytest.mark.gpu
def test_the_kernels_ignore_the_padding():
    check_padding_is_ignored(uneven(64, 140, 99).cuda(), FP16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "density", "size"),
    [(36, 0.95, 64), (530, 0.02, 128), (130, 0.26, 512)],
    ids=["scores", "tokens", "both"],
)
def test_tensors_past_2_to_the_31_elements(batch, density, size):
    """The last of the batch lies beyond that, and must come out as it does alone."""
    if torch.cuda.mem_get_info()[0] < 60 * 2**30:
        pytest.skip("needs 60 GB on the GPU")
    layout = blocksparse.random(2048, 64, density, heads=16).cuda()
    x = torch.randn(batch, 16, 2048, size, device="cuda", dtype=FP16)
    assert max(x.numel(), batch * layout.kept * 64 * 64) > 2**31

    def in_steps(x):
        return blocksparse.spmm(
            blocksparse.softmax(blocksparse.sddmm(x, x, layout, scale=0.01), layout), x, layout
        )

    def last(function, x):
        out = function(x := x.detach().requires_grad_())
        return out[-1].clone(), torch.autograd.grad(out, x, x)[0][-1].clone()

    for function in in_steps, lambda x: blocksparse.attention(x, x, x, layout, scale=0.01):
        assert all(map(torch.equal, last(function, x), last(function, x[-1:].clone())))
        torch.cuda.empty_cache()
