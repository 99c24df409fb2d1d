"""Records on their way between machines: the archive that a contributor sends, and merging."""

import codecs
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock

from sparse_compile.harness import ceilings
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.records import Record
from sparse_compile.harness.store import Run, Warn, read_line, read_records, write_whole

FORMAT = 1
MOST_BYTES = 2**30  # of an archive, packed or unpacked
MOST_FILES = 100_000

_MANIFEST = "sparse-compile.json"
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][\w.+!-]{0,199}", re.ASCII)


def write_archive(path: Path, files: Iterable[Path]) -> None:
    """Each file lies in its machine's folder."""
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps({"format": FORMAT}))
        for file in files:
            archive.write(file, f"{file.parent.name}/{file.name}")


def _is_wanted(name: str) -> bool:
    """macOS adds a ._ twin of each file that it packs."""
    return (name.endswith(".jsonl") or name == ceilings.NAME) and not name.startswith("._")


def _check_archive(archive: zipfile.ZipFile, path: Path) -> None:
    members = archive.infolist()
    if len(members) > MOST_FILES or sum(member.file_size for member in members) > MOST_BYTES:
        raise UsageError(f"{path} is over the limit of {MOST_FILES} files or {MOST_BYTES >> 30} GiB unpacked")
    if _MANIFEST in archive.namelist() and (found := json.loads(archive.read(_MANIFEST))["format"]) != FORMAT:
        raise UsageError(f"{path} is an archive of format {found}; upgrade sparse-compile to read it")


def _files(source: Path) -> Iterator[tuple[Path, bytes]]:
    """An archive is never unpacked, and its paths serve only in messages."""
    if source.is_dir() or _is_wanted(source.name):
        paths = sorted(source.rglob("*")) if source.is_dir() else [source]
        yield from (
            (path, path.read_bytes()) for path in paths if _is_wanted(path.name) and not path.is_dir()
        )
        return
    if source.stat().st_size > MOST_BYTES:
        raise UsageError(f"{source} is over the limit of {MOST_BYTES >> 30} GiB")
    try:
        with zipfile.ZipFile(source) as archive:
            _check_archive(archive, source)
            for member in archive.infolist():
                if _is_wanted(PurePosixPath(member.filename).name):
                    yield Path(f"{source}/{member.filename}"), archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{source} is not a folder, or a zip archive that can be read: {error}") from None


def _check_names(origin: Path, *names: str) -> None:
    """Ours and asv's files are named after them."""
    if odd := [name for name in names if not _PLAIN_NAME.fullmatch(name)]:
        raise UsageError(f"{origin} is refused: {odd[0][:80]!r} cannot be part of a file's name")


class _Line(NamedTuple):
    record: Record
    text: bytes  # as it came, with any fields that this release does not know
    origin: Path


class Merged(NamedTuple):
    added: int
    known: int
    machines: list[str]


def _new_lines(path: Path, lines: Sequence[_Line], warn: Warn) -> list[bytes]:
    def key(record: Record) -> tuple[object, ...]:
        return record.case, record.round, record.finished

    have = {key(record): record for record in read_records([path] if path.is_file() else [], warn)}
    new = []
    for record, text, origin in lines:
        if key(record) not in have:
            have[key(record)] = record
            new.append(text)
        elif have[key(record)] != record:
            raise UsageError(
                f"{origin} has a different measurement of {record.case} in the run {record.run}; "
                "nothing was merged"
            )
    return new


def merge(sources: Sequence[Path], folder: Path, lock: Path, warn: Warn) -> Merged:
    """Adds what `folder` lacks. All is read and checked before anything is written."""
    runs: dict[Path, list[_Line]] = {}
    roofs: dict[Path, bytes] = {}
    for source in sources:
        count = sum(map(len, runs.values()))
        for origin, data in _files(source):
            if origin.name != ceilings.NAME:
                for number, text in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
                    if record := read_line(text, origin, number, warn):
                        machine, commit = record.machine.name, record.source.commit or "none"
                        _check_names(origin, machine, record.run, record.stack.name, commit)
                        line = _Line(record, text.strip(), origin)
                        runs.setdefault(folder / machine / f"{record.run}.jsonl", []).append(line)
            elif found := ceilings.decode(data, origin, warn):
                _check_names(origin, found.machine.name)
                roofs.setdefault(folder / found.machine.name / ceilings.NAME, data)
        if count == sum(map(len, runs.values())):
            raise UsageError(f"{source} holds no records; nothing was merged")

    if unfiled := sum(not line.record.source.is_clean_commit for lines in runs.values() for line in lines):
        warn(f"{unfiled} of these records are of uncommitted code, so the site leaves them out.")
    with FileLock(lock):
        additions = {path: _new_lines(path, lines, warn) for path, lines in runs.items()}
        for path, lines in additions.items():
            if lines:
                Run(path).append_lines(lines)
        for path, data in roofs.items():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(path, data)
    added = sum(map(len, additions.values()))
    return Merged(added, sum(map(len, runs.values())) - added, sorted({path.parent.name for path in runs}))
