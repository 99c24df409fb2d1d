"""`run --gpus` and `run --slurm`: each shard is the same command again, on a GPU of its own."""

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparse_compile.cli.common import say
from sparse_compile.cli.measuring import Finished
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import Project
from sparse_compile.harness.store import new_run_name, read_records

_REQUEUES = 20
_KILL_WAIT_SECONDS = 600
_POLL_SECONDS = 5


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name]
    import pynvml

    try:
        pynvml.nvmlInit()
        return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise UsageError(f"--gpus all found no GPU: {error}") from None


def _on_gpus(commands: Sequence[list[str]], gpus: Sequence[str]) -> list[str]:
    """Returns what went wrong."""
    environments = ({**os.environ, "CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus)
    processes = [
        subprocess.Popen(command, env=environment, preexec_fn=_end_with_parent)
        for command, environment in zip(commands, environments, strict=True)
    ]
    codes = [process.wait() for process in processes]
    return [f"the part on GPU {gpu} ended with status {c}" for gpu, c in zip(gpus, codes, strict=True) if c]


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


class _SlurmPart:
    """What submitit runs, and runs again after a pre-emption or a time-out."""

    def __call__(self, command: list[str], folder: Path) -> None:
        done = subprocess.run(command, cwd=folder)
        if done.returncode == -signal.SIGTERM:
            # Slurm is ending the job, and may requeue it. An error stored now would pass for its last word.
            time.sleep(_KILL_WAIT_SECONDS)
        done.check_returncode()

    def checkpoint(self, *arguments: Any) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def _is_queued(job_id: str) -> bool:
    """submitit would ask sacct, which a cluster without accounting lacks."""
    queue = subprocess.run(["squeue", "--me", "--noheader", "--format=%F"], capture_output=True, text=True)
    return bool(queue.returncode) or job_id.partition("_")[0] in queue.stdout.split()


def _on_slurm(commands: Sequence[list[str]], args: argparse.Namespace, logs: Path) -> list[str]:
    try:
        import submitit
    except ModuleNotFoundError:
        raise UsageError("--slurm needs submitit: pip install submitit") from None
    options: dict[str, Any] = {} if args.device == "cpu" else {"gpus-per-node": "1"}
    options |= {"requeue": True, **dict(args.sbatch)}
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=_REQUEUES)
        minutes = options.pop("time", 24 * 60)
        executor.update_parameters(job_name="sparse-compile", time=minutes, additional_parameters=options)
        jobs = executor.map_array(_SlurmPart(), commands, [Path.cwd()] * len(commands))
    except (RuntimeError, submitit.core.utils.FailedSubmissionError) as error:
        raise UsageError(f"Slurm did not take the jobs: {' '.join(str(error).split())}") from None

    say(f"Slurm jobs {', '.join(job.job_id for job in jobs)}. Their logs: {os.path.relpath(logs)}")
    try:
        while _is_queued(jobs[0].job_id):  # they are one array
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        for job in jobs:
            job.cancel(check=False)
        raise
    failed = [job for job in jobs if not job.paths.result_pickle.exists() or job.exception()]
    return [f"job {job.job_id} failed; see {os.path.relpath(job.paths.stderr)}" for job in failed]


def run(args: argparse.Namespace, project: Project) -> Finished:
    gpus = _visible_gpus() if args.gpus == "all" else [gpu.strip() for gpu in (args.gpus or "").split(",")]
    if args.gpus and (not gpus or "" in gpus or len(set(gpus)) < len(gpus)):
        raise UsageError(f"--gpus {args.gpus} must name at least one GPU, and each once")
    name, count = new_run_name(), args.slurm or len(gpus)
    again = [sys.executable, "-m", "sparse_compile", *args.words, f"--device={args.device or 'cuda'}"]
    commands = [[*again, f"--part={name}-{n}", f"--part-of={n}/{count}"] for n in range(1, count + 1)]
    faults = (
        _on_slurm(commands, args, project.envs / "slurm" / name) if args.slurm else _on_gpus(commands, gpus)
    )
    if faults:
        raise UsageError(f"{'; '.join(faults)}. The finished cases are kept.")
    records = list(read_records(sorted(project.records.glob(f"*/{name}-*.jsonl")), say))
    order = sorted(dict.fromkeys(record.case for record in records), key=lambda case: case.suite)
    return Finished(records, order, project.records / "*" / f"{name}-*.jsonl")
