"""`sparse-compile history`."""

import argparse
import sys

from packaging.utils import canonicalize_name

from sparse_compile.cli import common
from sparse_compile.harness import axes
from sparse_compile.harness.axes import Series
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.git import commit_of, git
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Record
from sparse_compile.report import export, history
from sparse_compile.report.export import Fields
from sparse_compile.report.history import ChangePoint


def _fields(series: Series[Record], point: ChangePoint) -> Fields:
    figures: Fields = {
        "machine": series.machine.name,
        "stack": series.stack.name,
        **{
            name: getattr(point, name)
            for name in ("aspect", "before", "after", "worse", "old", "new", "text")
        },
    }
    return export.identity(point.case, figures) | figures


def main(args: argparse.Namespace) -> int:
    project = Project.load(common.config_of(args))
    thresholds, records = common.thresholds_of(args, project), common.records_of(args, project)
    if args.along:
        everything, what = (
            axes.along_versions(records, canonicalize_name(args.along)),
            f"versions of {args.along}",
        )
    else:
        order = git(project.repo, "rev-list", "--first-parent", "--reverse", commit_of(project.repo, "HEAD"))
        everything, what = axes.along_commits(records, order.split()), "commits"
    found = [(one, history.change_points(one, thresholds)) for one in everything if len(one.points) > 1]
    if not found:
        raise UsageError(f"no chosen case has records of two {what} on one machine, with all else the same")

    if args.format != "text":
        sys.stdout.write(
            export.TABLES[args.format]([_fields(one, p) for one, points in found for p in points])
        )
        return 0
    width = None if args.along else 8
    for series, points in found:
        first, *_, last = (place[:width] for place in series.points)
        print(f"{series.machine.name}, {series.stack.name}: {len(series.points)} {what}, {first} to {last}")
        for point in points:
            step = f"{point.before[:width]} → {point.after[:width]}"
            way = "worse " if point.worse else "better"
            print(f"    {way}  {step}  {point.case}  {point.aspect}: {point.text}")
        if not points:
            print("    no change point")
    return 0
