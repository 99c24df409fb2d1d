"""The support matrix: one word for each variant, mode, stack and machine, and the reason for it."""

from collections.abc import Sequence

from sparse_compile.harness.records import State
from sparse_compile.report import units
from sparse_compile.report.policy import Thresholds
from sparse_compile.report.site.current import Latest, States, grouped
from sparse_compile.report.site.overview import mean_ratio

_WORST_FIRST = (State.WRONG, State.FAILED, State.TIMED_OUT, State.OUT_OF_MEMORY)


def _cell(members: Sequence[Latest], thresholds: Thresholds) -> dict[str, object]:
    """The worst case decides. Slower is by the geometric mean, and beyond the threshold for time."""
    readings, baseline = [member.reading for member in members], members[0].case.baseline
    speedup, least = mean_ratio(one.speedup for one in readings), 1 / (1 + thresholds.time.relative)

    def some(count: int) -> str:
        return f" in {count} of {len(readings)} cases" if count < len(readings) else ""

    def of(state: State) -> tuple[int, str]:
        hit = [one for one in readings if one.state is state]
        return len(hit), hit[0].reason + " (known)" * hit[0].known if hit else ""

    status, remarks = "ok", []
    for state in (*_WORST_FIRST, State.UNSUPPORTED):
        count, reason = of(state)
        if count and status == "ok" and (state in _WORST_FIRST or count == len(readings)):
            status = state.value if state in (State.WRONG, State.UNSUPPORTED) else State.FAILED.value
        if count:
            remarks.append(f"{state}{some(count)}: {reason}")
    slow = [one.speedup for one in readings if one.speedup and one.speedup < least]
    if status == "ok" and speedup and speedup < least:
        status = "slower"
    if slow and (status != "slower" or len(slow) < len(readings)):  # or else the cell says it all
        remarks.append(f"slower than {baseline}{some(len(slow))}, down to {units.ratio(min(slow))}")
    is_compared = status in ("ok", "slower") and members[0].case.variant != baseline
    if is_compared and speedup is None:
        remarks.append(f"unrated: the same run has no time for {baseline}")
    return {
        "cases": [member.number for member in members],
        "status": status,
        "speedup": speedup if is_compared else None,
        "isUnrated": is_compared and speedup is None,
        "reasons": remarks,
    }


def data(states: States, thresholds: Thresholds) -> list[dict[str, object]]:
    return [
        {"machine": machine, "stack": stack, **_cell(part, thresholds)}
        for (machine, stack), members in states.items()
        for part in grouped(members, lambda case: (case.suite, case.variant, case.mode)).values()
    ]
