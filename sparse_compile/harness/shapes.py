"""A user's own linear shapes: read from a CSV file, and made into a suite."""

import csv
import io
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from sparse_compile.harness import bundled
from sparse_compile.harness.errors import UsageError

SUITE = "shapes.UserShapes"
MOST_BYTES = 10 * 2**20
MOST_SHAPES = 10_000

Shape = tuple[int, ...]

_COLUMNS = "m", "k", "n"
_LARGEST = 2**30
# 4096, 4096.0, or with one kind of separator between thousands.
_NUMBER = re.compile(r"\+?(\d{1,12}|[1-9]\d{0,2}([,.'\u2019\s])\d{3}(?:\2\d{3}){0,3})(?:[.,]00?)?", re.ASCII)


def _size(cell: str) -> int:
    if re.fullmatch(r"\d{1,3}[.,]000", cell):
        raise ValueError("could be a decimal or thousands; write it without the separator")
    match = _NUMBER.fullmatch(" ".join(cell.split()))
    if not match or not 1 <= (size := int(re.sub(r"\D", "", match[1]))) <= _LARGEST:
        raise ValueError(f"is not a whole number from 1 to {_LARGEST}")
    return size


def _table(text: str, path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and the numbered rows after it, by the separator with which some row names all three."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        rows = enumerate(([cell.strip() for cell in row] for row in reader), 1)
        try:
            for _, row in rows:
                if set(header := [cell.lower() for cell in row]) >= set(_COLUMNS):
                    return header, list(rows)
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}") from None
    raise UsageError(f"{path} has no header row with the columns m, k and n; it must be CSV, in UTF-8")


def read(path: Path) -> list[Shape]:
    """Each shape once, as (m, k, n), in the file's order."""
    with path.open("rb") as file:
        if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise UsageError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB")
    header, rows = _table(data.decode("utf-8-sig", errors="replace"), path)
    if twice := [name for name in _COLUMNS if header.count(name) > 1]:
        raise UsageError(f"{path} has two columns called {twice[0]}")

    shapes: dict[Shape, None] = {}
    for number, row in rows:
        if not any(row) or [cell.lower() for cell in row] == header:
            continue
        if any(row[len(header) :]):
            raise UsageError(f"{path}, row {number}: it has more cells than the header")
        cells, sizes = dict(zip(header, row, strict=False)), []
        for name in _COLUMNS:
            try:
                sizes.append(_size(cell := cells.get(name, "")))
            except ValueError as error:
                raise UsageError(f"{path}, row {number}: {name} = {cell[:40]!r} {error}") from None
        shapes[tuple(sizes)] = None
        if len(shapes) > MOST_SHAPES:
            raise UsageError(f"{path} is over the limit of {MOST_SHAPES} shapes")
    if not shapes:
        raise UsageError(f"{path} has no shapes below its header")
    return list(shapes)


def write_suite(shapes: Iterable[Shape], scratch: Path) -> Path:
    """A benchmark folder with the bundled suites, among which SUITE has these shapes."""
    folder = scratch / bundled.SUITES.name
    shutil.copytree(bundled.SUITES, folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(bundled.SUITES / "_shapes.py.in", folder / "shapes.py")
    (folder / "shapes.json").write_text(json.dumps(list(shapes)))
    return folder
