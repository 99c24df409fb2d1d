"""A run as Markdown, CSV or JSON. The last two have the same fields, in seconds and bytes."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Sequence

from sparse_compile.harness.cases import Case
from sparse_compile.report import units
from sparse_compile.report.rows import Row, provenance

FORMAT = 1

Fields = dict[str, str | float | bool | None]


def identity(case: Case, taken: Iterable[str]) -> Fields:
    """A suite's own axes are columns too. One named like a column of ours gets a prefix."""
    tail: Fields = {"variant": case.variant, "peer": case.peer, "mode": case.mode.value}
    reserved = {"suite", "shape", *tail, *taken}
    axes = [*case.dimensions.items(), *case.parameters]
    own = {f"parameter {name}" if name in reserved else name: value for name, value in axes}
    return {"suite": case.suite, "shape": case.shape, **own, **tail}


def case_fields(case: Case) -> Fields:
    return identity(case, ())


def row_fields(row: Row) -> Fields:
    record, seen = row.record, row.record.inspection
    compilation = seen.compilation if seen else None
    before, after = (seen and seen.losses) or (None, None)
    figures: Fields = {
        "state": record.state.value,
        "known": record.known,
        "time": row.time,
        "baseline_time": row.baseline_time,
        "speedup": row.speedup,
        "tflops": row.tflops,
        "host_time": row.host_time,
        "peak_memory": row.peak_memory,
        "compile_time": row.compile_time,
        "graph_breaks": compilation.graph_breaks if compilation else None,
        "recompiles": compilation.recompiles if compilation else None,
        "error": seen.error if seen else None,
        "correct": row.correct,
        "contiguous": seen.contiguous if seen else None,
        "loss_before": before,
        "loss_after": after,
        "reason": record.reason,
        "notes": "; ".join(row.notes),
        "machine": record.machine.name,
        "stack": record.stack.name,
        "commit": record.source.commit,
        "uncommitted": record.source.changes is not None,
    }
    return identity(row.case, figures) | figures


def _readable(row: Row) -> Fields:
    seen = row.record.inspection
    losses = seen and seen.losses
    figures: Fields = {
        "time": units.seconds(row.time),
        f"{row.case.baseline} time": units.seconds(row.baseline_time),
        "speed-up": units.ratio(row.speedup),
        "TFLOP/s": units.digits(row.tflops),
        "memory": units.size(row.peak_memory),
        "compile": units.seconds(row.compile_time),
        "loss, 20 steps": " to ".join(map(units.digits, losses)) if losses else "",
        "correct": row.correct,
        "contiguous": seen.contiguous if seen else None,
        "state": row.record.outcome,
        "remarks": row.remark,
    }
    hidden = ("suite", "shape") if row.case.dimensions else ("suite",)
    return {
        name: value for name, value in identity(row.case, figures).items() if name not in hidden
    } | figures


def _columns(table: Sequence[Fields]) -> list[str]:
    """Every row's columns. One that only later rows have stays beside its left neighbour."""
    columns: list[str] = []
    for fields in table:
        position = 0
        for name in fields:
            if name not in columns:
                columns.insert(position, name)
            position = columns.index(name) + 1
    return columns


def markdown_text(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "", True: "yes", False: "no"}[value]
    return re.sub(r"[\\`*_\[\]<>|&~$@#]", r"\\\g<0>", " ".join(str(value).split()))


def markdown_table(table: Sequence[Fields]) -> str:
    columns = [
        name for name in _columns(table) if any(fields.get(name) not in (None, "") for fields in table)
    ]
    lines: list[Sequence[object]] = [
        columns,
        ["---"] * len(columns),
        *([fields.get(name) for name in columns] for fields in table),
    ]
    return "".join(f"| {' | '.join(map(markdown_text, line))} |\n" for line in lines)


def _markdown(rows: Sequence[Row]) -> str:
    sections = [
        f"### {markdown_text(suite)}\n\n{markdown_table([_readable(row) for row in group])}"
        for suite, group in itertools.groupby(rows, lambda row: row.case.suite)
    ]
    return "\n".join([f"{markdown_text(provenance(rows[-1].record))}\n", *sections])


def csv_table(table: Sequence[Fields]) -> str:
    def text(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    columns, out = _columns(table), io.StringIO()
    lines: list[Sequence[object]] = [columns, *([fields.get(name) for name in columns] for fields in table)]
    csv.writer(out).writerows(map(text, line) for line in lines)
    return out.getvalue()


def json_table(table: Sequence[Fields]) -> str:
    return json.dumps({"format": FORMAT, "cases": table}, indent=2) + "\n"


TABLES: dict[str, Callable[[Sequence[Fields]], str]] = {
    "markdown": markdown_table,
    "csv": csv_table,
    "json": json_table,
}


def export(rows: Sequence[Row], form: str) -> str:
    return _markdown(rows) if form == "markdown" else TABLES[form]([row_fields(row) for row in rows])
