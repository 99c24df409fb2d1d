"""`sparse-compile profile`."""

import argparse
import contextlib
import os
import re
import tempfile
from pathlib import Path

from sparse_compile.cli import common
from sparse_compile.harness import sides
from sparse_compile.harness.arena import Arena
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.store import Run
from sparse_compile.report import units


def main(args: argparse.Namespace) -> int:
    project = Project.load(common.config_of(args))
    side = sides.parse(args.side, project).over(common.stack_of(args, project))
    common.check_unused(args.output)
    with contextlib.closing(Arena(project, args.device, common.say)) as arena:
        corner = arena.corner(side)
        session, chosen = corner.session, common.entries_of(args, project, corner)
        entries = [entry for entry in chosen if entry.obstacle(session.host.device) is None]
        if not entries:
            raise UsageError(f"{chosen[0].case} is unsupported: {chosen[0].obstacle(session.host.device)}")
        if len(entries) > 1:
            listed = "".join(f"\n  {entry.case}" for entry in entries[:10])
            raise UsageError(
                f"profile takes one case, and {len(entries)} match; narrow -b or --mode:{listed}"
            )
        session.check_compiler(entries)

        parent, name = project.results.parent / "profiles", re.sub(r"[^\w.]+", "-", str(entries[0].case))
        (args.output or parent).mkdir(parents=True, exist_ok=True)
        folder = Path(args.output or tempfile.mkdtemp(prefix=name[:150], dir=parent)).resolve()
        run = Run.new(project.records, session.host.machine)
        (record,) = session.measure(entries, corner.layout, corner.source, run, 1, save=False, export=folder)

    print(f"{record.case}: {record.outcome}: {record.reason}".removesuffix(": "))
    if not (files := sorted(folder.iterdir())):
        raise UsageError(f"the case ended before it could be profiled\n{record.traceback}".strip())
    if record.timing and record.inspection:
        step, peak = units.seconds(record.timing.median), units.size(record.inspection.peak_memory)
        print(f"  {step} a step, {peak} at its peak")
    for kernel in record.inspection.kernels[:10] if record.inspection else []:
        print(f"  {units.seconds(kernel.time):>9}  {kernel.launches:>4}x  {kernel.name}")
    for file in files:
        print(
            os.path.relpath(file),
            "(open it at ui.perfetto.dev)" if file.suffix == ".json" else "(Inductor's code)",
        )
    return int(record.fails_run)
