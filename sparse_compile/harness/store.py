"""Records on disk. Each run appends to a file of its own, a line a record, so runs never collide."""

import codecs
import contextlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from sparse_compile.harness.cases import Case
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.records import FORMAT, Machine, Record, Source, Stack, State

Warn = Callable[[str], None]

_DECODER = msgspec.json.Decoder(Record)


@dataclass(frozen=True)
class _Versioned:
    format: int


@dataclass(frozen=True)
class Plan:
    """What a run set out to measure. It lies beside the run's records until the run is complete."""

    cases: list[Case]
    rounds: int
    reuse_caches: bool
    source: Source
    stack: Stack
    format: int = FORMAT


def _decode(line: bytes) -> Record:
    record = _DECODER.decode(line)
    if record.finished.tzinfo is None:
        raise msgspec.ValidationError("`finished` has no time zone")
    if record.source.commit is not None and record.source.committed is None:
        raise msgspec.ValidationError("its commit has no date")
    if record.state is State.OK and not (record.inspection and record.timing and record.timing.samples):
        raise msgspec.ValidationError("it is ok, but lacks its samples or its inspection")
    return record


def read_line(line: bytes, path: Path, number: int, warn: Warn) -> Record | None:
    """None for an empty line, or a damaged one."""
    if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
        return None
    try:
        if (record := _decode(line)).format <= FORMAT:
            return record
        found = record.format
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        found = FORMAT
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            found = msgspec.json.decode(line, type=_Versioned).format
        if found <= FORMAT:
            warn(f"skipped the damaged record on line {number} of {path}: {error}")
            return None
    raise UsageError(f"{path} holds records of format {found}; upgrade sparse-compile to read them")


def read_records(paths: Iterable[Path], warn: Warn) -> Iterator[Record]:
    for path in paths:
        with path.open("rb") as file:
            yield from filter(None, (read_line(line, path, n, warn) for n, line in enumerate(file, 1)))


def write_whole(path: Path, data: bytes) -> None:
    """A reader finds all of it, or what was there before."""
    staged = path.with_suffix(f".{secrets.token_hex(3)}")
    staged.write_bytes(data)
    staged.replace(path)


def new_run_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}"


class Run:
    """One invocation's records."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.stem
        self._plan = path.with_suffix(".plan")
        self._lock = FileLock(path.with_suffix(".lock"), blocking=False)  # held while the plan is being run

    @classmethod
    def new(cls, folder: Path, machine: Machine, name: str | None = None) -> "Run":
        return cls(folder / machine.name / f"{name or new_run_name()}.jsonl")

    @property
    def is_unfinished(self) -> bool:
        return self._plan.exists()

    @classmethod
    def interrupted(
        cls, folder: Path, machine: Machine, source: Source, stack: Stack, name: str | None = None
    ) -> tuple["Run", Plan]:
        """Takes over the newest unfinished run of this very code, on this machine and stack."""
        for path in sorted((folder / machine.name).glob(f"{name or '*'}.plan"), reverse=True):
            run = cls(path.with_suffix(".jsonl"))
            try:
                plan = msgspec.json.decode(path.read_bytes(), type=Plan)
                if (plan.format, plan.source, plan.stack) == (FORMAT, source, stack):
                    run._lock.acquire()
                    return run, plan
            except (Timeout, msgspec.DecodeError):
                continue  # still going, or damaged
        raise UsageError(
            "there is no interrupted run of this code on this machine and stack; run without --resume"
        )

    def begin(self, plan: Plan) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()
        write_whole(self._plan, msgspec.json.encode(plan))

    def complete(self) -> None:
        self._plan.unlink()
        self._lock.release()
        Path(self._lock.lock_file).unlink(missing_ok=True)

    def append(self, record: Record) -> None:
        self.append_lines([msgspec.json.encode(record)])

    def append_lines(self, lines: Iterable[bytes]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_cut_short = file.read(1) not in (b"", b"\n")  # by a kill or a full disk
            file.write(b"\n" * is_cut_short + b"".join(line + b"\n" for line in lines))
            file.flush()
            os.fsync(file.fileno())
