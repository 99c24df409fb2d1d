"""Measures cases in workers. The variants of one shape and mode each hold a worker, and are timed in turns.

A process for each contender is what lets them take turns while a crash, a hang, a compiler reset or a
peak of memory stays with the one that it belongs to.
"""

import contextlib
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from sparse_compile.harness.cases import Case, Entry, Mode
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.messages import Fault, Host, Progress, Turn
from sparse_compile.harness.processes import ForkServer, Worker
from sparse_compile.harness.records import Cost, Record, Source, State, Timing
from sparse_compile.harness.scrub import scrub

TURNS = 4
MAX_SEATS = 8
_SEATED_SHARE = 0.25  # of the device's memory: past it, those who wait are timed before another is built
_WARM_UP_SECONDS = 600
_CLOCK_DROP = 0.85  # of the median; under its power cap a card's clock wanders by less


@dataclass(frozen=True)
class Round:
    """What the records of one pass over the cases have in common."""

    run: str
    number: int
    source: Source
    layout: Layout
    host: Host
    reuse_caches: bool


class Pool:
    """A round's workers. Each has paid its one-time costs before it gets a case."""

    def __init__(self, server: ForkServer, round_: Round) -> None:
        self._server, self._round = server, round_
        self._compiles: dict[Worker, bool] = {}  # of each warm worker: whether its compiler is warm too
        self._idle: list[Worker] = []

    @property
    def size(self) -> int:
        return sum(worker.alive for worker in self._compiles)

    def reserve(self, count: int, compiler: bool) -> None:
        """Readies that many idle workers, side by side."""
        self._idle = sorted((w for w in self._idle if w.alive), key=lambda w: not self._compiles.get(w))
        self._idle += [self._server.fork(self._round.layout) for _ in range(count - len(self._idle))]
        cold = [w for w in self._idle[:count] if w not in self._compiles or compiler > self._compiles[w]]
        try:
            for worker in cold:
                self._compiles[worker] = compiler
                worker.send("warm_up", self._round.host.device, compiler)
            for worker in cold:
                worker.receive(_WARM_UP_SECONDS)
        except Fault:
            for worker in cold:
                worker.stop()
            raise

    def take(self, compiler: bool) -> Worker:
        self.reserve(1, compiler)
        return self._idle.pop(0)

    def give_back(self, worker: Worker) -> None:
        self._idle.append(worker)

    def close(self) -> None:
        for worker in {*self._compiles, *self._idle}:
            worker.stop()


class Contender:
    """One case on its way through a worker. Once it has a fault, further calls do nothing."""

    def __init__(self, entry: Entry, pool: Pool, round_: Round) -> None:
        self.entry, self._pool, self._round = entry, pool, round_
        self.fault: Fault | None = None
        self.progress = Progress(None, None, (), {}, 0, 0, 0)
        self._worker: Worker | None = None
        self._turns: list[Turn] = []
        self._crowded = False
        self._spent = self._timing = 0.0

    def _call(self, method: str, *arguments: object) -> Any:
        if self.fault or self._worker is None:
            return None
        start = time.perf_counter()
        try:
            reply = self._worker.call(method, *arguments, timeout=self.entry.timeout - self._spent)
            if isinstance(reply, Progress):
                self.progress, self.fault = reply, reply.fault
            return reply
        except Fault as fault:
            self.fault = fault
            self._worker.stop()
            if fault.state is State.TIMED_OUT:
                reason = f"not done after the suite's timeout of {self.entry.timeout:g} s"
                self.fault = Fault(fault.state, reason, fault.traceback)
        finally:
            self._spent += time.perf_counter() - start

    def prepare(self) -> None:
        case, host = self.entry.case, self._round.host
        try:
            if obstacle := self.entry.obstacle(host.device):
                raise Fault(State.UNSUPPORTED, obstacle)
            self._worker = self._pool.take(case.mode is Mode.MAX_AUTOTUNE)
        except Fault as fault:
            self.fault = fault
        self._call("prepare", case, host.device, host.stack, self._round.reuse_caches)

    def take_turn(self) -> None:
        before = self._spent
        if turn := self._call("turn"):
            self._turns.append(turn)
            self._crowded |= (turn.gpu_processes or 0) > self._pool.size
        self._timing += self._spent - before

    def leave(self) -> None:
        self._call("finish")
        if self._worker is None:
            return
        if self.fault is None or self.fault.spares_worker:
            self._pool.give_back(self._worker)
        else:
            self._worker.stop()

    def _gpu_notes(self, clocks: tuple[int, ...]) -> Iterator[str]:
        if not clocks:
            yield "clocks and other processes were not watched: NVML does not answer"
        elif min(clocks) < _CLOCK_DROP * statistics.median(clocks):
            yield f"the GPU's clock dropped from {max(clocks)} to {min(clocks)} MHz"
        if any(turn.throttled for turn in self._turns):
            yield "the GPU was slowed by heat or by its power brake"
        if self._crowded:
            yield "another process was using the GPU"

    def record(self, rivals: Sequence["Contender"] = ()) -> Record:
        round_, progress, turns = self._round, self.progress, self._turns
        cost = (progress.build_time, progress.compile_time, self._timing, self._spent)
        record = Record(
            case=self.entry.case,
            state=State.OK,
            inspection=progress.inspection,
            notes=progress.notes,
            source=round_.source,
            machine=round_.host.machine,
            stack=round_.host.stack,
            driver=round_.host.driver,
            versions=progress.versions,
            run=round_.run,
            round=round_.number,
            finished=datetime.now(UTC),
            cost=Cost(*(round(seconds, 3) for seconds in cost)),
        )
        if fault := self.fault:
            expected = self.entry.known_failure if fault.state is not State.UNSUPPORTED else None
            return replace(
                record,
                state=fault.state,
                reason=scrub(fault.reason, round_.layout)[:500],
                known=expected is not None and re.search(expected, fault.reason) is not None,
                traceback=scrub(fault.traceback, round_.layout)[-2000:],
            )
        timing = Timing(
            samples=tuple(float(f"{s:.5g}") for turn in turns for s in turn.samples),
            number=turns[0].number,
            host_samples=tuple(float(f"{s:.5g}") for turn in turns for s in turn.host_samples),
            cold_l2=turns[0].cold_l2,
            clocks=tuple(turn.clock for turn in turns if turn.clock),
            turns_with=tuple(
                rival.entry.case.variant for rival in rivals if rival is not self and rival._turns
            ),
        )
        notes = self._gpu_notes(timing.clocks) if round_.host.device == "cuda" else ()
        return replace(record, timing=timing, notes=(*record.notes, *notes))


def _time_in_turns(seated: list[Contender]) -> Iterator[Record]:
    """Empties the seats. The order reverses each turn, so that a steady drift favours no one."""
    for turn in range(TURNS):
        for contender in seated[:: -1 if turn % 2 else 1]:
            contender.take_turn()
    for contender in seated:
        contender.leave()
        yield contender.record(seated)
    seated.clear()


def _contest(
    entries: list[Entry], pool: Pool, round_: Round, on_start: Callable[[Case], None]
) -> Iterator[Record]:
    on_start(entries[0].case)
    runnable = sum(entry.obstacle(round_.host.device) is None for entry in entries)
    with contextlib.suppress(Fault):  # it comes again when a case takes a worker, and is recorded then
        pool.reserve(min(runnable, MAX_SEATS), entries[0].case.mode is Mode.MAX_AUTOTUNE)

    seated: list[Contender] = []
    for entry in entries:
        on_start(entry.case)
        (contender := Contender(entry, pool, round_)).prepare()
        if seated and contender.fault and contender.fault.state is State.OUT_OF_MEMORY:
            contender.leave()  # perhaps only for want of what the others hold
            yield from _time_in_turns(seated)
            (contender := Contender(entry, pool, round_)).prepare()
        if contender.fault:
            contender.leave()
            yield contender.record()
            continue
        seated.append(contender)
        held = sum(other.progress.held_memory for other in seated)
        if len(seated) == MAX_SEATS or held > _SEATED_SHARE * round_.host.memory:
            yield from _time_in_turns(seated)
    yield from _time_in_turns(seated)


def measure(
    entries: Sequence[Entry], server: ForkServer, round_: Round, on_start: Callable[[Case], None]
) -> Iterator[Record]:
    """Yields each case's record as it ends. The workers are new, and end with the round."""
    pool = Pool(server, round_)
    for _, group in itertools.groupby(entries, lambda entry: entry.case.contest):
        yield from _contest(list(group), pool, round_, on_start)
    pool.close()
