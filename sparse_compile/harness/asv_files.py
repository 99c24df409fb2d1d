"""Writes asv's result files from the records. What they hold beyond the records is left as it is."""

import contextlib
import functools
import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asv import util
from asv.benchmarks import Benchmarks
from asv.machine import Machine as AsvMachine
from asv.results import Results, get_filename
from asv.runner import BenchmarkResult
from filelock import FileLock

from sparse_compile.harness import asv_haste
from sparse_compile.harness.archive import Archive, Snapshot
from sparse_compile.harness.cases import Case
from sparse_compile.harness.metrics import METRICS, TIME, Metric
from sparse_compile.harness.parallel import side_by_side
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Machine, Record, State, decisive, latest_rounds
from sparse_compile.harness.store import Warn

Description = dict[str, Any]  # a benchmark, as asv's benchmarks.json holds it

_STAMPS = ".synced"
_STAMP_FORMAT = 1  # raise it when the same records would give other files


class _Cell(NamedTuple):
    value: float | None = math.nan  # to asv, NaN is skipped and None is failed
    samples: list[float] | None = None
    number: int | None = None


_SKIPPED = _Cell()


def machine_fields(machine: Machine) -> dict[str, str]:
    """Each is part of a series' name, so none may change with an update of the kernel or the driver."""
    fields = {"machine": machine.name, "os": machine.os, "arch": machine.arch, "cpu": machine.cpu}
    return {**fields, "num_cpu": str(machine.cores), "gpu": machine.gpu or "none"}


def _merged(*grids: Sequence[Sequence[str]]) -> list[list[str]]:
    return [list(dict.fromkeys(itertools.chain(*axis))) for axis in zip(*grids, strict=True)]


def series_of(case: Case) -> str:
    """asv compares only results of equal version. A new axis makes other cases, as a new version does."""
    return "-".join([str(case.version)] + [axis for axis, _ in case.parameters])


def describe(cases: Iterable[tuple[Case, bool]]) -> Iterator[Description]:
    """One asv benchmark for each suite and metric. Takes (case, is on a GPU), oldest first."""
    suites: dict[str, list[tuple[Case, bool]]] = defaultdict(list)
    for case, on_gpu in cases:
        suites[case.suite].append((case, on_gpu))
    for suite, members in suites.items():
        newest = max((case for case, _ in reversed(members)), key=lambda case: case.version)
        series = series_of(newest)
        points = [(c, on_gpu, c.axes.values()) for c, on_gpu in members if series_of(c) == series]
        for metric in METRICS:
            if current := [point for case, on_gpu, point in points if metric.applies(case, on_gpu)]:
                yield {
                    "name": f"{suite}.{metric.name}",
                    "suite": suite,
                    "suite_version": newest.version,
                    "version": series,
                    "type": {"seconds": "time", "bytes": "peakmemory"}.get(metric.unit, "track"),
                    "unit": metric.unit,
                    "param_names": list(newest.axes),
                    "params": [list(dict.fromkeys(axis)) for axis in zip(*current, strict=True)],
                    "code": f"# {metric.name} of the suite {suite}",
                    "rounds": 1,
                }


class _Latest(NamedTuple):
    """A case's latest rounds."""

    point: tuple[str, ...]  # on asv's grid
    rounds: list[Record]
    decisive: Record


def _latest_by_series(records: Iterable[Record]) -> dict[tuple[str, str], list[_Latest]]:
    found = defaultdict(list)
    for case, rounds in latest_rounds(records).items():
        found[case.suite, series_of(case)].append(
            _Latest(tuple(case.axes.values()), rounds, decisive(rounds))
        )
    return found


def _cell(metric: Metric, rounds: list[Record], record: Record) -> _Cell:
    if samples := metric.samples(rounds):
        return _Cell(samples[0], samples, record.timing.number if metric is TIME and record.timing else 1)
    return _SKIPPED if record.state in (State.OK, State.UNSUPPORTED) else _Cell(None)


def overlay(results: Results, description: Description, records: Iterable[Record]) -> None:
    """Puts the cases' latest rounds into `results`. Every other case keeps the value that it has there."""
    _overlay(results, description, _latest_by_series(records))


def _overlay(results: Results, description: Description, every: dict[tuple[str, str], list[_Latest]]) -> None:
    name, grid = description["name"], description["params"]
    (metric,) = (metric for metric in METRICS if name.endswith(f".{metric.name}"))
    cells: dict[tuple[str, ...], _Cell] = {}
    if name in results.get_result_keys({name: description}):
        old = results.get_result_params(name)
        getters = results.get_result_value, results.get_result_samples, results.get_result_stats
        for point, value, samples, stats in zip(
            itertools.product(*old), *(get(name, old) for get in getters), strict=True
        ):
            cells[point] = _Cell(value, samples, stats.get("number") if samples and stats else None)
        grid = _merged(old, grid)

    mine = every.get((description["suite"], description["version"]), [])
    latest = [one for one in mine if metric.applies(one.decisive.case, one.decisive.machine.gpu is not None)]
    cells |= {one.point: _cell(metric, one.rounds, one.decisive) for one in latest}

    values, samples, numbers = zip(
        *(cells.get(point, _SKIPPED) for point in itertools.product(*grid)), strict=True
    )
    failures = [one.decisive for one in latest if one.decisive.fails_run]
    complaints = "\n".join(f"{record.case}: {record.state}: {record.reason}" for record in failures)
    outcome = BenchmarkResult(values, samples, numbers, int(bool(failures)), complaints, None)
    started = min((one.rounds[0].finished for one in latest), default=None)
    results.add_result({**description, "params": grid}, outcome, started_at=started, record_samples=True)


def describe_records(records: Iterable[Record]) -> list[Description]:
    ordered = sorted(records, key=lambda record: record.finished)
    return list(describe((record.case, record.machine.gpu is not None) for record in ordered))


def _write_results(records: list[Record], folder: Path, staging: Path, warn: Warn) -> None:
    first = records[0]
    machine, stack, source = first.machine, first.stack, first.source
    assert source.committed is not None
    params = {**machine_fields(machine), "python": stack.python, **stack.packages}
    results = Results(
        params, stack.packages, source.commit, source.committed * 1000, stack.python, stack.name, {}
    )
    try:
        results.load_data(str(folder))
    except util.UserError:
        warn(f"{get_filename(machine.name, source.commit, stack.name)} was damaged, and is rebuilt")
    latest = _latest_by_series(records)
    with asv_haste.applied():
        for description in describe_records(records):
            _overlay(results, description, latest)
        results.save(str(staging))


def _write_index(
    descriptions: Iterable[Description], machines: Iterable[Machine], folder: Path, staging: Path
) -> None:
    try:
        index = util.load_json(folder / "benchmarks.json", Benchmarks.api_version)
    except (OSError, util.UserError):
        index = {}
    for description in descriptions:
        if index.get(description["name"], {}).get("suite_version", 0) <= description["suite_version"]:
            index[description["name"]] = description
    util.write_json(staging / "benchmarks.json", index, Benchmarks.api_version)
    for machine in set(machines):
        util.write_json(
            staging / machine.name / "machine.json", machine_fields(machine), AsvMachine.api_version
        )


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Each file is replaced whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(folder / ".lock"),
        tempfile.TemporaryDirectory(dir=folder.parent, prefix=".staging") as scratch,
    ):
        yield (staging := Path(scratch))
        for path in sorted(filter(Path.is_file, staging.rglob("*")), reverse=True):
            target = folder / path.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)


def _stamp(snapshot: Snapshot, folder: Path) -> str:
    """It changes with the snapshot's records, and with asv's file of them."""
    path = folder / get_filename(snapshot.machine.name, snapshot.source.commit, snapshot.stack.name)
    written = (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
    return ascii((_STAMP_FORMAT, path.name, snapshot.count, snapshot.checksum, written))


def _write_snapshot(folder: Path, staging: Path, snapshot: Snapshot) -> list[str]:
    """Returns the warnings."""
    warnings: list[str] = []
    if records := snapshot.records(warnings.append):
        _write_results(records, folder, staging, warnings.append)
    return warnings


def sync(project: Project, warn: Warn) -> None:
    """Files every record of a clean commit. A file that is up to date is left alone."""
    archive, folder = Archive.read(project.record_files(), warn), project.results
    if not (snapshots := archive.snapshots):
        return
    with _staged(folder) as staging:
        stamps = set((folder / _STAMPS).read_text().splitlines() if (folder / _STAMPS).is_file() else [])
        stale = [snapshot for snapshot in snapshots if _stamp(snapshot, folder) not in stamps]
        _write_index(describe(archive.sightings), (one.machine for one in snapshots), folder, staging)
        work = functools.partial(_write_snapshot, folder, staging)
        for warnings in side_by_side(work, stale, sum(snapshot.count for snapshot in stale)):
            for warning in warnings:
                warn(warning)
        lines = (_stamp(snapshot, staging if snapshot in stale else folder) for snapshot in snapshots)
        (staging / _STAMPS).write_text("\n".join(lines))


def write(records: list[Record], folder: Path, warn: Warn) -> None:
    files: dict[tuple[str, str | None, str], list[Record]] = defaultdict(list)
    for record in records:
        files[record.machine.name, record.source.commit, record.stack.name].append(record)
    with _staged(folder) as staging:
        _write_index(describe_records(records), (record.machine for record in records), folder, staging)
        for group in files.values():
            _write_results(group, folder, staging, warn)
