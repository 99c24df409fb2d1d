"""The figures that are read off a record. Lower is better for each, which is all that asv understands."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sparse_compile.harness.cases import Case, Mode
from sparse_compile.harness.records import Inspection, Record, State, Timing, decisive


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    read: Callable[[Timing, Inspection], Sequence[float | None]]
    compiled_only: bool = False
    gpu_only: bool = False

    def applies(self, case: Case, on_gpu: bool) -> bool:
        return (on_gpu or not self.gpu_only) and (case.mode is Mode.MAX_AUTOTUNE or not self.compiled_only)

    def samples(self, rounds: list[Record]) -> list[float]:
        """The values of all of a case's rounds; none unless every round is ok."""
        if decisive(rounds).state is not State.OK:
            return []
        readings = [self.read(r.timing, r.inspection) for r in rounds if r.timing and r.inspection]
        return [value for reading in readings for value in reading if value is not None]

    def median(self, rounds: list[Record]) -> float | None:
        samples = self.samples(rounds)
        return statistics.median(samples) if samples else None


def logarithm(seconds: float) -> float:
    """A figure of zero has none, and counts as a nanosecond."""
    return math.log(max(seconds, 1e-9))


def log_ratios(old: Sequence[float], new: Sequence[float]) -> list[float]:
    """Of samples that were taken side by side."""
    return [logarithm(after) - logarithm(before) for before, after in zip(old, new, strict=True)]


def median_error(values: Sequence[float]) -> float:
    """The standard error of their median, from their median deviation."""
    middle = statistics.median(values)
    return 1.253 * 1.483 * statistics.median(abs(value - middle) for value in values) / math.sqrt(len(values))


def _of_compilation(name: str, unit: str, field: str) -> Metric:
    return Metric(name, unit, lambda _, seen: [getattr(seen.compilation, field, None)], compiled_only=True)


TIME = Metric("time", "seconds", lambda timing, _: timing.samples)
HOST_TIME = Metric("host_time", "seconds", lambda timing, _: timing.host_samples, gpu_only=True)
PEAK_MEMORY = Metric("peak_memory", "bytes", lambda _, seen: [seen.peak_memory])
COMPILE_TIME = _of_compilation("compile_time", "seconds", "time")
GRAPH_BREAKS = _of_compilation("graph_breaks", "breaks", "graph_breaks")
RECOMPILES = _of_compilation("recompiles", "recompiles", "recompiles")

METRICS = (TIME, HOST_TIME, PEAK_MEMORY, COMPILE_TIME, GRAPH_BREAKS, RECOMPILES)
