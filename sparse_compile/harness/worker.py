"""A worker's main loop: answers its parent's calls, and turns whatever a case raises into a state."""

import io
import json
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sparse_compile.harness import discovery, host, peaks
from sparse_compile.harness.cases import Case, Entry
from sparse_compile.harness.errors import Unsupported, UsageError, Wrong
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.messages import Fault, Host, Pace, Progress, Turn
from sparse_compile.harness.records import Stack, State

if TYPE_CHECKING:
    from sparse_compile.harness.trial import Trial

_MEMORY_WORDS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Compilers and graph capture wrap the allocator's error in their own."""
    if error is None:
        return False
    is_said = isinstance(error, RuntimeError) and any(words in str(error) for words in _MEMORY_WORDS)
    is_raised = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_said or is_raised or _is_out_of_memory(error.__cause__ or error.__context__)


def _fault(error: BaseException) -> Fault:
    for kind, state in (Unsupported, State.UNSUPPORTED), (Wrong, State.WRONG), (UsageError, State.FAILED):
        if isinstance(error, kind):
            return Fault(state, str(error))
    state = State.OUT_OF_MEMORY if _is_out_of_memory(error) else State.FAILED
    message = " ".join(str(error).strip().partition("\n\n")[0].split())
    trace = "".join(traceback.format_exception(error, limit=-6))
    return Fault(state, f"{type(error).__name__}: {message}".removesuffix(": "), trace)


class Service:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._suites = Path(layout.suites)
        self._trial: Trial
        self._warmed: set[bool] = set()  # with the compiler, without, or both
        self._imported: set[str] = set()

    def describe_host(self, device: str | None) -> Host:
        return host.describe(device)

    def measure_ceilings(self, device: str) -> tuple[dict[str, float], float]:
        return peaks.flops(torch.device(device)), peaks.bandwidth(torch.device(device))

    def catalog(self) -> list[Entry]:
        return discovery.catalog(self._suites)

    def plain_benchmarks(self) -> list[dict[str, Any]]:
        """asv's descriptions of the ordinary time_ and track_ benchmarks that share the folder."""
        from asv_runner.discovery import list_benchmarks

        list_benchmarks(str(self._suites), listing := io.StringIO())
        return json.loads(listing.getvalue())

    def warm_up(self, device: str, compiler: bool, case: Case | None = None) -> None:
        """With `case`, also imports the packages that it needs: workers do that side by side."""
        from sparse_compile.harness import trial  # brings in Dynamo, which listing the cases can do without

        if not self._warmed & {True, compiler}:
            trial.warm_up_process(torch.device(device), compiler)
            self._warmed.add(compiler)
        if case is not None:
            recipe = discovery.find(self._suites, case)
            wanted = [api for api in (*recipe.suite.imports, recipe.variant.needs) if api]
            foreign = [api for api in wanted if not self._layout.owns(api.partition(":")[0])]
            if new := [api for api in foreign if api not in self._imported]:
                trial.import_ahead(new, torch.device(device))
                self._imported.update(new)

    def prepare(
        self, case: Case, device: str, stack: Stack, reuse_caches: bool, export: Path | None = None
    ) -> Progress:
        from sparse_compile.harness.trial import Trial

        self._trial = Trial(torch.device(device), reuse_caches, export)

        def work() -> None:
            self._trial.prepare(discovery.find(self._suites, case))
            self._check_labels(stack)

        return self._attempt(work, ends=False)

    def turn(self, pace: Pace = Pace()) -> Turn:
        return self._trial.turn(pace)

    def finish(self) -> Progress:
        return self._attempt(self._trial.check_still_finite, ends=True)

    def _attempt(self, work: Callable[[], None], ends: bool) -> Progress:
        fault = None
        try:
            work()
        except (Exception, SystemExit) as error:
            fault = _fault(error)
        progress = self._trial.progress(fault, host.imported_versions())
        if fault.spares_worker if fault else ends:
            self._trial.close()
        return progress

    def _check_labels(self, stack: Stack) -> None:
        if strays := self._layout.strays():
            raise UsageError(f"{strays[0]} was imported from outside the tree that is being measured")
        for name, found in host.imported_versions().items():
            labelled = stack.packages.get(name, found)
            if found != "unknown" and found.partition("+")[0] != labelled.partition("+")[0]:
                raise UsageError(f"the stack has {name} {labelled}, but the worker imported {found}")


def serve(parent: Connection, layout: list[Any]) -> None:
    service = Service(Layout(*layout))
    while True:
        method, arguments = parent.recv()
        try:
            reply = getattr(service, method)(*arguments)
        except Exception as error:
            reply = _fault(error)
        parent.send(reply)
