"""The names that every page needs: machines, stacks, commits, cases and series."""

import re
from collections.abc import Sequence
from datetime import datetime

from packaging.version import InvalidVersion, Version

from sparse_compile.harness.archive import Archive, Snapshot
from sparse_compile.harness.asv_files import series_of
from sparse_compile.harness.cases import Case, Mode
from sparse_compile.harness.ceilings import Ceilings
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Machine, Stack
from sparse_compile.report.site.commits import Commits
from sparse_compile.report.site.snapshots import Digest, case_key, side_text, stack_fields
from sparse_compile.report.site.timelines import Timeline


def _naturally(text: str) -> list[tuple[int, str]]:
    return [(int(digits or -1), rest) for digits, rest in re.findall(r"(\d{1,18})|(\D+)", text)]


def current_cases(archive: Archive) -> dict[str, Case]:
    """Those of each suite's newest version, as they were last described, in the order to show them."""
    seen = [case for case, _ in archive.sightings]
    newest = {case.suite: series_of(case) for case in sorted(seen, key=lambda case: case.version)}
    cases = {case_key(case): case for case in seen if series_of(case) == newest[case.suite]}

    def order(key: str) -> tuple[object, ...]:
        case = cases[key]
        variant = case.variant != case.baseline, case.peer is not None, case.variant
        return case.suite, _naturally(case.shape), case.parameters, variant, list(Mode).index(case.mode)

    return {key: cases[key] for key in sorted(cases, key=order)}


def _case(key: str, case: Case) -> dict[str, object]:
    """A suite that names no part of its shapes can be swept along each all the same."""
    parts = case.shape.split("x") if re.fullmatch(r"[\d.x]+", case.shape) else [case.shape]
    unnamed = {f"shape[{n}]" if len(parts) > 1 else "shape": part for n, part in enumerate(parts)}
    return {
        "key": key,
        "suite": case.suite,
        "shape": case.shape,
        "parameters": case.parameters,
        "dimensions": [(name, str(value)) for name, value in (case.dimensions or unnamed).items()],
        "variant": case.variant,
        "mode": case.mode,
        "baseline": case.baseline,
        "peer": case.peer,
    }


def _machine(machine: Machine, ceilings: Ceilings | None) -> dict[str, object]:
    cpu = re.sub(r"\((R|TM)\)", "", machine.cpu)
    return {
        "name": machine.name,
        "title": machine.gpu or f"{cpu}, {machine.cores} cores",
        "ceilings": ceilings and {"flops": ceilings.flops, "bandwidth": ceilings.bandwidth},
    }


def _by_version(stack: Stack) -> list[tuple[str, Version, str]]:
    def parsed(label: str) -> Version:
        try:
            return Version(label)
        except InvalidVersion:
            return Version("0")

    return [(name, parsed(label), label) for name, label in (*stack.packages.items(), ("~", stack.python))]


def data(
    project: Project,
    digests: Sequence[Digest],
    commits: Commits,
    cases: dict[str, Case],
    timelines: Sequence[Timeline],
    ceilings: dict[str, Ceilings],
) -> dict[str, object]:
    snapshots = [digest.snapshot for digest in digests]

    def prominence(snapshot: Snapshot) -> tuple[bool, bool, datetime]:
        is_own = any(span.path.is_relative_to(project.records) for span in snapshot.spans[:1])
        return is_own, snapshot.machine.gpu is not None, snapshot.finished

    machines = {one.machine.name: one.machine for one in sorted(snapshots, key=prominence, reverse=True)}
    stacks = {snapshot.stack.name: snapshot.stack for snapshot in snapshots}
    link = str(project.conf.show_commit_url)
    return {
        "commitUrl": link if link.startswith(("https://", "http://")) else None,
        "machines": [_machine(machine, ceilings.get(name)) for name, machine in machines.items()],
        "stacks": [stack_fields(stack) for stack in sorted(stacks.values(), key=_by_version)],
        "commits": commits.known,
        "snapshots": [
            {
                "name": digest.name,
                "machine": snapshot.machine.name,
                "stack": snapshot.stack.name,
                "commit": snapshot.source.commit,
                "date": snapshot.source.committed,
                "onBranch": commits.on_branch(snapshot),
                "side": side_text(snapshot),
            }
            for digest, snapshot in zip(digests, snapshots, strict=True)
        ],
        "cases": [_case(key, case) for key, case in cases.items()],
        "timelines": [timeline.described() for timeline in timelines],
    }
