"""A process that has imported torch, but neither the project nor touched CUDA, and forks workers on request.

Run by path, as `forkserver.py DESCRIPTOR SCRATCH`. When its parent goes, however that happens, it kills its
workers and removes the scratch folder.
"""

import contextlib
import faulthandler
import gc
import importlib
import importlib.util
import os
import shutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NoReturn


def _preload(modules: list[str]) -> None:
    # Inductor asks whether there is a GPU as it loads. Asking CUDA itself would leave every fork without one.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()  # imports leave little garbage, and collecting slows them
    for module in modules:
        importlib.import_module(module)
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()  # keeps collections in the workers short
    gc.enable()


def _become_worker(descriptor: int, layout: list[Any], folder: Path) -> NoReturn:
    try:
        os.chdir(folder)
        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(all_threads=False)

        spec = importlib.util.spec_from_file_location("isolation", Path(__file__).with_name("isolation.py"))
        assert spec is not None
        assert spec.loader is not None
        isolation = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(isolation)
        isolation.Layout(*layout).install()
        importlib.import_module("sparse_compile.harness.worker").serve(Connection(descriptor), layout)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)


def _kill(pid: int) -> int:
    """Ends a worker and its compilers, and returns its exit code."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(parent: Connection, scratch: Path) -> None:
    workers: set[int] = set()
    try:
        while True:
            match parent.recv():
                case "preload", modules:
                    _preload(modules)
                case "fork", layout, folder:
                    descriptor = recv_handle(parent)
                    if (pid := os.fork()) == 0:
                        os.setpgid(0, 0)
                        parent.close()
                        _become_worker(descriptor, layout, Path(folder))
                    os.setpgid(pid, pid)  # from both sides, so that it holds whichever runs first
                    os.close(descriptor)
                    workers.add(pid)
                    parent.send(pid)
                case "kill", pid:
                    workers.remove(pid)
                    parent.send(_kill(pid))
    except (EOFError, ConnectionError):
        pass
    finally:
        for pid in workers:
            _kill(pid)
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
    os._exit(0)  # torch's exit handlers have nothing to do here, and are slow
