"""How long cases will take, and from that, their division into shards."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sparse_compile.harness.cases import Case, Entry, Mode
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.records import Record, State

_FIRST_GUESS = {Mode.EAGER: 3.0, Mode.CUDAGRAPH: 3.0, Mode.MAX_AUTOTUNE: 30.0}  # seconds a case


class Forecast:
    """Expects a case to take what it took last time, or else what its nearest relatives took."""

    def __init__(self, past: Iterable[Record]) -> None:
        self._last: dict[Case, float] = {}
        self._alike: dict[tuple[str, Mode], list[float]] = {}
        for record in past:
            self.learn(record)

    def learn(self, record: Record) -> None:
        if record.state is State.OK:
            self._last[record.case] = record.cost.total
            self._alike.setdefault((record.case.suite, record.case.mode), []).append(record.cost.total)

    def seconds(self, cases: Iterable[Case]) -> float:
        typical = {kind: statistics.fmean(costs) for kind, costs in self._alike.items()}
        return sum(self._last.get(c, typical.get((c.suite, c.mode), _FIRST_GUESS[c.mode])) for c in cases)


class Shard(NamedTuple):
    number: int  # from 1
    total: int

    def of(self, entries: Sequence[Entry], device: str, past: Iterable[Record]) -> list[Entry]:
        """This shard's cases. The variants of one shape and mode stay together, to be timed in turns.

        Every shard works the division out for itself, so all must be given the same `past`.
        """
        forecast = Forecast(record for record in past if record.machine.device == device)
        contests = [list(group) for _, group in itertools.groupby(entries, lambda entry: entry.case.contest)]
        runnable = [[e.case for e in contest if e.obstacle(device) is None] for contest in contests]
        if (most := sum(map(bool, runnable))) < self.total:
            raise UsageError(f"these cases cannot fill {self.total} shards: {most} is the most")

        seconds = [forecast.seconds(cases) for cases in runnable]
        loads, mine = [(0.0, 0)] * self.total, set()  # each shard's seconds and contests
        for index in sorted(range(len(contests)), key=lambda index: (not runnable[index], -seconds[index])):
            lightest = loads.index(min(loads))
            loads[lightest] = loads[lightest][0] + seconds[index], loads[lightest][1] + 1
            if lightest + 1 == self.number:
                mine.add(index)
        return [entry for index in sorted(mine) for entry in contests[index]]
