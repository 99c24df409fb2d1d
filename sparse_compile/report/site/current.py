"""How things stand on each machine and stack: every case as it was at the latest commit that measured it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from sparse_compile.harness.cases import Case
from sparse_compile.report.readings import Reading
from sparse_compile.report.site.snapshots import Digest

Key = TypeVar("Key", bound=Hashable)


class Latest(NamedTuple):
    number: int  # of the case, in the catalog
    key: str
    case: Case
    digest: Digest

    @property
    def reading(self) -> Reading:
        return self.digest.readings[self.key]


States = dict[tuple[str, str], list[Latest]]  # by machine and stack, in the catalog's order


def states(digests: Sequence[Digest], cases: dict[str, Case]) -> States:
    """Takes the digests oldest first."""
    latest: dict[tuple[str, str], dict[str, Digest]] = defaultdict(dict)
    for digest in digests:
        latest[digest.host].update(dict.fromkeys(digest.readings, digest))
    found = {
        host: [Latest(n, key, case, at[key]) for n, (key, case) in enumerate(cases.items()) if key in at]
        for host, at in latest.items()
    }
    return {host: members for host, members in found.items() if members}


def grouped(members: Sequence[Latest], key: Callable[[Case], Key]) -> dict[Key, list[Latest]]:
    groups: dict[Key, list[Latest]] = defaultdict(list)
    for member in members:
        groups[key(member.case)].append(member)
    return groups


def data(states: States) -> list[dict[str, object]]:
    return [
        {
            "machine": machine,
            "stack": stack,
            "cases": [(m.number, m.digest.name, m.reading, m.digest.work.get(m.key)) for m in members],
        }
        for (machine, stack), members in states.items()
    ]
