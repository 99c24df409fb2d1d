"""Spreads the reading of many records over the cores."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

_MANY_RECORDS = 5000  # fewer are done before more processes have started
_MOST_PROCESSES = 8

T = TypeVar("T")
U = TypeVar("U")


def side_by_side(work: Callable[[T], U], items: Sequence[T], records: int) -> Iterator[U]:
    """`map`, on several cores if the items hold that many records."""
    if records < _MANY_RECORDS:
        yield from map(work, items)
        return
    # Records have no cycles, and collecting them costs as much as decoding them.
    with ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES), initializer=gc.disable) as pool:
        yield from pool.map(work, items)
