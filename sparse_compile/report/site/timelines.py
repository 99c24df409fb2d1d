"""Each case's figures and change points, along commits and along each package's versions."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sparse_compile.harness import axes
from sparse_compile.harness.archive import Snapshot
from sparse_compile.harness.axes import Series
from sparse_compile.harness.cases import Case
from sparse_compile.harness.parallel import side_by_side
from sparse_compile.report import history
from sparse_compile.report.history import ChangePoint, Track
from sparse_compile.report.policy import Thresholds
from sparse_compile.report.site.commits import Commits
from sparse_compile.report.site.output import Output, short_name
from sparse_compile.report.site.snapshots import Digest, case_key, stack_fields

_CASES_A_FILE = 24


@dataclass
class Timeline:
    package: str | None  # whose versions it follows; None along commits
    branch: str | None
    series: Series[Snapshot]
    points: dict[str, Digest]  # by commit or version, oldest first
    files: dict[str, list[int]] = field(default_factory=dict)  # the cases in each, by their catalog number
    changes: list[ChangePoint] = field(default_factory=list)

    @functools.cached_property
    def name(self) -> str:
        return short_name(self.package, self.branch, self.series.machine.name, self.series.stack.name)

    @functools.cached_property
    def order(self) -> dict[str, int]:
        return {place: number for number, place in enumerate(self.points)}

    def described(self) -> dict[str, object]:
        return {
            "name": self.name,
            "package": self.package,
            "branch": self.branch,
            "machine": self.series.machine.name,
            "stack": stack_fields(self.series.stack),
            "points": [(place, digest.name) for place, digest in self.points.items()],
            "files": self.files,
        }


def _timelines(digests: Sequence[Digest], commits: Commits) -> Iterator[Timeline]:
    by_snapshot = {digest.snapshot: digest for digest in digests}

    def timeline(package: str | None, branch: str | None, series: Series[Snapshot]) -> Timeline:
        return Timeline(
            package, branch, series, {at: by_snapshot[one[-1]] for at, one in series.points.items()}
        )

    for branch, order in commits.branches.items():
        yield from (timeline(None, branch, series) for series in axes.along_commits(by_snapshot, order))
    for package in sorted({name for snapshot in by_snapshot for name in snapshot.stack.packages}):
        everything = axes.along_versions(by_snapshot, package)
        yield from (timeline(package, None, series) for series in everything if len(series.points) > 1)


def _write(
    output: Output, thresholds: Thresholds, job: tuple[str, dict[str, int], list[tuple[Case, Track]]]
) -> list[ChangePoint]:
    name, numbers, tracks = job
    content, found = {}, []
    for case, track in tracks:
        found += (changes := history.track_changes(case, track, thresholds))
        content[case_key(case)] = {
            "places": [numbers[place] for place in track],
            "readings": list(track.values()),
            "changes": [
                (one.aspect, numbers[one.before], numbers[one.after], one.worse, one.text) for one in changes
            ],
        }
    output.data(name, content)
    return found


def write_all(
    digests: Sequence[Digest],
    commits: Commits,
    cases: dict[str, Case],
    thresholds: Thresholds,
    output: Output,
) -> list[Timeline]:
    """The longest first."""
    timelines = sorted(_timelines(digests, commits), key=lambda timeline: -len(timeline.points))
    owners, jobs = [], []
    for timeline in timelines:
        tracks: dict[str, Track] = defaultdict(dict)
        for place, digest in timeline.points.items():
            for key, reading in digest.readings.items():
                tracks[key][place] = reading
        present = [(number, key) for number, key in enumerate(cases) if key in tracks]
        for start in range(0, len(present), _CASES_A_FILE):
            name, part = f"history-{timeline.name}-{start}", present[start : start + _CASES_A_FILE]
            timeline.files[name] = [number for number, _ in part]
            owners.append(timeline)
            jobs.append((name, timeline.order, [(cases[key], tracks[key]) for _, key in part]))

    size = sum(len(track) for *_, part in jobs for _, track in part)
    found = side_by_side(functools.partial(_write, output, thresholds), jobs, size)
    for timeline, changes in zip(owners, found, strict=True):
        timeline.changes += changes
    return [timeline for timeline in timelines if timeline.files]
