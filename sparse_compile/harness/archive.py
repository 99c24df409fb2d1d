"""An index of the stored records of clean commits, so that a long history is read a piece at a time."""

import codecs
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import itemgetter
from pathlib import Path
from typing import Annotated

import msgspec

from sparse_compile.harness.cases import Case
from sparse_compile.harness.parallel import side_by_side
from sparse_compile.harness.records import FORMAT, Machine, Record, Source, Stack
from sparse_compile.harness.store import Warn, read_line

_INDEXED_BYTES = 20_000  # take as long to index as one record does to read and digest
_SHARES = 8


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
        self.count += 1
        self.checksum += zlib.crc32(line)
        self.finished = max(self.finished, finished)

    def absorb(self, other: "Snapshot") -> None:
        self.spans += other.spans
        self.count += other.count
        self.checksum += other.checksum
        self.finished = max(self.finished, other.finished)


class _Labels(msgspec.Struct):
    """Few of them differ, so each is decoded only the first time that its text is met."""

    case: msgspec.Raw
    source: msgspec.Raw
    machine: msgspec.Raw
    stack: msgspec.Raw
    finished: Annotated[datetime, msgspec.Meta(tz=True)]
    format: Annotated[int, msgspec.Meta(le=FORMAT)] = FORMAT


class _Part:
    """The index of some of the files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.warnings: list[str] = []
        self.homes: dict[tuple[bytes, ...], Snapshot | None] = {}  # None for code that is no clean commit
        self.cases: dict[bytes, Case] = {}
        self.seen: dict[tuple[bytes, bool], list[datetime]] = {}  # first and last, by case and is-on-a-GPU
        decode = msgspec.json.Decoder(_Labels).decode
        for path in paths:
            with path.open("rb", buffering=2**20) as file:
                start = 0
                for number, line in enumerate(file, 1):
                    try:
                        labels = decode(line.removeprefix(codecs.BOM_UTF8))
                        if snapshot := self._home(labels):
                            self._see(labels, snapshot)
                            snapshot.note(path, number, start, line, labels.finished)
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        read_line(line, path, number, self.warnings.append)  # says what is wrong with it
                    start += len(line)

    def _home(self, labels: _Labels) -> Snapshot | None:
        if (home := (bytes(labels.source), bytes(labels.machine), bytes(labels.stack))) not in self.homes:
            source, machine, stack = msgspec.json.decode(
                b"[%b,%b,%b]" % home, type=tuple[Source, Machine, Stack]
            )
            if source.commit is not None and source.committed is None:
                raise msgspec.ValidationError
            self.homes[home] = (
                Snapshot(source, machine, stack, labels.finished) if source.is_clean_commit else None
            )
        return self.homes[home]

    def _see(self, labels: _Labels, snapshot: Snapshot) -> None:
        text, when = bytes(labels.case), labels.finished
        if text not in self.cases:
            self.cases[text] = msgspec.json.decode(text, type=Case)
        ends = self.seen.setdefault((text, snapshot.machine.gpu is not None), [when, when])
        if not ends[0] <= when <= ends[1]:
            ends[when > ends[1]] = when


@dataclass(frozen=True)
class Archive:
    snapshots: list[Snapshot]
    sightings: list[tuple[Case, bool]]  # (case, is on a GPU) at its first and last records, oldest first

    @classmethod
    def read(cls, paths: Sequence[Path], warn: Warn) -> "Archive":
        step = len(paths) // _SHARES + 1
        shares = [paths[start : start + step] for start in range(0, len(paths), step)]
        snapshots: dict[tuple[str, str | None, str], Snapshot] = {}
        timed = []
        for part in side_by_side(_Part, shares, sum(path.stat().st_size for path in paths) // _INDEXED_BYTES):
            for warning in part.warnings:
                warn(warning)
            for one in (one for one in part.homes.values() if one and one.count):
                first = snapshots.setdefault((one.machine.name, one.source.commit, one.stack.name), one)
                if first is not one:
                    first.absorb(one)
            timed += [
                (when, part.cases[text], gpu) for (text, gpu), ends in part.seen.items() for when in ends
            ]
        return cls(
            list(snapshots.values()), [(case, gpu) for _, case, gpu in sorted(timed, key=itemgetter(0))]
        )
