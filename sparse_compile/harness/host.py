"""Reads the hardware and the stack. Runs in a worker."""

import os
import platform
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

import torch

from sparse_compile.harness import nvml
from sparse_compile.harness.messages import Host
from sparse_compile.harness.records import Machine, Stack

_WATCHED = (
    "torch",
    "triton",
    "numpy",
    "torchao",
    "transformers",
    "xformers",
    "segment_anything_fast",
    "bitsandbytes",
)


def imported_versions() -> dict[str, str]:
    return {
        name: str(getattr(sys.modules[name], "__version__", "unknown"))
        for name in _WATCHED
        if sys.modules.get(name)
    }


def _stack() -> Stack:
    packages = {"torch": str(torch.__version__)}  # its metadata drops the +cu130
    if torchao := next(iter(metadata.distributions(name="torchao")), None):
        packages["torchao"] = torchao.version
    return Stack(".".join(platform.python_version_tuple()[:2]), packages)


def _machine(gpu: str | None) -> Machine:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    cpu = named[1] if named else platform.processor() or platform.machine()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    words = re.findall(r"[a-z0-9.]+", f"{gpu or ''} {cpu} {cores}c".lower())
    name = "-".join(word for word in words if word not in ("nvidia", "intel", "r", "tm", "cpu", "processor"))
    return Machine(name, platform.system(), platform.machine(), cpu, cores, gpu)


def _no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a build without CUDA"
    return f"torch {torch.__version__} finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _no_compiler(device: str) -> str | None:
    """Inductor builds its CPU kernels as C++, and Triton its launchers as C."""
    language, variable, usual = ("C", "CC", ["gcc", "clang"]) if device == "cuda" else ("C++", "CXX", ["g++"])
    if sys.platform == "darwin":
        usual = ["clang++"]
    candidates = [os.environ[variable]] if variable in os.environ else usual
    if any(map(shutil.which, candidates)):
        return None
    return (
        f"max-autotune needs a {language} compiler, and {' or '.join(candidates)} was not found; "
        f"install one or set {variable}"
    )


def describe(device: str | None) -> Host:
    """The host as it measures on `device`; by default on its GPU, if it has one."""
    no_gpu = _no_gpu()
    if no_gpu is None and device != "cpu":
        card = torch.cuda.get_device_properties(0)
        gpu_id: str | None = str(card.uuid)
        device, gpu, memory, driver = "cuda", card.name, card.total_memory, nvml.driver_version()
    else:
        device, gpu, driver, gpu_id = "cpu", None, None, None
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Host(device, _machine(gpu), _stack(), driver, memory, no_gpu, _no_compiler(device), gpu_id)
