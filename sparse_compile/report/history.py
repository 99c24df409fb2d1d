"""Finds where a case changed along a series. A change point is a lead: `compare` gives the verdict."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from asv.step_detect import detect_steps

from sparse_compile.harness import metrics
from sparse_compile.harness.axes import Series
from sparse_compile.harness.cases import Case
from sparse_compile.harness.metrics import Metric
from sparse_compile.harness.records import Record, State, decisive, latest_rounds
from sparse_compile.report import units
from sparse_compile.report.policy import Threshold, Thresholds
from sparse_compile.report.verdicts import STATE, time_threshold

_NOISE = 4  # a step has to be this many times the scatter on either side of it

Track = dict[str, list[Record]]  # one case's latest rounds, at each point that has it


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
    for (before, olds), (after, news) in itertools.pairwise(track.items()):
        old, new = decisive(olds), decisive(news)
        if old.state is not new.state:
            text = f"{old.state} → {new.state}: {new.reason}".removesuffix(": ")
            yield ChangePoint(case, STATE, before, after, new.state is not State.OK, text)


def _steps(case: Case, track: Track, metric: Metric, threshold: Threshold) -> Iterator[ChangePoint]:
    rounds = {at: [m for r in records if (m := metric.median([r]))] for at, records in track.items()}
    rounds = {at: values for at, values in rounds.items() if values and metric.samples(track[at])}
    places, values = list(rounds), [statistics.median(medians) for medians in rounds.values()]
    if len(places) < 2:
        return
    if metric is metrics.PEAK_MEMORY:  # counted exactly: every point is a level
        levels = [range(index, index + 1) for index in range(len(places))]
    else:
        levels = [range(left, right) for left, right, *_ in detect_steps(values)]

    def summary(level: range) -> tuple[float, float, int]:
        """Its height, the scatter of its rounds, and their number."""
        medians = [value for index in level for value in rounds[places[index]]]
        height = statistics.median(medians)
        return height, statistics.fmean(abs(math.log(value / height)) for value in medians), len(medians)

    show = units.size if metric is metrics.PEAK_MEMORY else units.seconds
    for left, right in itertools.pairwise(levels):
        (old, old_scatter, olds), (new, new_scatter, news) = summary(left), summary(right)
        has_evidence = metric is metrics.PEAK_MEMORY or min(olds, news) > 1
        if has_evidence and abs(math.log(new / old)) > threshold.at(old) + _NOISE * max(
            old_scatter, new_scatter
        ):
            text = f"{show(old)} → {show(new)}, {units.change(new / old)}"
            yield ChangePoint(
                case, metric.name, places[left[-1]], places[right[0]], new > old, text, old, new
            )


def change_points(series: Series, thresholds: Thresholds) -> list[ChangePoint]:
    """Oldest first."""
    tracks: dict[Case, Track] = {}
    for place, records in series.points.items():
        for case, rounds in latest_rounds(records).items():
            tracks.setdefault(case, {})[place] = rounds
    found: list[ChangePoint] = []
    for case, track in tracks.items():
        measured = [record for rounds in track.values() for record in rounds if record.state is State.OK]
        found += _state_changes(case, track)
        if measured:
            found += _steps(case, track, metrics.TIME, time_threshold(measured, thresholds))
            found += _steps(case, track, metrics.PEAK_MEMORY, thresholds.peak_memory)
            found += _steps(case, track, metrics.COMPILE_TIME, thresholds.compile_time)
    order = {place: number for number, place in enumerate(series.points)}
    return sorted(found, key=lambda point: order[point.after])
