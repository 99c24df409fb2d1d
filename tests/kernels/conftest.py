"""Tries Triton kernels with no GPU. That needs a process of its own, in which this file is the script."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.fixture
def without_gpu():
    """Runs a test module's `interpreted()`, or its `compiled(capability)` for each; gives the output."""
    folder = os.environ.get("TRITON_FOLDER", "")  # `make` puts one there, beside a CPU build of torch
    if not (importlib.util.find_spec("triton") or Path(folder, "triton").is_dir()):
        pytest.skip("needs Triton")

    def run(function):
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder])),
            "TRITON_INTERPRET": str(int(function.__name__ == "interpreted")),
        }
        command = [sys.executable, __file__, function.__code__.co_filename, function.__name__]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if torch.__version__ < "2.12" and "only 0-dimensional arrays" in done.stderr:
            pytest.skip("the interpreter of torch 2.11's Triton cannot run a loop with this NumPy")
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


def compile_for(capability, work):
    """Each launch of `work` only builds its kernel."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from sparse_compile.kernels import cards

    def only_compile(kernel, *arguments, warmup, **options):
        built = launch(kernel, *arguments, warmup=True, **options)
        assert built.metadata.shared <= SHARED_BYTES[capability], (built.name, capability, options)
        print(built.name)

    card = {"get_current_device": lambda: capability, "get_current_stream": lambda device: 0}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", capability, 32), **card)
    )
    launch, JITFunction.run = JITFunction.run, only_compile
    cards.is_hopper = lambda device: capability == 90
    work(capability)
    JITFunction.run = launch


if __name__ == "__main__":
    from sparse_compile.ops import triton_support

    triton_support.triton_obstacle = lambda device, dtype: None  # before the ops import it
    torch.manual_seed(0)
    chosen = runpy.run_path(sys.argv[1])[sys.argv[2]]
    if sys.argv[2] == "interpreted":
        chosen()
    else:
        for capability in SHARED_BYTES:
            compile_for(capability, chosen)
