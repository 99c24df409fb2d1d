"""What needs no GPU: that the kernels compile, their cache, and the choice among tilings."""

import random
import re

import pytest
import torch

pytest.importorskip("cuda.bindings")

from sparse_compile.kernels import (
    heuristics,
    jit,
    prune_tiles,
    quantize_rows,
    round_gradient,
    transpose_bytes,
)
from sparse_compile.kernels.launch import Gpu
from sparse_compile.kernels.product import Form
from sparse_compile.kernels.sm80_sparse_gemm import Sm80Tiling
from sparse_compile.kernels.sm90_sparse_gemm import Sm90Tiling

FP16, BF16, INT8, FP8 = torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn
CARDS = {
    "A100": Gpu((8, 0), 108, 163 * 1024),
    "RTX 3060": Gpu((8, 6), 28, 99 * 1024),
    "Orin": Gpu((8, 7), 16, 163 * 1024),
    "RTX 4090": Gpu((8, 9), 128, 99 * 1024),
    "H200": Gpu((9, 0), 132, 227 * 1024),
}
FORMS = (
    Form(FP16, FP16, "gelu", True),
    Form(BF16, BF16, "relu"),
    Form(INT8, BF16, "silu", True),
    Form(FP8, FP16, "gelu_tanh"),
)
TRAINING_FORMS = Form(INT8, FP16, dense=True), Form(FP16, FP16, turned="x"), Form(BF16, BF16, turned="y")
SMALLEST = "quantize_rows", "sm_80", quantize_rows.defines(FP16, INT8, 32)


def forms_of(gpu):
    return [form for form in FORMS if form.operand is not FP8 or gpu.capability >= (8, 9)]


def assert_builds(source, arch, defines):
    build = jit.compile_kernel(source, arch, defines)
    assert build.cubin.startswith(b"\x7fELF")
    assert int(re.search(r"(\d+) bytes stack frame", build.log)[1]) <= 16  # a word or two of the schedule
    assert "Performance Loss" not in build.log


@pytest.mark.parametrize("card", CARDS)
def test_each_card_gets_its_kernels_in_each_type(card):
    gpu = CARDS[card]
    for m, form in zip([16, 1, 64, 16], forms_of(gpu), strict=False):
        tiling = heuristics.ranked("sm80", form, m, 1024, 8192, gpu)[0]
        assert_builds(tiling.SOURCE, gpu.arch, tiling.defines(form))
        if form.scaled:
            assert_builds("quantize_rows", gpu.arch, quantize_rows.defines(form.element, form.operand, 256))


@pytest.mark.parametrize("card", CARDS)
def test_each_card_gets_the_kernels_of_training(card):
    number = list(CARDS).index(card)
    arch, dtype = CARDS[card].arch, (FP16, torch.float32, BF16)[number % 3]
    assert_builds(
        "prune_tiles", arch, prune_tiles.defines(dtype, FP16 if dtype is FP16 else BF16, card == "Orin")
    )
    assert_builds("quantize_rows", arch, quantize_rows.defines(torch.float32, INT8, 32))
    assert_builds("transpose_bytes", arch, transpose_bytes.DEFINES)
    for stage in 0, 1:
        assert_builds("round_gradient", arch, round_gradient.defines(BF16 if number % 2 else FP16, stage))


@pytest.mark.parametrize(
    ("tiling", "form", "arch"),
    [
        (Sm90Tiling(200, 2, 2, cluster_n=2), FORMS[0], "sm_90a"),
        (Sm90Tiling(256, 2, 1, splits=2), FORMS[1], "sm_90a"),
        (Sm90Tiling(192, 2, 2, cluster_m=2), FORMS[2], "sm_90a"),
        (Sm90Tiling(192, 2, 2, cluster_n=2), FORMS[3], "sm_90a"),
        (Sm90Tiling(160, 2, 2, cluster_m=2, slots=4), FORMS[2], "sm_90a"),
        (Sm90Tiling(192, 2, 2, cluster_m=2), Form(INT8, FP16, dense=True), "sm_90a"),
        (Sm90Tiling(192, 2, 2, cluster_m=2), Form(FP16, FP16, turned="x"), "sm_90a"),
        (Sm90Tiling(200, 2, 2, cluster_n=2), Form(BF16, BF16, turned="y"), "sm_90a"),
        (Sm80Tiling(128, bands=4, teams=1, stages=3, warps_n=2, warps_m=2), FORMS[2], "sm_80"),
    ],
)
def test_the_largest_tiles_fit_in_registers(tiling, form, arch):
    assert_builds(tiling.SOURCE, arch, tiling.defines(form))


def test_the_build_for_racecheck_compiles():
    tiling = Sm90Tiling(64, 2, 1, cluster_m=2)
    assert_builds(tiling.SOURCE, "sm_90a", tiling.defines(FORMS[0]) | {"EVERY_LANE_ARRIVES": 1})


@pytest.mark.parametrize("card", CARDS)
def test_any_product_has_a_tiling_that_fits(card):
    gpu, rng = CARDS[card], random.Random(0)
    for _ in range(100):
        m, n, k_bytes = (round(2 ** rng.uniform(0, 16)) for _ in "mnk")
        form = rng.choice([*forms_of(gpu), *TRAINING_FORMS * gpu.is_hopper])
        best = heuristics.ranked("sm90" if gpu.is_hopper else "sm80", form, m, n, k_bytes, gpu)[0]
        assert best.shared_bytes(form) <= gpu.shared_bytes
        assert heuristics.parse(heuristics.name_of(best)) == best


@pytest.mark.parametrize("card", ["A100", "H200"])
@pytest.mark.parametrize("n", [1024, 4096, 14336])
def test_decoding_spreads_over_the_chip(card, n):
    gpu = CARDS[card]
    best = heuristics.ranked("sm90" if gpu.is_hopper else "sm80", FORMS[1], 16, n, 8192, gpu)[0]
    assert isinstance(best, Sm80Tiling)
    assert best.grid(16, n) >= min(0.55 * gpu.multiprocessors, n / 16)


@pytest.mark.parametrize(("m", "k", "n"), [(1024, 2048, 2048), (256, 8192, 8192), (1024, 8192, 2048)])
def test_one_wave_of_middling_tiles_gets_a_short_ring_and_all_of_k(m, k, n):
    """With a long ring the first only ties with cuBLAS, and in shared tiles the last loses to it."""
    best = heuristics.ranked("sm90", FORMS[0], m, n, 2 * k, CARDS["H200"])[0]
    assert (best.stages(FORMS[0]), best.splits) == (6, 1)


def test_a_kernel_is_built_once_for_each_set_of_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSE_COMPILE_CACHE", str(tmp_path))
    first = jit.cached_cubin(*SMALLEST)
    assert jit.cached_cubin(*SMALLEST[:2], {**SMALLEST[2], "ELEMENT": "bf16"}) != first
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.delattr(jit, "compile_kernel")
    assert jit.cached_cubin(*SMALLEST) == first


def test_an_unwritable_cache_is_reported_and_survived(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPARSE_COMPILE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="SPARSE_COMPILE_CACHE"):
        assert jit.cached_cubin(*SMALLEST).startswith(b"\x7fELF")


def test_a_failed_build_shows_the_compiler_message():
    with pytest.raises(RuntimeError, match="a row takes a warp or a whole block"):
        jit.compile_kernel(*SMALLEST[:2], {**SMALLEST[2], "ROW_THREADS": 64})
