"""Times a step in turns. A turn is a warm-up and a few samples, with no pause in between."""

import contextlib
import gc
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from sparse_compile.harness import nvml
from sparse_compile.harness.messages import Pace, Turn

_GPU_WARM_UP_SECONDS = 0.2  # the card needs that long to settle at the clock that it can sustain
_SPIN_SECONDS = 0.25  # Intel's OpenMP spins for 0.2 s, and GNU's for some milliseconds
_QUEUE_DEPTH = 512  # launches; with more in flight the host waits for the GPU

Work = Callable[[], object]


def _host_seconds(work: Work, number: int) -> float:
    start = time.perf_counter()
    for _ in range(number):
        work()
    return (time.perf_counter() - start) / number


def _move_to_core(number: int) -> None:
    """Cores differ in speed from moment to moment, so rivals start on the same one.

    The thread is moved and not pinned: any thread that it started would be pinned with it.
    """
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {sorted(allowed)[number % len(allowed)]})
        os.sched_setaffinity(0, allowed)


def _wait_for_threads() -> None:
    """OpenMP's threads spin for a while after an op, on the cores that the next contender needs."""
    deadline = time.perf_counter() + _SPIN_SECONDS
    while time.perf_counter() < deadline:
        # A thread's CPU time is brought up to date only at the scheduler's ticks, but its state is current.
        states = (
            path.read_text().rpartition(")")[2].split()[0] for path in Path("/proc/self/task").glob("*/stat")
        )
        with contextlib.suppress(OSError):  # a thread has just ended
            if sum(state == "R" for state in states) <= 1:
                return
        time.sleep(0.0005)


def stays_in_l2(held_bytes: int, output_bytes: int, device: torch.device) -> bool:
    """Whether a step would find part of its data in L2, left there by the step before.

    Replacement is not strictly by age, so data of several L2s gets hits, unless a large output sweeps it.
    """
    if device.type != "cuda":
        return False
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    return held_bytes + output_bytes < (4 if output_bytes < l2_bytes / 8 else 1.5) * l2_bytes


class CpuTimer:
    def __init__(self, step: Work) -> None:
        self._step = step
        self._number = 0  # steps in a sample
        self._step_seconds = 0.0

    def _measure(self, number: int) -> float:
        return _host_seconds(self._step, number)

    def _calibrate(self, sample_seconds: float) -> None:
        number = 1
        while (seconds := self._measure(number)) * number < sample_seconds / 2:
            number *= 2
        self._step_seconds = seconds

    def _samples(self, pace: Pace) -> Turn:
        self._measure(math.ceil(pace.lead_samples * self._number))
        samples = [self._measure(self._number) for _ in range(pace.samples)]
        _wait_for_threads()
        return Turn(samples, [], self._number, cold_l2=False)

    def turn(self, pace: Pace = Pace()) -> Turn:
        _move_to_core(pace.core)
        gc.disable()
        try:
            if not self._step_seconds:
                self._calibrate(pace.sample_seconds)
            self._number = max(1, round(pace.sample_seconds / self._step_seconds))
            return self._samples(pace)
        finally:
            gc.enable()


class GpuTimer(CpuTimer):
    """Times an unbroken stream of steps by CUDA events: the slower of the GPU and the host sets the pace.

    For a cold L2, a large read evicts the data before each step, and the reads' own time, taken in the same
    turn, is subtracted. Reading leaves no dirty lines for the step to write back. The reads also hide the
    host's time, so that is then the floor.
    """

    def __init__(self, step: Work, cold_l2: bool, launches: int) -> None:
        super().__init__(step)
        self._host_number = max(1, min(64, _QUEUE_DEPTH // max(launches, 1)))
        self._cold = cold_l2
        if cold_l2:
            l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
            self._filler = torch.rand(4 * l2_bytes // 16384, 4096, device="cuda", dtype=torch.float32)
            self._sink = self._filler.amax(1)

    def _evict(self) -> None:
        torch.amax(self._filler, 1, out=self._sink)

    def _cold_step(self) -> None:
        self._evict()
        self._step()

    def _stream(
        self, work: Work, number: int, samples: int, lead: int = 0
    ) -> tuple[list[float], nvml.Reading]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
        for _ in range(lead):
            work()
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

    def _samples(self, pace: Pace) -> Turn:
        work = self._cold_step if self._cold else self._step
        lead = (
            _GPU_WARM_UP_SECONDS / self._step_seconds if pace.warms_gpu else pace.lead_samples * self._number
        )
        count = pace.samples_of(self._step_seconds)
        samples, reading = self._stream(work, self._number, count, math.ceil(lead))
        if self._cold:
            eviction = statistics.median(self._stream(self._evict, max(self._number // 2, 16), 4)[0][1:])
        # After a wait the host starts slowly, which matters where its time is the floor.
        host = [self._host_sample() for _ in range(self._cold + count)][self._cold :]
        if self._cold:
            samples = [max(sample - eviction, floor) for sample, floor in zip(samples, host, strict=True)]
        return Turn(samples, host, self._number, self._cold, *reading)
