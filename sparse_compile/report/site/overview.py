"""The overview's data: what changed lately, and each suite in a few figures."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sparse_compile.harness.records import State
from sparse_compile.report.history import ChangePoint
from sparse_compile.report.readings import middle
from sparse_compile.report.site.comparisons import Pair, Verdicts
from sparse_compile.report.site.current import Latest, States, grouped
from sparse_compile.report.site.snapshots import case_key
from sparse_compile.report.site.timelines import Timeline


def _size(change: ChangePoint) -> float:
    """A change of state outweighs any figure, and one that breaks a working case outweighs any other."""
    if change.old and change.new:
        return abs(math.log(change.new / change.old))
    return 2e3 if change.text.startswith(State.OK) else 1e3


def _changes(timeline: Timeline, judged: dict[Pair, Verdicts]) -> Iterator[dict[str, Any]]:
    """One for each step, suite, aspect and direction: a commit that slows 200 cases is one piece of news."""
    places = timeline.order
    last_turn = {
        (change.case, change.aspect, change.worse): places[change.after] for change in timeline.changes
    }
    groups: dict[tuple[str, str, str, bool], list[ChangePoint]] = defaultdict(list)
    for change in timeline.changes:
        groups[change.after, change.case.suite, change.aspect, change.worse].append(change)

    for (after, _, aspect, worse), members in groups.items():
        standing = [
            one for one in members if last_turn.get((one.case, aspect, not worse), -1) < places[after]
        ]
        worst = max(standing or members, key=_size)
        verdicts = judged.get((timeline.points[worst.before], timeline.points[after]), {})
        yield {
            "timeline": timeline.name,
            "before": places[worst.before],
            "after": places[after],
            "case": case_key(worst.case),
            "others": len(members) - 1,
            "aspect": aspect,
            "worse": worse,
            "stands": bool(standing),
            "text": worst.text,
            "verdict": verdicts.get((case_key(worst.case), aspect)),
            "size": _size(worst),
        }


def mean_ratio(ratios: Iterable[float | None]) -> float | None:
    present = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(present) if present else None


def _summary(members: Sequence[Latest]) -> dict[str, object]:
    readings = [member.reading for member in members]
    return {
        "speedup": mean_ratio(one.speedup for one in readings),
        "compared": sum(one.speedup is not None for one in readings),
        "saving": mean_ratio(one.saving for one in readings),
        "compileTime": middle([one.compile_time for one in readings if one.compile_time]),
        "passed": sum(one.state is State.OK for one in readings),
        "tried": sum(one.state is not State.UNSUPPORTED for one in readings),
    }


def _suites(members: Sequence[Latest]) -> Iterator[dict[str, object]]:
    for part in grouped(members, lambda case: (case.suite, case.variant)).values():
        modes = grouped(part, lambda case: case.mode.value)
        yield {"case": part[0].number, "modes": {mode: _summary(cases) for mode, cases in modes.items()}}


def data(timelines: Sequence[Timeline], judged: dict[Pair, Verdicts], states: States) -> dict[str, object]:
    changes = [change for timeline in timelines for change in _changes(timeline, judged)]
    return {
        "changes": sorted(changes, key=lambda c: (not c["worse"], not c["stands"], -c["size"])),
        "hosts": [
            {
                "machine": machine,
                "stack": stack,
                "cases": len(members),
                "snapshots": list({member.digest.name: None for member in members}),
                "suites": list(_suites(members)),
            }
            for (machine, stack), members in states.items()
        ],
    }
