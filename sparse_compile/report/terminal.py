"""The table that ends a run."""

import itertools
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sparse_compile.harness.records import State
from sparse_compile.report import units
from sparse_compile.report.rows import Row, provenance

_FIGURES = ("time", "speed-up", "memory", "compile")


def _table(rows: Sequence[Row], footnotes: dict[str, int]) -> Table:
    table = Table(
        Column("mode", overflow="fold"),
        Column("variant", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in _FIGURES),
        Column("state", overflow="fold"),
        show_edge=False,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    previous = None
    for row in rows:
        case, record = row.case, row.record
        mark = f" [{footnotes.setdefault(row.remark, len(footnotes) + 1)}]" if row.remark else ""
        figures = units.seconds(row.time), units.ratio(row.speedup), units.size(row.peak_memory)
        table.add_row(
            Text(case.mode if case.mode != previous else ""),
            Text(case.variant + ("*" if case.peer else "")),
            *figures,
            units.seconds(row.compile_time),
            Text(record.outcome + mark),
            style="red" if record.fails_run else None if record.state is State.OK else "dim",
        )
        previous = case.mode
    return table


def print_rows(console: Console, rows: Sequence[Row]) -> None:
    """A table for each shape of each suite. Reasons and notes follow as footnotes."""

    def heading(row: Row) -> str:
        parameters = (f"{axis} {value}" for axis, value in row.case.parameters)
        return f"{row.case.suite}: {', '.join([row.case.shape, *parameters])}"

    footnotes: dict[str, int] = {}
    console.print(Text(provenance(rows[-1].record) + "\n"), soft_wrap=True)
    for title, group in itertools.groupby(rows, heading):
        console.print(Text(title, "bold"), soft_wrap=True)
        console.print(_table(list(group), footnotes), "")
    if any(row.case.peer for row in rows):
        console.print("*   a peer's code")
    for remark, number in footnotes.items():
        console.print(Text(f"[{number}] {remark}"), soft_wrap=True)
