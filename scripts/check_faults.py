"""Interrupts real runs at random moments, by SIGKILL, Ctrl-C and a full disk, and checks that all is kept.

python scripts/check_faults.py 50
"""

import argparse
import contextlib
import io
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from sparse_compile import cli
from sparse_compile.harness.git import commit_in_scratch, git
from sparse_compile.harness.store import read_records

CASES = 4
SUITE = f"""
import torch
from sparse_compile.harness import Suite, Workload

class Toy(Suite):
    shapes, variants = list(range(1, {CASES} + 1)), ["a"]

    def build(self, shape, variant, device):
        return Workload(torch.sin, torch.randn(shape))
"""


class Check:
    def __init__(self, folder, rng):
        self.folder, self.rng, self.kept = folder, rng, []
        with contextlib.redirect_stdout(io.StringIO()):
            cli.main(["init", str(folder)])
        (folder / "benchmarks/mlp.py").write_text(SUITE)
        git(folder, "init", "--quiet")
        git(folder, "add", "--all")
        commit_in_scratch(folder, "Start")

    def start(self):
        choice = ["--resume"] if any(self.folder.glob(".asv/results/records/*/*.plan")) else ["--mode=eager"]
        command = [sys.executable, "-m", "sparse_compile", "run", "--device=cpu", *choice]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "FAULT_CHECK": str(self.folder)}
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=env, process_group=0, **pipes)

    def survivors(self):
        mark, found = f"FAULT_CHECK={self.folder}".encode(), []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                found += [path.parent.name] * (mark in path.read_bytes())
        return found

    def files(self):
        return sorted(self.folder.glob(".asv/results/records/*/*.jsonl"))

    def inspect(self, process):
        said = process.communicate(timeout=120)[1]
        deadline = time.monotonic() + 30
        while self.survivors():
            assert time.monotonic() < deadline, f"these processes live on: {self.survivors()}"
            time.sleep(0.1)
        records = list(read_records(self.files(), lambda warning: None))  # a line may have been cut short
        new = [record for record in records if record not in self.kept]
        assert len(records) == len(self.kept) + len(new), "an earlier record is gone"
        assert set(re.findall(r"left\] (.+): ", said)) <= {str(r.case) for r in new}, (
            "a finished case is gone"
        )
        assert max(Counter((r.run, r.case) for r in records).values(), default=1) == 1, (
            "a case was done twice"
        )
        assert all(record.state == "ok" for record in records), "a fault was taken for a case's own"
        self.kept = records

    def fault(self, kind, seconds):
        """Returns whether it struck before the run had ended."""
        process = self.start()
        if kind == "full disk":  # as a limit on the size of any file, once the first case is done
            while process.poll() is None and not process.stderr.readline().startswith("["):
                pass
            room = self.files()[-1].stat().st_size + self.rng.randrange(2000) if self.files() else 0
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(self.rng.uniform(0, seconds))
            with contextlib.suppress(ProcessLookupError):
                process.kill() if kind == "SIGKILL" else os.killpg(process.pid, signal.SIGINT)
        self.inspect(process)
        return process.returncode != 0

    def finish(self):
        self.inspect(process := self.start())
        assert process.returncode == 0
        assert set(Counter(record.run for record in self.kept).values()) == {CASES}
        assert (self.folder / "html/index.html").is_file()
        compare = [sys.executable, "-m", "asv", "compare", "HEAD", "HEAD"]
        assert "Toy.time" in subprocess.check_output(compare, cwd=self.folder, text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--within", type=float, default=10, help="the latest moment, in seconds")
    parser.add_argument("--kinds", nargs="+", default=["SIGKILL", "Ctrl-C", "full disk"])
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job passes on that it ignores it
    with tempfile.TemporaryDirectory() as scratch:
        check, struck = Check(Path(scratch), random.Random(args.seed)), 0
        for _ in range(10 * args.count):
            struck += check.fault(args.kinds[struck % len(args.kinds)], args.within)
            if struck == args.count:
                break
        assert struck == args.count, "most runs ended before their fault; pass a shorter --within"
        check.finish()
    print(f"{struck} faults; {len(check.kept)} records of {len(check.kept) // CASES} runs, all whole")


if __name__ == "__main__":
    main()
