"""`sparse-compile calibrate`: how often `compare` errs on this machine, by real timings of known changes."""

import argparse
import contextlib
import itertools
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sparse_compile.cli import common
from sparse_compile.cli.referee import Referee
from sparse_compile.harness.arena import Arena
from sparse_compile.harness.cases import Size, select
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.git import commit_in_scratch, git
from sparse_compile.harness.project import Project
from sparse_compile.harness.sides import Side
from sparse_compile.report import export, units
from sparse_compile.report.export import Fields
from sparse_compile.report.policy import Thresholds
from sparse_compile.report.rows import provenance
from sparse_compile.report.verdicts import Judgement, Verdict

_TEMPLATES = Path(__file__).with_name("templates")
_IDENTICAL = {"cpu": 200, "cuda": 60}
_REPEATS = {"cpu": (20, 3), "cuda": (33, 1)}  # of a step's op, and those to add: 15% and 3%
_MORE_MEMORY = 0.02
_ASV_FACTOR = 1.1  # its default
_CODE = {"Same": "identical", "Worse": "planted"}  # by suite
_METRICS = "time", "peak_memory"


def _commit(folder: Path, **settings: object) -> Side:
    (folder / "planted.py").write_text(
        "".join(f"{name.upper()} = {value!r}\n" for name, value in settings.items())
    )
    git(folder, "add", "--all", "--force", "planted.py", "benchmarks", "asv.conf.json")
    commit = commit_in_scratch(folder, "Calibration")
    return Side(commit[:8], commit)


def _project(folder: Path) -> Project:
    (folder / "benchmarks").mkdir(parents=True)
    (folder / "benchmarks/__init__.py").touch()
    shutil.copy(_TEMPLATES / "calibration.py", folder / "benchmarks")
    shutil.copy(_TEMPLATES / "asv.conf.json", folder)
    git(folder, "init", "--quiet", "--template=")
    return Project.load(folder / "asv.conf.json")


def _measure(args: argparse.Namespace, project: Project) -> tuple[Side, Side, list[Judgement]]:
    """One comparison of two commits holds all the cases, as a pull request's would."""
    with contextlib.closing(Arena(project, args.device, common.say)) as arena:
        device = arena.session(()).host.device
        cases = {"identical": args.identical or _IDENTICAL[device], "planted": args.planted}
        repeats, more = _REPEATS[device]
        fixed = {"on_gpu": device == "cuda", "cases": cases, "repeats": repeats}
        old = arena.corner(_commit(project.folder, **fixed, more_repeats=0, more_memory=0))
        new = arena.corner(_commit(project.folder, **fixed, more_repeats=more, more_memory=_MORE_MEMORY))
        entries = select(new.session.catalog(new.layout), Size.FULL, [], [])
        return old.side, new.side, Referee(project, Thresholds()).compare(old, new, entries)


def _flagged_by_asv(project: Project, old: Side, new: Side, factor: float) -> Counter[tuple[str, str]]:
    """How many cases of each suite and metric stock `asv compare` marks as worse."""
    # In this folder, from which the plugin is found if it is not installed.
    command = [sys.executable, "-m", "asv", "compare", f"--config={project.config}", f"--factor={factor}"]
    done = subprocess.run([*command, old.label, new.label], capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"asv compare failed: {(done.stdout + done.stderr).strip()}")
    return Counter(re.findall(r"^\| \+ .*calibration\.(\w+)\.(\w+)\(", done.stdout, re.MULTILINE))


def _counts(judgements: Sequence[Judgement]) -> list[Fields]:
    table: list[Fields] = []
    for (suite, code), metric in itertools.product(_CODE.items(), _METRICS):
        members = [judgement for judgement in judgements if judgement.case.suite.endswith(suite)]
        findings = [finding for judgement in members if (finding := judgement.finding(metric))]
        if len(findings) < len(members):
            broken = next(judgement for judgement in members if not judgement.is_measured)
            raise UsageError(f"{broken.case} was not measured: {broken.findings[0].text}")
        counts = Counter(finding.verdict for finding in findings)
        shown = Verdict.REGRESSED, Verdict.INCONCLUSIVE, Verdict.IMPROVED, Verdict.UNCHANGED
        table.append(
            {
                "code": code,
                "metric": metric,
                "cases": len(members),
                "median change": units.change(statistics.median(finding.ratio or 1 for finding in findings)),
                "mean rounds": round(statistics.fmean(len(judgement.new) for judgement in members), 1),
                **{verdict.value: counts[verdict] for verdict in shown},
            }
        )
    return table


def _add_asvs_counts(table: list[Fields], project: Project, old: Side, new: Side, on_gpu: bool) -> None:
    limits = Thresholds()
    ours = {"time": limits.gpu_time if on_gpu else limits.time, "peak_memory": limits.peak_memory}
    factors = {metric: 1 + limit.relative for metric, limit in ours.items()}
    flagged = {f: _flagged_by_asv(project, old, new, f) for f in {_ASV_FACTOR, *factors.values()}}
    for row, (suite, metric) in zip(table, itertools.product(_CODE, _METRICS), strict=True):
        row["asv compare"] = flagged[_ASV_FACTOR][suite, metric]
        row["asv at our threshold"] = flagged[factors[metric]][suite, metric]


def main(args: argparse.Namespace) -> int:
    started = time.monotonic()
    common.check_unused(args.keep)
    with tempfile.TemporaryDirectory(prefix="sparse-compile-") as scratch:
        project = _project(args.keep or Path(scratch))
        old, new, judgements = _measure(args, project)
        table, record = _counts(judgements), judgements[0].new[0]
        common.say(f"{provenance(record).rpartition(';')[0]}; {time.monotonic() - started:.0f} s")
        try:
            _add_asvs_counts(table, project, old, new, on_gpu=record.machine.gpu is not None)
        finally:  # minutes of measuring must not go with a failure of asv
            sys.stdout.write(export.TABLES[args.format](table))
    return 0
