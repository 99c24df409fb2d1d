"""Holds the harness's times against a timer that shares no code with it. Needs a GPU.

    sparse-compile run -b LinearInference --format json > run.json
    python scripts/check_timer.py run.json

The harness uses CUDA events, takes turns, and evicts L2 by reading. This uses the wall clock over one long
stretch, and keeps L2 cold by rotating through copies of the layer.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.linear import LinearInference


def make_call(case: dict) -> Callable[[], object]:
    shape = case["M"], case["K"], case["N"]
    workload = LinearInference().build(shape, case["variant"], torch.device("cuda"), case["dtype"])
    model, x = workload.model, workload.inputs
    for _ in range(3):
        model(x)
    if case["mode"] == "eager":
        return lambda: model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    return lambda operands=(model, x, y): graph.replay()


def wall_time(calls: list[Callable[[], object]], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        for call in calls:
            call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats / len(calls)


@torch.no_grad()
def independent_time(case: dict) -> float:
    dense_bytes = 2 * (case["M"] * case["K"] + case["K"] * case["N"] + case["M"] * case["N"])
    copies = 1 + 8 * torch.cuda.get_device_properties(0).L2_cache_size // dense_bytes
    calls = [make_call(case) for _ in range(copies)]
    repeats = max(1, round(0.25 / wall_time(calls, 5) / copies))
    return statistics.median([wall_time(calls, repeats) for _ in range(4)][1:])


def main(path: str) -> int:
    worst = 0.0
    for case in json.loads(Path(path).read_text())["cases"]:
        if case["suite"] == "linear.LinearInference" and case["time"] and case["mode"] != "max-autotune":
            other = independent_time(case)
            gap = case["time"] / other - 1
            worst = max(worst, abs(gap))
            name = " ".join(case[key] for key in ("shape", "dtype", "variant", "mode"))
            print(f"{name:<50} harness {case['time'] * 1e6:8.1f} µs  wall {other * 1e6:8.1f} µs  {gap:+.1%}")
    print(f"largest gap {worst:.1%}")
    return int(worst > 0.05)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
