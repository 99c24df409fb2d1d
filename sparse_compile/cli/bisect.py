"""`sparse-compile bisect`."""

import argparse
import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from packaging.utils import canonicalize_name

from sparse_compile.cli import common
from sparse_compile.cli.referee import Referee, reproducer, show
from sparse_compile.harness import points, sides
from sparse_compile.harness.arena import Arena, Corner
from sparse_compile.harness.cases import Case, Entry
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.git import find_commit
from sparse_compile.harness.points import Point
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import decisive
from sparse_compile.report.policy import Thresholds
from sparse_compile.report.review import Review, summary
from sparse_compile.report.verdicts import KERNELS, STATE, Judgement, Verdict


def search(count: int, is_bad: Callable[[int], bool | None]) -> tuple[int, int]:
    """The last good and the first bad of `count` points. Any between the two could not be told (None)."""
    good, bad, skipped = 0, count - 1, set[int]()
    while set(range(good + 1, bad)) - skipped:
        # Points that do not build come in runs, so halve the longest stretch that is known to hold none.
        fences = sorted({good, bad, *(index for index in skipped if good < index < bad)})
        left, right = max(itertools.pairwise(fences), key=lambda gap: gap[1] - gap[0])
        verdict = is_bad(index := (left + right) // 2)
        if verdict is None:
            skipped.add(index)
        else:
            good, bad = (good, index) if verdict else (index, bad)
    return good, bad


def _points(args: argparse.Namespace, project: Project) -> list[Point]:
    stack = common.stack_of(args, project)
    if args.repo is None:
        if args.package:
            raise UsageError("--package names what --repo builds, and needs it")
        good, bad = (sides.parse(text, project).over(stack) for text in (args.good, args.bad))
        return points.between(good, bad, project)
    checkout = args.repo.resolve()
    if not find_commit(checkout, "HEAD"):
        raise UsageError(f"--repo {args.repo} is not a git checkout")
    package = canonicalize_name(args.package or points.package_of(checkout))
    return points.of_checkout(stack, package, checkout, args.good, args.bad)


def _halfway(thresholds: Thresholds, aspect: str, ratio: float | None) -> Thresholds:
    """A point is bad if it has half of the regression or more: a smaller change is another story."""
    for name in ["time", "gpu_time"] if aspect == "time" else [aspect] if ratio else []:
        half = math.sqrt(ratio or 1) - 1
        thresholds = thresholds.changed(name, relative=max(half, getattr(thresholds, name).relative))
    return thresholds


def _regressions(judgements: list[Judgement]) -> list[tuple[Case, str]]:
    return [(j.case, finding.aspect) for j in judgements for finding in j.regressions]


def _decided(*sought: tuple[Case, str]) -> Callable[[list[Judgement]], bool]:
    """Noise in anything else is not worth another round."""
    return lambda judgements: (
        not any(
            finding.verdict is Verdict.INCONCLUSIVE and (judgement.case, finding.aspect) in sought
            for judgement in judgements
            for finding in judgement.findings
        )
    )


class _Hunt:
    """For the worst regression between the ends."""

    def __init__(self, arena: Arena, referee: Referee, good: Corner, ends: Judgement, entry: Entry) -> None:
        self._arena, self._good, self._entry = arena, good, entry
        self._finding, self._bad_state = ends.regressions[0], decisive(ends.new).state
        self.aspect = self._finding.aspect
        self._referee = replace(
            referee, thresholds=_halfway(referee.thresholds, self.aspect, self._finding.ratio)
        )

    def is_bad(self, point: Point) -> bool | None:
        try:
            corner, decided = self._arena.corner(point.side), _decided((self._entry.case, self.aspect))
            (judgement,) = self._referee.compare(self._good, corner, [self._entry], decided)
            verdict, why = self._read(judgement)
        except UsageError as error:
            verdict, why = None, str(error)
        finally:
            self._arena.close(self._good)
        common.say(f"{point.side.label} is {({True: 'bad', False: 'good', None: 'skipped'})[verdict]}: {why}")
        return verdict

    def _read(self, judgement: Judgement) -> tuple[bool | None, str]:
        finding, state = judgement.finding(self.aspect), judgement.finding(STATE)
        assert state is not None
        if finding is None:
            return (False if self.aspect == KERNELS and judgement.is_measured else None), state.text
        if finding.verdict is Verdict.REGRESSED:
            is_the_same_fault = self.aspect != STATE or decisive(judgement.new).state is self._bad_state
            return is_the_same_fault or None, finding.text
        return (False if finding.verdict in (Verdict.UNCHANGED, Verdict.IMPROVED) else None), finding.text


def main(args: argparse.Namespace) -> int:
    project = Project.load(common.config_of(args))
    referee, line = Referee.of(args, project), _points(args, project)
    with contextlib.closing(Arena(project, args.device, common.say)) as arena:
        good, bad = arena.corner(line[0].side), arena.corner(line[-1].side)
        entries = {entry.case: entry for entry in common.entries_of(args, project, bad, good)}
        judgements = referee.compare(
            good, bad, list(entries.values()), lambda so_far: bool(_regressions(so_far))
        )
        regressed = [judgement for judgement in judgements if judgement.regressions]
        if not regressed:
            raise UsageError(
                f"no case is worse at {line[-1].side.label} than at {line[0].side.label} "
                f"({summary(judgements)}), so there is nothing to bisect"
            )
        at_the_ends = _regressions(regressed)
        hunt = _Hunt(arena, referee, good, regressed[0], entries[regressed[0].case])
        sought = f"{regressed[0].case} {hunt.aspect}"
        common.say(
            f"Both ends are confirmed. Following {sought} through {len(line) - 2} points between them."
        )
        last, first = search(len(line), lambda index: hunt.is_bad(line[index]))

        old, new = line[last].side, line[first].side
        if len(line) > 2:
            suspects = [entries[judgement.case] for judgement in regressed]
            judgements = referee.compare(
                arena.corner(old), arena.corner(new), suspects, _decided(*at_the_ends)
            )

    explained = _regressions(judgements)
    others = [sought for sought in at_the_ends if sought not in explained]
    notes = [f"Not explained by this step: {case} {aspect}" for case, aspect in others]
    if at_the_ends[0] not in explained:
        notes.append(f"No one step holds the regression. Half of it is there by: {line[first]}")
    elif first - last > 1:
        notes += [f"Could not be told: {point}" for point in line[last + 1 : first]]
        notes.append(f"The first bad point is one of those, or: {line[first]}")
    else:
        notes.append(f"First bad: {line[first]}")
    show(Review(old.label, new.label, judgements, reproducer(args, old, new), notes), args.format)
    return 0
