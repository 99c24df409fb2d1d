"""Reads each snapshot once: to write what a point opens, and to keep the few figures of each case."""

import functools
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparse_compile.harness.archive import Snapshot
from sparse_compile.harness.cases import Case
from sparse_compile.harness.parallel import side_by_side
from sparse_compile.harness.records import Picture, Record, Stack, decisive
from sparse_compile.harness.store import Warn
from sparse_compile.report import readings, review
from sparse_compile.report.readings import Reading
from sparse_compile.report.site.output import Output, short_name

_KERNELS = 10  # the longest of a step


class Work(NamedTuple):
    """What a workload states of itself."""

    flops: float | None
    bytes: float | None
    precision: str | None
    ideal_speedup: float | None
    ideal_saving: float | None
    mask: Picture | None


@dataclass(eq=False)
class Digest:
    snapshot: Snapshot
    readings: dict[str, Reading]  # by `case_key`
    work: dict[str, Work]
    duels: dict[str, bool]  # the comparisons that measured it, and whether as their old side

    @functools.cached_property
    def name(self) -> str:
        return name_of(self.snapshot)

    @property
    def host(self) -> tuple[str, str]:
        return self.snapshot.machine.name, self.snapshot.stack.name


def name_of(snapshot: Snapshot) -> str:
    return short_name(snapshot.machine.name, snapshot.stack.name, snapshot.source.commit)


def case_key(case: Case) -> str:
    return str(case) if case.version == 1 else f"{case}, version {case.version}"


def stack_fields(stack: Stack) -> dict[str, object]:
    return {"name": stack.name, "python": stack.python, "packages": list(stack.packages.items())}


def side_text(snapshot: Snapshot) -> str:
    """As the commands take it. A CUDA build's label is torch's own word, which no index need know."""
    versions = snapshot.stack.packages.items()
    pins = (f"{name}=={version.partition('+cu')[0]}" for name, version in versions)
    return " ".join([str(snapshot.source.commit)[:12], *pins])


@functools.lru_cache(2**14)
def _quoted(*words: str) -> str:
    return shlex.join(words)


def _details(
    rounds: list[Record], reading: Reading, command: str, kernels: dict[str, int]
) -> dict[str, object]:
    """`kernels` numbers their names, which are long and recur."""
    record = decisive(rounds)
    fields: dict[str, object] = {
        "reading": reading,
        "rounds": len(rounds),
        "run": record.run,
        "notes": list(dict.fromkeys(note for one in rounds for note in one.notes)),
        "traceback": record.traceback,
        "versions": record.versions,
        "driver": record.driver,
        "reproduce": f"{command} {_quoted(*review.selecting(record))}",
    }
    if seen := record.inspection:
        fields |= {
            "error": seen.error,
            "tolerance": seen.tolerance,
            "compilation": seen.compilation,
            "kernels": [
                (kernels.setdefault(kernel.name, len(kernels)), kernel.launches, kernel.time)
                for kernel in seen.kernels[:_KERNELS]
            ],
            "moreKernels": len(seen.kernels[_KERNELS:]),
        }
    return fields


def _digest(output: Output, snapshot: Snapshot) -> tuple[Digest, list[str]]:
    warnings: list[str] = []
    records = snapshot.records(warnings.append)
    digest = Digest(snapshot, {}, {}, {r.duel: r.duel == r.run for r in records if r.duel})
    command, details = shlex.join(["sparse-compile", "profile", side_text(snapshot)]), {}
    kernels: dict[str, int] = {}
    for case, (rounds, reading) in readings.read(records).items():
        key = case_key(case)
        digest.readings[key], details[key] = reading, _details(rounds, reading, command, kernels)
        seen = rounds[-1].inspection
        if seen and (seen.flops or seen.ideal_speedup or seen.ideal_saving or seen.mask):
            digest.work[key] = Work(*(getattr(seen, field) for field in Work._fields))
    output.data(f"records-{digest.name}", {"kernels": list(kernels), "cases": details})
    return digest, warnings


def digest_all(snapshots: Sequence[Snapshot], output: Output, warn: Warn) -> list[Digest]:
    digests = []
    done = side_by_side(functools.partial(_digest, output), snapshots, sum(one.count for one in snapshots))
    for digest, warnings in done:
        for warning in warnings:
            warn(warning)
        digest.readings = {sys.intern(key): reading for key, reading in digest.readings.items()}
        digests += [digest] * bool(digest.readings)
    return digests
