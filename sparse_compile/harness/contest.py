"""Measures cases in workers. The variants of one shape and mode each hold a worker, and are timed in turns.

A process for each contender is what lets them take turns while a crash, a hang, a compiler reset or a
peak of memory stays with the one that it belongs to.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from sparse_compile.harness.cases import Case, Entry
from sparse_compile.harness.contender import Contender
from sparse_compile.harness.pool import Pool, Round
from sparse_compile.harness.processes import ForkServer
from sparse_compile.harness.records import Record, State

TURNS = 4
MAX_SEATS = 8
_SEATED_SHARE = 0.25  # of the device's memory: past it, those who wait are timed before another is built


def _time_in_turns(seated: list[Contender]) -> Iterator[Record]:
    """Empties the seats. The order reverses each turn, so that a steady drift favours no one."""
    for turn in range(TURNS):
        for contender in seated[:: -1 if turn % 2 else 1]:
            contender.take_turn()
    for contender in seated:
        contender.leave()
        yield contender.record(seated)
    seated.clear()


def _contest(
    entries: list[Entry], pool: Pool, round_: Round, on_start: Callable[[Case], None]
) -> Iterator[Record]:
    on_start(entries[0].case)
    pool.expect(entries[:MAX_SEATS])
    pool.wait()

    seated: list[Contender] = []
    for entry in entries:
        on_start(entry.case)
        (contender := Contender(entry, pool, round_)).prepare()
        if seated and contender.fault and contender.fault.state is State.OUT_OF_MEMORY:
            contender.leave()  # perhaps only for want of what the others hold
            yield from _time_in_turns(seated)
            (contender := Contender(entry, pool, round_)).prepare()
        if contender.fault:
            contender.leave()
            yield contender.record()
            continue
        seated.append(contender)
        held = sum(other.progress.held_memory for other in seated)
        if len(seated) == MAX_SEATS or held > _SEATED_SHARE * round_.host.memory:
            yield from _time_in_turns(seated)
    yield from _time_in_turns(seated)


def measure(
    entries: Sequence[Entry], server: ForkServer, round_: Round, on_start: Callable[[Case], None]
) -> Iterator[Record]:
    """Yields each case's record as it ends. The workers are new, and end with the round."""
    pool = Pool(server, round_)
    for _, group in itertools.groupby(entries, lambda entry: entry.case.contest):
        yield from _contest(list(group), pool, round_, on_start)
    pool.close()
