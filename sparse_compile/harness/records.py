"""The record: all that is known of one case in one round. Times are in seconds, memory in bytes."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum

from sparse_compile.harness.cases import Case, Size

FORMAT = 1


class State(StrEnum):
    OK = "ok"
    UNSUPPORTED = "unsupported"
    OUT_OF_MEMORY = "out of memory"
    WRONG = "wrong"
    FAILED = "failed"
    TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Machine:
    name: str  # made of the fields below
    os: str
    arch: str
    cpu: str
    cores: int
    gpu: str | None  # None when the measuring was on the CPU

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"


@dataclass(frozen=True)
class Stack:
    """The versions that make a series of their own."""

    python: str
    packages: dict[str, str]

    @property
    def name(self) -> str:
        return "-".join([f"py{self.python}", *(name + version for name, version in self.packages.items())])


@dataclass(frozen=True)
class Source:
    """Which code of the project was measured."""

    commit: str | None  # None without git history
    committed: int | None  # the commit's date, in Unix seconds
    changes: str | None = None  # a digest of what differs from the commit; None if nothing does
    release: str | None = None  # of an installed wheel; `commit` is then a digest of its files

    @property
    def is_clean_commit(self) -> bool:
        """Only then are its records filed in asv's history."""
        return self.commit is not None and self.changes is None

    def edited(self) -> "Source":
        return replace(self, changes="edited during the run")


@dataclass(frozen=True)
class Kernel:
    """A GPU kernel, or on the CPU an op, within one profiled step."""

    name: str
    launches: int
    time: float


@dataclass(frozen=True)
class Break:
    """Where Dynamo had to end a graph."""

    file: str
    line: int
    code: str
    reason: str


@dataclass(frozen=True)
class Compilation:
    backend: str
    regional: bool
    compiled: bool  # whether any graph really was
    time: float | None  # None when caches were reused
    graph_breaks: int
    recompiles: int
    breaks: tuple[Break, ...] = ()
    recompile_reasons: tuple[str, ...] = ()
    cudagraph_skips: tuple[str, ...] = ()  # the reasons


@dataclass(frozen=True)
class Picture:
    """A mask, row after row. Each byte has eight cells, the first in its highest bit."""

    rows: int
    columns: int
    cells: bytes


@dataclass(frozen=True)
class Inspection:
    """What a case was seen to do, apart from its timing."""

    error: float | None  # the worst relative error of an output or a gradient; None if not finite
    tolerance: float
    fingerprint: tuple[float, ...]  # the output's norm, then its projections on four fixed random vectors
    contiguous: bool
    peak_memory: int
    graphed: bool  # whether the step launched a CUDA graph
    kernels: tuple[Kernel, ...]  # longest first
    compilation: Compilation | None
    losses: tuple[float, float] | None  # before and after 20 optimizer steps
    flops: float | None
    bytes: float | None
    precision: str | None = None  # fp32, fp16 or bf16: of autocast, or else of the inputs
    ideal_speedup: float | None = None
    ideal_saving: float | None = None
    mask: Picture | None = None


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # a step's time, each the mean of `number` steps
    number: int
    host_samples: tuple[float, ...]  # the time that the CPU takes to issue a step; none without a GPU
    cold_l2: bool
    clocks: tuple[int, ...]  # the GPU's MHz in each turn
    turns_with: tuple[str, ...]  # the variants that it took turns with

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Cost:
    """Where the case's wall time went. What `total` has beyond the rest is the harness's own."""

    build: float = 0
    compile: float = 0
    timing: float = 0
    total: float = 0


@dataclass(frozen=True, kw_only=True)
class Record:
    format: int = FORMAT
    case: Case
    size: Size | None = None  # the smallest that has the case
    state: State
    reason: str = ""  # of any state but ok
    known: bool = False  # the suite expects this failure
    timing: Timing | None = None  # only if ok
    inspection: Inspection | None = None  # if ok or wrong
    notes: tuple[str, ...] = ()
    traceback: str = ""
    source: Source
    machine: Machine
    stack: Stack
    driver: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # of what the worker had imported
    run: str
    round: int
    duel: str | None = None  # the name of the comparison that measured it, beside the other side
    finished: datetime
    cost: Cost = Cost()

    @property
    def outcome(self) -> str:
        return f"{self.state} (known)" if self.known else self.state

    @property
    def fails_run(self) -> bool:
        return self.state not in (State.OK, State.UNSUPPORTED) and not self.known


def latest_rounds(records: Iterable[Record]) -> dict[Case, list[Record]]:
    """For each case, its rounds in the last run that measured it."""
    rounds: dict[Case, list[Record]] = {}
    for record in sorted(records, key=lambda record: record.finished):
        # A record that was copied into results/ is read twice.
        kept = rounds.setdefault(record.case, [])
        kept[:] = [*(r for r in kept if r.run == record.run and r.round != record.round), record]
    return rounds


def decisive(rounds: list[Record]) -> Record:
    """The round that gives a case its state: one bad round is enough."""
    if len(rounds) == 1:
        return rounds[0]
    return max(rounds, key=lambda record: (record.fails_run, record.state is not State.OK))
