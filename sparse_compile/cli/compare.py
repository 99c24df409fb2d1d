"""`sparse-compile compare`."""

import argparse
import contextlib
from dataclasses import replace

from sparse_compile.cli import common
from sparse_compile.cli.referee import Referee, reproducer, show
from sparse_compile.harness import git, sides
from sparse_compile.harness.arena import Arena
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.sides import Side
from sparse_compile.report import policy, review, stored, verdicts
from sparse_compile.report.policy import Acceptance
from sparse_compile.report.review import Review
from sparse_compile.report.verdicts import Verdict


def _acceptances(args: argparse.Namespace, project: Project, old: Side, new: Side) -> list[Acceptance]:
    last = new.commit or git.find_commit(project.repo, "HEAD")
    written = policy.written_acceptances(project.repo, old.commit, last) if old.commit and last else []
    return [*map(Acceptance.parse, args.accept), *written]


def _measured(args: argparse.Namespace, referee: Referee, old: Side, new: Side) -> Review:
    if args.machine:
        raise UsageError("--machine chooses among stored records, and needs --stored")
    with contextlib.closing(Arena(referee.project, args.device, common.say)) as arena:
        before, after = arena.corner(old), arena.corner(new)
        judgements = referee.compare(before, after, common.entries_of(args, referee.project, after, before))
    notes = ["Both sides are the same code on the same versions."] * (
        (before.source, before.session.host.stack) == (after.source, after.session.host.stack)
    )
    return Review(old.label, new.label, judgements, reproducer(args, old, new), notes)


def _stored(args: argparse.Namespace, referee: Referee, old: Side, new: Side) -> Review:
    if args.size or args.rounds or args.max_rounds or args.reuse_caches:
        raise UsageError(
            "--stored measures nothing, so it takes no --size, --rounds, --max-rounds or --reuse-caches"
        )
    if len(args.machine) > 2:
        raise UsageError("give --machine once, or once for each side")
    project = referee.project
    records = [r for r in common.records_of(args, project) if args.device in (None, r.machine.device)]
    olds, news = stored.find(records, old, new, project.working_source(), args.machine)
    judgements = verdicts.judge(olds, news, referee.thresholds, referee.acceptances)
    notes = stored.notes(olds, news)
    old, new = (
        side.over(Side("", group[0].source.commit if group[0].source.is_clean_commit else None))
        for side, group in ((old, olds), (new, news))
    )
    return Review(old.label, new.label, judgements, reproducer(args, old, new), notes)


def main(args: argparse.Namespace) -> int:
    project = Project.load(common.config_of(args))
    stack = common.stack_of(args, project)
    old, new = (sides.parse(text, project).over(stack) for text in (args.old, args.new))
    referee = replace(Referee.of(args, project), acceptances=_acceptances(args, project, old, new))

    outcome = (_stored if args.stored else _measured)(args, referee, old, new)
    show(
        replace(outcome, notes=[*outcome.notes, *review.notes(outcome.judgements, referee.acceptances)]),
        args.format,
    )
    if any(judgement.verdict is Verdict.REGRESSED for judgement in outcome.judgements):
        return 1
    if not any(judgement.is_measured or judgement.regressions for judgement in outcome.judgements):
        first = outcome.judgements[0]
        raise UsageError(
            f"nothing was compared: no case is ok on both sides; {first.case} is {first.findings[0].text}"
        )
    return 0
