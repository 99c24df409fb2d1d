"""Discovers and measures suites on behalf of one asv command."""

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from asv import runner
from asv.benchmarks import Benchmarks
from asv.console import log
from asv.results import Results

from sparse_compile.harness import asv_files, ceilings, checkouts
from sparse_compile.harness.arena import Arena
from sparse_compile.harness.cases import Entry, Size, select
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.pins import INSTALLED, NamedStacks
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Record, Source, State
from sparse_compile.harness.session import Session
from sparse_compile.harness.store import Run


def _setting(name: str, choices: Sequence[str]) -> str | None:
    """asv's command line takes no options of a plugin's, so these come from the environment."""
    value = os.environ.get(f"SPARSE_COMPILE_{name}") or None
    if value is not None and value not in choices:
        raise UsageError(f"SPARSE_COMPILE_{name} is {value!r}; choose from {', '.join(choices)}")
    return value


class Bridge:
    def __init__(self, project: Project, saves: bool) -> None:
        self.project, self._saves = project, saves
        self._entries: list[Entry] = []
        self._records: dict[tuple[str, str | None], list[Record]] = defaultdict(list)  # by stack and commit
        self._rounds: Counter[tuple[str, str | None]] = Counter()
        self._run: Run | None = None

    @functools.cached_property
    def _arena(self) -> Arena:
        return Arena(self.project, _setting("DEVICE", ["cpu", "cuda"]), log.info)

    def session_on(self, stack: str) -> Session:
        return self._arena.session(NamedStacks(self.project).layers(stack))

    @property
    def session(self) -> Session:
        return self.session_on(INSTALLED)

    def close(self) -> None:
        if "_arena" in vars(self):
            self._arena.close()

    def layout(self, commit: str | None, stack: str = INSTALLED) -> Layout:
        """Of a commit, or of the working tree. Raises asv's ProcessError if the commit does not build."""
        if commit is None:
            return self.project.layout()
        return checkouts.layout(self.project, commit, self.session_on(stack))

    def discover(self, commits: Sequence[str | None], stack: str = INSTALLED) -> list[asv_files.Description]:
        """Today's suites, at one size, and the plain asv benchmarks beside them."""
        session, layout = self.session_on(stack), self.layout(None)
        try:
            catalog = session.catalog(layout)
        except UsageError as error:
            if not any(commits[:1]):
                raise
            # A project with compiled parts imports only once it is built.
            log.warning(f"In the working tree, {error}. Trying with a commit's build.")
            catalog = session.catalog(layout := self.layout(commits[0], stack))
        size = Size(_setting("SIZE", list(Size)) or Size.default_for(session.host.device))
        log.info(
            f"Suites at size {size} on {session.host.device} (SPARSE_COMPILE_SIZE, SPARSE_COMPILE_DEVICE)"
        )
        self._entries = select(catalog, size, [], []) if catalog else []
        described = asv_files.describe((entry.case, session.host.device == "cuda") for entry in self._entries)
        return [*described, *session.ask(layout, "plain_benchmarks")]

    def _selected(self, benchmarks: Benchmarks, suites: dict[str, Any]) -> list[Entry]:
        chosen = set()
        for name, description in suites.items():
            grid = list(itertools.product(*description["params"]))
            chosen |= {(description["suite"], grid[index]) for index in benchmarks.benchmark_selection[name]}
        return [e for e in self._entries if (e.case.suite, tuple(e.case.axes.values())) in chosen]

    def measure(
        self,
        benchmarks: Benchmarks,
        suites: dict[str, Any],
        commit: str | None,
        results: Results,
        rounds: int,
        stack: str = INSTALLED,
    ) -> None:
        """Measures the cases that asv has selected of `suites`, once a round for all the metrics."""
        entries, session = self._selected(benchmarks, suites), self.session_on(stack)
        session.check_compiler(entries)
        self._run = self._run or Run.new(self.project.records, session.host.machine)
        key = session.host.stack.name, commit
        source = Source(commit, results.date // 1000) if commit else self.project.working_source()
        layout, records = self.layout(commit, stack), self._records[key]
        reuse_caches, save = _setting("REUSE_CACHES", ["0", "1"]) == "1", self._saves and commit is not None
        for _ in range(rounds):
            self._rounds[key] += 1
            for record in session.measure(
                entries, layout, source, self._run, self._rounds[key], reuse_caches=reuse_caches, save=save
            ):
                records.append(record)
                detail = "; ".join(record.notes) if record.state is State.OK else record.reason
                log.info(f"{record.case}: {record.outcome}: {detail}".removesuffix(": "))
                log.flush()
        if save:
            ceilings.ensure(self.project, session, records, log.warning)

        narrowed = {description["name"]: description for description in asv_files.describe_records(records)}
        for name in suites:
            description = narrowed.get(name, suites[name])  # spares the tables a row for each case left out
            asv_files.overlay(results, description, records)
            log.step()
            log.info(name, reserve_space=True)
            runner.log_benchmark_result(results, description)
