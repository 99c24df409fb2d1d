import random
import threading

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("cuda.bindings")

from sparse_compile.kernels import jit
from sparse_compile.kernels.sm90_sparse_gemm import ARCH, ELEMENTS, NAME, TILINGS, choose_tiling, sparse_gemm
from sparse_compile.ops import blocks, pattern

TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 5e-3}
SMALLEST = TILINGS[-1].defines(torch.float16)


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")


def operands(m, k, n, dtype):
    weight = pattern.prune((torch.randn(n, k, device="cuda") / k**0.5).to(dtype))
    x, bias = torch.randn(m, k, device="cuda", dtype=dtype), torch.randn(n, device="cuda", dtype=dtype)
    return x, blocks.pack(weight), bias, F.linear(x.float(), weight.float(), bias.float())


@pytest.mark.parametrize("dtype", ELEMENTS)
@pytest.mark.parametrize("tiling", TILINGS)
def test_compiles_without_spills_or_serialised_wgmma(tiling, dtype):
    build = jit.compile_kernel(NAME, ARCH, tiling.defines(dtype))
    assert build.cubin.startswith(b"\x7fELF")
    assert "0 bytes stack frame, 0 bytes spill stores" in build.log
    assert "Performance Loss" not in build.log


def test_a_kernel_is_built_once_for_each_set_of_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSE_COMPILE_CACHE", str(tmp_path))
    first = jit.cached_cubin(NAME, ARCH, SMALLEST)
    assert jit.cached_cubin(NAME, ARCH, {**SMALLEST, "ELEMENT": "bf16"}) != first
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.delattr(jit, "compile_kernel")
    assert jit.cached_cubin(NAME, ARCH, SMALLEST) == first


def test_an_unwritable_cache_is_reported_and_survived(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPARSE_COMPILE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="SPARSE_COMPILE_CACHE"):
        assert jit.cached_cubin(NAME, ARCH, SMALLEST).startswith(b"\x7fELF")


def test_a_failed_build_shows_the_compiler_message():
    with pytest.raises(RuntimeError, match="the launcher's layout differs"):
        jit.compile_kernel(NAME, ARCH, {**SMALLEST, "SHARED_BYTES": 1})


def test_few_rows_get_a_short_tile_and_many_a_large_one():
    assert choose_tiling(16, 4096, 132).tile_m == 16
    assert choose_tiling(32768, 3072, 132).tile_m >= 192


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ELEMENTS)
@pytest.mark.parametrize("tiling", TILINGS)
def test_every_tiling_matches_fp32_and_repeats_exactly(hopper, tiling, dtype):
    rng = random.Random(0)
    shapes = [(1, 3, 5), (257, 64, 513), (5001, 520, 2056)]  # the last takes several waves
    for m, k, n in shapes + [[rng.randint(1, 1200) for _ in "mkn"] for _ in range(8)]:
        x, packed, bias, expected = operands(m, k, n, dtype)
        torch.full((m, n), torch.nan, device="cuda", dtype=dtype)  # the output reuses this memory
        y = sparse_gemm(x, packed, bias, n, tiling)
        assert (y - expected).norm() <= TOLERANCE[dtype] * expected.norm(), (m, k, n)
        assert (y - expected).abs().max() <= 2 * TOLERANCE[dtype] * expected.abs().max(), (m, k, n)
        assert torch.equal(y, sparse_gemm(x, packed, bias, n, tiling))


@pytest.mark.gpu
def test_runs_from_a_new_thread_on_a_side_stream(hopper):
    x, packed, bias, _ = operands(300, 256, 256, torch.float16)
    expected, stream, results = sparse_gemm(x, packed, bias, 256), torch.cuda.Stream(), []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            results.append(sparse_gemm(x.clone(), packed, bias, 256))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    stream.synchronize()
    assert torch.equal(results[0], expected)
