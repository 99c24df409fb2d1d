"""The workers of one round."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparse_compile.harness.cases import Case, Entry, Mode
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.messages import Fault, Host
from sparse_compile.harness.processes import ForkServer, Worker
from sparse_compile.harness.records import Source

_WARM_UP_SECONDS = 600


@dataclass(frozen=True)
class Round:
    """What the records of one pass over the cases have in common."""

    run: str
    number: int
    source: Source
    layout: Layout
    host: Host
    reuse_caches: bool
    export: Path | None = None  # a folder for a case's trace and generated code


class Pool:
    """Each worker has paid its one-time costs before it gets a case."""

    def __init__(self, server: ForkServer, round_: Round) -> None:
        self._server, self._round = server, round_
        self._compiles: dict[Worker, bool] = {}  # of each worker: whether its compiler is warm too
        self._idle: list[Worker] = []
        self._warming: list[Worker] = []

    @property
    def size(self) -> int:
        return sum(worker.alive for worker in self._compiles)

    def _start(self, cases: Sequence[Case | None], compiler: bool) -> None:
        self._idle = sorted((w for w in self._idle if w.alive), key=lambda w: not self._compiles.get(w))
        self._idle += [self._server.fork(self._round.layout) for _ in range(len(cases) - len(self._idle))]
        for worker, case in zip(self._idle, cases, strict=False):
            self._compiles[worker] = compiler or self._compiles.get(worker, False)
            worker.send("warm_up", self._round.host.device, compiler, case)
            self._warming.append(worker)

    def expect(self, entries: Sequence[Entry]) -> None:
        """Starts readying a worker for each of these cases, which share a mode. Follow it with `wait`."""
        if cases := [entry.case for entry in entries if entry.obstacle(self._round.host.device) is None]:
            # A fault comes again when a case takes a worker, and is recorded then.
            with contextlib.suppress(Fault):
                self._start(cases, cases[0].mode is Mode.MAX_AUTOTUNE)

    def wait(self) -> list[Fault]:
        """Until every worker is ready, or has been stopped for a fault."""
        faults = []
        while self._warming:
            worker = self._warming.pop()
            try:
                worker.receive(_WARM_UP_SECONDS)
            except Fault as fault:
                faults.append(fault)
                worker.stop()
        return faults

    def reserve(self, count: int, compiler: bool) -> None:
        """Readies that many idle workers, side by side."""
        self._start([None] * count, compiler)
        if faults := self.wait():
            raise faults[0]

    def take(self, compiler: bool) -> Worker:
        self.reserve(1, compiler)
        return self._idle.pop(0)

    def give_back(self, worker: Worker) -> None:
        self._idle.append(worker)

    def close(self) -> None:
        for worker in {*self._compiles, *self._idle}:
            worker.stop()
