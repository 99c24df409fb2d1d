"""What a worker sends to its parent."""

import os
from dataclasses import dataclass, field

from sparse_compile.harness.records import Inspection, Machine, Stack, State

_TURN_SECONDS = 0.4


class Fault(Exception):
    """A case has ended in a state other than ok."""

    def __init__(self, state: State, reason: str, traceback: str = "") -> None:
        super().__init__(state, reason, traceback)
        self.state, self.reason, self.traceback = state, reason, traceback

    @property
    def spares_worker(self) -> bool:
        """A worker is trusted with another case only if this one raised nothing unforeseen."""
        return self.state in (State.UNSUPPORTED, State.WRONG)


@dataclass(frozen=True)
class Host:
    device: str  # "cpu" or "cuda"
    machine: Machine
    stack: Stack
    driver: str | None
    memory: int  # of the device
    no_gpu: str | None  # why torch sees none
    no_compiler: str | None  # why Inductor cannot compile
    gpu_id: str | None = None  # tells this card from the host's others; no record holds it


@dataclass(frozen=True)
class Pace:
    """How a turn is taken."""

    samples: int = 4
    sample_seconds: float = 0.025
    lead_samples: float = 1  # the steps that go untimed at first, in samples
    warms_gpu: bool = True  # until it has settled at the clock that it can sustain
    core: int = field(default_factory=os.getpid)  # modulo the cores: one for all of a command's workers

    def samples_of(self, step_seconds: float) -> int:
        """On a GPU, where a long step is an average over the clock's swings already."""
        return max(1, min(self.samples, int(_TURN_SECONDS / step_seconds)))


@dataclass(frozen=True)
class Turn:
    samples: list[float]
    host_samples: list[float]
    number: int
    cold_l2: bool
    clock: int | None = None
    throttled: bool = False  # by heat or by the hardware's brake, rather than by the ordinary power cap
    gpu_processes: int | None = None
    at_top_clock: bool = False


@dataclass(frozen=True)
class Progress:
    """How far a worker's case has come. The parent gets one with every answer about the case."""

    fault: Fault | None
    inspection: Inspection | None
    notes: tuple[str, ...]
    versions: dict[str, str]
    build_time: float
    compile_time: float
    held_memory: int  # what the worker keeps of the device while it waits for its turn
