"""Under max-autotune, chooses a product's tiling by measurement, and keeps it in Inductor's cache folder."""

from __future__ import annotations

import functools
import hashlib
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses.fake_tensor import unset_fake_temporarily
from triton.testing import do_bench

from sparse_compile.inductor.calls import Call, value
from sparse_compile.kernels import heuristics, jit
from sparse_compile.kernels.heuristics import Tiling
from sparse_compile.kernels.launch import gpu_of
from sparse_compile.kernels.product import Form
from sparse_compile.kernels.sparse_gemm import cubin, sparse_gemm
from sparse_compile.ops import blocks, pattern
from sparse_compile.ops.backends import ACTIVATIONS
from sparse_compile.ops.quantize import quantize_rows

FORMAT = 1

_CANDIDATES = 6
_MARGIN = 0.97  # a rival must take less than this of the heuristic's time: timings are no finer
_CHECKED_ROWS = 512
_TOLERANCE = 1e-2  # of any one row; rounding stays under half of it


class Problem(NamedTuple):
    backend: str
    form: Form
    m: int
    n: int
    k: int
    device: int

    @classmethod
    def of(cls, call: Call) -> Problem:
        x = value(call.x)
        form = Form(x.dtype, call.dtype or x.dtype, call.activation, call.residual is not None)
        return cls(call.backend, form, x.shape[:-1].numel(), call.out_features, x.shape[-1], x.device.index)

    def candidates(self) -> list[Tiling]:
        """The heuristic's favourite first."""
        sizes = self.m, self.n, self.k * self.form.operand.itemsize
        return heuristics.ranked(self.backend, self.form, *sizes, gpu_of(self.device))[:_CANDIDATES]

    def path(self) -> Path:
        card = torch.cuda.get_device_name(self.device)
        key = repr((FORMAT, self[:-1], card, self.candidates(), jit.sources_hash()))
        return Path(cache_dir(), "sparse_compile", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json")


class _Trial:
    """Random operands, and what some rows of the result must be."""

    def __init__(self, problem: Problem) -> None:
        _, form, m, n, k, index = problem
        device = torch.device("cuda", index)
        generator = torch.Generator(device).manual_seed(0)  # the user's own stays as it is
        randn = functools.partial(torch.randn, device=device, dtype=form.element, generator=generator)
        x, weight, bias = randn(m, k), pattern.prune(randn(n, k) / k**0.5), randn(n)
        residual, scales = randn(m, n) if form.residual else None, None
        self._rows = rows = (
            torch.linspace(0, m - 1, min(m, _CHECKED_ROWS), device=device).long().clamp_max(m - 1)
        )
        if form.scaled:
            (x, x_scale), (weight, w_scale) = (
                quantize_rows(x, form.operand),
                quantize_rows(weight, form.operand),
            )
            scales = x_scale, w_scale.flatten()
        with torch.autocast("cuda", enabled=False):
            y = x.view(torch.uint8)[rows].view(x.dtype).float() @ weight.float().t()
        y = ACTIVATIONS[form.activation]((y if scales is None else y * scales[0][rows] * scales[1]) + bias)
        self._expected = y if residual is None else y + residual[rows]
        self._operands = x, blocks.pack(weight), bias, n, scales, form.element, form.activation, residual

    def run(self, tiling: Tiling) -> torch.Tensor:
        return sparse_gemm(tiling, *self._operands)

    def is_right(self, tiling: Tiling) -> bool:
        y, norms = self.run(tiling), self._expected.norm(dim=1)
        errors = (y[self._rows] - self._expected).norm(dim=1)
        y.fill_(torch.nan)  # the next candidate gets this memory, and must not inherit a result
        return bool((errors <= _TOLERANCE * norms.clamp_min(norms.mean())).all())


def _measure(problem: Problem) -> dict[str, float]:
    """Milliseconds, of each candidate that is right."""
    candidates, trial = problem.candidates(), _Trial(problem)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tiling: cubin(tiling, problem.form, gpu_of(problem.device)), candidates))
    times = {}
    for tiling in candidates:
        if trial.is_right(tiling):
            # Long enough to reach the power limit, at which large tiles overtake others.
            run = functools.partial(trial.run, tiling)
            times[heuristics.name_of(tiling)] = do_bench(run, warmup=40, rep=40, return_mode="median")
        else:
            warnings.warn(f"{tiling} gives wrong results for {problem}, and is left out", stacklevel=1)
    if not times:
        raise RuntimeError(f"no tiling gives right results for {problem}")
    return times


def stored_tiling(problem: Problem) -> str | None:
    path = problem.path()
    return json.loads(path.read_bytes())["tiling"] if path.is_file() else None


def best_tiling(problem: Problem) -> str:
    if tiling := stored_tiling(problem):
        return tiling
    with unset_fake_temporarily(), torch.cuda.device(problem.device):
        times = _measure(problem)
    favourite, fastest = next(iter(times)), min(times, key=times.__getitem__)
    tiling = fastest if times[fastest] < _MARGIN * times[favourite] else favourite
    entry = {"format": FORMAT, "problem": repr(problem), "tiling": tiling, "milliseconds": times}
    write_atomic(str(problem.path()), json.dumps(entry), make_dirs=True)
    return tiling
