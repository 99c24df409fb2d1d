"""Holds the harness's times against a timer that shares no code with it. Needs a GPU.

    sparse-compile run -b LinearInference --format json > run.json
    python scripts/check_timer.py run.json

The harness uses CUDA events, takes turns, and evicts L2 by reading. This uses the wall clock over one long
stretch, and keeps L2 cold by rotating through copies of the layer.
"""

import functools
import json
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.linear import LinearInference

Call = Callable[[], object]


def layer_call(case: dict) -> Call:
    shape = case["M"], case["K"], case["N"]
    workload = LinearInference().build(shape, case["variant"], torch.device("cuda"), case["dtype"])
    return functools.partial(workload.model, workload.inputs)


def wall_time(calls: list[Call], graphed: bool) -> float:
    """Seconds a call, with the calls in a loop or all in one graph."""

    def each() -> None:
        for call in calls:
            call()

    each()
    if graphed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            each()

    def stretch(repeats: int) -> float:
        def run() -> None:
            for _ in range(repeats):
                graph.replay() if graphed else each()
            torch.cuda.synchronize()

        torch.cuda.synchronize()
        return timeit.timeit(run, number=1) / repeats

    repeats = max(1, round(0.2 / stretch(10)))
    return statistics.median([stretch(repeats) for _ in range(4)][1:]) / len(calls)


@torch.no_grad()
def independent_time(case: dict) -> float:
    m, k, n = case["M"], case["K"], case["N"]
    graphed, call = case["mode"] == "cudagraph", layer_call(case)
    if m > 64:  # the data sweeps L2 by itself
        return wall_time([call], graphed)
    copies = 1 + 4 * torch.cuda.get_device_properties(0).L2_cache_size // (k * n)
    cold = wall_time([layer_call(case) for _ in range(copies)], graphed)
    if not graphed:
        return cold
    # The harness replays one call at a time. Rotating through dozens of graphs is slow in itself, so the
    # copies share a graph, and what a replay of its own costs a call is measured on one warm layer.
    return cold + wall_time([call], graphed) - wall_time([call] * copies, graphed)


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
