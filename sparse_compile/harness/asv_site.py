"""Makes `asv publish` write our pages too. They are a report, which the harness runs and does not import."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from asv.console import log
from filelock import FileLock

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.store import Warn

ASV_PAGE = "asv.html"


def _make_way(folder: Path) -> None:
    (folder / "index.html").replace(folder / ASV_PAGE)
    if (feed := folder / "regressions.xml").is_file():
        feed.write_bytes(feed.read_bytes().replace(b'"index.html#', f'"{ASV_PAGE}#'.encode()))


def _write_pages(folder: Path, args: argparse.Namespace, warn: Warn) -> None:
    log.info("Writing sparse-compile's pages")
    command = [sys.executable, "-m", "sparse_compile", "site", f"--output={folder}"]
    command += [f"--config={args.config}"] * bool(args.config) + ["--", args.range] * bool(args.range)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"the pages were not written: {done.stderr.strip()}")
    for warning in done.stderr.splitlines():
        warn(warning)
    log.info(done.stdout.strip())


def publish(project: Project, args: argparse.Namespace, stock: Callable[[], object], warn: Warn) -> None:
    folder = Path(args.html_dir or project.html).resolve()
    with FileLock(project.results / ".publish.lock"):  # two runs may end together
        if (project.results / "benchmarks.json").is_file():
            stock()
            _make_way(folder)
        else:  # stock asv would empty the folder too, and then have only an error to give
            shutil.rmtree(folder, ignore_errors=True)
        _write_pages(folder, args, warn)
