"""Gives each commit a folder of its own to be imported from."""

import copy
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from asv import util
from asv.repo import Repo, get_repo

from sparse_compile.harness.interpreter import Interpreter
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.project import Project, import_roots
from sparse_compile.harness.session import Session


def build_requirements(tree: Path) -> list[str] | None:
    """What it takes to build the tree, or None if it is not a package."""
    pyproject = tree / "pyproject.toml"
    try:
        settings = tomllib.loads(pyproject.read_text()) if pyproject.is_file() else {}
    except tomllib.TOMLDecodeError:
        return []  # pip will say what is wrong with it
    if not ({"project", "build-system"} & settings.keys() or (tree / "setup.py").is_file()):
        return None
    return settings.get("build-system", {}).get("requires", ["setuptools"])


def commit_roots(
    repo: Repo, commit: str, subdir: str, cache: Path, timeout: float, interpreter: Interpreter | None = None
) -> list[Path]:
    """A commit's import roots. It is checked out and, if it is a package, installed without dependencies."""
    folder, interpreter = cache / commit, interpreter or Interpreter()
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            partial = Path(scratch, commit)
            partial.mkdir()
            repo.checkout(str(partial / "tree"), commit)
            tree = partial / "tree" / subdir
            if (requirements := build_requirements(tree)) is not None:
                command = [sys.executable, "-m", "pip"]
                if interpreter.python != sys.executable:
                    command += ["--python", interpreter.python]
                command += ["install", "--no-deps", "--target", str(partial / "site")]
                if all(map(interpreter.has, requirements)):  # then it needs no network
                    command.append("--no-build-isolation")
                util.check_output([*command, str(tree)], timeout=timeout)
                shutil.rmtree(partial / "tree")
            try:
                partial.rename(folder)
            except OSError:
                if not folder.is_dir():  # or else another run was quicker
                    raise
    return [folder / "site"] if (folder / "site").is_dir() else import_roots(folder / "tree" / subdir)


def layout(project: Project, commit: str, session: Session) -> Layout:
    """For measuring a commit on the session's stack. Raises asv's ProcessError if it does not build."""
    conf, cache = copy.copy(project.conf), project.envs / session.host.stack.name
    if (project.folder / conf.repo).is_dir():
        conf.repo = str(project.repo)  # asv takes it as relative to the working directory
    timeout = conf.install_timeout
    return project.layout(
        commit_roots(get_repo(conf), commit, conf.repo_subdir, cache, timeout, session.interpreter)
    )
