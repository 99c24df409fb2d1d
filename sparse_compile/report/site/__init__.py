"""The static site. Figures and verdicts are worked out here; the scripts choose among them, and draw."""

from pathlib import Path

from sparse_compile.harness import ceilings
from sparse_compile.harness.archive import Archive
from sparse_compile.harness.project import Project
from sparse_compile.harness.store import Warn
from sparse_compile.report.policy import Thresholds
from sparse_compile.report.site import catalog, comparisons, current, overview, support, timelines
from sparse_compile.report.site.commits import Commits
from sparse_compile.report.site.output import Output
from sparse_compile.report.site.snapshots import digest_all


def write(project: Project, folder: Path, thresholds: Thresholds, revisions: str | None, warn: Warn) -> None:
    """`revisions` is a range of commits, outside which no record counts."""
    warnings: dict[str, None] = {}

    def note(warning: str) -> None:
        """The page may be published, so there a path starts at the project."""
        warn(warning)
        warnings[warning.replace(f"{project.results}/", "").replace(f"{project.folder}/", "")] = None

    budget = comparisons.budget_of(project)
    archive = Archive.read(project.record_files(), note)
    commits = Commits(project, archive.snapshots, revisions, note)
    with Output(folder) as output:
        chosen = sorted(filter(commits.admits, archive.snapshots), key=commits.age)
        digests = digest_all(chosen, output, note)
        cases = catalog.current_cases(archive)
        lines = timelines.write_all(digests, commits, cases, thresholds, output)
        pairs = comparisons.choose(digests, lines, commits, budget)
        judged = comparisons.write_all(pairs, commits, thresholds, output)
        states = current.states(digests, cases)

        output.data("overview", overview.data(lines, judged, states))
        output.data("support", support.data(states, thresholds))
        output.data("current", current.data(states))
        roofs = ceilings.latest(project, note)
        output.data("catalog", catalog.data(project, digests, commits, cases, lines, roofs))
        output.pages(project=project.conf.project, is_empty=not digests, warnings=list(warnings))
