"""The project of someone who has only installed the package: its bundled suites, run in any folder."""

import hashlib
import json
from importlib import metadata
from pathlib import Path

from asv.config import Config

from sparse_compile.harness.isolation import HARNESS, Layout
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Source

_PACKAGE = HARNESS.parent
_IS_CHECKOUT = not (_PACKAGE / "benchmarks").is_dir()  # a wheel has the suites inside the package

SUITES = (_PACKAGE.parent if _IS_CHECKOUT else _PACKAGE) / "benchmarks"


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for path in files:
        digest.update(b"%b\0%b" % (path.relative_to(_PACKAGE).as_posix().encode(), path.read_bytes()))
    return digest.hexdigest()


def _installed_source() -> Source:
    """The commit, if it was installed from git. Otherwise a digest of the files stands in for one."""
    (package,) = metadata.distributions(name="sparse-compile", path=[str(_PACKAGE.parent)])
    commit = json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    files = sorted(path for path in _PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    date = int(max(path.stat().st_mtime for path in files))
    return Source(commit or _digest(files), date, release=None if commit else package.version)


class Bundled(Project):
    def __init__(self, folder: Path) -> None:
        settings = {"project": "sparse-compile", "repo": ".", "benchmark_dir": str(SUITES)}
        places = {"env_dir": ".asv/commits", "results_dir": ".asv/results", "html_dir": "html"}
        super().__init__(Config.from_json(settings | places), folder)
        self.conf.branches = []  # a repository here would be someone else's

    def reference_files(self, pattern: str = "*.jsonl") -> list[Path]:
        return []  # and so would a results/ folder

    def layout(self, roots: list[Path] | None = None) -> Layout:
        return Layout([], [], str(SUITES))

    def working_source(self) -> Source:
        if _IS_CHECKOUT:
            return Project.load(_PACKAGE.parent / "asv.conf.json").working_source()
        return _installed_source()
