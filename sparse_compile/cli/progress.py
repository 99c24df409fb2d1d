"""Progress on standard error: a line for each finished case, and on a terminal a bar for the one in hand."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column
from rich.text import Text

from sparse_compile.harness.cases import Case, Entry
from sparse_compile.harness.forecast import Forecast
from sparse_compile.harness.records import Record
from sparse_compile.report import units


class Display:
    def __init__(
        self, console: Console, todo: Sequence[Entry], device: str, past: Iterable[Record], sides: int = 1
    ) -> None:
        self._console, self._forecast, self._sides = console, Forecast(past), sides
        self._total, self._done = len(todo), 0
        self._pending = [entry.case for entry in todo if entry.obstacle(device) is None]
        self.bar = Progress(
            BarColumn(bar_width=12),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=console,
            transient=True,
            expand=True,
            refresh_per_second=1,  # drawing competes with the measuring for the CPU
            disable=not console.is_terminal,
        )
        self._task = self.bar.add_task("starting", total=self._total)

    def _time_left(self) -> str:
        return f"about {timedelta(seconds=round(self._sides * self._forecast.seconds(self._pending)))} left"

    def start(self, case: Case) -> None:
        self.bar.update(self._task, description=f"{self._time_left()}  {case}")

    def advance(self, record: Record) -> bool:
        """Returns whether the case was really run."""
        self._done += 1
        self._forecast.learn(record)
        self.bar.advance(self._task)
        if was_run := record.case in self._pending:
            self._pending.remove(record.case)
        return was_run

    def finish(self, record: Record) -> None:
        if self.advance(record):
            outcome = units.seconds(record.timing.median) if record.timing else record.state
            line = f"[{self._done}/{self._total}, {self._time_left()}] {record.case}: {outcome}"
            self._console.print(Text(line, "red" if record.fails_run else ""), soft_wrap=True)
