"""Compiles the .cu files beside this one with NVRTC, and keeps the results on disk. Needs no GPU."""

import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

SOURCES = Path(__file__).parent


@dataclass(frozen=True)
class Build:
    cubin: bytes
    log: str  # the assembler's report: registers, spills, advice


def checked(reply: tuple[Any, ...]) -> Any:
    """The value in a reply of NVRTC or the driver, which both answer (status, value)."""
    status, *values = reply
    if status:
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if values else None


def cache_dir() -> Path:
    """$SPARSE_COMPILE_CACHE, or sparse-compile in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Path(os.environ.get("SPARSE_COMPILE_CACHE") or user_cache / "sparse-compile")


def compile_kernel(name: str, arch: str, defines: Mapping[str, object]) -> Build:
    """Builds `name`.cu afresh."""
    source = (SOURCES / f"{name}.cu").read_bytes()
    flags = [f"-arch={arch}", "-std=c++17", "--ptxas-options=-v", f"--include-path={SOURCES}"]
    flags += [f"-D{key}={value}" for key, value in defines.items()]
    program = checked(nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode()
        if failed:
            raise RuntimeError(f"NVRTC could not build {name}.cu with {dict(defines)}:\n{report}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Build(cubin, report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def sources_hash() -> str:
    """Of every kernel, the flags in this file, and the compiler's version."""
    key = hashlib.sha256(repr(nvrtc.nvrtcVersion()[1:]).encode())
    for source in [*sorted(SOURCES.glob("*.cu*")), Path(__file__)]:
        key.update(source.read_bytes())
    return key.hexdigest()


def cached_cubin(name: str, arch: str, defines: Mapping[str, object]) -> bytes:
    """The machine code of `name`.cu, built only if sources, flags or compiler are new."""
    key = hashlib.sha256(repr((arch, sorted(defines.items()), sources_hash())).encode())
    path = cache_dir() / f"{name}-{key.hexdigest()[:24]}.cubin"
    if path.is_file():
        return path.read_bytes()

    cubin = compile_kernel(name, arch, defines).cubin
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(cubin)
            partial.flush()
            os.fsync(partial.fileno())
        Path(partial.name).replace(path)
    except OSError as error:
        warnings.warn(
            f"{name} will be compiled again by each process: {error}; "
            "set SPARSE_COMPILE_CACHE to a writable folder",
            stacklevel=2,
        )
    return cubin
