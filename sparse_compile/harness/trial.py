"""One case inside a worker: build, compile, inspect and check it, then hold it ready for its turns."""

import contextlib
import gc
import linecache
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from sparse_compile.harness import check, memory, peaks, profiling, steps, torch_internals
from sparse_compile.harness.cases import Mode
from sparse_compile.harness.discovery import Recipe
from sparse_compile.harness.errors import Unsupported, UsageError, Wrong
from sparse_compile.harness.messages import Fault, Pace, Progress, Turn
from sparse_compile.harness.records import Break, Compilation, Inspection, Picture
from sparse_compile.harness.steps import WARM_UP_STEPS, Program, Result, Step
from sparse_compile.harness.suite import require
from sparse_compile.harness.timers import CpuTimer, GpuTimer, stays_in_l2
from sparse_compile.harness.torch_internals import tensors
from sparse_compile.harness.workload import Workload

LOSS_STEPS = 20
_PICTURE_SIDE = 64


def warm_up_process(device: torch.device, compiler: bool) -> None:
    """Pays what a process pays once, so that no case's figures depend on its being the first."""
    torch_internals.share_assembler_with_pool()
    if compiler and device.type == "cuda":
        torch_internals.start_compile_pool()

    def tiny_model(x: torch.Tensor) -> torch.Tensor:
        return (x @ x).sin().sum()

    def small_step(model: Callable[[torch.Tensor], torch.Tensor] = tiny_model) -> Result:
        model(torch.ones(64, 64, device=device, requires_grad=True)).backward()
        return Result(None)

    profiling.profile(small_step, device)
    if compiler:
        small_step(torch.compile(tiny_model, mode="max-autotune-no-cudagraphs"))
        if device.type == "cuda":
            torch_internals.wait_for_compile_pool()
        torch_internals.reset_compiler()
    _settle(device)


def import_ahead(apis: list[str], device: torch.device) -> None:
    with torch_internals.settings_restored():
        for api in apis:
            with contextlib.suppress(Unsupported):
                require(api)
    _settle(device)


def _settle(device: torch.device) -> None:
    memory.release(device)
    gc.freeze()  # what outlives a case is mostly modules, which later collections need not walk again


def _plain(figure: float | None) -> float | None:
    """One that was worked out from a mask is a tensor or a NumPy scalar, and a record holds neither."""
    return None if figure is None else float(figure)


def _picture(mask: torch.Tensor | None) -> Picture | None:
    """A large mask is shrunk: a cell is then set if any of those behind it is."""
    if mask is None:
        return None
    rows, columns = (min(side, _PICTURE_SIDE) for side in mask.shape)
    cells = torch.nn.functional.adaptive_max_pool2d(
        mask.cpu().bool().float()[None], (rows, columns)
    ).flatten()
    bits = torch.nn.functional.pad(cells, (0, -len(cells) % 8)).view(-1, 8).long()
    return Picture(rows, columns, bytes((bits << torch.arange(7, -1, -1)).sum(1).tolist()))


class Trial:
    def __init__(self, device: torch.device, reuse_caches: bool, export: Path | None = None) -> None:
        """`export` is a folder for a trace of the step and for Inductor's code."""
        self._device, self._reuse_caches, self._export = device, reuse_caches, export
        self._scope = contextlib.ExitStack()
        self._spent = {"build": 0.0, "compile": 0.0}
        self._notes: list[str] = []
        self._inspection: Inspection | None = None
        self._step: Step | None = None
        self._timer: CpuTimer | None = None

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self._synchronize()
        start = time.perf_counter()
        try:
            yield
            self._synchronize()
        finally:
            self._spent[name] += time.perf_counter() - start

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _build(self, recipe: Recipe) -> Workload:
        if recipe.variant.needs:
            require(recipe.variant.needs, recipe.variant.install)
        torch.manual_seed(0)
        workload = recipe.suite().build(recipe.shape, recipe.variant.name, self._device, **recipe.parameters)
        if not isinstance(workload, Workload):
            raise UsageError(f"build returned {type(workload).__name__}, not a Workload")
        parameters = list(workload.model.parameters()) if isinstance(workload.model, torch.nn.Module) else []
        placed = {tensor.device.type for tensor in [*tensors(workload.arguments), *parameters]}
        if placed and self._device.type not in placed:
            raise UsageError(f"build was given the device {self._device}, and put nothing on it")
        return workload

    def prepare(self, recipe: Recipe) -> None:
        device, case = self._device, recipe.entry.case
        self._scope.enter_context(torch_internals.settings_restored())
        if case.mode is Mode.MAX_AUTOTUNE and not self._reuse_caches:
            self._scope.enter_context(torch_internals.cold_caches())
        not_ours = memory.in_use(device)

        with self._phase("build"):
            workload = self._build(recipe)
            self._scope.enter_context(torch.set_grad_enabled(workload.trains))
            # One eager pass shows the output's shape, and loads kernels that are not the compiler's to build.
            with torch.no_grad():
                output = Program(workload, Mode.EAGER, device).forward()()
        tolerance = check.tolerance(workload, output)
        gradients = check.output_gradients(output) if workload.trains else []
        output_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors(output))
        del output

        expected = check.expected_values(workload, gradients, device)
        workload = replace(workload, reference=None)
        memory.release(device)
        initial = [parameter.detach().clone() for parameter in steps.optimized(workload)]
        for_check = memory.footprint([*expected.values(), *initial], device)
        cold_l2 = stays_in_l2(memory.in_use(device) - not_ours - for_check, output_bytes, device)

        program = Program(workload, case.mode, device)
        self._step = step = program.step(gradients, whole=True)
        modules = self._scope.enter_context(torch_internals.generated_code()) if self._export else []
        compilation, losses = self._warm_up(step, workload, case.mode)
        peak = memory.peak(step, list(steps.trained_leaves(workload).values()), device) - not_ours - for_check
        if workload.loss is not None:
            peak -= memory.footprint(gradients, device)
        profile = profiling.profile(step, device)
        self._note_paths_not_taken(case.mode, compilation, profile)
        if self._export:
            profiling.write_trace(step, device, self._export / "trace.json")
            for number, module in enumerate(modules, 1):
                (self._export / f"graph{number}.py").write_text(module)

        with torch.no_grad():
            for parameter, value in zip(steps.optimized(workload), initial, strict=True):
                parameter.copy_(value)
        with self._checkable(program, workload, gradients) as result:
            actual = check.values(result)
            verdict = check.compare(actual, expected, workload.check_rows, tolerance)
            first = next(iter(actual.values()), torch.empty(0))
            self._inspection = Inspection(
                error=verdict.error,
                tolerance=tolerance,
                fingerprint=check.fingerprint(first),
                contiguous=first.is_contiguous(),
                peak_memory=peak,
                graphed=profile.graphed,
                kernels=profile.abridged(),
                compilation=compilation,
                losses=losses,
                flops=_plain(workload.flops),
                bytes=_plain(workload.bytes),
                precision=peaks.precision_of(
                    [workload.autocast, *(tensor.dtype for tensor in [*tensors(workload.arguments), first])]
                ),
                ideal_speedup=_plain(workload.ideal_speedup),
                ideal_saving=_plain(workload.ideal_saving),
                mask=_picture(workload.mask),
            )
        if complaint := verdict.complaint or profile.broken_promise(case.variant, workload.must_run):
            raise Wrong(complaint)
        self._timer = GpuTimer(step, cold_l2, profile.launches) if device.type == "cuda" else CpuTimer(step)
        self._counts_before_timing = torch_internals.compiler_counts()

    def _warm_up(
        self, step: Step, workload: Workload, mode: Mode
    ) -> tuple[Compilation | None, tuple[float, float] | None]:
        """Takes the first steps, which compile or capture, and which start the loss on its way."""
        losses: list[float] = []

        def advance(count: int) -> None:
            for _ in range(count):
                if (loss := step().loss) is not None:
                    losses.append(float(loss))
            self._synchronize()

        log = torch_internals.CompilerLog()
        with self._phase("compile"), log.listening():
            advance(1)
            memory.watch(self._device)
            advance(WARM_UP_STEPS - 1)
        start = time.perf_counter()
        advance(1)
        compile_time = self._spent["compile"] - WARM_UP_STEPS * (time.perf_counter() - start)
        if follows_loss := workload.optimizer is not None and workload.loss is not None:
            advance(LOSS_STEPS - WARM_UP_STEPS)

        compilation = None
        if mode is Mode.MAX_AUTOTUNE:
            counts = torch_internals.compiler_counts()
            compilation = Compilation(
                backend=workload.backend,
                regional=bool(workload.regions),
                compiled=counts.graphs > 0,
                time=None if self._reuse_caches else round(max(compile_time, 0), 3),
                graph_breaks=counts.graph_breaks,
                recompiles=counts.recompiles,
                breaks=tuple(
                    Break(file, line, linecache.getline(file, line).strip(), reason)
                    for (file, line), reason in log.breaks.items()
                ),
                recompile_reasons=tuple(dict.fromkeys(map(": ".join, torch_internals.failed_guards()))),
                cudagraph_skips=tuple(dict.fromkeys(log.skips)),
            )
        is_finite = all(map(math.isfinite, losses))
        return compilation, (losses[0], losses[LOSS_STEPS]) if follows_loss and is_finite else None

    @contextlib.contextmanager
    def _checkable(
        self, program: Program, workload: Workload, gradients: list[torch.Tensor]
    ) -> Iterator[Result]:
        """A result of the very step that is timed, unless dropout, a loss or an update is in the way."""
        assert self._step is not None
        with contextlib.ExitStack() as scope:
            scope.enter_context(check.only_rows(gradients, workload.check_rows))
            if drops := scope.enter_context(steps.without_dropout(workload.model)):
                scope.enter_context(program.untuned())
            step = self._step
            if drops or workload.loss is not None or workload.optimizer is not None:
                step = program.step(gradients, whole=False)
                with self._phase("compile"):
                    for _ in range(WARM_UP_STEPS):
                        step()
            yield step()

    def _note_paths_not_taken(
        self, mode: Mode, compilation: Compilation | None, profile: profiling.Profile
    ) -> None:
        self._notes += sorted(name for name in profile.ops if "not accelerated" in name)
        if compilation and not compilation.compiled:
            self._notes.append("nothing was compiled")
        if compilation and compilation.regional:
            self._notes.append("regional: only parts of the step were compiled")
        if mode is not Mode.EAGER and self._device.type == "cuda":
            if not profile.graphed:
                self._notes.append("ran without CUDA graphs")
            elif compilation and torch_internals.compiler_counts().cudagraph_skips:
                self._notes.append("ran partly without CUDA graphs")

    def turn(self, pace: Pace = Pace()) -> Turn:
        assert self._timer is not None
        return self._timer.turn(pace)

    def check_still_finite(self) -> None:
        """Testing this within the step would break graphs and captures."""
        assert self._step is not None
        if complaint := check.not_finite(check.values(self._step())):
            raise Wrong(f"after the timed steps, {complaint}")
        if torch_internals.compiler_counts().graphs > self._counts_before_timing.graphs:
            self._notes.append("compiled again while it was being timed")

    def progress(self, fault: Fault | None, versions: dict[str, str]) -> Progress:
        held = 0
        if fault is None and self._inspection is not None:
            held = self._inspection.peak_memory
            if self._device.type == "cuda":
                torch.cuda.empty_cache()
                held = max(held, torch.cuda.memory_reserved())
        spent = self._spent
        return Progress(
            fault, self._inspection, tuple(self._notes), versions, spent["build"], spent["compile"], held
        )

    def close(self) -> None:
        self._step = self._timer = None
        torch_internals.reset_compiler()
        self._scope.close()
        _settle(self._device)
