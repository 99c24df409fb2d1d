"""Ranks the tilings that could run a product, by a model of their time.

The model's constants are a least-squares fit to 650 timings on an H200, which it meets within about 6%.
Other cards get the same for each of their multiprocessors: a tiling that fills the chip, but is not tuned.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import torch

from sparse_compile.kernels.launch import Gpu
from sparse_compile.kernels.product import STEP_BYTES, Form, ceil_div
from sparse_compile.kernels.sm80_sparse_gemm import Sm80Tiling
from sparse_compile.kernels.sm90_sparse_gemm import Sm90Tiling

Tiling = Sm80Tiling | Sm90Tiling

_KINDS: dict[str, type[Tiling]] = {"sm80": Sm80Tiling, "sm90": Sm90Tiling}


def name_of(tiling: Tiling) -> str:
    return f"{tiling.SOURCE[:4]}:{','.join(map(str, dataclasses.astuple(tiling)))}"


def parse(name: str) -> Tiling:
    kind, _, numbers = name.partition(":")
    return _KINDS[kind](*map(int, numbers.split(",")))


def _sm80_tilings(form: Form, m: int, n: int, gpu: Gpu) -> Iterator[Sm80Tiling]:
    # For few rows: as many teams and stages as let all blocks be resident at once.
    for tile_m, (bands, warps_n), splits in itertools.product(
        [8] if m <= 8 else [16] if m <= 16 else [16, 32], [(1, 1), (2, 1), (4, 1), (2, 2), (4, 2)], (1, 2)
    ):
        shape = Sm80Tiling(tile_m, bands, teams=1, stages=1, warps_n=warps_n, splits=splits)
        together = min(ceil_div(shape.grid(m, n), gpu.multiprocessors), 4)  # on one multiprocessor
        stages = (gpu.shared_bytes // together - 1024) // shape.stage_bytes(form)
        for teams in 8, 4, 2:
            if stages >= 3 * teams and (splits == 1 or together == 1):
                yield dataclasses.replace(shape, teams=teams, stages=min(stages // teams, 4))
                break
    # For more, on cards without wgmma; the last fits any.
    if m > 32:
        yield Sm80Tiling(tile_m=64, bands=4, teams=1, stages=3, warps_n=4)
        yield Sm80Tiling(tile_m=64, bands=2, teams=2, stages=3, warps_n=2, warps_m=2)
        yield Sm80Tiling(tile_m=128, bands=4, teams=1, stages=3, warps_n=2, warps_m=2)
    if m > 16:
        yield Sm80Tiling(tile_m=32, bands=4, teams=1, stages=4, warps_n=4)
    yield Sm80Tiling(tile_m=8 if m <= 8 else 16, bands=2, teams=2, stages=3, warps_n=2)


def _sm90_tilings(form: Form, m: int, n: int, k_bytes: int, gpu: Gpu) -> Iterator[Sm90Tiling]:
    stages = 8 if k_bytes <= 48 * STEP_BYTES else 16  # a short kernel starts sooner with a short ring
    for tile_m, (consumers, blocks) in itertools.product((16, 32, 64, 128, 256), [(1, 1), (2, 1), (2, 2)]):
        if tile_m * blocks <= 256 and tile_m < max(2 * m, 32 if form.turned == "none" else 128):
            plain = Sm90Tiling(tile_m, consumers, blocks, most_stages=stages)
            waves = plain.grid(m, n) / gpu.multiprocessors
            # Timed on an H100: one wave of these, in 16 bits, is up to 15% faster with a short ring.
            if tile_m == plain.tile_n == 128 and waves <= 1 and not form.scaled:
                plain = dataclasses.replace(plain, most_stages=6)
            yield plain
            if waves <= 1 / 2 and tile_m * plain.tile_n <= 128 * 128:  # a larger tile is better halved
                yield dataclasses.replace(plain, splits=2)
            if consumers == 2 and m > tile_m:
                yield dataclasses.replace(plain, cluster_m=2)
    # The largest tiles come in many heights, so that one of them fills the last wave.
    for tile_m in 144, 160, 176, 192, 200:
        if m > 2 * tile_m:
            yield Sm90Tiling(tile_m, 2, 2, cluster_m=2)
            yield Sm90Tiling(tile_m, 2, 2, cluster_n=2)
    # Many short tiles gain more from storing beside the next one's loads than they lose in height.
    slotted = Sm90Tiling(160, 2, 2, cluster_m=2, slots=4)
    if k_bytes <= 16 * STEP_BYTES and slotted.grid(m, n) >= 4 * gpu.multiprocessors and m > 320:
        yield slotted


def _slowest(*times: float) -> float:
    """Limits that are close to each other add up in part."""
    return sum(time**4 for time in times) ** (1 / 4)


def _nanoseconds(tiling: Tiling, form: Form, m: int, n: int, k_bytes: int, gpu: Gpu) -> float:
    all_steps, tiles_each = ceil_div(k_bytes, STEP_BYTES), tiling.grid(m, n) / gpu.multiprocessors
    steps, waves = ceil_div(all_steps, tiling.splits), math.ceil(tiles_each)
    outputs, is_split = tiling.tile_m * tiling.tile_n, tiling.splits > 1
    x_bytes, w_bytes = STEP_BYTES * tiling.tile_m, form.block_bytes * tiling.tile_n / 64  # in a step
    memory = (form.block_bytes * all_steps * n / 64 + m * (k_bytes + 2 * n)) / gpu.multiprocessors / 32

    if isinstance(tiling, Sm80Tiling):
        l2 = tiles_each * steps * (x_bytes + w_bytes) / 99
        busiest = waves * (steps * outputs / 20 + 570)
        return 3460 + 300 * is_split + _slowest(memory, l2, busiest)

    # A wgmma first reads its part of w.
    cycles = tiling.tile_n / 64 * (tiling.tile_m + 32) * (2 if form.dense else 1)
    step = max((x_bytes + w_bytes) / 168, cycles * 0.67, 76) + 26 * (tiling.cluster > tiling.splits)
    busiest = waves * (steps * step + outputs / 40)
    # At its power limit, the chip takes as long as the energy does.
    from_l2 = x_bytes / tiling.cluster_n + w_bytes / tiling.cluster_m
    energy = tiles_each * (steps * (cycles * 0.59 + from_l2 / 333) + outputs / 16)
    overlap = 0.95 if tiling.slots else 1  # timed on an H100
    return 5640 + outputs / 11 * is_split + overlap * _slowest(memory, energy, busiest)


@functools.lru_cache(maxsize=4096)
def ranked(backend: str, form: Form, m: int, n: int, k_bytes: int, gpu: Gpu) -> list[Tiling]:
    """The most promising first."""
    tilings: list[Tiling] = []
    if backend == "sm90":
        tilings += _sm90_tilings(form, m, n, k_bytes, gpu)
    # Hopper only emulates mma.sp in fp8.
    if backend == "sm80" or (m <= 128 and form.operand is not torch.float8_e4m3fn):
        tilings += _sm80_tilings(form, m, n, gpu)
    fitting = [tiling for tiling in dict.fromkeys(tilings) if tiling.fits(form, k_bytes, gpu)]
    return sorted(fitting, key=lambda tiling: _nanoseconds(tiling, form, m, n, k_bytes, gpu))
