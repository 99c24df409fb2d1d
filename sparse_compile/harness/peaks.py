"""Measures a device's ceilings with torch's dense ops and the cases' timers. Runs in a worker."""

import functools
import statistics
from collections.abc import Iterator

import torch

from sparse_compile.harness.timers import CpuTimer, GpuTimer, Work

_SIDES = {"cpu": (256, 512, 1024, 2048), "cuda": (4096, 8192)}  # of the square matrices
_LONG_SECONDS = 0.005  # a product that takes this long fills the device, and no larger one is tried
_BUFFER_BYTES = {"cpu": 2**28, "cuda": 2**30}  # far beyond any cache
_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_LEAST_CAPABILITY = {"fp32": (0, 0), "fp16": (0, 0), "bf16": (8, 0), "int8": (8, 0), "fp8": (8, 9)}


def precision_of(dtypes: list[torch.dtype | None]) -> str | None:
    """The ceiling that a workload in these dtypes is held against: that of the first float among them."""
    return next((name for dtype in dtypes for name, own in _FLOATS.items() if dtype is own), None)


def _seconds(work: Work, device: torch.device) -> float:
    work()
    timer = GpuTimer(work, cold_l2=False, launches=1) if device.type == "cuda" else CpuTimer(work)
    return statistics.median(timer.turn().samples)


def _product(precision: str, side: int, device: torch.device) -> Work:
    a, b = torch.randn(2, side, side, device=device)
    if precision == "int8":
        return functools.partial(torch._int_mm, (32 * a).to(torch.int8), (32 * b).to(torch.int8).t())
    if precision == "fp8":
        a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=device)
        return functools.partial(torch._scaled_mm, a, b.t(), one, one, out_dtype=torch.bfloat16)
    return functools.partial(torch.mm, a.to(_FLOATS[precision]), b.to(_FLOATS[precision]).t())


def _rates(precision: str, device: torch.device) -> Iterator[float]:
    for side in _SIDES[device.type]:
        seconds = _seconds(_product(precision, side, device), device)
        yield 2 * side**3 / seconds
        if seconds > _LONG_SECONDS:
            return


def flops(device: torch.device) -> dict[str, float]:
    """Operations a second, in each precision that the device multiplies in."""
    precisions = list(_FLOATS)
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability()
        precisions = [name for name, least in _LEAST_CAPABILITY.items() if capability >= least]
    return {precision: max(_rates(precision, device)) for precision in precisions}


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the better of reading, and of copying with both directions counted."""
    source = torch.rand(_BUFFER_BYTES[device.type] // 16384, 4096, device=device, dtype=torch.float32)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    read = functools.partial(source.sum, 1)
    return source.nbytes * max(2 / _seconds(copy, device), 1 / _seconds(read, device))
