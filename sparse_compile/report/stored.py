"""Finds the stored records that two sides stand for."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.interpreter import Interpreter
from sparse_compile.harness.pins import Pin
from sparse_compile.harness.records import Record, Source
from sparse_compile.harness.sides import WORKING_TREE, Side

Group = list[Record]  # of one code, machine and stack


def _admits(pin: Pin, label: str | None) -> bool:
    if pin.commit:
        return label is not None and label.endswith(f"g{pin.commit[:8]}")
    if pin.checkout or "@" in pin.requirement:
        raise UsageError(
            f"--stored cannot tell which records are of {pin.name}@...; pin a version or a commit"
        )
    return label is not None and pin.admits(label) and ".g" not in label and "+g" not in label


class _Wanted:
    def __init__(self, side: Side, working: Source) -> None:
        self.side, self._working = side, working
        self._python: str | None = None
        self._pins: dict[str, Pin] = {}
        self._versions: dict[str, str] = {}  # of an interpreter that the side names
        if side.base and not side.base_layers:
            self._read(Interpreter())
        for layer in side.layers:
            if layer.python and "/" in layer.python:
                self._read(Interpreter(layer.python))
            elif layer.python:
                self._python = ".".join(layer.python.split(".")[:2])
            self._pins |= {pin.name: pin for pin in layer.pins}

    def _read(self, interpreter: Interpreter) -> None:
        self._versions = {name: package.version for name, package in interpreter.packages.items()}

    @property
    def packages(self) -> set[str]:
        return {*self._pins, *self._versions}

    def matches(self, record: Record) -> bool:
        labels, code = record.stack.packages, self.side.code
        if code == WORKING_TREE:
            is_code = record.source == self._working
        else:
            is_code = code is None or (record.source.commit == code and record.source.is_clean_commit)
        is_interpreter = not self._versions or all(
            self._versions.get(name) in (label, label.partition("+")[0])
            for name, label in labels.items()
            if name not in self._pins
        )
        is_pinned = all(_admits(pin, labels.get(name)) for name, pin in self._pins.items())
        return is_code and is_interpreter and is_pinned and self._python in (None, record.stack.python)


def _differ_as_asked(old: Record, new: Record, wanted: Sequence[_Wanted]) -> bool:
    """In nothing that the sides leave unsaid."""
    free = {*old.stack.packages, *new.stack.packages} - wanted[0].packages - wanted[1].packages
    same_code = old.source == new.source or any(one.side.code for one in wanted)
    same_python = old.stack.python == new.stack.python or any(one.side.base for one in wanted)
    return (
        same_code
        and same_python
        and all(old.stack.packages.get(n) == new.stack.packages.get(n) for n in free)
    )


def notes(old: Group, new: Group) -> list[str]:
    lonely = len({record.case for record in old} ^ {record.case for record in new})
    return [f"{lonely} cases have records on one side only."] * bool(lonely)


def find(
    records: Iterable[Record], old: Side, new: Side, working: Source, machines: Sequence[str]
) -> tuple[Group, Group]:
    """The latest two that have a case in common. `machines` names none, one for both, or one for each."""
    groups: dict[tuple[Source, str, str], Group] = defaultdict(list)
    for record in records:
        if record.source != record.source.edited():
            groups[record.source, record.machine.name, record.stack.name].append(record)
    if bool(old.code) != bool(new.code):  # as when measuring, the other is the working tree
        old, new = (side.over(Side("", WORKING_TREE)) for side in (old, new))

    wanted, found = [_Wanted(old, working), _Wanted(new, working)], []
    for one, machine in zip(wanted, [*machines, *machines, None, None], strict=False):
        anywhere = [group for group in groups.values() if one.matches(group[0])]
        found.append([group for group in anywhere if machine in (None, group[0].machine.name)])
        if not found[-1]:
            others = ", ".join(sorted({group[0].machine.name for group in anywhere}))
            place = f" on {machine}, only on {others}" if others else "; measure it, or leave out --stored"
            raise UsageError(f"no stored record of the chosen cases is of {one.side.label}{place}")

    pairs = [(a, b) for a, b in itertools.product(*found) if a is not b]
    if not pairs:
        raise UsageError(f"{old.label} and {new.label} are the same stored records")
    pairs = [(a, b) for a, b in pairs if len(machines) == 2 or a[0].machine.name == b[0].machine.name]
    if not pairs:
        names = [" or ".join(sorted({group[0].machine.name for group in side})) for side in found]
        raise UsageError(
            f"{old.label} was measured on {names[0]} and {new.label} on {names[1]}; "
            "to compare across machines, give --machine for each"
        )
    pairs = [(a, b) for a, b in pairs if _differ_as_asked(a[0], b[0], wanted)]
    if not pairs:
        raise UsageError(
            f"the records of {old.label} and {new.label} also differ in their code or their other packages; "
            "name those on each side too"
        )
    pairs = [(a, b) for a, b in pairs if {r.case for r in a} & {r.case for r in b}]
    if not pairs:
        raise UsageError(f"the records of {old.label} and {new.label} have no case in common")
    return max(pairs, key=lambda pair: min(max(record.finished for record in group) for group in pair))
