"""One row for each case of a run, with the figures that are derived rather than measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sparse_compile.harness import metrics
from sparse_compile.harness.cases import Case
from sparse_compile.harness.records import Record, State, decisive, latest_rounds


@dataclass(frozen=True)
class Row:
    record: Record  # the round that decides the state
    time: float | None
    baseline_time: float | None
    host_time: float | None
    peak_memory: float | None
    compile_time: float | None
    notes: tuple[str, ...]

    @property
    def case(self) -> Case:
        return self.record.case

    @property
    def speedup(self) -> float | None:
        return self.baseline_time / self.time if self.time and self.baseline_time else None

    @property
    def tflops(self) -> float | None:
        flops = self.record.inspection and self.record.inspection.flops
        return flops / self.time / 1e12 if flops and self.time else None

    @property
    def correct(self) -> bool | None:
        """None if it never came to a check."""
        return {State.OK: True, State.WRONG: False}.get(self.record.state)

    @property
    def remark(self) -> str:
        return self.record.reason or "; ".join(self.notes)


def rows(records: Iterable[Record], order: Sequence[Case]) -> list[Row]:
    """Takes the records of one run."""
    latest = latest_rounds(records)
    return [
        Row(
            record=decisive(latest[case]),
            time=metrics.TIME.median(latest[case]),
            baseline_time=metrics.TIME.median(latest[case.contest]) if case.contest in latest else None,
            host_time=metrics.HOST_TIME.median(latest[case]),
            peak_memory=metrics.PEAK_MEMORY.median(latest[case]),
            compile_time=metrics.COMPILE_TIME.median(latest[case]),
            notes=tuple(dict.fromkeys(note for record in latest[case] for note in record.notes)),
        )
        for case in order
        if case in latest
    ]


def provenance(record: Record) -> str:
    """What was measured, on what."""
    machine, source = record.machine, record.source
    hardware = f"{machine.cpu}, {machine.cores} cores"
    if machine.gpu:
        hardware = f"{machine.gpu}, driver {record.driver or 'unknown'}"
    versions = ", ".join(f"{name} {version}" for name, version in record.stack.packages.items())
    code = f"commit {source.commit[:8]}" if source.commit else "no git history"
    if source.commit and source.release:
        code = f"sparse-compile {source.release}, build {source.commit[:8]}"
    if source.commit and source.changes:
        code += " with uncommitted changes"
    return f"{hardware}; Python {record.stack.python}, {versions}; {code}"
