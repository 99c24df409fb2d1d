"""The kernels on a GPU. Run as a script, it is the program that compute-sanitizer watches."""

import functools
import itertools
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("cuda.bindings")

from sparse_compile.kernels import heuristics
from sparse_compile.kernels.launch import Gpu, gpu_of
from sparse_compile.kernels.product import Form
from sparse_compile.kernels.quantize_rows import quantize_rows
from sparse_compile.kernels.sm80_sparse_gemm import Sm80Tiling
from sparse_compile.kernels.sm90_sparse_gemm import Sm90Tiling
from sparse_compile.kernels.sparse_gemm import cubin, packed_by_dense, sparse_gemm, turned_by_packed
from sparse_compile.ops import blocks, int8, pattern, tiles
from sparse_compile.ops.backends import ACTIVATIONS

pytestmark = pytest.mark.gpu

FP16, BF16, INT8, FP8 = torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn
TOLERANCE = {FP16: 1e-3, BF16: 5e-3}


class Operands:
    def __init__(self, form, m, k, n):
        randn = functools.partial(torch.randn, device="cuda", dtype=form.element)
        x, weight, bias, scales = randn(m, k), randn(n, k) / k**0.5, randn(n), None
        weight = weight if form.dense else pattern.prune(weight)
        residual = randn(m, n) if form.residual else None
        if form.scaled:
            (x, x_scale), (weight, w_scale) = (
                quantize_rows(x, form.operand),
                quantize_rows(weight, form.operand),
            )
            scales = x_scale, w_scale.flatten()
        y = x.float() @ weight.float().t()
        if form.turned != "none":
            self._turn(form, x, blocks.pack(weight), y)
            return
        y = ACTIVATIONS[form.activation]((y * scales[0] * scales[1] if scales else y) + bias)
        self.expected = y + residual if form.residual else y
        packed = weight if form.dense else blocks.pack(weight)
        self.arguments = x, packed, bias, n, scales, form.element, form.activation, residual

    product = staticmethod(sparse_gemm)

    def _turn(self, form, x, packed, y):
        if form.turned == "x":
            self.product, self.expected = turned_by_packed, y
            self.arguments = x.t().contiguous(), packed, y.shape[1]
        else:
            self.product, self.expected = packed_by_dense, y.t() + x[:, 0]
            self.arguments = packed, y.shape[1], x, x[:, 0]

    def check(self, tiling):
        y = self.product(tiling, *self.arguments)
        error, tolerance = y - self.expected, TOLERANCE[y.dtype]
        assert error.norm() <= tolerance * self.expected.norm(), (tiling, y.shape)
        assert error.abs().max() <= 2 * tolerance * self.expected.abs().max(), (tiling, y.shape)
        again = self.product(tiling, *self.arguments)
        assert torch.equal(y, again), (tiling, y.shape)
        y.fill_(torch.nan), again.fill_(torch.nan)  # the next results get this memory


def build_ahead(pairs):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda pair: cubin(*pair, gpu_of(0)), pairs))


def runs_here(form):
    return (
        gpu_of(0).is_hopper
        if form.needs_hopper
        else form.operand is not FP8 or gpu_of(0).capability >= (8, 9)
    )


@pytest.mark.parametrize(
    "form",
    [
        Form(FP16, FP16),
        Form(BF16, BF16, "gelu", True),
        Form(INT8, FP16, "relu", True),
        Form(FP8, BF16, "silu"),
        Form(INT8, BF16, dense=True),
        Form(FP16, FP16, turned="x"),
        Form(BF16, BF16, turned="y"),
    ],
    ids=lambda form: f"{form.kernel_name('sparse')}-{form.turned}",
)
def test_every_tiling_matches_fp32_and_repeats_exactly(form):
    """Those too that a card with little shared memory would get."""
    if not runs_here(form):
        pytest.skip("needs a later card")
    cards = (
        {"sm90" if gpu_of(0).is_hopper else "sm80": gpu_of(0)}.items(),
        [("sm80", Gpu((8, 6), 84, 99 * 1024))],
    )
    tilings = dict.fromkeys(
        tiling
        for (backend, gpu), (m, k), n in itertools.product(
            itertools.chain(*cards),
            [(m, 4096) for m in (1, 16, 64, 1000)] + [(8000, 1024)],
            (512, 4096, 14336),
        )
        for tiling in heuristics.ranked(backend, form, m, n, k, gpu)[: 100 if backend == "sm90" else 2]
    )
    build_ahead((tiling, form) for tiling in tilings)
    rng = random.Random(0)
    shapes = [(1, 3, 5), (257, 64, 513), (7001, 520, 2056), (2100, 200, 9001)]  # in waves, and bands
    for m, k, n in shapes + [[rng.randint(1, 1200) for _ in "mkn"] for _ in range(5)]:
        operands = Operands(form, m, k, n)
        for tiling in tilings:
            if tiling.fits(form, k * form.operand.itemsize, gpu_of(0)):
                operands.check(tiling)


@pytest.mark.parametrize("form", [Form(FP16, FP16), Form(INT8, BF16)], ids=["16-bit", "8-bit"])
@pytest.mark.parametrize("m", [3, 300, 30000])
def test_no_bias_is_a_bias_of_zeros(form, m):
    x, packed, bias, *others = Operands(form, m, 200, 777).arguments
    backend = "sm90" if gpu_of(0).is_hopper else "sm80"
    without, zeros = (sparse_gemm(backend, x, packed, given, *others) for given in (None, bias * 0))
    assert torch.equal(without, zeros)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_right_for_every_value(activation, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cuda").view(dtype)
    bias, zeros = every[~every.isinf()], torch.zeros(2**16, 64, device="cuda", dtype=dtype)
    y = sparse_gemm("sm80", zeros[:1], blocks.pack(zeros), bias, len(bias), activation=activation)[0]
    expected = ACTIVATIONS[activation](bias.double())
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("rows", [16, 3000])
def test_a_kernel_that_starts_early_waits_for_the_one_before(rows):
    packed = blocks.pack(pattern.prune(torch.randn(2048, 2048, device="cuda", dtype=FP16) / 42))
    backend, x = "sm90" if gpu_of(0).is_hopper else "sm80", torch.randn(rows, 2048, device="cuda", dtype=FP16)

    def chain(between):
        y = x
        for _ in range(20):
            y = sparse_gemm(backend, y, packed, None, 2048)
            between()
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize(
    "tiling",
    [
        Sm90Tiling(200, 2, 2, cluster_n=2),
        Sm90Tiling(192, 2, 2, cluster_m=2),
        Sm90Tiling(160, 2, 2, cluster_m=2, slots=4),
    ],
)
def test_paired_blocks_survive_thousands_of_launches(tiling):
    """A block that exits before its neighbour's last arrival faults, about once in a thousand launches."""
    if not gpu_of(0).is_hopper:
        pytest.skip("needs clusters")
    operands, graph = Operands(Form(FP16, FP16), 13008, 1024, 4096), torch.cuda.CUDAGraph()
    expected = sparse_gemm(tiling, *operands.arguments)
    with torch.cuda.graph(graph):
        y = sparse_gemm(tiling, *operands.arguments)
    for _ in range(5000):
        graph.replay()
    assert torch.equal(y, expected)


def test_runs_from_a_new_thread_on_a_side_stream():
    (x, *others), results = Operands(Form(FP16, FP16), 300, 256, 256).arguments, []
    expected, stream = sparse_gemm("sm80", x, *others), torch.cuda.Stream()
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            results.append(sparse_gemm("sm80", x.clone(), *others))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    stream.synchronize()
    assert torch.equal(results[0], expected)


AWKWARD_FORMS = [
    Form(FP16, FP16),
    Form(INT8, BF16, "gelu", True),
    Form(FP8, FP16),
    Form(INT8, FP16, dense=True),
    *(Form(FP16, FP16, turned=matrix) for matrix in "xy"),
]


class EveryLaneArrives(Sm90Tiling):
    def defines(self, form):
        return super().defines(form) | {"EVERY_LANE_ARRIVES": 1}


def awkward_tilings(form, tool):
    """One of each way through the kernels."""
    sm90 = EveryLaneArrives if tool == "racecheck" else Sm90Tiling
    tilings = [
        Sm80Tiling(8, bands=1, teams=8, stages=3),
        Sm80Tiling(32, bands=2, teams=2, stages=3, warps_n=2, splits=2),
        Sm80Tiling(128, bands=4, teams=1, stages=3, warps_n=2, warps_m=2),
        sm90(16, 1, 1),
        sm90(64, 2, 1, splits=2),
        sm90(200, 2, 2, cluster_n=2),
        sm90(176, 2, 2, cluster_m=2),
        sm90(160, 2, 2, cluster_m=2, slots=4),
        sm90(128, 2, 1),
    ]
    return [tiling for tiling in tilings if tiling.fits(form, 1024, gpu_of(0))]


def run_awkward_products(form, tool):
    problems = [Operands(form, *shape) for shape in [(1, 131, 5), (211, 2051, 269)]]
    for tiling, problem in itertools.product(awkward_tilings(form, tool), problems):
        print(heuristics.name_of(tiling), flush=True)
        problem.check(tiling)


def run_other_kernels():
    for shape, dtype in itertools.product([(1, 3), (211, 269)], [FP16, torch.float32]):
        matrix = torch.randn(shape, device="cuda", dtype=dtype)
        tiles.tile_mask(matrix), tiles.pack_tiles(matrix, FP16, "sm80")
        q, scale = quantize_rows(matrix, INT8)
        int8.transpose_int8(q), int8.round_gradient(matrix, torch.ones(shape[1], device="cuda"), scale)


@pytest.mark.parametrize("part", [*range(len(AWKWARD_FORMS)), "others"])
@pytest.mark.parametrize("tool", ["racecheck", "memcheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool, part):
    """Watch every kernel with clusters: racecheck itself faults in one that it is told to leave out."""
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    if part != "others":
        if not runs_here(form := AWKWARD_FORMS[part]):
            pytest.skip("needs a later card")
        build_ahead((tiling, form) for tiling in awkward_tilings(form, tool))
    command = [
        sanitizer,
        f"--tool={tool}",
        "--error-exitcode=1",
        "--kernel-name=regex=e_gemm|quantize_rows|prune_tiles|e_gradient|d_gradient|transpose_bytes",
    ]
    command.append("--report-api-errors=no")  # cuda-bindings probes the driver for functions that it may lack
    env = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that each tensor has bounds of its own
    command += sys.executable, __file__, tool, str(part)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:12000] + done.stderr[:4000]
    assert "checked" in done.stdout


if __name__ == "__main__":
    _, tool, part = sys.argv
    run_other_kernels() if part == "others" else run_awkward_products(AWKWARD_FORMS[int(part)], tool)
    torch.cuda.synchronize()
    print("checked")
