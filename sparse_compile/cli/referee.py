"""Measures two sides round after round, until each case is decided or out of rounds."""

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sparse_compile.cli import common
from sparse_compile.cli.progress import Display
from sparse_compile.harness.arena import Corner
from sparse_compile.harness.cases import Entry
from sparse_compile.harness.duel import Duel
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Record
from sparse_compile.harness.scrub import without_credentials
from sparse_compile.harness.sides import Side
from sparse_compile.report import review, verdicts
from sparse_compile.report.policy import Acceptance, Thresholds
from sparse_compile.report.verdicts import Judgement

LEAST_ROUNDS = 2
MOST_ROUNDS = 12


@dataclass(frozen=True)
class Referee:
    project: Project
    thresholds: Thresholds
    least_rounds: int = LEAST_ROUNDS
    most_rounds: int = MOST_ROUNDS
    reuse_caches: bool = False
    acceptances: Sequence[Acceptance] = ()

    @classmethod
    def of(cls, args: argparse.Namespace, project: Project) -> "Referee":
        thresholds = common.thresholds_of(args, project)
        most = args.max_rounds or max(MOST_ROUNDS, args.rounds or 0)
        return cls(project, thresholds, min(args.rounds or LEAST_ROUNDS, most), most, args.reuse_caches)

    def compare(
        self,
        old: Corner,
        new: Corner,
        entries: Sequence[Entry],
        is_enough: Callable[[list[Judgement]], bool] = lambda _: False,
    ) -> list[Judgement]:
        """`is_enough` ends it before every case is decided."""
        new.session.check_compiler(entries)
        duel, device = Duel(self.project, old, new, self.reuse_caches), new.session.host.device
        olds: list[Record] = []
        news: list[Record] = []
        number = 0
        while True:
            number += 1
            runnable = sum(entry.obstacle(device) is None for entry in entries)
            common.say(f"{old.side.label} against {new.side.label}, round {number}: {runnable} cases")
            display = Display(common.stderr, entries, device, news, sides=2)
            with display.bar:
                for before, after in duel.round(entries, display.start):
                    olds.append(before)
                    news.append(after)
                    display.advance(after)
            judgements = verdicts.judge(olds, news, self.thresholds, self.acceptances)
            open_ = {j.case for j in judgements if verdicts.is_open(j, self.least_rounds, self.most_rounds)}
            entries = [entry for entry in entries if entry.case in open_]
            if not entries or (number >= self.least_rounds and is_enough(judgements)):
                return judgements


def reproducer(args: argparse.Namespace, old: Side, new: Side) -> Callable[[Judgement], str]:
    """The command that compares one case again."""
    options = []
    for flag, values in (
        ("--index", args.index),
        ("--find-links", args.find_links),
        ("--threshold", args.threshold),
    ):
        options += [word for value in values for word in (flag, without_credentials(value))]
    options += ["--no-index"] * args.no_index + ["--pre"] * args.pre
    options += ["--config", str(args.config)] if args.config else []

    def command(judgement: Judgement) -> str:
        case = review.selecting(judgement.new[-1])
        return shlex.join(["sparse-compile", "compare", old.exact, new.exact, *case, *options])

    return command


def show(outcome: review.Review, form: str) -> None:
    if form == "text":
        review.print_text(common.stdout(), outcome)
    else:
        sys.stdout.write(review.render(outcome, form))
    sys.stdout.flush()
