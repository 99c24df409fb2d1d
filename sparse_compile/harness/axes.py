"""Lines records up along commits, or along the versions of one package."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from packaging.version import InvalidVersion, Version

from sparse_compile.harness.archive import Snapshot
from sparse_compile.harness.records import Machine, Record, Source, Stack

Item = TypeVar("Item", Record, Snapshot)


@dataclass(frozen=True)
class Series(Generic[Item]):
    """Records, or snapshots of them, that differ in one thing only."""

    machine: Machine
    stack: Stack  # of the package that varies, it has at most the kind of build, such as +cpu
    source: Source | None  # None if it is what varies
    points: dict[str, list[Item]]  # by commit or version, oldest first


def along_commits(records: Iterable[Item], order: Sequence[str]) -> list[Series[Item]]:
    """`order` has the branch's commits, oldest first. Records of any other code are left out."""
    place = {commit: number for number, commit in enumerate(order)}
    filed = (r for r in records if r.source.is_clean_commit and r.source.commit in place)
    series: dict[tuple[str, str], Series[Item]] = {}
    for record in sorted(filed, key=lambda record: place[str(record.source.commit)]):
        empty: Series[Item] = Series(record.machine, record.stack, None, {})
        points = series.setdefault((record.machine.name, record.stack.name), empty).points
        points.setdefault(str(record.source.commit), []).append(record)
    return list(series.values())


def _release(stack: Stack, package: str) -> Version | None:
    """None for a build from git: its version says nothing of its place among the others."""
    try:
        version = Version(stack.packages.get(package, ""))
    except InvalidVersion:
        return None
    return None if re.search(r"(^|\.)g[0-9a-f]{8}(\.|$)", version.local or "") else version


def along_versions(records: Iterable[Item], package: str) -> list[Series[Item]]:
    """In PEP 440 order, at the one commit of the project that was measured on the most versions."""
    groups: dict[tuple[str, str], dict[Source, Series[Item]]] = defaultdict(dict)
    placed = [(v, r) for r in records if (v := _release(r.stack, package)) and r.source != r.source.edited()]
    for version, record in sorted(placed, key=lambda pair: pair[0]):
        others = {name: label for name, label in record.stack.packages.items() if name != package}
        if build := re.match("[a-z]+", version.local or ""):  # CPU and CUDA builds are no one series
            others[package] = f"+{build[0]}"
        stack = replace(record.stack, packages=others)
        empty: Series[Item] = Series(record.machine, stack, record.source, {})
        points = groups[record.machine.name, stack.name].setdefault(record.source, empty).points
        points.setdefault(record.stack.packages[package], []).append(record)

    def merit(series: Series[Item]) -> tuple[int, float]:
        return len(series.points), max(
            r.finished.timestamp() for point in series.points.values() for r in point
        )

    return [max(by_source.values(), key=merit) for by_source in groups.values()]
