"""Judges each case from the records of two sides. The same records always get the same verdicts."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from sparse_compile.harness import metrics
from sparse_compile.harness.cases import Case, Mode
from sparse_compile.harness.kinds import KINDS
from sparse_compile.harness.metrics import Metric
from sparse_compile.harness.records import Record, State, decisive
from sparse_compile.report import evidence, units
from sparse_compile.report.policy import Acceptance, Threshold, Thresholds

FALSE_ALARM_RISK = 0.01  # shared among all the timings of a comparison
ROUNDS_TO_ACCUSE = 3
_RISK = 0.05  # at either end of the interval that is shown, and that "unchanged" rests on
_HOST_PACED = 0.75  # of a step's time

STATE, KERNELS = "state", "kernels"


class Verdict(StrEnum):
    """Worst first."""

    REGRESSED = "regressed"
    ACCEPTED = "accepted"
    INCONCLUSIVE = "inconclusive"
    IMPROVED = "improved"
    UNCHANGED = "unchanged"
    NOT_COMPARED = "not compared"  # ok on neither side

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


@dataclass(frozen=True)
class Finding:
    aspect: str  # STATE, KERNELS or a metric's name
    verdict: Verdict
    text: str
    old: float | None = None
    new: float | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None  # of the ratio, at 90%
    suspect: bool = False  # it looks worse, whether or not that is proved
    reason: str = ""  # for accepting it


@dataclass(frozen=True)
class Judgement:
    case: Case
    old: list[Record]
    new: list[Record]
    in_turns: bool
    findings: tuple[Finding, ...]  # worst first

    @property
    def verdict(self) -> Verdict:
        return self.findings[0].verdict

    @property
    def regressions(self) -> list[Finding]:
        return [f for f in self.findings if f.verdict in (Verdict.REGRESSED, Verdict.ACCEPTED)]

    @property
    def is_measured(self) -> bool:
        return self.finding(metrics.TIME.name) is not None

    def finding(self, aspect: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.aspect == aspect), None)


def _severity(finding: Finding) -> tuple[int, float]:
    return finding.verdict.rank, -(math.inf if finding.ratio is None else finding.ratio)


def _ok(rounds: Iterable[Record]) -> list[Record]:
    return [record for record in rounds if record.state is State.OK]


def _state(old: list[Record], new: list[Record]) -> Finding:
    before, after = decisive(old), decisive(new)
    old_bad, new_bad = len(old) - len(_ok(old)), len(new) - len(_ok(new))

    def told(record: Record, bad: int, rounds: int) -> str:
        return f"{record.state} in {bad} of {rounds} rounds" if 0 < bad < rounds else record.state

    text = f"{told(before, old_bad, len(old))} → {told(after, new_bad, len(new))}"
    text += f": {after.reason or before.reason}" * bool(old_bad or new_bad)
    if not _ok(old):
        verdict = Verdict.IMPROVED if _ok(new) else Verdict.NOT_COMPARED
    elif not _ok(new) or (new_bad > 1 and not old_bad):
        verdict = Verdict.REGRESSED
    else:
        verdict = Verdict.INCONCLUSIVE if new_bad else Verdict.UNCHANGED
    return Finding(STATE, verdict, text, suspect=bool(new_bad and not old_bad))


def _lost_kernels(old: list[Record], new: list[Record]) -> Iterator[Finding]:
    olds, news = ([r.inspection.kernels for r in side if r.inspection] for side in (_ok(old), new))
    for kind in KINDS:
        had, has = ([kind.among(k.name for k in kernels) for kernels in side] for side in (olds, news))
        if had and has and all(had) and not any(has):
            ran = [kernel for kernel in olds[0] if kernel.name in had[0]]
            listed = ", ".join(f"{kernel.name} ({kernel.launches} a step)" for kernel in ran[:3])
            text = f"the {kind.name} products vanished; before, they ran as {listed}"
            yield Finding(KERNELS, Verdict.REGRESSED, text, suspect=True)
            return


def _figures(metric: Metric, old: float, new: float, ratio: float) -> str:
    show = units.size if metric is metrics.PEAK_MEMORY else units.seconds
    return f"{show(old)} → {show(new)}, {units.change(ratio)}"


def _memory(old: list[Record], new: list[Record], threshold: Threshold) -> Finding:
    """Bytes are counted, not sampled: one round is evidence, and all rounds have to agree."""
    metric = metrics.PEAK_MEMORY
    olds, news = ([max(value, 1) for value in metric.samples(side)] for side in (old, new))
    before, after = statistics.median(olds), statistics.median(news)
    low, high, least = math.log(min(news) / max(olds)), math.log(max(news) / min(olds)), threshold.at(before)
    if low > least or high < -least:
        verdict = Verdict.REGRESSED if low > 0 else Verdict.IMPROVED
    else:
        verdict = Verdict.UNCHANGED if abs(math.log(after / before)) <= least else Verdict.INCONCLUSIVE
    text, suspect = _figures(metric, before, after, after / before), math.log(after / before) > least
    return Finding(metric.name, verdict, text, before, after, after / before, None, suspect)


def _timed(
    metric: Metric, old: list[Record], new: list[Record], in_turns: bool, threshold: Threshold, risk: float
) -> Finding | None:
    olds, news = ([samples for r in side if (samples := metric.samples([r]))] for side in (old, new))
    if not olds or not news:
        return None
    estimate = (evidence.paired if in_turns else evidence.unpaired)(olds, news)
    before, after = (statistics.median(map(statistics.median, side)) for side in (olds, news))
    least, (low, high), (sure_low, sure_high) = (
        threshold.at(before),
        estimate.bounds(_RISK),
        estimate.bounds(risk),
    )
    # Sides that were measured apart also differ by the machine's drift, which their rounds do not show.
    drift = 0 if in_turns else least
    is_enough = len(olds) >= ROUNDS_TO_ACCUSE or not in_turns
    if is_enough and estimate.value > least and sure_low > drift:
        verdict = Verdict.REGRESSED
    elif is_enough and estimate.value < -least and sure_high < -drift:
        verdict = Verdict.IMPROVED
    else:
        verdict = Verdict.UNCHANGED if -least <= low <= high <= least else Verdict.INCONCLUSIVE

    ratio = math.exp(estimate.value)
    interval = (math.exp(low), math.exp(high)) if high - low < 100 else None
    spread = " to ".join(map(units.change, interval)) if interval else "too few rounds for an interval"
    text = f"{_figures(metric, before, after, ratio)} ({spread})"
    return Finding(metric.name, verdict, text, before, after, ratio, interval, estimate.value > least)


def paced_threshold(time: float | None, host: float | None, thresholds: Thresholds) -> Threshold:
    return thresholds.gpu_time if time and host and host < _HOST_PACED * time else thresholds.time


def time_threshold(rounds: list[Record], thresholds: Thresholds) -> Threshold:
    """Takes the ok rounds of the old side."""
    return paced_threshold(metrics.TIME.median(rounds), metrics.HOST_TIME.median(rounds), thresholds)


def _evidence(old: list[Record], new: list[Record]) -> tuple[list[Record], list[Record], bool]:
    """The rounds of the last comparison that measured these two sides together; failing that, all."""
    theirs = {(record.duel, record.round): record for record in new if record.duel}
    pairs = [(record, theirs[key]) for record in old if (key := (record.duel, record.round)) in theirs]
    if pairs:
        last = max(pairs, key=lambda pair: pair[0].finished)[0].duel
        olds, news = zip(*(pair for pair in pairs if pair[0].duel == last), strict=True)
        return list(olds), list(news), True

    def current(records: list[Record]) -> list[Record]:
        """A fault that a later run did not have is history."""
        last = max(records, key=lambda record: record.finished).run
        latest = [record for record in records if record.run == last]
        return latest + [record for record in _ok(records) if record.run != last and _ok(latest)]

    return current(old), current(new), False


def _judge_case(old: list[Record], new: list[Record], thresholds: Thresholds, risk: float) -> Judgement:
    old, new, in_turns = _evidence(old, new)
    findings: list[Finding | None] = [_state(old, new), *_lost_kernels(old, new)]
    olds, news = _ok(old), _ok(new)
    if in_turns:
        pairs = [
            pair for pair in zip(old, new, strict=True) if all(r.timing and r.timing.turns_with for r in pair)
        ]
        if in_turns := bool(pairs) or not (olds and news):
            olds, news = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if olds and news:
        findings += [
            _timed(metrics.TIME, olds, news, in_turns, time_threshold(olds, thresholds), risk),
            _memory(olds, news, thresholds.peak_memory),
            _timed(metrics.COMPILE_TIME, olds, news, in_turns, thresholds.compile_time, risk),
        ]
    return Judgement(new[0].case, old, new, in_turns, tuple(sorted(filter(None, findings), key=_severity)))


def _accept(judgement: Judgement, acceptances: Sequence[Acceptance]) -> Judgement:
    def reviewed(finding: Finding) -> Finding:
        covering = [a for a in acceptances if a.covers(f"{judgement.case} {finding.aspect}")]
        if finding.verdict is Verdict.REGRESSED and covering:
            return replace(finding, verdict=Verdict.ACCEPTED, reason=covering[0].reason)
        return finding

    return replace(judgement, findings=tuple(sorted(map(reviewed, judgement.findings), key=_severity)))


def by_case(records: Iterable[Record]) -> dict[Case, list[Record]]:
    cases: dict[Case, dict[tuple[str, int], Record]] = {}
    for record in records:  # one that was copied into results/ is read twice
        cases.setdefault(record.case, {})[record.run, record.round] = record
    return {case: list(rounds.values()) for case, rounds in cases.items()}


def judge(
    old: Iterable[Record],
    new: Iterable[Record],
    thresholds: Thresholds,
    acceptances: Sequence[Acceptance] = (),
) -> list[Judgement]:
    """The cases that both sides have, worst first."""
    olds, news = by_case(old), by_case(new)
    common = [case for case in news if case in olds]
    timings = sum(1 + metrics.COMPILE_TIME.applies(c, False) for c in common if _ok(olds[c]) and _ok(news[c]))
    risk = FALSE_ALARM_RISK / max(timings, 1)
    judged = (_accept(_judge_case(olds[case], news[case], thresholds, risk), acceptances) for case in common)
    return sorted(judged, key=lambda judgement: _severity(judgement.findings[0]))


def is_open(judgement: Judgement, least_rounds: int, most_rounds: int) -> bool:
    """Whether a case deserves another round. One that compiles, and is merely noisy, gets half as many."""
    if all(record.state is State.UNSUPPORTED for record in (*judgement.old, *judgement.new)):
        return False
    doubts = [finding for finding in judgement.findings if finding.verdict is Verdict.INCONCLUSIVE]
    is_costly = judgement.case.mode is Mode.MAX_AUTOTUNE and not any(doubt.suspect for doubt in doubts)
    limit = 0 if not doubts else most_rounds / 2 if is_costly else most_rounds
    return len(judgement.new) < max(least_rounds, limit)
