"""The parent's view of one case in one round, from its first call to its record."""

import re
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sparse_compile.harness.cases import Entry, Mode, Size
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.messages import Fault, Pace, Progress, Turn
from sparse_compile.harness.pool import Pool, Round
from sparse_compile.harness.processes import Worker
from sparse_compile.harness.records import Cost, Inspection, Record, State, Timing
from sparse_compile.harness.scrub import scrub

_CLOCK_DROP = 0.85  # of the median; under its power cap a card's clock wanders by less
_REMARKS = 20  # of each kind that the compiler makes


def _scrubbed(seen: Inspection | None, layout: Layout) -> Inspection | None:
    def clean(text: str) -> str:
        return scrub(text, layout)[:300]

    if seen is None or (told := seen.compilation) is None:
        return seen
    compilation = replace(
        told,
        breaks=tuple(
            replace(at, file=clean(at.file), code=clean(at.code), reason=clean(at.reason))
            for at in told.breaks[:_REMARKS]
        ),
        recompile_reasons=tuple(map(clean, told.recompile_reasons[:_REMARKS])),
        cudagraph_skips=tuple(map(clean, told.cudagraph_skips[:_REMARKS])),
    )
    return replace(seen, compilation=compilation)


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
        self._call("prepare", case, host.device, host.stack, self._round.reuse_caches, self._round.export)

    def take_turn(self, pace: Pace = Pace(), friends: int = 0) -> None:
        """`friends` counts the workers of other pools, which are no strangers on the GPU."""
        before = self._spent
        if turn := self._call("turn", pace):
            self._turns.append(turn)
            self._crowded |= (turn.gpu_processes or 0) > self._pool.size + friends
        self._timing += self._spent - before

    @property
    def samples(self) -> list[float]:
        return [sample for turn in self._turns for sample in turn.samples]

    def lowers_clock(self, pace: Pace) -> bool:
        """Whether the GPU cannot keep its top clock under this step. The turn that tells is a warm-up."""
        before = self._spent
        turn = self._call("turn", replace(pace, warms_gpu=True))
        self._timing += self._spent - before
        return turn is not None and not turn.at_top_clock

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
            size=next((size for size in Size if size in self.entry.sizes), None),
            state=State.OK,
            inspection=_scrubbed(progress.inspection, round_.layout),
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
            samples=tuple(float(f"{s:.5g}") for s in self.samples),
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
