"""An index of the stored records of clean commits, so that a long history is read a piece at a time."""

import codecs
import gc
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from sparse_compile.harness.cases import Case
from sparse_compile.harness.records import FORMAT, Machine, Record, Source, Stack
from sparse_compile.harness.store import Warn, read_line

_MANY_RECORDS = 5000  # fewer are done before more processes have started
_MOST_PROCESSES = 8

T = TypeVar("T")
U = TypeVar("U")


@dataclass
class _Span:
    """Neighbouring lines of one file."""

    path: Path
    line: int
    start: int
    stop: int


@dataclass(eq=False)
class Snapshot:
    """Where the records of one commit, machine and stack are."""

    source: Source
    machine: Machine
    stack: Stack
    finished: datetime  # of the last
    count: int = 0
    checksum: int = 0
    spans: list[_Span] = field(default_factory=list)

    def records(self, warn: Warn) -> list[Record]:
        found = []
        for span in self.spans:
            with span.path.open("rb") as file:
                file.seek(span.start)
                lines = file.read(span.stop - span.start).split(b"\n")
            found += [read_line(line, span.path, n, warn) for n, line in enumerate(lines, span.line)]
        return list(filter(None, found))

    def note(self, path: Path, number: int, start: int, line: bytes, finished: datetime) -> None:
        if not (self.spans and self.spans[-1].path is path and self.spans[-1].stop == start):
            self.spans.append(_Span(path, number, start, start))
        self.spans[-1].stop += len(line)
        self.count, self.checksum = self.count + 1, zlib.crc32(line, self.checksum)
        self.finished = max(self.finished, finished)


class _Labels(msgspec.Struct):
    """Few of them differ, so each is decoded only the first time that its text is met."""

    case: msgspec.Raw
    source: msgspec.Raw
    machine: msgspec.Raw
    stack: msgspec.Raw
    finished: Annotated[datetime, msgspec.Meta(tz=True)]
    format: Annotated[int, msgspec.Meta(le=FORMAT)] = FORMAT


class Archive:
    def __init__(self, paths: Iterable[Path], warn: Warn) -> None:
        self._snapshots: dict[tuple[str, str | None, str], Snapshot] = {}
        self._homes: dict[tuple[bytes, ...], Snapshot | None] = {}
        self._cases: dict[bytes, Case] = {}
        self._seen: dict[tuple[bytes, bool], tuple[datetime, datetime]] = {}  # first and last
        decode = msgspec.json.Decoder(_Labels).decode
        for path in paths:
            with path.open("rb") as file:
                start = 0
                for number, line in enumerate(file, 1):
                    try:
                        labels = decode(line.removeprefix(codecs.BOM_UTF8))
                        if snapshot := self._file(labels):
                            snapshot.note(path, number, start, line, labels.finished)
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        read_line(line, path, number, warn)  # which says what is wrong with it
                    start += len(line)

    def _file(self, labels: _Labels) -> Snapshot | None:
        text, when = bytes(labels.case), labels.finished
        if text not in self._cases:
            self._cases[text] = msgspec.json.decode(text, type=Case)
        if (home := (bytes(labels.source), bytes(labels.machine), bytes(labels.stack))) not in self._homes:
            source, machine, stack = msgspec.json.decode(
                b"[%b,%b,%b]" % home, type=tuple[Source, Machine, Stack]
            )
            if source.commit is not None and source.committed is None:
                raise msgspec.ValidationError
            key, empty = (machine.name, source.commit, stack.name), Snapshot(source, machine, stack, when)
            self._homes[home] = self._snapshots.setdefault(key, empty) if source.is_clean_commit else None
        if snapshot := self._homes[home]:
            first, last = self._seen.get(seen := (text, snapshot.machine.gpu is not None), (when, when))
            self._seen[seen] = min(first, when), max(last, when)
        return snapshot

    @property
    def snapshots(self) -> list[Snapshot]:
        return list(self._snapshots.values())

    @property
    def sightings(self) -> list[tuple[Case, bool]]:
        """(case, is on a GPU) for the first and the last record of each, oldest first."""
        timed = [(when, key) for key, ends in self._seen.items() for when in ends]
        return [(self._cases[text], on_gpu) for _, (text, on_gpu) in sorted(timed, key=lambda pair: pair[0])]


def side_by_side(work: Callable[[T], U], items: Sequence[T], records: int) -> Iterator[U]:
    """`map`, on several cores if the items hold that many records."""
    if records < _MANY_RECORDS:
        yield from map(work, items)
        return
    # Records have no cycles, and collecting them costs as much as decoding them.
    with ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES), initializer=gc.disable) as pool:
        yield from pool.map(work, items)
