"""A case's latest figures at one commit and stack: small enough to hold those of a whole history."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sparse_compile.harness.cases import Case
from sparse_compile.harness.records import Record, State, decisive, latest_rounds


class Reading(NamedTuple):
    state: State
    known: bool
    reason: str
    # The rest is there only if every round is ok.
    time: float | None = None  # the median of all samples
    quartiles: tuple[float, float] | None = None
    host_time: float | None = None
    times: tuple[float, ...] = ()  # of each round
    memories: tuple[float, ...] = ()
    compile_times: tuple[float, ...] = ()
    speedup: float | None = None  # over the baseline of the same run
    saving: float | None = None  # of peak memory, likewise

    @property
    def memory(self) -> float | None:
        return middle(self.memories)

    @property
    def compile_time(self) -> float | None:
        return middle(self.compile_times)


def middle(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def _reading(rounds: list[Record]) -> Reading:
    record = decisive(rounds)
    timings = [r.timing for r in rounds if r.timing]
    if record.state is not State.OK or not timings:
        return Reading(record.state, record.known, record.reason)
    samples = sorted([sample for timing in timings for sample in timing.samples])
    seen = [r.inspection for r in rounds if r.inspection]
    return Reading(
        record.state,
        record.known,
        record.reason,
        time=middle(samples),
        quartiles=(samples[len(samples) // 4], samples[-1 - len(samples) // 4]),
        host_time=middle([sample for timing in timings for sample in timing.host_samples]),
        times=tuple([timing.median for timing in timings]),
        memories=tuple([one.peak_memory for one in seen]),
        compile_times=tuple(
            [one.compilation.time for one in seen if one.compilation and one.compilation.time]
        ),
    )


def _ratio(baseline: float | None, own: float | None) -> float | None:
    return baseline / own if baseline and own else None


def read(records: Iterable[Record]) -> dict[Case, tuple[list[Record], Reading]]:
    """Takes the records of one code, machine and stack. Gives each case's latest rounds and figures."""

    def contest(record: Record) -> tuple[object, ...]:
        case = record.case
        return record.run, case.suite, case.version, case.shape, case.parameters, case.mode

    records = list(records)
    by_run: dict[tuple[object, ...], dict[int, Record]] = {}
    for record in records:
        if record.case.variant == record.case.baseline:
            by_run.setdefault(contest(record), {})[record.round] = record
    baselines = {key: _reading(list(rounds.values())) for key, rounds in by_run.items()}

    found = {}
    for rounds in latest_rounds(records).values():
        case, baseline = rounds[-1].case, baselines.get(contest(rounds[-1]))
        own = baseline if baseline and case.variant == case.baseline else _reading(rounds)
        if baseline:
            own = own._replace(
                speedup=_ratio(baseline.time, own.time), saving=_ratio(baseline.memory, own.memory)
            )
        found[case] = rounds, own
    return found
