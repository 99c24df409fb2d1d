"""`sparse-compile share`: the linear sweeps on this card, as a table to paste and an archive to send."""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from sparse_compile.cli import measuring, run
from sparse_compile.cli.common import dtype_of, say
from sparse_compile.harness import ceilings, exchange
from sparse_compile.harness.bundled import Bundled
from sparse_compile.harness.cases import Entry, Mode, Size, select
from sparse_compile.harness.errors import UsageError
from sparse_compile.report import export, units
from sparse_compile.report.export import Fields
from sparse_compile.report.rows import Row, provenance, rows

_SUITE = "linear.LinearInference"
_VARIANTS = "dense", "sparse24", "torch-cusparselt", "torch-cutlass-2:4"


def _chooser(args: argparse.Namespace) -> measuring.Chooser:
    def choose(catalog: list[Entry], device: str) -> list[Entry]:
        size, mode = (Size.FULL, Mode.CUDAGRAPH) if device == "cuda" else (Size.SMOKE, Mode.EAGER)
        sweeps = [e for e in catalog if e.case.suite == _SUITE and e.case.variant in _VARIANTS]
        return select(
            [e for e in sweeps if dtype_of(e.case) in (args.dtype or ["bf16"])], size, args.bench, [mode]
        )

    return choose


def _markdown(table: Sequence[Row]) -> str:
    """A line for each shape, with the baseline's time and the others' speed-ups."""
    lines: list[Fields] = []
    for contest, group in itertools.groupby(table, lambda row: row.case.contest):
        lines.append({**contest.dimensions, **dict(contest.parameters)})
        for row in group:
            figure = (
                units.seconds(row.time)
                if row.speedup is None or row.case == contest
                else units.ratio(row.speedup)
            )
            lines[-1][row.case.variant] = figure or row.record.outcome
    remarks = dict.fromkeys(f"{row.case.variant}: {row.remark}" for row in table if row.remark)
    notes = "".join(f"- {export.markdown_text(remark[:200])}\n" for remark in itertools.islice(remarks, 20))
    title = export.markdown_text(f"{provenance(table[-1].record)}; {table[-1].case.mode} mode")
    return f"{title}\n\n{export.markdown_table(lines)}" + f"\n{notes}" * bool(notes)


def main(args: argparse.Namespace) -> int:
    started, project = time.monotonic(), Bundled(Path.cwd())
    if args.resume and (args.bench or args.dtype):
        raise UsageError("--resume takes the cases of the interrupted run; give it no others")
    if args.output and (args.output.exists() or not args.output.parent.is_dir()):
        raise UsageError(f"cannot write {args.output}: name a new file in a folder that exists")
    with measuring.prepare(args, project, _chooser(args)) as job:
        finished = job.measure()

    table = rows(finished.records, finished.order)
    sys.stdout.write(_markdown(table))
    sys.stdout.flush()
    run.summarize(finished, table, started)
    archive = args.output or Path(f"{finished.path.parent.name}-{finished.path.stem}.zip")
    exchange.write_archive(
        archive, filter(Path.exists, [finished.path, finished.path.with_name(ceilings.NAME)])
    )
    say(f"Paste the table, and attach {os.path.relpath(archive)}; `sparse-compile merge` takes it.")
    return run.status(table)
