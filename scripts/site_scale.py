"""Times our part of `asv publish` on a generated history. Needs Linux, Playwright and Chromium.

    python scripts/site_scale.py 500x500 50x500 500x50      # commits x cases

The records are copies of the committed GPU records, for their real size, with made-up names and times.
They are written to a temporary folder, and are no measurement of anything.
"""

import contextlib
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import msgspec
from playwright.sync_api import sync_playwright

from sparse_compile.harness.cases import Case, Mode
from sparse_compile.harness.git import commit_in_scratch, git
from sparse_compile.harness.records import Record, Source, State
from sparse_compile.harness.store import read_records

ROOT = Path(__file__).parents[1]
SYNC = """
from pathlib import Path
from sparse_compile.harness import asv_files, project
asv_files.sync(project.Project.load(Path("asv.conf.json")), print)
"""


def cases() -> Iterator[Case]:
    """Suites of 108."""
    for suite, size in ((n, 128 * k) for n in itertools.count() for k in range(1, 13)):
        for variant, mode in itertools.product(["dense", "sparse24", "peer"], Mode):
            yield Case(
                f"made.Up{suite}", 1, f"{size}x64", (), variant, mode, "dense", None, {"M": size, "K": 64}
            )


def varied(model: Record, factor: float, rng: random.Random) -> Record:
    samples = tuple(float(f"{sample * factor * rng.gauss(1, 0.01):.5g}") for sample in model.timing.samples)
    seen = model.inspection
    if compiled := seen.compilation:
        seen = replace(seen, compilation=replace(compiled, time=round(30 * rng.gauss(1, 0.05), 3)))
    return replace(model, timing=replace(model.timing, samples=samples), inspection=seen)


def generate(folder: Path, commit_count: int, case_count: int) -> None:
    """Rounds differ by 1%. A case steps once in 300 commits, and fails once in 500."""
    rng, stored = random.Random(0), read_records(sorted(ROOT.glob("results/*/*.jsonl")), print)
    real = [record for record in stored if record.machine.gpu and record.timing]
    chosen = list(itertools.islice(cases(), case_count))
    models = [rng.choice([record for record in real if record.case.mode is case.mode]) for case in chosen]
    levels = [1.0] * case_count

    shutil.copy(ROOT / "sparse_compile/cli/templates/asv.conf.json", folder)
    git(folder, "init", "--quiet")
    (records := folder / ".asv/results/records" / real[0].machine.name).mkdir(parents=True)
    for number in range(commit_count):
        source = Source(commit_in_scratch(folder, f"Change {number}"), 1_700_000_000 + number)
        where = {"source": source, "stack": real[0].stack, "run": f"run{number}", "round": 1, "duel": None}
        with (records / f"run{number}.jsonl").open("wb") as file:
            for index, (case, model) in enumerate(zip(chosen, models, strict=True)):
                levels[index] *= rng.choice([0.8, 1.25]) if rng.random() < 1 / 300 else 1
                record = varied(model, levels[index] * rng.gauss(1, 0.01), rng)
                if rng.random() < 1 / 500:
                    record = replace(
                        record, state=State.FAILED, reason="made up", timing=None, inspection=None
                    )
                record = replace(record, case=case, finished=real[0].finished + timedelta(number), **where)
                file.write(msgspec.json.encode(record) + b"\n")


def memory_of(pid: int) -> int:
    """Of a process and its descendants, with shared pages counted once."""
    with contextlib.suppress(OSError, IndexError):
        own = 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(memory_of(int(child)) for child in children.split())
    return 0


def cost(folder: Path, *arguments: str) -> tuple[float, int]:
    """Seconds, and bytes at the peak."""
    start, peak = time.monotonic(), 0
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, memory_of(process.pid))
        time.sleep(0.25)
    assert process.returncode == 0
    return time.monotonic() - start, peak


def opening_seconds(page_file: Path) -> float:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.monotonic()
        page.goto(page_file.as_uri())
        page.wait_for_selector("main[aria-busy=false]")
        return time.monotonic() - start


def main(sizes: list[str]) -> None:
    print("Commits x cases | Records | Pages | asv's files, new | up to date | Memory | Site | Overview")
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            generate(folder, *map(int, size.split("x")))
            os.sync()
            costs = [cost(folder, *a) for a in (("-m", "sparse_compile", "site"), ("-c", SYNC), ("-c", SYNC))]
            stored, site = (
                sum(path.stat().st_size for path in (folder / part).rglob("*"))
                for part in (".asv/results/records", "html")
            )
            peak, opens = max(memory for _, memory in costs), opening_seconds(folder / "html/index.html")
            cells = [size, f"{stored / 1e6:.0f} MB", *(f"{seconds:.1f} s" for seconds, _ in costs)]
            cells += [f"{peak / 1e6:.0f} MB", f"{site / 1e6:.0f} MB", f"{opens:.2f} s"]
            print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
