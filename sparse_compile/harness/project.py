"""A project as its asv.conf.json describes it: where things are, and the state of its working tree."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from asv.config import Config
from asv.util import UserError

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.records import Source

CONFIG_NAMES = ("asv.conf.json", "asv.conf.jsonc")


def import_roots(tree: Path) -> list[Path]:
    """Where a checkout's modules are, without installing it."""
    return [folder for folder in (tree / "src", tree) if folder.is_dir()]


def _top_level_names(roots: Iterable[Path]) -> set[str]:
    names = set()
    for root in roots:
        for path in root.iterdir():
            # At the top of a checkout, only __init__.py tells a package from a folder of scripts.
            pattern = "**/*.py" if root.name in ("src", "site") else "__init__.py"
            if path.suffix in (".py", ".so") or (path.is_dir() and any(path.glob(pattern))):
                names.add(path.name.partition(".")[0])
    return {name for name in names if name.isidentifier()} - {"__main__", *sys.stdlib_module_names}


class Project:
    def __init__(self, conf: Config, folder: Path, config: Path | None = None) -> None:
        self.conf, self.config = conf, config
        self.folder = folder.resolve()
        self.suites, self.results, self.html, self.envs = (
            (self.folder / path).resolve()
            for path in (conf.benchmark_dir, conf.results_dir, conf.html_dir, conf.env_dir)
        )
        self.records = self.results / "records"
        self.stacks = self.envs / "stacks"
        local = (self.folder / conf.repo).resolve()
        self.repo = local if local.is_dir() else self.folder
        self.tree = self.repo / conf.repo_subdir

    @staticmethod
    def nearest_config(start: Path) -> Path | None:
        paths = (folder / name for folder in (start, *start.parents) for name in CONFIG_NAMES)
        return next(filter(Path.is_file, paths), None)

    @classmethod
    def find_config(cls, start: Path) -> Path:
        if config := cls.nearest_config(start):
            return config
        raise UsageError("there is no asv.conf.json here or above; `sparse-compile init` writes one")

    @classmethod
    def load(cls, config: Path) -> "Project":
        try:
            return cls(Config.load(str(config)), config.parent, config)
        except (UserError, ValueError, TypeError, OSError) as error:
            raise UsageError(f"cannot read {config.name}: {error}") from None

    def record_files(self, pattern: str = "*.jsonl") -> list[Path]:
        """The user's own, and the reference records."""
        return sorted({*self.records.rglob(pattern), *self.reference_files(pattern)})

    def reference_files(self, pattern: str = "*.jsonl") -> list[Path]:
        """Those that are committed under results/."""
        found = (self.folder / "results").rglob(pattern)
        return sorted(path for path in found if not path.is_relative_to(self.records))

    def layout(self, roots: list[Path] | None = None) -> Layout:
        """For measuring the code in `roots`; by default, the working tree."""
        if not (self.suites / "__init__.py").is_file():
            raise UsageError(
                f"the benchmark folder {self.conf.benchmark_dir} is missing, or has no __init__.py"
            )
        today = import_roots(self.tree)
        names = _top_level_names({*today, *(roots or today)}) - {self.suites.name}
        return Layout([str(root) for root in roots or today], sorted(names), str(self.suites))

    def git(self, *arguments: str) -> bytes | None:
        """The command's output, or None if it fails or there is no repository."""
        if not (self.repo / ".git").exists() or not shutil.which("git"):
            return None
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=self.repo, capture_output=True)
        return None if done.returncode else done.stdout

    def working_source(self) -> Source:
        """Changes are edits to any tracked file, and new files among the project's modules and the suites."""
        layout = self.layout()
        code = [self.suites]
        code += [
            Path(root, name + suffix)
            for root in layout.roots
            for name in layout.names
            for suffix in ("", ".py")
        ]
        head = self.git("log", "-1", "--format=%H %at")
        if head is None:
            files = [file for path in code for file in (path, *path.rglob("*"))]
            return Source(None, None, self._digest(files) or "none")

        edited = self._listed("diff", "HEAD", "--name-only", "--no-renames", "-z")
        untracked = self._listed("ls-files", "--others", "--exclude-standard", "-z")
        new = [path for path in untracked if any(map(path.is_relative_to, code))]
        commit, date = head.decode().split()
        return Source(commit, int(date), self._digest([*edited, *new]))

    def _listed(self, *arguments: str) -> list[Path]:
        if (listing := self.git(*arguments)) is None:
            raise UsageError(f"git {arguments[0]} failed, so it is unknown which code this tree holds")
        return [self.repo / os.fsdecode(name) for name in listing.split(b"\0") if name]

    def _digest(self, paths: Iterable[Path]) -> str | None:
        outputs = (self.results, self.html, self.envs)
        kept = sorted(
            p for p in paths if "__pycache__" not in p.parts and not any(map(p.is_relative_to, outputs))
        )
        digest = hashlib.sha256()
        for path in kept:
            digest.update(os.fsencode(os.path.relpath(path, self.repo)))
            digest.update(path.read_bytes() if path.is_file() else b"\0")
        return digest.hexdigest()[:16] if kept else None
