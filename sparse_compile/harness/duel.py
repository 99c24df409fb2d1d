"""Measures one case on two sides at once. The sides take many short turns, so both meet the same noise."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sparse_compile.harness.arena import Corner, check_same_machine
from sparse_compile.harness.cases import Case, Entry
from sparse_compile.harness.contender import Contender
from sparse_compile.harness.messages import Pace
from sparse_compile.harness.metrics import log_ratios, median_error
from sparse_compile.harness.pool import Pool, Round
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Record, State
from sparse_compile.harness.store import Run

_LEAST_TURNS, _MOST_TURNS = 16, 48
_SECONDS = 2  # for turns beyond the least
_STEADY = 0.005  # the error of a round's ratio under which more turns are of no use
_SHORT = {
    "cpu": Pace(samples=1, sample_seconds=0.002, lead_samples=0.5),
    "cuda": Pace(samples=1, sample_seconds=0.005, lead_samples=0.25, warms_gpu=False),
}
_CAPPED = replace(_SHORT["cuda"], sample_seconds=0.025)  # between shorter ones, the card would recover


def _is_steady(contenders: Sequence[Contender]) -> bool:
    if len(contenders) < 2 or any(contender.fault for contender in contenders):
        return True
    return median_error(log_ratios(*(contender.samples for contender in contenders))) < _STEADY


def _take_turns(contenders: Sequence[Contender], pace: Pace) -> None:
    """The order reverses each turn. Further turns cost far less than a further round."""
    deadline = time.perf_counter() + _SECONDS
    for turn in range(_MOST_TURNS):
        may_end = turn >= _LEAST_TURNS and turn % 2 == 0
        if may_end and (time.perf_counter() > deadline or _is_steady(contenders)):
            break
        for contender in contenders[:: -1 if turn % 2 else 1]:
            contender.take_turn(pace, friends=1)
    for contender in contenders:
        contender.leave()


class Duel:
    """Each side's records go to a run of its own."""

    def __init__(self, project: Project, old: Corner, new: Corner, reuse_caches: bool) -> None:
        check_same_machine(old, new)
        self._project, self._corners, self._reuse_caches = project, (old, new), reuse_caches
        self._runs = [Run.new(project.records, corner.session.host.machine) for corner in self._corners]
        self._sources = [old.source, new.source]
        self._number = 0
        self._capped: dict[Case, bool] = {}

    def _time(self, contenders: Sequence[Contender]) -> None:
        """A step that runs into the GPU's power cap is brought there once, and held there by longer samples.

        A warm-up in each turn would put the sides so far apart that the clock's swings come between them.
        """
        device = self._corners[0].session.host.device
        if not contenders:
            return
        case, short = contenders[0].entry.case, _SHORT[device]
        if device == "cuda" and (self._capped.get(case, True) or len(contenders) == 1):
            lowers_clock = any(contender.lowers_clock(short) for contender in contenders)
            self._capped[case] = lowers_clock or self._capped.get(case, False)
        _take_turns(contenders, _CAPPED if self._capped.get(case) else short)

    def _meet(self, entry: Entry, seats: Sequence[tuple[Pool, Round]]) -> list[Record]:
        """Returns a record for each seat."""
        for pool, _ in seats:
            pool.expect([entry])
        for pool, _ in seats:
            pool.wait()

        contenders: list[Contender] = []
        seated: list[Contender] = []
        for seat in seats:
            (contender := Contender(entry, *seat)).prepare()
            if seated and contender.fault and contender.fault.state is State.OUT_OF_MEMORY:
                contender.leave()  # perhaps only for want of what the other side holds
                self._time([seated.pop()])
                (contender := Contender(entry, *seat)).prepare()
            contenders.append(contender)
            if contender.fault:
                contender.leave()
            else:
                seated.append(contender)
        self._time(seated)
        return [contender.record(seated if contender in seated else ()) for contender in contenders]

    def _file(self, which: int, record: Record) -> Record:
        corner = self._corners[which]
        if (
            corner.side.commit is None
            and record.cost.total
            and self._project.working_source() != corner.source
        ):
            self._sources[which] = corner.source.edited()
        record = replace(record, source=self._sources[which], duel=self._runs[0].name)
        self._runs[which].append(record)
        return record

    def round(
        self, entries: Sequence[Entry], on_start: Callable[[Case], None]
    ) -> Iterator[tuple[Record, Record]]:
        """The next round, in new workers. Yields old and new, once they are on disk."""
        self._number += 1
        old, new = self._corners
        if old.session is not new.session and self._number > 1:
            # Workers inherit their server's addresses and hash seed, which would favour one side every round.
            old.session.renew()
            new.session.renew()
        seats = [
            corner.session.pool(entries, corner.layout, corner.source, run, self._number, self._reuse_caches)
            for corner, run in zip(self._corners, self._runs, strict=True)
        ]
        order = -1 if self._number % 2 == 0 else 1
        for entry in entries:
            on_start(entry.case)
            before, after = self._meet(entry, seats[::order])[::order]
            yield self._file(0, before), self._file(1, after)
        for pool, _ in seats:
            pool.close()
