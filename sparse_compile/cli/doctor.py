"""`sparse-compile doctor`."""

import argparse
import contextlib
import itertools
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sparse_compile.harness.bundled import Bundled
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.messages import Host
from sparse_compile.harness.project import Project
from sparse_compile.harness.session import Session

# What each peer's variants import, and how to get it.
_PEERS = {
    "torchao": ("torchao.sparsity", "pip install 'torchao<0.19'"),
    "bitsandbytes": ("bitsandbytes", "pip install bitsandbytes"),
    "transformers": ("transformers", "pip install transformers"),
    "xformers": ("xformers.ops", "pip install xformers==0.0.35 nvidia-cuda-runtime-cu12"),
    "segment-anything-fast": (
        "segment_anything_fast",
        "pip install git+https://github.com/meta-pytorch/segment-anything-fast",
    ),
}


class Finding(NamedTuple):
    subject: str
    works: bool
    detail: str


def _host(host: Host) -> Iterator[Finding]:
    versions = ", ".join(f"{name} {version}" for name, version in host.stack.packages.items())
    yield Finding("stack", True, f"Python {host.stack.python}, {versions}")
    yield Finding("machine", True, host.machine.name)
    card = f"{host.machine.gpu}, {host.memory / 2**30:.0f} GiB, driver {host.driver or 'unknown'}"
    yield Finding("GPU, cudagraph mode", host.no_gpu is None, host.no_gpu or card)
    yield Finding("max-autotune mode", host.no_compiler is None, host.no_compiler or "a compiler is there")


def _backends(device_name: str) -> Iterator[Finding]:
    import torch

    from sparse_compile.nn import Sparse24Weight
    from sparse_compile.ops import pattern
    from sparse_compile.ops.backends import BACKENDS, best_backend

    device, dtype = torch.device(device_name), torch.float16
    for name, backend in BACKENDS.items():
        if name == "dense":  # that is torch's own product
            continue
        if obstacle := backend.obstacle(device, dtype):
            yield Finding(f"{name} back end", False, obstacle)
            continue
        try:
            x, weight = torch.randn(2, 128, 128, device=device, dtype=dtype)
            weight = pattern.prune(weight)
            expected = x.float() @ weight.float().t()
            error = float(
                (x @ Sparse24Weight.from_dense(weight, name).t() - expected).norm() / expected.norm()
            )
        except RuntimeError as failure:
            yield Finding(f"{name} back end", False, f"a product failed: {str(failure).splitlines()[0]}")
            continue
        remarks = ["sparsify_ uses it"] * (name == best_backend(device, dtype))
        remarks += ["not accelerated"] * (name == "reference")
        yield Finding(
            f"{name} back end", error < 1e-3, "; ".join([f"a product's error is {error:.0e}", *remarks])
        )


def _cutlass(device: str) -> Iterator[Finding]:
    import torch

    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        detail = f"it takes only Ampere and Ada (compute capability 8.x), and this is {major}.{minor}"
        yield Finding("torch's CUTLASS 2:4", major == 8, "this card has it" if major == 8 else detail)


def _peers() -> Iterator[Finding]:
    """Each is imported in a process of its own: one built for another torch can crash it."""
    for peer, (module, install) in _PEERS.items():
        done = subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True, text=True)
        if done.returncode:
            cause = (done.stderr.strip() or "importing it crashes").splitlines()[-1]
            if re.search(r"libcu\w+\.so|undefined symbol", cause):
                cause += "; its wheel is built for another CUDA or torch than this one"
            yield Finding(peer, False, f"{cause}; {install}")
        else:
            yield Finding(peer, True, "imports")


def _project(session: Session) -> Iterator[Finding]:
    try:
        config = Project.nearest_config(Path.cwd())
        project = Project.load(config) if config else Bundled(Path.cwd())
        catalog = session.catalog(project.layout())
        source = project.working_source()
    except UsageError as error:
        yield Finding("suites", False, str(error))
        return
    yield Finding(
        "suites", True, f"{len({entry.case.suite for entry in catalog})}, with {len(catalog)} cases"
    )
    if source.commit is None:
        cure = "commit the tree to git" if shutil.which("git") else "install git"
        yield Finding("history", False, f"runs are measured, but asv has nothing to file them under; {cure}")
    elif source.changes:
        yield Finding("history", False, "`run` will not file a tree with uncommitted changes; commit them")
    else:
        yield Finding("history", True, f"runs are filed under {source.commit[:8]}")


def _print(*groups: Iterable[Finding]) -> None:
    for subject, works, detail in itertools.chain(*groups):
        print(f"{'ok' if works else 'no'}  {subject:<22} {detail}", flush=True)


def main(args: argparse.Namespace) -> int:
    if sys.platform == "win32":
        import torch

        harness = Finding("measuring", False, "it needs fork(), which Windows lacks; use WSL")
        _print([harness], _backends("cuda" if torch.cuda.is_available() else "cpu"), _peers())
        return 0
    with contextlib.closing(Session(None)) as session:
        device = session.host.device
        _print(_host(session.host), _backends(device), _cutlass(device), _peers(), _project(session))
    return 0
