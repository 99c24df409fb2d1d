"""Turns a workload into a callable step, in each of the three modes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from sparse_compile.harness import torch_internals
from sparse_compile.harness.cases import Mode
from sparse_compile.harness.torch_internals import tensors
from sparse_compile.harness.workload import Workload

WARM_UP_STEPS = 3  # Inductor's graphs take that many: one to compile, one to record, one to replay


class Result(NamedTuple):
    output: Any
    gradients: dict[str, torch.Tensor | None] = {}
    loss: torch.Tensor | None = None


Step = Callable[[], Result]


def leaves_of(model: Callable[..., Any], arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
    """What gets a gradient, by name."""
    named: dict[str, torch.Tensor] = {f"input {i}": tensor for i, tensor in enumerate(tensors(arguments))}
    if isinstance(model, nn.Module):
        named |= model.named_parameters()
    return {name: tensor for name, tensor in named.items() if tensor.requires_grad}


def trained_leaves(workload: Workload) -> dict[str, torch.Tensor]:
    """Includes what only the optimizer knows of, as when the model is a plain function."""
    leaves = leaves_of(workload.model, workload.arguments)
    named = set(map(id, leaves.values()))
    others = (p for p in optimized(workload) if p.requires_grad and id(p) not in named)
    return leaves | {f"parameter {i}": parameter for i, parameter in enumerate(others)}


def optimized(workload: Workload) -> list[torch.Tensor]:
    groups = workload.optimizer.param_groups if workload.optimizer else []
    return [parameter for group in groups for parameter in group["params"]]


def backward(output: Any, gradients: Sequence[torch.Tensor]) -> None:
    """`gradients` has one for each tensor of the output."""
    pairs = [pair for pair in zip(tensors(output), gradients, strict=True) if pair[0].requires_grad]
    torch.autograd.backward([tensor for tensor, _ in pairs], [gradient.to(t.dtype) for t, gradient in pairs])


@contextlib.contextmanager
def without_dropout(model: Callable[..., Any]) -> Iterator[bool]:
    """Sets every active dropout rate to 0, and yields whether there was one."""
    rates = [
        (module, name, rate)
        for module in (model.modules() if isinstance(model, nn.Module) else [])
        for name, rate in vars(module).items()
        if module.training and isinstance(rate, float) and rate > 0
        if "drop" in name or (name == "p" and "Drop" in type(module).__name__)
    ]
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    try:
        yield bool(rates)
    finally:
        for module, name, rate in rates:
            setattr(module, name, rate)


class Program:
    """A workload in one mode. Steps are to be called with autograd on exactly if the workload trains."""

    def __init__(self, workload: Workload, mode: Mode, device: torch.device) -> None:
        self._workload, self._mode, self._device = workload, mode, device
        self._leaves = trained_leaves(workload)
        self._model, self._loss = workload.model, workload.loss
        self._update = _update_function(workload)
        self._forwards = [region.forward for region in workload.regions]
        if mode is Mode.MAX_AUTOTUNE:
            compiler = functools.partial(self._compiler, mode="max-autotune")
            self._install(compiler(workload.model), map(compiler, self._forwards))
            if not workload.regions:
                self._loss = self._loss and compiler(self._loss)
                self._update = self._update and compiler(self._update)
            for tensor in tensors(workload.arguments):
                torch_internals.mark_static(tensor)

    def _compiler(self, function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
        return torch.compile(function, backend=self._workload.backend, dynamic=False, **settings)

    def _install(self, model: Callable[..., Any], forwards: Iterable[Callable[..., Any]]) -> None:
        for region, forward in zip(self._workload.regions, forwards, strict=True):
            region.forward = forward  # Module.compile would skip the classes of torch.nn
        if not self._workload.regions:
            self._model = model

    @contextlib.contextmanager
    def untuned(self) -> Iterator[None]:
        """For a compile that is checked and never timed: max-autotune, less its search for launch sizes."""
        timed = self._model, [region.forward for region in self._workload.regions]
        if self._mode is Mode.MAX_AUTOTUNE:
            compiler = functools.partial(
                self._compiler, options={"max_autotune": True, "triton.cudagraphs": True}
            )
            self._install(compiler(self._workload.model), map(compiler, self._forwards))
        yield
        self._install(*timed)

    def forward(self) -> Callable[[], Any]:
        model, arguments, dtype = self._model, self._workload.arguments, self._workload.autocast
        marks_steps = self._mode is Mode.MAX_AUTOTUNE and self._device.type == "cuda"

        def run() -> Any:
            if marks_steps:
                torch.compiler.cudagraph_mark_step_begin()
            if dtype is None:
                return model(*arguments)
            with torch.autocast(self._device.type, dtype):
                return model(*arguments)

        return run

    def step(self, output_gradients: Sequence[torch.Tensor], whole: bool) -> Step:
        """With `whole` off, the loss and the update are left out: that is the step that can be checked."""
        forward, leaves = self.forward(), self._leaves
        loss_of, update = (self._loss, self._update) if whole else (None, None)

        def infer() -> Result:
            return Result(forward())

        def train() -> Result:
            for leaf in leaves.values():
                leaf.grad = None
            output, loss = forward(), None
            if loss_of is None:
                backward(output, output_gradients)
            else:
                (loss := loss_of(output)).backward()
            if update is not None:
                update()
            gradients = {name: leaf.grad for name, leaf in leaves.items()}
            detached = [tensor.detach() for tensor in tensors(output)]
            return Result(detached, gradients, None if loss is None else loss.detach())

        step = train if self._workload.trains else infer
        return Captured(step) if self._mode is Mode.CUDAGRAPH else step


def _update_function(workload: Workload) -> Callable[[], None] | None:
    optimizer, limit, parameters = workload.optimizer, workload.max_grad_norm, optimized(workload)
    if optimizer is None:
        return None

    def update() -> None:
        if limit is not None:
            nn.utils.clip_grad_norm_(parameters, limit)
        optimizer.step()

    return update


class Captured:
    """A step that runs eagerly at first, is then captured whole, and from there on is replayed.

    Every call does exactly one step's work, so a training run takes the same course as in the other modes.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        self._eager_steps = WARM_UP_STEPS - 1
        self._graph = torch.cuda.CUDAGraph()
        self._result: Result | None = None

    def __call__(self) -> Result:
        if self._result is None:
            if self._eager_steps:
                return self._warm_up()
            self._result = self._capture()
        self._graph.replay()
        return self._result

    def _warm_up(self) -> Result:
        self._eager_steps -= 1
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = self._step()
        torch.cuda.synchronize()
        return result

    def _capture(self) -> Result:
        with torch.cuda.graph(self._graph, stream=self._stream):
            result = self._step()
        # A kernel that escaped the capture has just run, and its result must not pass for the replay's.
        segments = [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == self._graph.pool()]
        for tensor in tensors(result):
            is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
            if is_plain and any(0 <= tensor.data_ptr() - s["address"] < s["total_size"] for s in segments):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        return result
