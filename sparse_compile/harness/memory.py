"""The memory that tensors take, counted alike in every mode."""

import gc
import itertools
from collections.abc import Iterable

import torch

from sparse_compile.harness import torch_internals
from sparse_compile.harness.steps import Step


def footprint(tensors: Iterable[torch.Tensor], device: torch.device) -> int:
    """The bytes behind those of the tensors that are on `device`, with shared ones counted once."""
    here = (t for t in tensors if t.device.type == device.type and torch_internals.has_storage(t))
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in here}.values())


def in_use(device: torch.device) -> int:
    """As requested: the GPU allocator's rounding depends on what earlier cases left behind."""
    if device.type == "cuda":
        return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    # The CPU allocator keeps no total. A tensor subclass holds its data in plain tensors, found here too.
    return footprint((t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)), device)


def watch(device: torch.device) -> None:
    """Call after the first step, which compiles and autotunes, and before those that record CUDA graphs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak(step: Step, leaves: list[torch.Tensor], device: torch.device) -> int:
    """The most that a steady step has in use.

    A replay allocates nothing, so what it holds in its graph's private pool is seen while the graph is
    recorded. The pool's size would not do: Inductor autotunes within it, and leaves its scratch there.
    """
    if device.type == "cuda":
        step()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"]

    for leaf in leaves:  # the profiler sees a tensor freed only if it saw it allocated
        leaf.grad = None
    before = in_use(device)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profiler:
        step()
        for leaf in leaves:
            leaf.grad = None
    events = [event for event in torch_internals.raw_events(profiler) if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=before))


def release(device: torch.device) -> None:
    """Gives back all that no tensor holds. No captured graph may be alive: it could be using a workspace."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch_internals.free_cublas_workspaces()
        torch.cuda.empty_cache()
