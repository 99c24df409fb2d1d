"""Makes `asv publish` write our pages too. They are a report, which the harness runs and does not import."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from asv.console import log

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.store import Warn

ASV_PAGE = "asv.html"


def _make_way(folder: Path) -> None:
    (folder / "index.html").replace(folder / ASV_PAGE)
    if (feed := folder / "regressions.xml").is_file():
        feed.write_bytes(feed.read_bytes().replace(b'"index.html#', f'"{ASV_PAGE}#'.encode()))


def publish(project: Project, args: argparse.Namespace, stock: Callable[[], object], warn: Warn) -> None:
    folder = Path(args.html_dir or project.html).resolve()
    if (
        project.results / "benchmarks.json"
    ).is_file():  # with no results, stock asv has only an error to give
        stock()
        _make_way(folder)
    log.info("Writing sparse-compile's pages")
    command = [sys.executable, "-m", "sparse_compile", "site", f"--output={folder}"]
    command += [f"--config={args.config}"] * bool(args.config) + ["--", args.range] * bool(args.range)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"the pages were not written: {done.stderr.strip()}")
    for warning in done.stderr.splitlines():
        warn(warning)
    log.info(done.stdout.strip())
