"""Runs git. A user's repository is only ever read."""

import os
import subprocess
from pathlib import Path

from sparse_compile.harness.errors import UsageError


def git(repo: Path, *arguments: str) -> str:
    done = subprocess.run(["git", "--no-optional-locks", "-C", repo, *arguments], capture_output=True)
    if done.returncode:
        raise UsageError(f"git failed in {repo}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")


def find_commit(repo: Path, revision: str) -> str | None:
    verify = "rev-parse", "--verify", "--quiet", "--end-of-options"
    try:
        # In two steps: git would take a suffix for part of `:/text` or of `main@{date`.
        found = git(repo, *verify, git(repo, *verify, revision) + "^{commit}")
    except UsageError:
        return None
    return found if found.isalnum() else None  # `^main` verifies too, and is a range


def commit_of(repo: Path, revision: str) -> str:
    if commit := find_commit(repo, revision):
        return commit
    raise UsageError(f"{revision!r} is not a revision of the git repository {repo}")


def commit_in_scratch(repo: Path, message: str) -> str:
    """Commits what is staged in a repository of our own, whatever the user's identity, keys and hooks."""
    settings = ["-c", "user.name=sparse-compile", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    git(repo, *settings, "commit", "--quiet", "--allow-empty", "--no-verify", "-m", message)
    return git(repo, "rev-parse", "HEAD")


def date_of(repo: Path, commit: str) -> int:
    return int(git(repo, "log", "-1", "--format=%at", commit))


def subject(repo: Path, commit: str) -> str:
    return git(repo, "log", "-1", "--format=%s", commit).encode(errors="replace").decode()


def trailers(repo: Path, old: str, new: str, key: str) -> list[str]:
    """The values of a trailer in the commits that `new` has and `old` lacks."""
    listed = git(repo, "log", f"--format=%(trailers:key={key},valueonly,unfold)", f"{old}..{new}")
    return [line for line in listed.encode(errors="replace").decode().splitlines() if line.strip()]
