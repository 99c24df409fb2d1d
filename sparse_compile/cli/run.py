"""`sparse-compile run`."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sparse_compile.cli import common
from sparse_compile.cli.common import say
from sparse_compile.cli.progress import Display
from sparse_compile.harness import ceilings
from sparse_compile.harness.arena import Arena
from sparse_compile.harness.cases import Entry, Mode, Size, select
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Record, Source, State
from sparse_compile.harness.session import Session
from sparse_compile.harness.store import Plan, Run, read_records
from sparse_compile.report import export, terminal
from sparse_compile.report.rows import Row, rows


def _list(entries: Sequence[Entry], form: str) -> None:
    if form == "text":
        print("\n".join(str(entry.case) for entry in entries))
    else:
        sys.stdout.write(export.TABLES[form]([export.case_fields(entry.case) for entry in entries]))


def _measure(
    project: Project, session: Session, run: Run, plan: Plan, entries: Sequence[Entry]
) -> list[Record]:
    """Does what is left of the plan, and returns all the run's records."""
    host, layout = session.host, project.layout()
    # Other machines' records are a first guess at a case's duration. This one's come last, and prevail.
    stored = read_records(project.record_files(), say)
    alike = (record for record in stored if bool(record.machine.gpu) == bool(host.machine.gpu))
    past = sorted(alike, key=lambda record: (record.machine == host.machine, record.finished))
    records = [record for record in past if record.run == run.name]
    done = {(record.round, record.case) for record in records}
    todo = {n: [entry for entry in entries if (n, entry.case) not in done] for n in range(1, plan.rounds + 1)}

    display = Display(common.stderr, [entry for part in todo.values() for entry in part], host.device, past)
    with display.bar:
        for number, part in todo.items():
            for record in session.measure(
                part,
                layout,
                plan.source,
                run,
                number,
                reuse_caches=plan.reuse_caches,
                read_source=project.working_source,
                on_start=display.start,
            ):
                records.append(record)
                display.finish(record)
    run.complete()
    return records


def _publish(project: Project, config: Path, source: Source) -> None:
    if source.commit is None:
        say("This tree has no git history, so asv cannot file the results, compare them or make a site.")
        return
    if source.changes:
        say(f"These records are marked as of uncommitted changes, and not filed under {source.commit[:8]}.")
    command = [sys.executable, "-m", "asv", "publish", "--no-pull", "--config", str(config)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        say(f"The records are safe, but `asv publish` failed: {done.stdout.strip().splitlines()[-1]}")
    else:
        say(f"Site: {os.path.relpath(project.html / 'index.html')}")


def _show(table: Sequence[Row], form: str) -> None:
    if form == "text":
        terminal.print_rows(common.stdout(), table)
    else:
        sys.stdout.write(export.export(table, form))
    sys.stdout.flush()


def main(args: argparse.Namespace) -> int:
    started = time.monotonic()
    if args.resume and any([args.bench, args.size, args.mode, args.rounds, args.reuse_caches, args.list]):
        raise UsageError("--resume takes the cases and options of the interrupted run; give it no others")
    config = common.config_of(args)
    project = Project.load(config)
    source = project.working_source()

    with contextlib.closing(Arena(project, args.device, say)) as arena:
        session = arena.session(common.stack_of(args, project).layers)
        host, catalog = session.host, session.catalog(project.layout())
        if args.resume:
            run, plan = Run.interrupted(project.records, host.machine, source, host.stack)
            planned = set(plan.cases)
            entries = [entry for entry in catalog if entry.case in planned]
        else:
            size = Size(args.size or Size.default_for(host.device))
            entries = select(catalog, size, args.bench, [Mode(mode) for mode in args.mode])
            run = Run.new(project.records, host.machine)
            plan = Plan(
                [entry.case for entry in entries], args.rounds or 1, args.reuse_caches, source, host.stack
            )
        if args.list:
            _list(entries, args.format)
            return 0
        session.check_compiler(entries)
        if not args.resume:
            run.begin(plan)
        say(f"{'Resuming' if args.resume else 'Measuring'} {len(entries)} cases on {host.machine.name}")
        records = _measure(project, session, run, plan, entries)
        ceilings.ensure(project, session, records, say)

    table = rows(records, plan.cases)
    _show(table, args.format)
    states = ", ".join(
        f"{count} {state}" for state, count in Counter(row.record.outcome for row in table).items()
    )
    say(f"\n{states}, in {time.monotonic() - started:.0f} s. Records: {os.path.relpath(run.path)}")
    _publish(project, config, records[-1].source)

    if any(row.record.fails_run for row in table):
        return 1
    if not any(row.record.state is State.OK for row in table):
        raise UsageError("nothing was measured: every selected case is unsupported here, or known to fail")
    return 0
