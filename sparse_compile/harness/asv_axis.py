"""Shows asv the versions of a package as if they were commits: a scratch repository with a tag for each."""

import shutil
from collections import Counter
from dataclasses import replace

from asv.config import Config
from packaging.version import Version

from sparse_compile.harness import asv_files, axes
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.git import commit_in_scratch, date_of, git
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Source
from sparse_compile.harness.store import Warn, read_records


def point_at(package: str, project: Project, conf: Config, warn: Warn) -> None:
    """Rebuilds the scratch repository and its results, and turns `conf` to them."""
    everything = axes.along_versions(read_records(project.record_files(), warn), package)
    series = [one for one in everything if len(one.points) > 1]
    if not series:
        raise UsageError(
            f"no code was measured on two versions of {package}; "
            f"try `sparse-compile run --stack {package}==VERSION` for each"
        )
    folder = project.envs / "axes" / package
    repo, results = folder / "repo", folder / "results"
    for stale in repo, results:
        shutil.rmtree(stale, ignore_errors=True)
    repo.mkdir(parents=True)
    git(repo, "init", "--quiet", "--template=", "--initial-branch=main")

    versions = sorted({version for one in series for version in one.points}, key=Version)
    builds = Counter(Version(version).public for version in versions)
    sources = {}
    for version in versions:
        commit, public = commit_in_scratch(repo, f"{package} {version}"), Version(version).public
        git(repo, "tag", "--no-sign", public if builds[public] == 1 else version)
        sources[version] = Source(commit, date_of(repo, commit))

    relabelled = [
        replace(record, source=sources[version], stack=one.stack)
        for one in series
        for version, records in one.points.items()
        for record in records
    ]
    asv_files.write(relabelled, results, warn)
    conf.repo, conf.repo_subdir, conf.branches, conf.show_commit_url = str(repo), "", ["main"], "#"
    conf.project = f"{conf.project}, by {package} version"
    conf.results_dir, conf.html_dir = str(results), str(folder / "html")
