"""One run in which most variants go wrong, each in its own way."""

import platform

import pytest

from sparse_compile.harness.records import State

SUITE = """
import sys, types

def same(x): return x.clone()

class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad / 2)

class Toy(Suite):
    shapes = [8]
    timeout = 10
    variants = [
        "first", "aborts", "exits", "hangs", "raises", "nan", "off", "gradient", "zeros", "diverges",
        "aborts-later", "fake-sparse", "claims", "huge", "probed", "stray", "relabelled", "retunes",
        Variant("absent", needs="no_such_package.part", install="pip install it"),
        Variant("broken", needs="broken"),
        Variant("known", peer="them", known_failure="as ever"),
        Variant("surprises", peer="them", known_failure="as ever"),
        "last",
    ]

    def build(self, shape, variant, device):
        x, calls = torch.randn(8, 8), []

        def after_checks(fault):
            def model(x):
                calls.append(None)
                return fault() if len(calls) > 100 else x + 1
            return Workload(model, x)

        match variant:
            case "aborts": os.write(2, b"giving up\\n"); os.abort()
            case "exits": sys.exit(0)
            case "hangs": time.sleep(600)
            case "raises": open(os.path.join(os.path.dirname(__file__), "missing.txt"))
            case "nan": return Workload(lambda x: x * torch.nan, x)
            case "off": return Workload(lambda x: x * 1.01, x, reference=x)
            case "gradient": return Workload(Halved.apply, x.requires_grad_(), backward=True, reference=same)
            case "zeros": return Workload(lambda x: x * 0, x)
            case "diverges": return after_checks(lambda: x / 0)
            case "aborts-later": return after_checks(os.abort)
            case "claims": return Workload(torch.sin, x, must_run=["aten::sin", "aten::_int_mm"])
            case "huge": torch.empty(2**60, dtype=torch.uint8)
            case "probed": raise Unsupported("needs a newer card")
            case "stray": sys.modules["broken.part"] = torch
            case "relabelled": torch.__version__ = "1.0"
            case "retunes": torch.set_default_dtype(torch.float64)
            case "known": raise RuntimeError("it fails as ever")
            case "surprises": raise RuntimeError("something new")
        return Workload(torch.sin, x)

class Next(Suite):
    shapes, variants = [8], ["a", "b", "c"]

    def build(self, shape, variant, device):
        assert torch.get_default_dtype() is torch.float32
        return Workload(torch.sin, torch.randn(8))
"""


@pytest.fixture(scope="module")
def run(new_scratch):
    repo = new_scratch()
    repo.suite(SUITE)
    repo.commit({"broken.py": "import its_dependency"})
    repo.output = repo.cli("run", "--device", "cpu", "--mode", "eager", "--mode", "cudagraph", status=1)
    repo.eager = {r.case.variant: r for r in repo.records() if r.case.mode == "eager"}
    return repo


@pytest.mark.parametrize(
    ("variant", "state", "reason"),
    [
        ("aborts", State.FAILED, "the worker was ended by SIGABRT: giving up"),
        ("aborts-later", State.FAILED, "the worker was ended by SIGABRT"),
        ("exits", State.FAILED, "SystemExit: 0"),
        ("hangs", State.TIMED_OUT, "not done after the suite's timeout of 10 s"),
        (
            "raises",
            State.FAILED,
            "FileNotFoundError: [Errno 2] No such file or directory: 'benchmarks/missing.txt'",
        ),
        ("nan", State.WRONG, "the output holds NaN or infinity"),
        ("off", State.WRONG, "the output has a relative error of 1.00e-02, over the tolerance of 1e-03"),
        ("gradient", State.WRONG, "the gradient of input 0 has a relative error of 5.00e-01"),
        ("zeros", State.WRONG, "the reference's output is empty or all zeros"),
        ("diverges", State.WRONG, "after the timed steps, the output holds NaN or infinity"),
        ("fake-sparse", State.WRONG, "the profile shows no sparse kernel, which the variant's name promises"),
        ("claims", State.WRONG, "the profile shows no kernel that matches 'aten::_int_mm'"),
        ("huge", State.OUT_OF_MEMORY, "RuntimeError: "),
        ("probed", State.UNSUPPORTED, "needs a newer card"),
        ("absent", State.UNSUPPORTED, "needs no_such_package.part, from: pip install it"),
        ("broken", State.FAILED, "ModuleNotFoundError: No module named 'its_dependency'"),
        ("stray", State.FAILED, "broken.part was imported from outside the tree that is being measured"),
        ("relabelled", State.FAILED, "the stack has torch 2."),
    ],
)
def test_a_fault_is_recorded_with_its_reason_and_no_time(run, variant, state, reason):
    record = run.eager[variant]
    assert (record.state, record.reason[: len(reason)], record.timing) == (state, reason, None)
    assert reason in run.output.stdout


def test_the_neighbours_finish_and_take_turns(run):
    assert all(
        run.eager[variant].state is State.OK for variant in ("first", "last", "retunes", "a", "b", "c")
    )
    assert run.eager["first"].timing.turns_with == ("diverges",)
    assert run.eager["last"].timing.turns_with == (
        "retunes",
    )  # "huge" had the seats emptied for a second try
    assert len(run.eager["last"].timing.samples) == 16


def test_only_the_failure_that_a_suite_expects_is_known(run):
    assert [variant for variant, record in run.eager.items() if record.known] == ["known"]
    assert run.eager["surprises"].fails_run


def test_cudagraph_is_unsupported_on_a_cpu(run):
    outcomes = {(r.state, r.reason) for r in run.records() if r.case.mode == "cudagraph"}
    assert outcomes == {(State.UNSUPPORTED, "CUDA graphs need a GPU")}


def test_records_hold_no_paths_or_host_names(run):
    (path,) = run.path.glob(".asv/results/records/*/*")
    text = path.read_text()
    assert "benchmarks/toy.py" in text
    assert not any(
        private in text for private in (str(run.path.parent), "site-packages", '\\"/', f'"{platform.node()}"')
    )
