"""Finds where a case changed along a series. A change point is a lead: `compare` gives the verdict."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asv.step_detect import detect_steps, solve_potts_approx

from sparse_compile.harness import metrics
from sparse_compile.harness.axes import Series
from sparse_compile.harness.cases import Case
from sparse_compile.harness.metrics import Metric, logarithm
from sparse_compile.harness.records import Record, State
from sparse_compile.report import readings, units
from sparse_compile.report.policy import Threshold, Thresholds
from sparse_compile.report.readings import Reading, middle
from sparse_compile.report.verdicts import STATE, paced_threshold

_NOISE = 4  # a step has to be this many times the scatter on either side of it
_LONG = 4  # points: in fewer, the differences between neighbours cannot tell noise from a step

Track = dict[str, Reading]  # of one case, at each point that has it


@dataclass(frozen=True)
class ChangePoint:
    case: Case
    aspect: str  # STATE or a metric's name
    before: str  # the commits or versions on either side
    after: str
    worse: bool
    text: str
    old: float | None = None
    new: float | None = None


def _state_changes(case: Case, track: Track) -> Iterator[ChangePoint]:
    for (before, old), (after, new) in itertools.pairwise(track.items()):
        if old.state is not new.state:
            text = f"{old.state} → {new.state}: {new.reason}".removesuffix(": ")
            yield ChangePoint(case, STATE, before, after, new.state is not State.OK, text)


def _levels(values: list[float]) -> list[range]:
    """asv's fit, with a step priced by the noise. Its own search for a price is slow, and misses bumps."""
    if len(values) < _LONG:
        return [range(left, right) for left, right, *_ in detect_steps(values)]
    logarithms = list(map(logarithm, values))
    noise = statistics.median(abs(after - before) for before, after in itertools.pairwise(logarithms))
    ends, _, _ = solve_potts_approx(
        logarithms, [1] * len(values), 2 * max(noise, 1e-3) * math.log(len(values))
    )
    return [range(left, right) for left, right in itertools.pairwise([0, *ends])]


class _Level(NamedTuple):
    first: str
    last: str
    height: float
    scatter: float  # of its rounds
    rounds: int


def _steps(
    case: Case, rounds: dict[str, tuple[float, ...]], metric: Metric, threshold: Threshold
) -> Iterator[ChangePoint]:
    places = [place for place, values in rounds.items() if values and min(values) > 0]
    if len(places) < 2:
        return

    def level(span: Sequence[str]) -> _Level:
        values = [value for place in span for value in rounds[place]]
        height = statistics.median(values)
        scatter = statistics.fmean([abs(math.log(value / height)) for value in values])
        return _Level(span[0], span[-1], height, scatter, len(values))

    if metric is metrics.PEAK_MEMORY:  # counted exactly: every change begins a level
        show = units.size
        levels = [level(list(span)) for _, span in itertools.groupby(places, rounds.get)]
    else:
        show, spans = units.seconds, _levels([statistics.median(rounds[place]) for place in places])
        # A lone round is no evidence, and must not hide a step that lies across it.
        levels = [one for span in spans if (one := level(places[span.start : span.stop])).rounds > 1]
    for left, right in itertools.pairwise(levels):
        old, new = left.height, right.height
        if abs(math.log(new / old)) > threshold.at(old) + _NOISE * max(left.scatter, right.scatter):
            text = f"{show(old)} → {show(new)}, {units.change(new / old)}"
            yield ChangePoint(case, metric.name, left.last, right.first, new > old, text, old, new)


def track_changes(case: Case, track: Track, thresholds: Thresholds) -> list[ChangePoint]:
    time = middle([one.time for one in track.values() if one.time])
    host = middle([one.host_time for one in track.values() if one.host_time])
    found = list(_state_changes(case, track))
    for metric, field, threshold in (
        (metrics.TIME, "times", paced_threshold(time, host, thresholds)),
        (metrics.PEAK_MEMORY, "memories", thresholds.peak_memory),
        (metrics.COMPILE_TIME, "compile_times", thresholds.compile_time),
    ):
        found += _steps(case, {place: getattr(one, field) for place, one in track.items()}, metric, threshold)
    return found


def change_points(series: Series[Record], thresholds: Thresholds) -> list[ChangePoint]:
    """Oldest first."""
    tracks: dict[Case, Track] = {}
    for place, records in series.points.items():
        for case, (_, reading) in readings.read(records).items():
            tracks.setdefault(case, {})[place] = reading
    found = [point for case, track in tracks.items() for point in track_changes(case, track, thresholds)]
    order = {place: number for number, place in enumerate(series.points)}
    return sorted(found, key=lambda point: order[point.after])
