"""What every command that measures goes through: one fork server, and the host that it found."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sparse_compile.harness import contest
from sparse_compile.harness.cases import Case, Entry, Mode
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.isolation import HARNESS, Layout
from sparse_compile.harness.messages import Fault, Host
from sparse_compile.harness.processes import ForkServer
from sparse_compile.harness.records import Record, Source
from sparse_compile.harness.store import Run

_IMPORT_SECONDS = 600
_NO_PROJECT = Layout([], [], str(HARNESS / "no-suites"))


class Session:
    def __init__(self, device: str | None) -> None:
        """`device` is "cpu", "cuda", or None for the GPU if there is one."""
        if sys.platform == "win32":
            raise UsageError("measuring needs fork(), which Windows lacks; use WSL")
        self._server = ForkServer(sys.executable)
        try:
            self.host: Host = self.ask(_NO_PROJECT, "describe_host", device)
            if device == "cuda" and self.host.no_gpu:
                raise UsageError(f"there is no GPU to measure on: {self.host.no_gpu}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._server.close()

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

    def check_compiler(self, entries: Sequence[Entry]) -> None:
        runnable = (entry for entry in entries if entry.obstacle(self.host.device) is None)
        if self.host.no_compiler and any(entry.case.mode is Mode.MAX_AUTOTUNE for entry in runnable):
            raise UsageError(f"{self.host.no_compiler}, or measure only the eager mode")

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
    ) -> Iterator[Record]:
        """Round `number` of a run. Each record is on disk before it is yielded.

        Give `read_source` for a tree that someone may edit meanwhile: from then on, it is not `source`.
        """
        self._server.preload("torch._inductor.compile_fx", "torch.profiler")
        round_ = contest.Round(run.name, number, source, layout, self.host, reuse_caches)
        for record in contest.measure(entries, self._server, round_, on_start):
            if read_source and record.cost.total and read_source() != round_.source:
                source = replace(source, changes="edited during the run")
            record = replace(record, source=source)
            if save:
                run.append(record)
            yield record
