"""One run in this process, from the choice of its cases to its records. `run` and `share` go through it."""

import argparse
import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sparse_compile.cli import common
from sparse_compile.cli.common import say
from sparse_compile.cli.progress import Display
from sparse_compile.harness import ceilings, shapes
from sparse_compile.harness.arena import Arena
from sparse_compile.harness.cases import Case, Entry
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Record
from sparse_compile.harness.session import Session
from sparse_compile.harness.store import Plan, Run, read_records

Chooser = Callable[[list[Entry], str], list[Entry]]  # from the catalog and the device


class Finished(NamedTuple):
    records: list[Record]
    order: Sequence[Case]
    path: Path


@dataclass(frozen=True)
class Job:
    project: Project
    session: Session
    layout: Layout
    run: Run
    plan: Plan
    entries: list[Entry]
    is_resumed: bool
    may_have_moved: bool  # to another GPU, as a requeued job does

    def _left(self, records: Sequence[Record], number: int) -> list[Entry]:
        done = {record.case for record in records if record.round == number}
        left = [entry for entry in self.entries if entry.case not in done]
        begun = {entry.case.contest for entry in left}
        return (
            [entry for entry in self.entries if entry.case.contest in begun] if self.may_have_moved else left
        )

    def measure(self) -> Finished:
        """Does what is left of the plan, and returns all the run's records."""
        project, session, run, plan, host = self.project, self.session, self.run, self.plan, self.session.host
        session.check_compiler(self.entries)
        if not self.is_resumed:
            run.begin(plan)
        doing = "Resuming" if self.is_resumed else "Measuring"
        say(f"{doing} {len(self.entries)} cases on {host.machine.name}")

        # Other machines' records are a first guess at a case's duration. This one's come last, and prevail.
        alike = (r for r in read_records(project.record_files(), say) if r.machine.device == host.device)
        past = sorted(alike, key=lambda record: (record.machine == host.machine, record.finished))
        records = [record for record in past if record.run == run.name and record.machine == host.machine]
        todo = {number: self._left(records, number) for number in range(1, plan.rounds + 1)}

        display = Display(
            common.stderr, [entry for part in todo.values() for entry in part], host.device, past
        )
        with display.bar:
            for number, part in todo.items():
                for record in session.measure(
                    part,
                    self.layout,
                    plan.source,
                    run,
                    number,
                    reuse_caches=plan.reuse_caches,
                    read_source=project.working_source,
                    on_start=display.start,
                ):
                    records.append(record)
                    display.finish(record)
        ceilings.ensure(project, session, records, say)
        run.complete()
        return Finished(records, plan.cases, run.path)


@contextlib.contextmanager
def prepare(
    args: argparse.Namespace, project: Project, choose: Chooser, own_shapes: Sequence[shapes.Shape] = ()
) -> Iterator[Job]:
    """`args.part` names the run, which goes on where it stopped if it has been started before."""
    source, layout = project.working_source(), project.layout()
    with contextlib.closing(Arena(project, args.device, say)) as arena, contextlib.ExitStack() as scope:
        session = arena.session(common.stack_of(args, project).layers)
        host, plan = session.host, None
        run = Run.new(project.records, host.machine, args.part)
        if args.resume or run.is_unfinished:
            run, plan = Run.interrupted(project.records, host.machine, source, host.stack, args.part)
            own = (tuple(map(int, c.shape.split("x"))) for c in plan.cases if c.suite == shapes.SUITE)
            own_shapes = list(dict.fromkeys(own))
        if own_shapes:
            scratch = Path(scope.enter_context(tempfile.TemporaryDirectory(prefix="sparse-compile-")))
            layout = layout._replace(suites=str(shapes.write_suite(own_shapes, scratch)))

        catalog = session.catalog(layout)
        if is_resumed := plan is not None:
            planned = set(plan.cases)
            entries = [entry for entry in catalog if entry.case in planned]
        else:
            entries = choose(catalog, host.device)
            plan = Plan([e.case for e in entries], args.rounds or 1, args.reuse_caches, source, host.stack)
        assert plan is not None
        yield Job(project, session, layout, run, plan, entries, is_resumed, may_have_moved=bool(args.part))
