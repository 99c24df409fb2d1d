"""The metrics, held against workloads whose true figures are known."""

import statistics

import pytest

from sparse_compile.harness.messages import Pace
from sparse_compile.harness.records import State

MIB = 2**20

ON_ANY_DEVICE = """
import copy, glob

class Known(Suite):
    shapes = [1024]
    variants = ["sleeps", "chain", "breaks", "step", "regional"]
    sizes = {"quick": [Where(mode=["eager", "cudagraph"]), Where(variant=variants[1:])]}

    def build(self, shape, variant, device):
        assert not glob.glob("**/*.py", recursive=True), "an earlier compile has left its cache"
        x = torch.randn(shape, shape, device=device)  # 4 MiB
        if variant == "sleeps":
            return Workload(lambda x: time.sleep(0.01) or x[0] + 1, x)
        if variant == "chain":  # holds the input and two temporaries at once
            def chain(x):
                return x.cumsum(1).cumsum(1).cumsum(1)
            ballast = torch.ones(16 * 2**20, device=device)
            return Workload(chain, x, reference=lambda x: chain(x) * ballast[0])
        if variant == "breaks":
            def breaks(x):
                y = x @ x
                torch._dynamo.graph_break()
                return y @ y
            return Workload(breaks, x[:8, :8].clone())

        layers = torch.nn.Linear(8, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1, bias=False)
        model, x = torch.nn.Sequential(*layers).to(device), x[:, :8].clone()
        model[0].bias.requires_grad_(False)
        return Workload(
            model,
            x,
            loss=lambda y: (y - x[:, :1]).square().mean(),
            optimizer=torch.optim.Adam(model.parameters(), 0.05, capturable=device.type == "cuda"),
            max_grad_norm=1,
            reference=copy.deepcopy(model),
            check_rows=100,
            regions=[model[0]] if variant == "regional" else [],
        )
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def measured(request, new_scratch):
    repo = new_scratch(git=False)
    repo.suite(ON_ANY_DEVICE)
    repo.cli("run", "--size", "quick", "--device", request.param)
    records = {(r.case.variant, r.case.mode): r for r in repo.records() if r.state is State.OK}
    assert len(records) == {"cpu": 9, "cuda": 14}[request.param]
    return records


def of(measured, variant):
    return [record for (name, _), record in measured.items() if name == variant]


def test_time_is_of_one_step(measured):
    timing = measured["sleeps", "eager"].timing
    assert 0.0095 < timing.median < 0.02
    assert all(0.01 <= host < 0.05 for host in timing.host_samples)


def test_memory_counts_temporaries_in_every_mode_and_not_the_reference_or_the_autotuner(measured):
    eager = measured["chain", "eager"]
    assert eager.inspection.peak_memory == pytest.approx(12 * MIB, rel=0.01)
    for record in of(measured, "chain"):  # the compiler may fuse one temporary away
        assert 8 * MIB <= record.inspection.peak_memory <= 12.1 * MIB


def test_the_fingerprint_is_the_same_in_every_mode(measured):
    for variant in "chain", "step":
        first, *others = (record.inspection.fingerprint for record in of(measured, variant))
        assert len(first) == 5
        assert all(other == pytest.approx(first, rel=1e-3) for other in others)


def test_compilation_is_counted(measured):
    broken, whole = (measured[name, "max-autotune"].inspection.compilation for name in ("breaks", "chain"))
    assert (broken.graph_breaks, broken.recompiles, whole.graph_breaks) == (1, 0, 0)
    assert whole.compiled
    assert whole.time > 0.05
    assert measured["chain", "eager"].inspection.compilation is None


def test_a_region_is_compiled_and_said_to_be(measured):
    record = measured["regional", "max-autotune"]
    assert record.inspection.compilation.regional
    assert record.inspection.compilation.compiled
    assert any("regional" in note for note in record.notes)


def test_an_optimizer_step_trains_alike_in_every_mode_and_is_checked_without_dropout(measured):
    typical = statistics.fmean(record.inspection.losses[1] for record in of(measured, "step"))
    for record in of(measured, "step"):
        before, after = record.inspection.losses
        assert after < before / 2
        assert after == pytest.approx(typical, rel=0.3)
        assert record.inspection.error < 1e-4


def test_graphs_and_kernels_are_read_from_the_profile(measured):
    for (_, mode), record in measured.items():
        assert record.inspection.graphed == (record.machine.gpu is not None and mode != "eager")
        assert record.inspection.kernels
        assert not any("while it was being timed" in note for note in record.notes)


@pytest.mark.gpu
def test_faults_that_only_a_gpu_has_cost_one_case_each(scratch):
    scratch.suite("""
        class Toy(Suite):
            shapes, variants = [8], ["first", "kills-context", "syncs", "huge", "last"]

            def build(self, shape, variant, device):
                x = torch.randn(64, 64, device=device)
                match variant:
                    case "kills-context": return Workload(lambda x: x[torch.full((1,), 99, device=device)], x)
                    case "syncs": return Workload(lambda x: x * x.sum().item(), x)
                    case "huge": torch.empty(2**40, device=device)
                return Workload(torch.sin, x)
        """)
    scratch.cli("run", "--mode", "cudagraph", status=1)
    records = {record.case.variant: record for record in scratch.records()}
    assert {variant: record.state for variant, record in records.items()} == {
        "first": State.OK,
        "kills-context": State.FAILED,
        "syncs": State.FAILED,
        "huge": State.OUT_OF_MEMORY,
        "last": State.OK,
    }
    assert records["last"].timing.cold_l2
    assert records["last"].driver


def test_a_long_step_on_a_gpu_gets_fewer_samples_but_never_none():
    assert [Pace().samples_of(seconds) for seconds in (1e-5, 0.09, 0.15, 0.3, 5)] == [4, 4, 2, 1, 1]
