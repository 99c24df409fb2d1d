"""Verdicts for the compare page. A static page cannot judge, so the likeliest pairs are judged here."""

import functools
import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparse_compile.harness import metrics
from sparse_compile.harness.archive import Snapshot
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.parallel import side_by_side
from sparse_compile.harness.project import Project
from sparse_compile.report import causes, policy, review, stored, verdicts
from sparse_compile.report.policy import Thresholds
from sparse_compile.report.site.commits import Commits
from sparse_compile.report.site.output import Output
from sparse_compile.report.site.snapshots import Digest, case_key, name_of, side_text
from sparse_compile.report.site.timelines import Timeline
from sparse_compile.report.verdicts import Judgement, Verdict

_BUDGET = 30_000  # records that are read for verdicts, over all pairs
_LEAST_COST = 50  # of a pair, in records
_TAGS = 5

Pair = tuple[Digest, Digest]
Verdicts = dict[tuple[str, str], Verdict]  # by case and aspect


def budget_of(project: Project) -> int:
    budget = getattr(project.conf, "site_compare_budget", _BUDGET)
    if type(budget) is not int or budget < 1:
        raise UsageError(f"`site_compare_budget` in asv.conf.json is {budget!r}; give a number of records")
    return budget


def _dueled(digests: Sequence[Digest]) -> Iterator[Pair]:
    sides: dict[str, dict[bool, Digest]] = defaultdict(dict)
    for digest in digests:
        for duel, is_old in digest.duels.items():
            sides[duel][is_old] = digest
    return ((one[True], one[False]) for _, one in sorted(sides.items(), reverse=True) if len(one) == 2)


def _steps(timeline: Timeline) -> Iterator[Pair]:
    """Around each change point, newest first."""
    for change in sorted(timeline.changes, key=lambda change: -timeline.order[change.after]):
        yield timeline.points[change.before], timeline.points[change.after]


def _in_turns(*sources: Iterator[Pair]) -> Iterator[Pair]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(_unique, sources))))


def _unique(pairs: Iterator[Pair]) -> Iterator[Pair]:
    seen = set()
    for pair in pairs:
        if pair not in seen:
            seen.add(pair)
            yield pair


def _candidates(digests: Sequence[Digest], timelines: Sequence[Timeline], commits: Commits) -> Iterator[Pair]:
    def is_tagged(digest: Digest) -> bool:
        commit = commits.known.get(str(digest.snapshot.source.commit))
        return bool(commit and commit.tags)

    rows = [list(timeline.points.values())[::-1] for timeline in timelines]  # newest first
    yield from ((row[1], row[0]) for row in rows if len(row) > 1)
    yield from _in_turns(
        *map(_steps, timelines),
        _dueled(digests),
        ((old, row[0]) for row in rows for old in list(filter(is_tagged, row))[:_TAGS]),
    )
    yield from _in_turns(
        *(zip(row[1:], row, strict=False) for row in rows),
        *(zip(row[1:], itertools.repeat(row[0])) for row in rows),
    )
    newest = digests[::-1]
    for number, old in enumerate(newest):
        for new in newest[:number]:
            yield from ((old, new), (new, old))


def choose(
    digests: Sequence[Digest], timelines: Sequence[Timeline], commits: Commits, budget: int
) -> list[Pair]:
    """Takes the digests oldest first."""
    chosen, spent = [], 0
    for old, new in _unique(_candidates(digests, timelines, commits)):
        is_alike = old is not new and old.snapshot.machine.name == new.snapshot.machine.name
        if is_alike and not old.readings.keys().isdisjoint(new.readings):
            chosen.append((old, new))
            if (spent := spent + max(old.snapshot.count + new.snapshot.count, _LEAST_COST)) >= budget:
                break
    return chosen


def _row(judgement: Judgement, sides: list[str]) -> dict[str, object]:
    figures = map(judgement.finding, (metrics.TIME.name, metrics.PEAK_MEMORY.name, metrics.COMPILE_TIME.name))
    states = [f.text for f in judgement.findings if f.old is None and f.verdict is not Verdict.UNCHANGED]
    command = ["sparse-compile", "compare", *sides, *review.selecting(judgement.new[-1])]
    return {
        "case": case_key(judgement.case),
        "suite": judgement.case.suite,
        "mode": judgement.case.mode,
        "verdict": judgement.verdict,
        "figures": [one and (one.old, one.new, one.ratio, one.verdict, one.interval) for one in figures],
        "told": review.told(judgement),
        "remarks": [*states, *causes.remarks(judgement)],
        "rounds": review.rounds(judgement),
        "reproduce": shlex.join(command) if judgement.regressions else None,
    }


def _write(output: Output, thresholds: Thresholds, job: tuple[Snapshot, Snapshot, Path | None]) -> Verdicts:
    """The path is that of a repository which knows both commits."""
    old, new, repo = job
    olds, news = (side.records(lambda _: None) for side in (old, new))  # they have been warned of
    notes, accepted = stored.notes(olds, news), []
    try:
        if repo and old.source.commit != new.source.commit:
            accepted = policy.written_acceptances(repo, str(old.source.commit), str(new.source.commit))
    except UsageError as error:
        notes.append(f"No acceptance counts: {error}")
    judgements = verdicts.judge(olds, news, thresholds, accepted)
    sides = [side_text(old), side_text(new)]
    content = {
        "notes": [*notes, *review.notes(judgements, accepted)],
        "cases": [_row(judgement, sides) for judgement in judgements],
    }
    output.data(f"compare-{name_of(old)}-{name_of(new)}", content)
    return {(case_key(one.case), f.aspect): f.verdict for one in judgements for f in one.findings}


def write_all(
    pairs: Sequence[Pair], commits: Commits, thresholds: Thresholds, output: Output
) -> dict[Pair, Verdicts]:
    jobs = []
    for old, new in pairs:
        is_known = all(side.snapshot.source.commit in commits.known for side in (old, new))
        jobs.append((old.snapshot, new.snapshot, commits.repo if is_known else None))
    output.data("compare", [(old.name, new.name) for old, new in pairs])
    size = sum(old.count + new.count for old, new, _ in jobs)
    judged = side_by_side(functools.partial(_write, output, thresholds), jobs, size)
    return dict(zip(pairs, judged, strict=True))
