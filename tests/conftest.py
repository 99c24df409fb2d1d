import copy
import json
import os
import subprocess
import sys
import textwrap
import warnings
import zipfile
from dataclasses import replace
from datetime import UTC, datetime

import pytest
import torch

from sparse_compile import densify_, sparsify_
from sparse_compile.cli import main
from sparse_compile.harness.cases import Case, Mode
from sparse_compile.harness.records import Inspection, Machine, Record, Source, Stack, State, Timing
from sparse_compile.harness.store import Run, read_records
from sparse_compile.ops.backends import BACKENDS
from sparse_compile.ops.quantize import SCHEMES

GPU = pytest.mark.gpu


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Target:
    """A device, a dtype and a back end, with the error against fp32 that they may have."""

    def __init__(self, device, dtype, backend):
        self.device, self.dtype, self.backend = torch.device(device), dtype, backend
        self.tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}[dtype]

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def assert_close(self, actual, expected, slack=1):
        assert actual.shape == expected.shape
        assert actual.dtype == self.dtype
        assert (actual.float() - expected.float()).norm() <= slack * self.tolerance * expected.float().norm()


@pytest.fixture(
    params=[
        pytest.param(("cpu", torch.float32, "reference"), id="cpu-fp32"),
        pytest.param(("cpu", torch.bfloat16, "reference"), id="cpu-bf16"),
        pytest.param(("cuda", torch.float16, "sm90"), id="sm90-fp16", marks=GPU),
        pytest.param(("cuda", torch.bfloat16, "sm90"), id="sm90-bf16", marks=GPU),
        pytest.param(("cuda", torch.bfloat16, "sm80"), id="sm80-bf16", marks=GPU),
        pytest.param(("cuda", torch.float16, "cusparselt"), id="cusparselt-fp16", marks=GPU),
        pytest.param(("cuda", torch.float32, "reference"), id="cuda-fp32", marks=GPU),
    ]
)
def target(request):
    target = Target(*request.param)
    if obstacle := BACKENDS[target.backend].obstacle(target.device, target.dtype):
        pytest.skip(obstacle)
    return target


@pytest.fixture(params=[None, "int8", "fp8"])
def quantize(request, target):
    if obstacle := BACKENDS[target.backend].obstacle(target.device, target.dtype, SCHEMES.get(request.param)):
        pytest.skip(obstacle)
    if request.param:  # against the same 8-bit weights, what is left is the rounding of the input
        target.tolerance = {"int8": 1.5e-2, "fp8": 4e-2}[request.param]
    return request.param


@pytest.fixture
def convert(target, quantize):
    """Gives a model packed for the target, and its masked dense self in fp32."""

    def both(model):
        model = model.to(target.device, target.dtype).eval()
        sparsify_(model, prune=True, backend=target.backend, quantize=quantize)
        return model, densify_(copy.deepcopy(model)).float()

    return both


@pytest.fixture(scope="session")
def sparse_products():
    """Runs a function, and gives its result and how many sparse products the profile shows."""

    def is_product(event):
        return event.name in ("sparse_compile::linear24", "sparse_compile::fused24")

    def is_within_product(event):
        return event is not None and (is_product(event) or is_within_product(event.cpu_parent))

    def count(run):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = run()
        return result, sum(is_product(e) and not is_within_product(e.cpu_parent) for e in profile.events())

    return count


class Scratch:
    """A user's repository, driven through the real commands."""

    def __init__(self, path, git=True):
        self.path, self.python = path, sys.executable
        # One thread: tests run side by side, and OpenMP spins badly when it has to share cores.
        self.env = {**os.environ, "OMP_NUM_THREADS": "1", "SPARSE_COMPILE_DEVICE": "cpu"}
        assert main(["init", str(path)]) == 0
        (path / "benchmarks/mlp.py").unlink()
        self.write({".gitignore": "__pycache__/\n*.egg-info/\n*.log\n"})
        if git:
            self.git("init", "-q", "-b", "main")

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(textwrap.dedent(text))

    def suite(self, text, name="toy"):
        imports = "import os, time, torch\nfrom sparse_compile.harness import *\n"
        self.write({f"benchmarks/{name}.py": imports + textwrap.dedent(text)})

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.path, text=True).strip()

    def commit(self, files=()):
        self.write(dict(files))
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "Change")
        return self.git("rev-parse", "HEAD")

    def configure(self, **settings):
        path = self.path / "asv.conf.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    def store(self, records):
        (folder := self.path / ".asv/results/records" / records[0].machine.name).mkdir(
            parents=True, exist_ok=True
        )
        for record in records:
            Run(folder / f"{record.run}.jsonl").append(record)

    def call(self, capsys, *arguments):
        """A command that measures nothing, in this process. Returns its status, output and errors."""
        capsys.readouterr()
        return main([*arguments, "--config", str(self.path / "asv.conf.json")]), *capsys.readouterr()

    def start(self, module, *arguments, **env):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [self.python, "-m", module, *arguments]
        return subprocess.Popen(command, cwd=self.path, env={**self.env, **env}, text=True, **pipes)

    def _run(self, module, arguments, status, env):
        process = self.start(module, *arguments, **env)
        out, err = process.communicate(timeout=600)
        assert process.returncode == status, out + err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def cli(self, *arguments, status=0, **env):
        return self._run("sparse_compile", arguments, status, env)

    def asv(self, *arguments, status=0, **env):
        done = self._run("asv", arguments, status, env)
        return done.stdout + done.stderr

    def records(self):
        return list(read_records(sorted(self.path.glob(".asv/results/records/*/*.jsonl")), warnings.warn))


@pytest.fixture(scope="session")
def new_scratch(tmp_path_factory):
    return lambda **options: Scratch(tmp_path_factory.mktemp("scratch"), **options)


@pytest.fixture
def scratch(new_scratch):
    return new_scratch()


@pytest.fixture(scope="session")
def make_record():
    """Made-up records, for the code that only reads them."""

    def make(
        variant="dense", time=1e-3, state=State.OK, run="a", round=1, second=0, host=(), seen=(), **fields
    ):
        """`time` is one figure or the samples, and `seen` has fields of the inspection."""
        mode = Mode.MAX_AUTOTUNE if "compilation" in seen else Mode.EAGER
        case = Case("toy.Toy", 1, "4x8", (), variant, mode, "dense", None, {"M": 4, "K": 8})
        inspection = Inspection(1e-4, 1e-3, (1.0,), True, 2**20, False, (), None, None, 2e9, None)
        samples = time if isinstance(time, tuple) else (time,) * 4
        timing = Timing(samples, 10, host, False, (), (variant,) * ("duel" in fields))
        measured = {"timing": timing, "inspection": replace(inspection, **dict(seen))}
        fields.setdefault("source", Source("a" * 40, 0))
        fields.setdefault("machine", Machine("box", "Linux", "x86_64", "Some CPU", 2, None))
        fields.setdefault("stack", Stack("3.11", {"torch": "2.13.0"}))
        return Record(
            case=case,
            state=state,
            run=run,
            round=round,
            finished=datetime(2026, 1, 1, second=second, tzinfo=UTC),
            **(measured if state is State.OK else {}),
            **fields,
        )

    return make


@pytest.fixture(scope="session")
def make_sides(make_record):
    """Made-up rounds of one case in a comparison. Takes each side's fields: a dict, or one for each round."""

    def make(old, new, rounds=4, **shared):
        return [
            [
                make_record(run=run, round=number, duel="old", **shared | fields)
                for number, fields in enumerate(side if isinstance(side, list) else [side] * rounds, 1)
            ]
            for run, side in (("old", old), ("new", new))
        ]

    return make


@pytest.fixture(scope="session")
def make_wheel():
    def make(folder, name, version, code="", requires=()):
        folder.mkdir(parents=True, exist_ok=True)
        module = name.replace("-", "_")
        about = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *requires]
        files = {
            f"{module}/__init__.py": f"__version__ = {version!r}\n{code}",
            f"{module}-{version}.dist-info/METADATA": "\nRequires-Dist: ".join(about) + "\n",
            f"{module}-{version}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        }
        record = f"{module}-{version}.dist-info/RECORD"
        files[record] = "".join(f"{file},,\n" for file in [*files, record])
        with zipfile.ZipFile(path := folder / f"{module}-{version}-py3-none-any.whl", "w") as wheel:
            for file, text in files.items():
                wheel.writestr(file, text)
        return path

    return make
