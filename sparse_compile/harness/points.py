"""The sides between two ends, for a bisection: commits, released versions, or a dependency's commits."""

import ast
import contextlib
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.git import commit_of, git, subject
from sparse_compile.harness.pins import Index, Pin
from sparse_compile.harness.project import Project
from sparse_compile.harness.scrub import without_credentials
from sparse_compile.harness.sides import Side


@dataclass(frozen=True)
class Point:
    side: Side
    repo: Path | None = None
    commit: str | None = None

    def __str__(self) -> str:
        return (
            f"{self.commit} {subject(self.repo, self.commit)}"
            if self.repo and self.commit
            else self.side.label
        )


def _commits(repo: Path, good: str, bad: str) -> list[str]:
    """Along first parents. If `good` lies on a branch beside them, the commit where they fork comes next."""
    between = git(repo, "rev-list", "--first-parent", "--reverse", "--parents", f"{good}..{bad}").splitlines()
    if not between:
        raise UsageError(f"{bad[:8]} has no commit that {good[:8]} lacks; give the good end first")
    return list(dict.fromkeys([good, *between[0].split()[1:2], *(line.split()[0] for line in between)]))


def _released(package: str, index: Index) -> list[Version]:
    command = [sys.executable, "-m", "pip", "index", "versions", package]
    command += [f"--extra-index-url={url}" for url in index.urls]
    command += [f"--find-links={place}" for place in index.find_links]
    command += ["--no-index"] * index.no_index + ["--pre"] * index.prerelease
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if not (listed := re.search(r"^Available versions: (.+)", done.stdout, re.MULTILINE)):
        cause = (done.stderr.strip() or "no message").splitlines()[-1]
        raise UsageError(without_credentials(f"cannot list the versions of {package}: {cause}"))
    return sorted(map(Version, listed[1].split(", ")))


def _with(side: Side, pin: Pin, label: str) -> Side:
    return replace(side, label=label, pins=(*(other for other in side.pins if other.name != pin.name), pin))


def _along_versions(good: Side, old: Pin, new: Pin) -> list[Point]:
    first, last = Version(str(old.version)), Version(str(new.version))
    if first == last:
        raise UsageError(f"both ends are {old.name} {first}")
    low, high = sorted(Version(end.public) for end in (first, last))
    index = good.layers[-1].index
    index = replace(index, prerelease=index.prerelease or first.is_prerelease or last.is_prerelease)
    inner = sorted({Version(v.public) for v in _released(old.name, index)}, reverse=last < first)
    local = f"+{first.local}" if first.local and first.local == last.local else ""
    versions = [str(first), *(f"{version}{local}" for version in inner if low < version < high), str(last)]
    pins = [Pin(old.name, f"{old.name}=={version}", SpecifierSet(f"=={version}")) for version in versions]
    return [Point(_with(good, pin, pin.requirement)) for pin in pins]


def package_of(checkout: Path) -> str:
    """The name that a checkout's pyproject.toml or setup.py gives in so many words."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        return tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]["name"]
    with contextlib.suppress(OSError, SyntaxError):
        for call in ast.walk(ast.parse((checkout / "setup.py").read_bytes())):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("setup"):
                for keyword in call.keywords:
                    if keyword.arg == "name" and isinstance(keyword.value, ast.Constant):
                        return str(keyword.value.value)
    raise UsageError(f"cannot tell which package {checkout} builds; name it with --package")


def of_checkout(common: Side, package: str, checkout: Path, good: str, bad: str) -> list[Point]:
    commits = _commits(checkout, commit_of(checkout, good), commit_of(checkout, bad))
    pins = [Pin.at(package, checkout, commit) for commit in commits]
    return [
        Point(_with(common, pin, f"{package}@{str(pin.commit)[:8]}"), checkout, pin.commit) for pin in pins
    ]


def between(good: Side, bad: Side, project: Project) -> list[Point]:
    """Both ends included. They may differ in one thing only."""
    olds, news = (
        [pin for pin in one.pins if pin not in other.pins] for one, other in ((good, bad), (bad, good))
    )
    if good.base == bad.base and not olds and not news and good.commit and bad.commit:
        commits = _commits(project.repo, good.commit, bad.commit)
        return [Point(replace(good, label=c[:8], code=c), project.repo, c) for c in commits]
    if (good.base, good.commit) == (bad.base, bad.commit) and len(olds) == len(news) == 1:
        (old,), (new,) = olds, news
        if old.name == new.name and old.version and new.version:
            return _along_versions(good, old, new)
        if (
            old.name == new.name
            and old.checkout
            and old.checkout == new.checkout
            and old.commit
            and new.commit
        ):
            return of_checkout(good, old.name, old.checkout, old.commit, new.commit)
    raise UsageError(
        "the two ends must be two revisions, or two exact versions of one package, and otherwise the same"
    )
