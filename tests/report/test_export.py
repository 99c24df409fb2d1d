import csv
import io
import json

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from sparse_compile.harness.records import State
from sparse_compile.report import terminal, units
from sparse_compile.report.export import export
from sparse_compile.report.rows import rows

HOSTILE = "=1+1 | <b>bold</b> [red]x[/] *y* :smile:"


@pytest.fixture
def table(make_record):
    records = [
        make_record("dense", 2e-3),
        make_record("sparse", 5e-4),
        make_record("peer", state=State.WRONG, reason=HOSTILE),
    ]
    return rows(records, [record.case for record in records])


def test_derived_figures(table):
    dense, sparse, peer = json.loads(export(table, "json"))["cases"]
    assert (sparse["M"], sparse["K"], sparse["time"], sparse["baseline_time"]) == (4, 8, 5e-4, 2e-3)
    assert (dense["speedup"], sparse["speedup"], peer["speedup"]) == (1, 4, None)
    assert (sparse["tflops"], sparse["correct"], sparse["contiguous"], peer["correct"]) == (
        4,
        True,
        True,
        False,
    )


def test_no_speed_up_over_a_baseline_that_failed(make_record):
    records = [make_record("dense", state=State.FAILED), make_record("sparse")]
    assert rows(records, [record.case for record in records])[1].speedup is None


def test_text_stays_text_in_csv(table):
    assert list(csv.DictReader(io.StringIO(export(table, "csv"))))[2]["reason"] == f"'{HOSTILE}"


def test_text_stays_text_in_markdown(table):
    html = MarkdownIt().enable("table").render(export(table, "markdown"))
    assert f"<td>{HOSTILE.replace('<', '&lt;').replace('>', '&gt;')}</td>" in html
    assert "<td>500 µs</td>\n<td>2.00 ms</td>\n<td>4.00x</td>" in html


def test_text_stays_text_on_a_narrow_terminal(table):
    console = Console(file=io.StringIO(), width=60)
    terminal.print_rows(console, table)
    assert all(text in console.file.getvalue() for text in (f"[1] {HOSTILE}", "500 µs", "4.00x", "1.00 MiB"))


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(9.996e-4, "1.00 ms"), (9.9949e-6, "9.99 µs"), (0, "0 µs"), (1234.5, "1230 s"), (None, "")],
)
def test_units(seconds, text):
    assert units.seconds(seconds) == text
