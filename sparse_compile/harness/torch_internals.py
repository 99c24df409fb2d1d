"""Every private corner of torch that the harness uses, so that a new release has one file to break."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo.utils
import torch._inductor.config
import torch._inductor.utils
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_map_only"]


class CompilerCounts(NamedTuple):
    graphs: int
    graph_breaks: int
    recompiles: int
    cudagraph_skips: int


def tensors(tree: Any) -> list[torch.Tensor]:
    """The tensors within nested tuples, lists, dicts and model outputs."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def has_storage(tensor: torch.Tensor) -> bool:
    """Sparse layouts have none, nor have the wrappers that tracing leaves behind."""
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def compiler_counts() -> CompilerCounts:
    """Since `reset_compiler`."""
    counters = torch._dynamo.utils.counters
    frames = {metrics.compile_id for metrics in torch._dynamo.utils.get_compilation_metrics()}
    return CompilerCounts(
        counters["stats"]["unique_graphs"],
        sum(counters["graph_break"].values()),
        sum(not str(frame).endswith("/0") for frame in frames if frame),  # ids are frame/attempt
        counters["inductor"]["cudagraph_skips"],
    )


_LOGGERS = (
    "torch._dynamo.symbolic_convert.__graph_breaks",
    "torch._dynamo.convert_frame.__graph_breaks",
    "torch._inductor.cudagraph_utils.__cudagraphs",
)


class CompilerLog(logging.Handler):
    """Why graphs broke and why CUDA graphs were skipped, which torch tells only its loggers."""

    def __init__(self) -> None:
        super().__init__()
        self.breaks: dict[tuple[str, int], str] = {}  # the reason, by file and line
        self.skips: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if found := re.search(r"in user code at (.+):(\d+)\nGraph Break Reason: (.*)", text, re.DOTALL):
            headline = re.search(r"(.+)\n +Explanation: ", found[3])
            reason = headline[1] if headline else found[3].strip().partition("\n")[0]
            self.breaks.setdefault((found[1], int(found[2])), reason.strip())
        elif record.levelno >= logging.WARNING:
            self.skips.append(" ".join(text.split()))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        loggers = [logging.getLogger(name) for name in _LOGGERS]
        saved = [(logger.level, logger.propagate) for logger in loggers]
        for logger in loggers:
            logger.addHandler(self)
            logger.setLevel(logging.DEBUG if logger.name.endswith("breaks") else logging.WARNING)
            logger.propagate = False
        try:
            yield
        finally:
            for logger, (level, propagate) in zip(loggers, saved, strict=True):
                logger.removeHandler(self)
                logger.setLevel(level)
                logger.propagate = propagate


def failed_guards() -> list[tuple[str, str]]:
    """The function and the reason of each recompile since `reset_compiler`."""
    failures = torch._dynamo.utils.guard_failures
    return [
        (code.co_name, re.sub(r"^\d+/\d+: |  +#.*", "", str(reason).strip().partition("\n")[0]))
        for code, reasons in failures.items()
        for reason in reasons
    ]


@contextlib.contextmanager
def generated_code() -> Iterator[list[str]]:
    """Collects the module that Inductor writes for each graph."""
    from torch._inductor.graph import GraphLowering

    modules: list[str] = []
    before, GraphLowering.save_output_code = GraphLowering.save_output_code, modules.append
    try:
        yield modules
    finally:
        GraphLowering.save_output_code = before


def is_compiled_call(event: str) -> bool:
    return event.startswith("## Call CompiledFxGraph")


def reset_compiler() -> None:
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch._dynamo.utils.clear_compilation_metrics()


def cold_caches() -> contextlib.AbstractContextManager[None]:
    """Empty Inductor and Triton caches, in the worker's own folder."""
    return torch._inductor.utils.fresh_cache(dir=str(Path.cwd()))


def share_assembler_with_pool() -> None:
    """Call before Triton is first used.

    Inductor's pool assembles with the ptxas that torch ships. The main process switches to it only after
    Triton has put another one's version into its cache keys. So it misses all that the pool has built, and
    compiles every autotuning candidate again, one by one.
    """
    from torch._inductor.runtime import compile_tasks

    if choose := getattr(compile_tasks, "_set_triton_ptxas_path", None):
        choose()


def start_compile_pool() -> None:
    """Until the pool is ready, Inductor builds Triton kernels one by one."""
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.use_process_pool()


def wait_for_compile_pool() -> None:
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.wait_pool_ready()


def mark_static(tensor: torch.Tensor) -> None:
    """Lets Inductor's CUDA graphs read an input where it is, as a graph captured by hand does."""
    torch._dynamo.mark_static_address(tensor)


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def raw_events(profile: torch.profiler.profile) -> list[Any]:
    """Far quicker than `profile.events()`, which builds a tree of them."""
    assert profile.profiler is not None
    return profile.profiler.kineto_results.events()  # type: ignore[union-attr]


@contextlib.contextmanager
def settings_restored() -> Iterator[None]:
    """Undoes what a case changes globally. torchao's quantize_, for one, retunes Inductor."""
    configs: list[Any] = [torch._inductor.config, torch._dynamo.config]
    saved = [config.get_config_copy() for config in configs]
    precision, dtype = torch.get_float32_matmul_precision(), torch.get_default_dtype()
    threads, cudnn = (
        torch.get_num_threads(),
        (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32),
    )
    try:
        yield
    finally:
        for config, before in zip(configs, saved, strict=True):
            for key, value in config.get_config_copy().items():
                if key in before and value != before[key]:
                    setattr(config, key, before[key])
        torch.set_float32_matmul_precision(precision)
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = cudnn
