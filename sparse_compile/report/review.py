"""A comparison for its readers: as text, as Markdown for a pull request, as CSV and as JSON."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from sparse_compile.harness import metrics
from sparse_compile.harness.cases import Size
from sparse_compile.harness.records import Record, State, decisive
from sparse_compile.report import causes, export
from sparse_compile.report.export import Fields, markdown_table, markdown_text
from sparse_compile.report.policy import Acceptance
from sparse_compile.report.rows import provenance
from sparse_compile.report.verdicts import KERNELS, STATE, Finding, Judgement, Verdict

FORMAT = 1
COMMENT_BYTES = 60_000  # GitHub takes 65,536 characters; the rest is for whoever posts it

_METRICS = (metrics.TIME.name, metrics.PEAK_MEMORY.name, metrics.COMPILE_TIME.name)
_REGEX_ESCAPES = {ord(sign): f"\\{sign}" for sign in "[]\\.^$*+?{}()|"}  # re.escape would escape spaces too
_STYLES = {Verdict.REGRESSED: "red", Verdict.IMPROVED: "green", Verdict.INCONCLUSIVE: "yellow"}


@dataclass(frozen=True)
class Review:
    old: str  # the sides' labels
    new: str
    judgements: Sequence[Judgement]  # worst first, and never none
    reproduce: Callable[[Judgement], str]
    notes: Sequence[str] = ()

    @property
    def sides(self) -> list[str]:
        first = self.judgements[0]
        return [
            f"old, {self.old}: {provenance(first.old[-1])}",
            f"new, {self.new}: {provenance(first.new[-1])}",
        ]


def summary(judgements: Sequence[Judgement]) -> str:
    counts = Counter(judgement.verdict for judgement in judgements)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])


def notes(judgements: Sequence[Judgement], acceptances: Sequence[Acceptance]) -> Iterator[str]:
    names = [f"{j.case} {finding.aspect}" for j in judgements for finding in j.regressions]
    for acceptance in acceptances:
        if not any(map(acceptance.covers, names)):
            yield f"The acceptance of {acceptance.pattern} matches no regression."
    if not all(judgement.in_turns for judgement in judgements):
        yield "Some cases were not timed in turns, so the machine's drift may be in their figures."


def selecting(record: Record) -> list[str]:
    """The options that choose the record's case, and no other."""
    name = str(record.case).translate(_REGEX_ESCAPES)
    return ["-b", f"^{name}$", "--size", record.size or Size.FULL, "--device", record.machine.device]


def _said(finding: Finding) -> str:
    text = finding.text if finding.aspect == KERNELS else f"{finding.aspect}: {finding.text}"
    return f"{text}; accepted: {finding.reason}" if finding.reason else text


def _news(judgement: Judgement) -> list[str]:
    """What there is to say of a case that has no regression."""
    changed = [f for f in judgement.findings if f.verdict is not Verdict.UNCHANGED]
    shown = changed or list(filter(None, [judgement.finding(metrics.TIME.name)]))
    told = [_said(f) + f" [{f.verdict}]" * (f.verdict is not judgement.verdict) for f in shown]
    return told + causes.remarks(judgement)


def _details(judgement: Judgement) -> list[str]:
    return [*map(_said, judgement.regressions), *causes.causes(judgement)]


def told(judgement: Judgement) -> list[str]:
    """A case's regressions and their causes, or else its figures."""
    return _details(judgement) if judgement.regressions else _news(judgement)


def rounds(judgement: Judgement) -> str:
    if judgement.in_turns:
        return f"{len(judgement.new)} rounds in turns"
    return f"{len(judgement.old)} and {len(judgement.new)} rounds, measured apart"


def _is_quiet(judgement: Judgement) -> bool:
    """Unsupported on both sides."""
    return all(decisive(side).state is State.UNSUPPORTED for side in (judgement.old, judgement.new))


def print_text(console: Console, review: Review) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    for line in review.sides:
        say(line)
    previous = None
    for judgement in review.judgements:
        verdict = judgement.verdict
        if judgement.regressions:
            say(f"\n{verdict.upper()}  {judgement.case}  ({rounds(judgement)})", _STYLES.get(verdict, "bold"))
            for line in _details(judgement):
                say(f"    {line}")
            say(f"    reproduce: {review.reproduce(judgement)}")
        elif not _is_quiet(judgement):
            if verdict is not previous:
                say(f"\n{verdict.capitalize()}", _STYLES.get(verdict, "bold"))
            say(f"    {judgement.case}  {'; '.join(_news(judgement))}")
            previous = verdict
    say("")
    for line in (*review.notes, summary(review.judgements)):
        say(line)


def _fenced(command: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    return f"{fence}sh\n{command}\n{fence}\n"


def _markdown_parts(review: Review) -> Iterator[str]:
    """A part for each case that is listed. The text may end after any of them."""
    for judgement in review.judgements:
        if judgement.regressions:
            bullets = "".join(f"- {markdown_text(line)}\n" for line in _details(judgement))
            title = f"{judgement.verdict.capitalize()}: {markdown_text(judgement.case)}"
            command = _fenced(review.reproduce(judgement))
            yield f"\n#### {title}\n\n{bullets}- {rounds(judgement)}\n\n{command}"
    rest = [j for j in review.judgements if not j.regressions and not _is_quiet(j)]
    table: list[Fields] = [
        {"verdict": j.verdict.value, "case": str(j.case), "figures": "; ".join(_news(j))}
        for j in rest
        if j.verdict is not Verdict.UNCHANGED or causes.remarks(j)
    ]
    if table:
        header, rule, first, *rows = markdown_table(table).splitlines(keepends=True)
        yield f"\n{header}{rule}{first}"
        yield from rows


def markdown(review: Review) -> str:
    text = f"### Performance: {summary(review.judgements)}\n\n"
    text += "".join(f"- {markdown_text(line[:1000])}\n" for line in (*review.sides, *review.notes[:10]))
    parts = list(_markdown_parts(review))
    for done, part in enumerate(parts):
        if len(text.encode()) + len(part.encode()) > COMMENT_BYTES:
            return f"{text}\n{len(parts) - done} more cases did not fit; `--format json` has them all.\n"
        text += part
    return text


def _fields(judgement: Judgement, review: Review) -> Fields:
    old, new = decisive(judgement.old), decisive(judgement.new)
    figures: Fields = {
        "verdict": judgement.verdict.value,
        "old_state": old.state.value,
        "new_state": new.state.value,
        "reason": new.reason or old.reason,
        "old_rounds": len(judgement.old),
        "new_rounds": len(judgement.new),
        "in_turns": judgement.in_turns,
    }
    for aspect in STATE, KERNELS, *_METRICS:
        finding = judgement.finding(aspect)
        figures[f"{aspect}_verdict"] = finding.verdict.value if finding else None
        if aspect in _METRICS:
            low, high = (finding and finding.interval) or (None, None)
            figures |= {f"{aspect}_{part}": getattr(finding, part, None) for part in ("old", "new", "ratio")}
            figures |= {f"{aspect}_low": low, f"{aspect}_high": high}
    figures |= {
        "output_changed": causes.output_change(judgement) is not None,
        "accepted": "; ".join(dict.fromkeys(f.reason for f in judgement.findings if f.reason)),
        "causes": "\n".join(_details(judgement) if judgement.regressions else causes.remarks(judgement)),
        "reproduce": review.reproduce(judgement),
    }
    return export.identity(judgement.case, figures) | figures


def render(review: Review, form: str) -> str:
    if form == "markdown":
        return markdown(review)
    table = [_fields(judgement, review) for judgement in review.judgements]
    if form == "csv":
        return export.csv_table(table)
    old, new = review.sides
    whole = {
        "format": FORMAT,
        "old": old,
        "new": new,
        "summary": summary(review.judgements),
        "notes": list(review.notes),
    }
    return json.dumps(whole | {"cases": table}, indent=2) + "\n"
