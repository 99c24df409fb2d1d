"""Compares a step's outputs and gradients with the workload's reference."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sparse_compile.harness import steps
from sparse_compile.harness.cases import Mode
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.steps import Program, Result
from sparse_compile.harness.torch_internals import tensors, tree_map_only
from sparse_compile.harness.workload import Workload

TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_GRADIENT = "the gradient of "
_FINGERPRINT_VALUES = 4096

Values = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Verdict:
    error: float | None
    complaint: str | None


def tolerance(workload: Workload, output: Any) -> float:
    """The workload's own, or that of the coarsest dtype in sight."""
    if workload.tolerance is not None:
        return workload.tolerance
    dtypes = [workload.autocast, *(tensor.dtype for tensor in tensors((workload.arguments, output)))]
    return max((TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES), default=0)


def output_gradients(output: Any) -> list[torch.Tensor]:
    """Random ones: a loss may well give most of a model no gradient to speak of."""
    gradients = []
    for seed, tensor in enumerate(tensors(output)):
        generator = torch.Generator(tensor.device).manual_seed(1000 + seed)
        noise = torch.randn(tensor.shape, device=tensor.device, generator=generator)
        gradients.append(torch.empty_like(tensor).copy_(noise))
    return gradients


@contextlib.contextmanager
def only_rows(gradients: Sequence[torch.Tensor], rows: int | None) -> Iterator[None]:
    """Zeroes the output gradient beyond `rows`, so that the weights get the slice's gradients."""
    rest = [] if rows is None else [(gradient[rows:], gradient[rows:].clone()) for gradient in gradients]
    for part, _ in rest:
        part.zero_()
    yield
    for part, saved in rest:
        part.copy_(saved)


def values(result: Result) -> Values:
    """A step's tensors, dense, under the names that messages use."""
    outputs = tensors(result.output)
    named = {"the output" if len(outputs) == 1 else f"output {i}": tensor for i, tensor in enumerate(outputs)}
    named |= {_GRADIENT + name: tensor for name, tensor in result.gradients.items() if tensor is not None}
    if result.loss is not None:
        named["the loss"] = result.loss
    return {name: tensor.to_dense().detach() for name, tensor in named.items()}


def _rows(tensor: torch.Tensor, rows: int | None) -> torch.Tensor:
    return tensor if rows is None or tensor.ndim == 0 else tensor[:rows]


def _sliced(named: Values, rows: int | None) -> Values:
    def is_batched(name: str) -> bool:
        return not name.startswith(_GRADIENT) or name.startswith(f"{_GRADIENT}input ")

    return {name: _rows(tensor, rows) if is_batched(name) else tensor for name, tensor in named.items()}


def _run_in_fp32(model: Callable[..., Any], workload: Workload, gradients: Sequence[torch.Tensor]) -> Values:
    def widen(tensor: torch.Tensor) -> torch.Tensor:
        part = _rows(tensor.detach(), workload.check_rows)
        dtype = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
        return part.to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    arguments = tree_map_only(torch.Tensor, widen, workload.arguments)
    precision, tf32 = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    with steps.without_dropout(model):
        output = model(*arguments)
        if workload.trains:
            steps.backward(output, [_rows(gradient, workload.check_rows) for gradient in gradients])
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32 = tf32
    return values(
        Result(output, {name: leaf.grad for name, leaf in steps.leaves_of(model, arguments).items()})
    )


def expected_values(workload: Workload, gradients: Sequence[torch.Tensor], device: torch.device) -> Values:
    """The reference's results. Gradients that it does not give are taken from the workload in eager mode."""
    reference, expected = workload.reference, {}
    if isinstance(reference, torch.Tensor):
        expected = _sliced(values(Result(reference.clone())), workload.check_rows)
    elif reference is not None:
        expected = _run_in_fp32(reference, workload, gradients)

    leaves = steps.trained_leaves(workload) if workload.trains else {}
    if isinstance(reference, torch.nn.Module) and workload.trains:
        known = steps.leaves_of(reference, workload.arguments)
        if strangers := [name for name in leaves if name not in known]:
            raise UsageError(f"the reference has no trainable parameter called {strangers[0]}")
        expected = {
            n: t for n, t in expected.items() if _GRADIENT not in n or n.removeprefix(_GRADIENT) in leaves
        }
    elif not expected or any(_GRADIENT + name not in expected for name in leaves):
        with steps.without_dropout(workload.model), only_rows(gradients, workload.check_rows):
            eager = values(Program(workload, Mode.EAGER, device).step(gradients, whole=False)())
        expected = {name: t.clone() for name, t in _sliced(eager, workload.check_rows).items()} | expected
        for leaf in leaves.values():
            leaf.grad = None
    return expected


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(tensor if tensor.dtype is torch.float64 else tensor.float())


def not_finite(named: Values) -> str | None:
    for name, tensor in named.items():
        if not tensor.isfinite().all():
            return f"{name} holds NaN or infinity"
    return None


def compare(actual: Values, expected: Values, rows: int | None, limit: float) -> Verdict:
    """Each tensor is judged alone, by |actual - expected| / |expected|."""
    if complaint := not_finite(actual):
        return Verdict(None, complaint)
    actual = _sliced(actual, rows)
    for name, tensor in expected.items():
        if name not in actual:
            return Verdict(None, f"{name} is missing")
        if actual[name].shape != tensor.shape:
            return Verdict(None, f"{name} has shape {tuple(actual[name].shape)}, not {tuple(tensor.shape)}")

    norms = {name: float(_norm(tensor)) for name, tensor in expected.items()}
    if not all(map(math.isfinite, norms.values())):
        return Verdict(None, "the reference holds NaN or infinity")
    if not any(norm for name, norm in norms.items() if _GRADIENT not in name):
        return Verdict(None, "the reference's output is empty or all zeros, which would prove nothing")

    # A gradient that is zero in theory, such as a key bias's, is rounding noise in practice. So none is
    # judged on a finer scale than a hundredth of the typical gradient's.
    sizes = sorted(norm / math.sqrt(expected[n].numel() or 1) for n, norm in norms.items() if _GRADIENT in n)
    errors = {}
    for name, tensor in expected.items():
        floor = 0.01 * sizes[len(sizes) // 2] * math.sqrt(tensor.numel()) if _GRADIENT in name else 0
        wide = torch.promote_types(tensor.dtype, torch.float32)
        distance = float(_norm(actual[name].to(wide) - tensor.to(actual[name].device, wide)))
        errors[name] = distance / max(norms[name], floor, 1e-30)
    worst = max(errors, key=lambda name: errors[name])
    complaint = f"{worst} has a relative error of {errors[worst]:.2e}, over the tolerance of {limit:.0e}"
    return Verdict(
        errors[worst] if math.isfinite(errors[worst]) else None, None if errors[worst] <= limit else complaint
    )


def fingerprint(output: torch.Tensor) -> tuple[float, ...]:
    """Five numbers that move when the output does."""
    flat = output.flatten()
    sample = flat[:: len(flat) // _FINGERPRINT_VALUES | 1].double().cpu()  # an odd step visits all columns
    directions = torch.randn(4, len(sample), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    numbers = [float(_norm(flat)), *(directions @ sample).tolist()]
    return tuple(float(f"{number:.6g}") for number in numbers if math.isfinite(number))
