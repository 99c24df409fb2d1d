"""Times a step in turns. A turn is a warm-up and a few samples, with no pause in between."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable

import torch

from sparse_compile.harness import nvml
from sparse_compile.harness.messages import Turn

SAMPLES = 4  # in a turn
SAMPLE_SECONDS = 0.025
_GPU_WARM_UP_SAMPLES = 8  # discarded: the card needs that long to settle at the clock that it can sustain
_FITS_L2 = 1.5  # data of up to this many L2s would still be partly cached from one step to the next
_QUEUE_DEPTH = 512  # launches; with more in flight the host waits for the GPU

Work = Callable[[], object]


def _host_seconds(work: Work, number: int) -> float:
    start = time.perf_counter()
    for _ in range(number):
        work()
    return (time.perf_counter() - start) / number


class CpuTimer:
    def __init__(self, step: Work) -> None:
        self._step = step
        self._number = 0

    def _measure(self, number: int) -> float:
        return _host_seconds(self._step, number)

    def _calibrate(self) -> int:
        number = 1
        while (seconds := self._measure(number)) * number < SAMPLE_SECONDS / 2:
            number *= 2
        return max(1, round(SAMPLE_SECONDS / seconds))

    def _samples(self) -> Turn:
        _, *samples = [self._measure(self._number) for _ in range(1 + SAMPLES)]
        return Turn(samples, [], self._number, cold_l2=False)

    def turn(self) -> Turn:
        gc.disable()
        try:
            self._number = self._number or self._calibrate()
            return self._samples()
        finally:
            gc.enable()


class GpuTimer(CpuTimer):
    """Times an unbroken stream of steps by CUDA events: the slower of the GPU and the host sets the pace.

    Where the data would stay in L2, a large read evicts it before each step, and the reads' own time, taken in
    the same turn, is subtracted. Reading leaves no dirty lines for the step to write back. The reads also hide
    the host's time, so that is then the floor.
    """

    def __init__(self, step: Work, data_bytes: int, launches: int) -> None:
        super().__init__(step)
        self._host_number = max(1, min(64, _QUEUE_DEPTH // max(launches, 1)))
        l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        self._cold = data_bytes < _FITS_L2 * l2_bytes
        if self._cold:
            self._filler = torch.rand(4 * l2_bytes // 16384, 4096, device="cuda", dtype=torch.float32)
            self._sink = self._filler.amax(1)

    def _evict(self) -> None:
        torch.amax(self._filler, 1, out=self._sink)

    def _cold_step(self) -> None:
        self._evict()
        self._step()

    def _stream(self, work: Work, number: int, samples: int) -> tuple[list[float], nvml.Reading]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
        marks[0].record()
        for mark in marks[1:]:
            for _ in range(number):
                work()
            mark.record()
        marks[-2].synchronize()
        reading = nvml.read()  # with the last sample under way
        marks[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 / number for start, end in itertools.pairwise(marks)], reading

    def _measure(self, number: int) -> float:
        return self._stream(self._cold_step if self._cold else self._step, number, 1)[0][0]

    def _host_sample(self) -> float:
        seconds = _host_seconds(self._step, min(self._number, self._host_number))
        torch.cuda.synchronize()
        return seconds

    def _samples(self) -> Turn:
        work = self._cold_step if self._cold else self._step
        samples, reading = self._stream(work, self._number, _GPU_WARM_UP_SAMPLES + SAMPLES)
        samples = samples[-SAMPLES:]
        if self._cold:
            eviction = statistics.median(self._stream(self._evict, max(self._number // 2, 16), 4)[0][1:])
        host = [self._host_sample() for _ in range(SAMPLES)]
        if self._cold:
            samples = [max(sample - eviction, floor) for sample, floor in zip(samples, host, strict=True)]
        return Turn(samples, host, self._number, self._cold, *reading)
