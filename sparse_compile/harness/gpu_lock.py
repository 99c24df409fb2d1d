"""Makes two commands on one GPU take turns. The system frees the lock of a process that is killed."""

import sys
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout


def acquire(gpu: str) -> FileLock:
    """Within one process it is shared: the two sides of a comparison may each have a session."""
    path = Path(tempfile.gettempdir(), f"sparse-compile-gpu-{gpu}.lock")
    lock = FileLock(path, mode=0o666, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print("Another run is measuring on this GPU; waiting for it to end.", file=sys.stderr, flush=True)
        lock.acquire()
    return lock
