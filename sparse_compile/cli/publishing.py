"""Writes the site at the end of a command that has added records."""

import os
import subprocess
import sys

from sparse_compile.cli.common import say
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Source


def publish(project: Project) -> None:
    """The records are on disk by now, so a failure here is only reported."""
    if project.config is None:  # asv's own pages need a repository
        from sparse_compile.report import policy, site  # a second's imports, which others need not wait for

        try:
            site.write(project, project.html, policy.Thresholds(), None, say)
        except (UsageError, OSError) as error:
            return say(f"The records are safe, but the site was not written: {error}")
    else:
        command = [sys.executable, "-m", "asv", "publish", "--no-pull", "--config", str(project.config)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            cause = (done.stdout.strip() or f"exit status {done.returncode}").splitlines()[-1]
            return say(f"The records are safe, but `asv publish` failed: {cause}")
    say(f"Site: {os.path.relpath(project.html / 'index.html')}")


def publish_run(project: Project, source: Source) -> None:
    if source.commit is None:
        return say(
            "This tree has no git history, so asv cannot file the results, compare them or make a site."
        )
    if source.changes:
        say(f"These records are marked as of uncommitted changes, and not filed under {source.commit[:8]}.")
    publish(project)
