"""Makes `asv publish` write our pages too. They are a report, which the harness runs and does not import."""

import argparse
import os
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


def _swap_in(staging: Path, folder: Path) -> None:
    """As with stock asv, nothing else stays in the folder."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            if path != staging:
                shutil.rmtree(path)
        elif path.name != ".gitignore":
            path.unlink()
    for path in staging.iterdir():
        path.replace(folder / path.name)


def publish(project: Project, args: argparse.Namespace, stock: Callable[[], object], warn: Warn) -> None:
    """`stock` publishes to `args.html_dir`. The last site stays until the new one is whole."""
    folder = Path(args.html_dir or project.html).resolve()
    args.html_dir = str(staging := folder / ".publishing")
    with FileLock(project.results / ".publish.lock"):  # two runs may end together
        shutil.rmtree(staging, ignore_errors=True)
        try:
            if (project.results / "benchmarks.json").is_file():  # or stock asv has only an error to give
                stock()
                _make_way(staging)
            _write_pages(staging, args, warn)
            _swap_in(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    log.info(f"Site: {os.path.relpath(folder / 'index.html')}")
