"""What every command that measures goes through: one fork server, and the host that it found."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from sparse_compile.harness import contest, gpu_lock
from sparse_compile.harness.cases import Case, Entry, Mode
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.interpreter import Interpreter
from sparse_compile.harness.isolation import HARNESS, Layout
from sparse_compile.harness.messages import Fault, Host
from sparse_compile.harness.pool import Pool, Round
from sparse_compile.harness.processes import ForkServer
from sparse_compile.harness.records import Record, Source
from sparse_compile.harness.store import Run

_IMPORT_SECONDS = 600
_NO_PROJECT = Layout([], [], str(HARNESS / "no-suites"))


class Session:
    def __init__(self, device: str | None, interpreter: Interpreter | None = None) -> None:
        """`device` is "cpu", "cuda", or None for the GPU if there is one."""
        if sys.platform == "win32":
            raise UsageError("measuring needs fork(), which Windows lacks; use WSL")
        self._gpu: FileLock | None = None  # held from the first measuring on
        self.interpreter = interpreter or Interpreter()
        self._server = ForkServer(self.interpreter.python, self.interpreter.environment)
        try:
            self.host = self._labelled(self.ask(_NO_PROJECT, "describe_host", device))
            if device == "cuda" and self.host.no_gpu:
                raise UsageError(f"there is no GPU to measure on: {self.host.no_gpu}")
        except BaseException:
            self.close()
            raise

    def _labelled(self, host: Host) -> Host:
        """Every pinned package is part of the stack's name."""
        packages = dict(host.stack.packages)
        for name, installed in sorted(self.interpreter.labels.items()):
            found = packages.get(name, installed)
            if found.partition("+")[0] != installed.partition("+")[0]:
                raise UsageError(f"the stack pins {name} {installed}, but its interpreter imports {found}")
            packages[name] = installed if "+" in installed else found
        return replace(host, stack=replace(host.stack, packages=packages))

    def close(self) -> None:
        self._server.close()
        if self._gpu:
            self._gpu.release()
            self._gpu = None

    def renew(self) -> None:
        """Later workers come from a new fork server."""
        self._server.close()
        self._server = ForkServer(self.interpreter.python, self.interpreter.environment)

    def ask(self, layout: Layout, method: str, *arguments: object) -> Any:
        """One question to a worker of its own."""
        worker = self._server.fork(layout)
        try:
            answer = worker.call(method, *arguments, timeout=_IMPORT_SECONDS)
        except Fault as fault:
            doing = "reading the hardware" if layout is _NO_PROJECT else "loading the suites"
            raise UsageError(f"{doing} failed: {fault.reason}") from None
        worker.stop()
        return answer

    def catalog(self, layout: Layout) -> list[Entry]:
        return self.ask(layout, "catalog")

    def measure_ceilings(self) -> tuple[dict[str, float], float]:
        """Operations a second by precision, and bytes a second."""
        return self.ask(_NO_PROJECT, "measure_ceilings", self.host.device)

    def check_compiler(self, entries: Sequence[Entry]) -> None:
        runnable = (entry for entry in entries if entry.obstacle(self.host.device) is None)
        if self.host.no_compiler and any(entry.case.mode is Mode.MAX_AUTOTUNE for entry in runnable):
            raise UsageError(f"{self.host.no_compiler}, or measure only the eager mode")

    def _get_ready(self, entries: Sequence[Entry]) -> None:
        if self.host.gpu_id and not self._gpu:
            self._gpu = gpu_lock.acquire(self.host.gpu_id)
        compiles = any(entry.case.mode is Mode.MAX_AUTOTUNE for entry in entries)
        self._server.preload("torch._inductor.compile_fx" if compiles else "torch._dynamo", "torch.profiler")

    def pool(
        self,
        entries: Sequence[Entry],
        layout: Layout,
        source: Source,
        run: Run,
        number: int,
        reuse_caches: bool,
    ) -> tuple[Pool, Round]:
        """Workers for round `number` of a run, for a caller that sets the turns itself."""
        self._get_ready(entries)
        round_ = Round(run.name, number, source, layout, self.host, reuse_caches)
        return Pool(self._server, round_), round_

    def measure(
        self,
        entries: Sequence[Entry],
        layout: Layout,
        source: Source,
        run: Run,
        number: int,
        *,
        reuse_caches: bool = False,
        save: bool = True,
        read_source: Callable[[], Source] | None = None,
        on_start: Callable[[Case], None] = lambda case: None,
        export: Path | None = None,
    ) -> Iterator[Record]:
        """Round `number` of a run. Each record is on disk before it is yielded.

        Give `read_source` for a tree that someone may edit meanwhile: from then on, it is not `source`.
        """
        self._get_ready(entries)
        round_ = Round(run.name, number, source, layout, self.host, reuse_caches, export)
        for record in contest.measure(entries, self._server, round_, on_start):
            if read_source and record.cost.total and read_source() != round_.source:
                source = source.edited()
            record = replace(record, source=source)
            if save:
                run.append(record)
            yield record
