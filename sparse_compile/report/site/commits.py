"""What git knows of the measured commits. Records of commits that it does not know still count."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from sparse_compile.harness.archive import Snapshot
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.git import find_commit, git
from sparse_compile.harness.project import Project
from sparse_compile.harness.store import Warn


@dataclass(frozen=True)
class Commit:
    subject: str
    tags: list[str]


class Commits:
    def __init__(
        self, project: Project, snapshots: Sequence[Snapshot], revisions: str | None, warn: Warn
    ) -> None:
        self.repo = project.repo
        self._range = set(self._listed(revisions)) if revisions else None
        self.branches: dict[str, list[str]] = {}  # each one's commits, oldest first
        for branch in (name or "HEAD" for name in project.conf.branches):
            if tip := find_commit(self.repo, branch):
                self.branches[branch] = self._listed(tip)[::-1]
            elif snapshots:
                warn(f"git knows no {branch} here, so there is no history along its commits")
        self._places = {c: n for order in reversed(self.branches.values()) for n, c in enumerate(order)}
        self.known = self._described({str(snapshot.source.commit) for snapshot in snapshots})

    def _listed(self, revisions: str) -> list[str]:
        return git(
            self.repo, "rev-list", "--first-parent", "--end-of-options", *revisions.split(), "--"
        ).split()

    def _described(self, measured: set[str]) -> dict[str, Commit]:
        listing = ""
        with contextlib.suppress(UsageError, FileNotFoundError):  # no repository, no commit, or no git
            listing = git(self.repo, "log", "--all", "--no-show-signature", "-z", "--format=%H%n%D%n%s")
        known = {}
        for entry in filter(None, listing.encode(errors="replace").decode().split("\0")):
            commit, names, subject = entry.split("\n", 2)
            if commit in measured:
                tags = [name.removeprefix("tag: ") for name in names.split(", ") if name.startswith("tag: ")]
                known[commit] = Commit(subject, tags)
        return known

    def admits(self, snapshot: Snapshot) -> bool:
        return self._range is None or snapshot.source.commit in self._range

    def on_branch(self, snapshot: Snapshot) -> bool:
        return snapshot.source.commit in self._places

    def age(self, snapshot: Snapshot) -> tuple[int, int, float]:
        """Oldest first. What is on no branch, such as a pull request, never passes for a branch's latest."""
        place = self._places.get(str(snapshot.source.commit), -1)
        return place, snapshot.source.committed or 0, snapshot.finished.timestamp()
