"""A machine's ceilings on disk: one file beside its records."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Machine, Record, Stack
from sparse_compile.harness.session import Session
from sparse_compile.harness.store import Warn, write_whole

FORMAT = 1
NAME = "device.ceilings"  # JSON; asv would take a *.json for one of its results


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    format: int = FORMAT
    machine: Machine
    stack: Stack
    finished: datetime
    flops: dict[str, float]  # a second, of a dense product, by precision
    bandwidth: float  # bytes a second


def decode(data: bytes, path: Path, warn: Warn) -> Ceilings | None:
    try:
        found = msgspec.json.decode(data, type=Ceilings)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        warn(f"skipped the damaged ceilings in {path}: {error}")
        return None
    if found.format > FORMAT:
        raise UsageError(f"{path} is of format {found.format}; upgrade sparse-compile to read it")
    return found


def latest(project: Project, warn: Warn) -> dict[str, Ceilings]:
    """By machine, among the user's own and the committed ones."""
    stored = filter(None, (decode(path.read_bytes(), path, warn) for path in project.record_files(NAME)))
    return {one.machine.name: one for one in sorted(stored, key=lambda one: one.finished)}


def ensure(project: Project, session: Session, records: Iterable[Record], warn: Warn) -> None:
    """Measures them once a machine, as soon as one of its records belongs on a roofline."""
    host = session.host
    path = project.records / host.machine.name / NAME
    is_wanted = any(r.timing and r.inspection and r.inspection.flops and r.inspection.bytes for r in records)
    if not is_wanted or (path.exists() and decode(path.read_bytes(), path, warn)):
        return
    try:
        flops, bandwidth = session.measure_ceilings()
    except UsageError as error:
        warn(f"The site's roofline will have no ceilings for {host.machine.name}: {error}")
        return
    measured = Ceilings(
        machine=host.machine, stack=host.stack, finished=datetime.now(UTC), flops=flops, bandwidth=bandwidth
    )
    write_whole(path, msgspec.json.encode(measured) + b"\n")
