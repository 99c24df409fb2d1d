"""Gives each commit a folder of its own to be imported from."""

import shutil
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from asv import util
from asv.repo import Repo
from packaging.requirements import Requirement

from sparse_compile.harness.project import import_roots


def _build_requirements(tree: Path) -> list[str] | None:
    """What it takes to build the tree, or None if it is not a package."""
    pyproject = tree / "pyproject.toml"
    try:
        settings = tomllib.loads(pyproject.read_text()) if pyproject.is_file() else {}
    except tomllib.TOMLDecodeError:
        return []  # pip will say what is wrong with it
    if not ({"project", "build-system"} & settings.keys() or (tree / "setup.py").is_file()):
        return None
    return settings.get("build-system", {}).get("requires", ["setuptools"])


def _is_installed(requirement: str) -> bool:
    wanted = Requirement(requirement)
    if wanted.marker and not wanted.marker.evaluate():
        return True
    found = next(iter(metadata.distributions(name=wanted.name)), None)
    return found is not None and wanted.specifier.contains(found.version, prereleases=True)


def commit_roots(repo: Repo, commit: str, subdir: str, cache: Path, timeout: float) -> list[Path]:
    """A commit's import roots. It is checked out and, if it is a package, installed without dependencies."""
    folder = cache / commit
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            partial = Path(scratch, commit)
            partial.mkdir()
            repo.checkout(str(partial / "tree"), commit)
            tree = partial / "tree" / subdir
            if (requirements := _build_requirements(tree)) is not None:
                command = [
                    sys.executable,
                    "-m",
                    "pip",
                    "install",
                    "--no-deps",
                    "--target",
                    str(partial / "site"),
                ]
                if all(map(_is_installed, requirements)):  # then it needs no network
                    command.append("--no-build-isolation")
                util.check_output([*command, str(tree)], timeout=timeout)
                shutil.rmtree(partial / "tree")
            try:
                partial.rename(folder)
            except OSError:
                if not folder.is_dir():  # or else another run was quicker
                    raise
    return [folder / "site"] if (folder / "site").is_dir() else import_roots(folder / "tree" / subdir)
