"""Quicker stand-ins for the parts of asv that dominate filing and publishing. The files read the same."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import asv.graph
import asv.results
import msgspec
from asv import util
from asv.graph import Graph
from asv_runner import statistics

_stock_stats, _stock_truncate = asv.results.compute_stats, util.truncate_float_list


@functools.cache
def _ranks(count: int) -> tuple[float, float]:
    """Those of the samples that bound the median's interval, which depend on their number alone."""
    _, stats = _stock_stats(range(count), 1)
    return stats["ci_99_a"], stats["ci_99_b"]


@functools.lru_cache(2**14, typed=True)
def _of_one(sample: float, number: int) -> tuple[float, dict[str, float]]:
    """Counts, such as bytes and graph breaks, recur from commit to commit."""
    return _stock_stats([sample], number)


def _stats(samples: list[float], number: int) -> tuple[float, dict[str, float]]:
    if len(samples) == 1:
        return _of_one(samples[0], number)
    if len(samples) < 8:  # with few, asv's interval is no longer two of the samples
        return _stock_stats(samples, number)
    ordered, (low, high) = sorted(samples), _ranks(len(samples))
    q_25, median, q_75 = (statistics.quantile(ordered, q) for q in (0.25, 0.5, 0.75))
    interval = {"ci_99_a": ordered[int(low)], "ci_99_b": ordered[int(high)]}
    return median, {**interval, "q_25": q_25, "q_75": q_75, "repeat": len(samples), "number": number}


def _truncate(item: Any) -> Any:
    if not isinstance(item, list):
        return _stock_truncate(item)
    return [float(f"{value:.5g}") if type(value) is float else value for value in item]


def _write(path: str, data: dict[str, Any], api_version: int, compact: bool) -> None:
    """msgspec is far quicker with floats, but writes no NaN or Infinity. A suite's times have none."""

    def encoded(name: str, column: object, is_ours: bool) -> object:
        return column if is_ours and name == "samples" else msgspec.Raw(json.dumps(column))

    results = {
        benchmark: [
            encoded(name, column, benchmark.rpartition(".")[2] in ("time", "host_time"))
            for name, column in zip(data["result_columns"], row, strict=False)
        ]
        for benchmark, row in data["results"].items()
    }
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(msgspec.json.encode({**data, "results": results, "version": api_version}))


@contextlib.contextmanager
def applied() -> Iterator[None]:
    stock = asv.results.compute_stats, util.truncate_float_list, util.write_json
    asv.results.compute_stats, util.truncate_float_list, util.write_json = _stats, _truncate, _write
    try:
        yield
    finally:
        asv.results.compute_stats, util.truncate_float_list, util.write_json = stock


class _MeasuredOnly(NamedTuple):
    """A pool that is spared the series with no value: most of a suite's grid, on any one machine."""

    pool: Any

    def apply_async(self, detect: Any, arguments: tuple[list[Any]]) -> Any:
        is_measured = any(value is not None for _, value, _ in arguments[0])
        return self.pool.apply_async(detect, arguments) if is_measured else []


class QuickGraph(Graph):
    """asv asks for a graph's steps once for each case of the suite, and walks them all each time."""

    @functools.cached_property
    def _found(self) -> Any:
        return super().get_steps()

    def get_steps(self) -> Any:
        return self._found

    def detect_steps(self, pool: Any = None) -> None:
        super().detect_steps(pool and _MeasuredOnly(pool))


def hasten_publishing() -> None:
    asv.graph.Graph = QuickGraph
    util.sanitize_filename = functools.cache(util.sanitize_filename)
