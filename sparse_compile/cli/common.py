"""What the commands share: standard error, and the reading of the options that they have in common."""

import argparse
import functools
import sys
from pathlib import Path

from rich.console import Console

from sparse_compile.harness.arena import Corner
from sparse_compile.harness.bundled import Bundled
from sparse_compile.harness.cases import Case, Entry, Mode, Size, matcher, select
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.pins import Index, locate
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Record
from sparse_compile.harness.sides import Side, parse_stack
from sparse_compile.harness.store import read_records
from sparse_compile.harness.workload import dtype_name
from sparse_compile.report import policy

stderr = Console(stderr=True, highlight=False)
say = functools.partial(stderr.print, markup=False, emoji=False, soft_wrap=True)


def stdout() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)


def config_of(args: argparse.Namespace) -> Path:
    return args.config or Project.find_config(Path.cwd())


def project_of(args: argparse.Namespace) -> Project:
    """For the commands that can do without a repository."""
    if config := args.config or Project.nearest_config(Path.cwd()):
        return Project.load(config)
    if args.command == "run" and not args.part:
        say("With no asv.conf.json here or above, these are the bundled suites; `init` sets up your own.")
    return Bundled(Path.cwd())


def dtype_of(case: Case) -> str | None:
    return dtype_name(dict(case.parameters).get("dtype", ""))


def stack_of(args: argparse.Namespace, project: Project) -> Side:
    here = Path.cwd()
    index = Index(locate(args.index, here), locate(args.find_links, here), args.no_index, args.pre)
    return parse_stack(args.stack, project, index)


def thresholds_of(args: argparse.Namespace, project: Project) -> policy.Thresholds:
    return policy.thresholds(getattr(project.conf, "thresholds", {}), args.threshold)


def records_of(args: argparse.Namespace, project: Project) -> list[Record]:
    """The stored records that -b and --mode choose."""
    chosen = matcher(args.bench, [Mode(mode) for mode in args.mode])
    return [record for record in read_records(project.record_files(), say) if chosen(record.case)]


def check_unused(folder: Path | None) -> None:
    if folder and folder.exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty; name a new folder")


def chosen(args: argparse.Namespace, project: Project, catalog: list[Entry], device: str) -> list[Entry]:
    size = Size(args.size or Size.default_for(device))
    entries = select(catalog, size, args.bench, [Mode(mode) for mode in args.mode])
    for shard in filter(None, [getattr(args, "shard", None), getattr(args, "part_of", None)]):
        # The user's own records grow as shards finish, and would move the division between them.
        entries = shard.of(entries, device, read_records(project.reference_files(), say))
    return entries


def entries_of(
    args: argparse.Namespace, project: Project, corner: Corner, other: Corner | None = None
) -> list[Entry]:
    """If the suites load only on the other side, they are listed there, and their cases fail on this one."""
    try:
        catalog = corner.session.catalog(corner.layout)
    except UsageError:
        if other is None:
            raise
        catalog = other.session.catalog(other.layout)
    return chosen(args, project, catalog, corner.session.host.device)
