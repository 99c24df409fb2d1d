"""Says why a case got worse, from what the records of its two sides hold."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from sparse_compile.harness import metrics
from sparse_compile.harness.records import Compilation, Inspection, Record, State
from sparse_compile.report import units
from sparse_compile.report.verdicts import KERNELS, STATE, Judgement

_SHOWN = 3  # of each kind
_SHARE = 0.15  # of the step's slowdown: a kernel that lost less is taken for the profile's noise


class _Use(NamedTuple):
    """Of a kernel, in one step."""

    launches: float = 0
    time: float = 0


def _seen(rounds: Sequence[Record]) -> list[Inspection]:
    return [record.inspection for record in rounds if record.inspection]


def _kernels(rounds: Sequence[Record]) -> dict[str, _Use]:
    """The median round's. Inductor numbers its kernels in order, so a number says nothing of which it is."""
    profiles: list[dict[str, _Use]] = []
    for seen in _seen(rounds):
        uses: dict[str, _Use] = defaultdict(_Use)
        profiles.append(uses)
        for kernel in seen.kernels:
            name = re.sub(r"^(triton_.*)_\d+$", r"\1", kernel.name)
            uses[name] = _Use(uses[name].launches + kernel.launches, uses[name].time + kernel.time)
    names = sorted({name for profile in profiles for name in profile})
    medians = {n: _Use(*map(statistics.median, zip(*(p[n] for p in profiles), strict=True))) for n in names}
    return {name: use for name, use in medians.items() if use.launches}


def _kernel_changes(old: dict[str, _Use], new: dict[str, _Use], slowdown: float | None) -> Iterator[str]:
    """Those that cost the most first, then those that are gone."""

    def cost(use: _Use) -> str:
        return f"{use.launches:g} a step, {units.seconds(use.time)}"

    added = {name: use.time - old.get(name, _Use()).time for name, use in new.items()}
    lines = []
    for name in sorted(added, key=lambda name: -added[name]):
        if name not in old:
            lines.append(f"kernel appeared: {name} ({cost(new[name])})")
        elif new[name].launches > old[name].launches:
            lines.append(f"kernel runs more often: {name} ({cost(old[name])} → {cost(new[name])})")
        elif slowdown and added[name] > _SHARE * slowdown:
            lines.append(
                f"kernel slowed: {name} ({units.seconds(old[name].time)} → {units.seconds(new[name].time)})"
            )
    gone = sorted(old.keys() - new.keys(), key=lambda name: -old[name].time)
    for group in lines, [f"kernel vanished: {name} ({cost(old[name])})" for name in gone]:
        yield from group[:_SHOWN]
        if len(group) > _SHOWN:
            yield f"and {len(group) - _SHOWN} smaller such changes"


def _where_time_went(
    judgement: Judgement, in_kernels: tuple[float, float], slowdown: float
) -> tuple[bool, str]:
    """Whether the slowdown lies outside the kernels, and the figures that say so."""
    sides = [[r for r in side if r.state is State.OK] for side in (judgement.old, judgement.new)]
    before, after = map(metrics.HOST_TIME.median, sides)
    kernels = " → ".join(map(units.seconds, in_kernels))
    outside = slowdown - (in_kernels[1] - in_kernels[0])
    is_outside = outside > slowdown / 2
    if before is None or after is None:
        if is_outside:
            return (
                True,
                f"host: {units.seconds(outside)} more is spent outside torch's ops, which took {kernels}",
            )
        return False, f"time within torch's ops: {kernels}"
    figures = f"host time {units.seconds(before)} → {units.seconds(after)}, device time {kernels}"
    if is_outside and after - before > slowdown / 2:
        return True, f"host: the CPU takes longer to issue the step; {figures}"
    return False, figures


def compiler_changes(judgement: Judgement) -> Iterator[str]:
    olds, news = (
        [s.compilation for s in _seen(side) if s.compilation] for side in (judgement.old, judgement.new)
    )
    graphed = [[seen.graphed for seen in _seen(side)] for side in (judgement.old, judgement.new)]
    if graphed[1] and any(graphed[0]) and not any(graphed[1]):
        yield "the step no longer runs in a CUDA graph"
    if olds and news:
        yield from _compilation_changes(olds[-1], news[-1])


def _compilation_changes(old: Compilation, new: Compilation) -> Iterator[str]:
    if old.compiled and not new.compiled:
        yield "nothing is compiled any more"
    known = {(at.file, at.code) for at in old.breaks}  # not by line, which moves with any edit above it
    breaks = [at for at in new.breaks if (at.file, at.code) not in known]
    if new.graph_breaks > old.graph_breaks or (old.breaks and breaks):
        for at in breaks[:_SHOWN]:
            yield f"new graph break at {at.file}:{at.line}, `{at.code}`: {at.reason}"
        if not 0 < len(breaks) <= _SHOWN:
            yield f"graph breaks: {old.graph_breaks} → {new.graph_breaks}"
    if new.recompiles > old.recompiles:
        reasons = [reason for reason in new.recompile_reasons if reason not in old.recompile_reasons]
        yield "; ".join([f"recompiles: {old.recompiles} → {new.recompiles}", *reasons[:_SHOWN]])
    if len(new.cudagraph_skips) > len(old.cudagraph_skips):
        for reason in [reason for reason in new.cudagraph_skips if reason not in old.cudagraph_skips][
            :_SHOWN
        ]:
            yield f"CUDA graph skipped: {reason}"


def version_changes(old: Record, new: Record) -> list[str]:
    def versions(record: Record) -> dict[str, str]:
        driver = {"driver": record.driver} if record.driver else {}
        return record.versions | record.stack.packages | {"Python": record.stack.python} | driver

    before, after = versions(old), versions(new)
    return [f"{n} {before[n]} → {after[n]}" for n in after if before.get(n, after[n]) != after[n]]


def _distance(one: Inspection, other: Inspection) -> float:
    """Roughly the relative difference of two outputs."""
    if len(one.fingerprint) != len(other.fingerprint):
        return math.inf
    parts = [(one.fingerprint[part], other.fingerprint[part]) for part in (slice(1), slice(1, None))]
    return max(math.dist(a, b) / (math.hypot(*a) or 1) for a, b in parts)


def output_change(judgement: Judgement) -> str | None:
    """None while the outputs differ by less than a tenth of the tolerance, or than they do between rounds."""
    olds, news = _seen(judgement.old), _seen(judgement.new)
    if not olds or not news:
        return None
    change = min(_distance(old, new) for old in olds for new in news)
    scatter = max((_distance(*pair) for side in (olds, news) for pair in combinations(side, 2)), default=0)
    if change <= max(2 * scatter, olds[0].tolerance / 10, 1e-5):  # a fingerprint has six digits
        return None
    size = f"by about {change:.1e}" if math.isfinite(change) else "beyond measure"
    text = f"the output changed {size} (fingerprint; the tolerance is {news[0].tolerance:.0e})"
    torches = {side[-1].stack.packages.get("torch") for side in (judgement.old, judgement.new)}
    return text + "; another torch can draw other inputs from the same seed" * (len(torches) > 1)


def remarks(judgement: Judgement) -> list[str]:
    """What deserves a look in any case, regressed or not."""
    known = {note for record in judgement.old for note in record.notes}
    notes = dict.fromkeys(note for record in judgement.new for note in record.notes if note not in known)
    return [*compiler_changes(judgement), *filter(None, [output_change(judgement)]), *notes]


def causes(judgement: Judgement) -> list[str]:
    """The likeliest first."""
    aspects = {finding.aspect: finding for finding in judgement.regressions}
    time = aspects.get(metrics.TIME.name)
    slowdown = time.old * (time.ratio - 1) if time and time.old and time.ratio else None
    lines = list(compiler_changes(judgement))
    old, new = _kernels(judgement.old), _kernels(judgement.new)
    if _seen(judgement.old) and _seen(judgement.new) and aspects.keys() != {metrics.COMPILE_TIME.name}:
        changes = list(_kernel_changes(old, new, slowdown))
        if slowdown:
            totals = sum(use.time for use in old.values()), sum(use.time for use in new.values())
            on_host, split = _where_time_went(judgement, totals, slowdown)
            changes = [split, *changes] if on_host else [*changes, split]
        elif not changes and not aspects.keys() & {STATE, KERNELS}:
            changes = ["the same kernels run, so more is being kept alive"]
        lines += changes
    lines += [remark for remark in remarks(judgement) if remark not in lines]
    if changed := version_changes(judgement.old[-1], judgement.new[-1]):
        lines.append(f"changed versions: {', '.join(changed)}")
    return lines
