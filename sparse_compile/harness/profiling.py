"""Profiles a step, apart from its timing, and holds the profile against what the variant claims."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from sparse_compile.harness import torch_internals
from sparse_compile.harness.kinds import GENERATED, KINDS
from sparse_compile.harness.records import Kernel
from sparse_compile.harness.steps import Step

_STEPS = 3
_NAME_LENGTH = 120


@dataclass(frozen=True)
class Profile:
    kernels: list[Kernel]  # with their whole names
    ops: set[str]

    @property
    def graphed(self) -> bool:
        return any("GraphLaunch" in name for name in self.ops)

    @property
    def launches(self) -> int:
        return sum(kernel.launches for kernel in self.kernels)

    def abridged(self) -> tuple[Kernel, ...]:
        return tuple(
            Kernel(k.name.removeprefix("void ")[:_NAME_LENGTH], k.launches, k.time) for k in self.kernels
        )

    def broken_promise(self, variant: str, must_run: str | Sequence[str] | None) -> str | None:
        """A pattern with "::" may name an op. Any other names a kernel, which on the CPU is an op too."""
        if must_run is None:
            promised = {
                kind.kernels: f"{kind.name} kernel, which the variant's name promises"
                for kind in KINDS
                if re.search(kind.variants, variant, re.IGNORECASE)
            }
        else:
            patterns = [must_run] if isinstance(must_run, str) else must_run
            promised = {pattern: f"kernel that matches {pattern!r}" for pattern in patterns}
        for pattern, description in promised.items():
            names = [*(kernel.name for kernel in self.kernels), *(self.ops if "::" in pattern else ())]
            if not any(re.search(pattern, name, re.IGNORECASE) for name in names):
                return f"the profile shows no {description}"
        return None


def _record(step: Step, device: torch.device, detailed: bool) -> torch.profiler.profile:
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    # Left attached, the profiler slows every later launch: of a 300-kernel graph, twentyfold.
    os.environ["TEARDOWN_CUPTI"] = "1"
    with torch.profiler.profile(
        activities=activities, record_shapes=detailed, with_stack=detailed
    ) as profiler:
        for _ in range(_STEPS):
            step()
        if on_gpu:
            torch.cuda.synchronize()

    # Another thread detaches it, within some later CUDA call: let that be one of these.
    for _ in range(5 * on_gpu):
        time.sleep(0.01)
        torch.cuda.synchronize()
    return profiler


def write_trace(step: Step, device: torch.device, path: Path) -> None:
    """In Chrome's format, which Perfetto opens, with shapes and Python frames."""
    _record(step, device, detailed=True).export_chrome_trace(str(path))


def profile(step: Step, device: torch.device) -> Profile:
    profiler = _record(step, device, detailed=False)
    events = torch_internals.raw_events(profiler)
    durations: dict[str, list[float]] = defaultdict(list)
    if device.type == "cuda":
        for event in events:
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
                durations[event.name()].append(event.duration_ns() / 1e9)
    else:
        for event in profiler.events() or []:
            name = GENERATED if torch_internals.is_compiled_call(event.name) else event.name
            if ("::" in name and not name.startswith("autograd::")) or name == GENERATED:
                durations[name].append(event.self_cpu_time_total / 1e6)
    kernels = [
        Kernel(name, -(-len(all_) // _STEPS), round(sum(all_) / _STEPS, 9))
        for name, all_ in durations.items()
    ]
    ops = {event.name() for event in events if event.device_type() == DeviceType.CPU}
    return Profile(sorted(kernels, key=lambda kernel: -kernel.time), ops)
