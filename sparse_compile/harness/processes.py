"""The parent's end of the fork server and of its workers."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.isolation import HARNESS, Layout
from sparse_compile.harness.messages import Fault
from sparse_compile.harness.records import State

_LOG_TAIL = 3000


def _environment(scratch: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Where torch has no bytecode and Python may write none, the workers share some in the scratch folder."""
    torch = importlib.util.find_spec("torch")
    if sys.dont_write_bytecode and torch and torch.cached and not Path(torch.cached).exists():
        return {**given, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    return dict(given)


class ForkServer:
    def __init__(self, python: str, environment: Mapping[str, str] = os.environ) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="sparse-compile-"))
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [python, "-P", "-u", HARNESS / "forkserver.py", str(theirs.fileno()), self._scratch],
            pass_fds=[theirs.fileno()],
            env=_environment(self._scratch, environment),
            stdin=subprocess.DEVNULL,
            stdout=self._errors,
            stderr=self._errors,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        theirs.close()
        self.preload("torch")

    def preload(self, *modules: str) -> None:
        """Has later workers start with these imported. Does not wait."""
        self._connection.send(("preload", modules))

    def fork(self, layout: Layout) -> "Worker":
        ours, theirs = Pipe()
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            self._connection.send(("fork", list(layout), str(folder)))
            send_handle(self._connection, theirs.fileno(), self._process.pid)
            pid = self._connection.recv()
        except (EOFError, OSError):
            self._process.wait()
            self._errors.seek(0)
            cause = (self._errors.read().strip() or "no message").splitlines()[-1]
            raise UsageError(f"the process that imports torch has ended: {cause}") from None
        finally:
            theirs.close()
        return Worker(self, pid, ours, folder / "log")

    def kill(self, pid: int) -> int:
        self._connection.send(("kill", pid))
        return self._connection.recv()

    def close(self) -> None:
        self._connection.close()
        self._process.wait()
        self._errors.close()


class Worker:
    """Calls methods of `worker.Service` in another process. What goes amiss there is raised as a Fault."""

    def __init__(self, server: ForkServer, pid: int, connection: Any, log: Path) -> None:
        self._server, self._pid, self._connection, self._log = server, pid, connection, log
        self._exit_code: int | None = None
        self._log_start = 0

    @property
    def alive(self) -> bool:
        return self._exit_code is None

    def send(self, method: str, *arguments: object) -> None:
        self._log_start = self._log.stat().st_size if self._log.exists() else 0
        try:
            self._connection.send((method, arguments))
        except OSError:
            raise self._death() from None

    def receive(self, timeout: float) -> Any:
        try:
            if not self._connection.poll(max(timeout, 0)):
                self.stop()
                raise Fault(State.TIMED_OUT, "the worker did not answer in time", self._last_words())
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(reply, Fault):
            raise reply
        return reply

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout)

    def stop(self) -> int:
        if self._exit_code is None:
            self._exit_code = self._server.kill(self._pid)
            self._connection.close()
        return self._exit_code

    def _last_words(self) -> str:
        written = self._log.read_bytes()[self._log_start :] if self._log.exists() else b""
        return written.decode(errors="replace").partition("\nExtension modules:")[0].strip()[-_LOG_TAIL:]

    def _death(self) -> Fault:
        code, words = self.stop(), self._last_words()
        if code < 0:
            how = f"was ended by {signal.Signals(-code).name}"
            said = words.partition("Fatal Python error")[0].strip()
        else:
            how, said = f"exited with status {code}", words
        return Fault(
            State.FAILED, f"the worker {how}" + (f": {said.splitlines()[-1]}" if said else ""), words
        )
