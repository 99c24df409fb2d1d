"""What the commands share: standard error, and the reading of the options that they have in common."""

import argparse
import functools
import sys
from pathlib import Path

from rich.console import Console

from sparse_compile.harness.arena import Corner
from sparse_compile.harness.cases import Entry, Mode, Size, select
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.pins import Index, locate
from sparse_compile.harness.project import Project
from sparse_compile.harness.sides import Side, parse_stack

stderr = Console(stderr=True, highlight=False)
say = functools.partial(stderr.print, markup=False, emoji=False, soft_wrap=True)


def stdout() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)


def config_of(args: argparse.Namespace) -> Path:
    return args.config or Project.find_config(Path.cwd())


def stack_of(args: argparse.Namespace, project: Project) -> Side:
    here = Path.cwd()
    index = Index(locate(args.index, here), locate(args.find_links, here), args.no_index, args.pre)
    return parse_stack(args.stack, project, index)


def entries_of(args: argparse.Namespace, corner: Corner, other: Corner | None = None) -> list[Entry]:
    """If the suites load only on the other side, they are listed there, and their cases fail on this one."""
    try:
        catalog = corner.session.catalog(corner.layout)
    except UsageError:
        if other is None:
            raise
        catalog = other.session.catalog(other.layout)
    size = Size(args.size or Size.default_for(corner.session.host.device))
    return select(catalog, size, args.bench, [Mode(mode) for mode in args.mode])
