"""`sparse-compile run`."""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence

from sparse_compile.cli import common, measuring, publishing, spread
from sparse_compile.cli.common import say
from sparse_compile.cli.measuring import Finished
from sparse_compile.harness import shapes
from sparse_compile.harness.cases import Entry
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import State
from sparse_compile.report import export, terminal
from sparse_compile.report.rows import Row, rows

_CHOICES = (
    "bench",
    "size",
    "mode",
    "dtype",
    "shapes",
    "shard",
    "rounds",
    "reuse_caches",
    "list",
    "gpus",
    "slurm",
)


def _list(entries: Sequence[Entry], form: str) -> None:
    if form == "text":
        print("\n".join(str(entry.case) for entry in entries))
    else:
        sys.stdout.write(export.TABLES[form]([export.case_fields(entry.case) for entry in entries]))


def _show(table: Sequence[Row], form: str) -> None:
    if form == "text":
        terminal.print_rows(common.stdout(), table)
    else:
        sys.stdout.write(export.export(table, form))
    sys.stdout.flush()


def _chooser(args: argparse.Namespace, project: Project) -> measuring.Chooser:
    def choose(catalog: list[Entry], device: str) -> list[Entry]:
        if args.shapes:
            catalog = [entry for entry in catalog if entry.case.suite == shapes.SUITE]
        if dtypes := args.dtype or ["bf16"] * bool(args.shapes):
            catalog = [entry for entry in catalog if common.dtype_of(entry.case) in dtypes]
            if not catalog:
                raise UsageError(f"no suite has {' or '.join(dtypes)} among the values of a dtype parameter")
        return common.chosen(args, project, catalog, device)

    return choose


def summarize(finished: Finished, table: Sequence[Row], started: float) -> None:
    counts = Counter(row.record.outcome for row in table)
    states = ", ".join(f"{count} {state}" for state, count in counts.items())
    say(f"\n{states}, in {time.monotonic() - started:.0f} s. Records: {os.path.relpath(finished.path)}")


def status(table: Sequence[Row]) -> int:
    if any(row.record.fails_run for row in table):
        return 1
    if not any(row.record.state is State.OK for row in table):
        raise UsageError("nothing was measured: every selected case is unsupported here, or known to fail")
    return 0


def main(args: argparse.Namespace) -> int:
    started = time.monotonic()
    if args.resume and any(getattr(args, name) for name in _CHOICES):
        raise UsageError("--resume takes the cases and options of the interrupted run; give it no others")
    if args.sbatch and not args.slurm:
        raise UsageError("--sbatch goes with --slurm")
    project = common.project_of(args)
    own_shapes = shapes.read(args.shapes) if args.shapes else []

    if (args.gpus or args.slurm) and not (args.part or args.list):
        finished = spread.run(args, project)
    else:
        with measuring.prepare(args, project, _chooser(args, project), own_shapes) as job:
            if args.list:
                _list(job.entries, args.format)
                return 0
            finished = job.measure()
        if args.part:  # the command that started it reports and publishes
            return 0

    table = rows(finished.records, finished.order)
    _show(table, args.format)
    summarize(finished, table, started)
    publishing.publish_run(project, finished.records[-1].source)
    return status(table)
