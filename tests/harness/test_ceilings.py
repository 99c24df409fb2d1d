import json
import timeit

import pytest
import torch

from sparse_compile.harness import ceilings, peaks
from sparse_compile.harness.project import Project

SUITE = """
class Toy(Suite):
    shapes, variants = ["plain", "stated", "absurd"], ["a"]

    def build(self, shape, variant, device):
        figures = {
            "plain": {},
            "stated": dict(flops=64, bytes=256, ideal_speedup=1 / torch.tensor(0.25), ideal_saving=2),
            "absurd": dict(ideal_speedup=float("inf")),
        }
        return Workload(torch.sin, torch.randn(64).bfloat16(), **figures[shape])
"""


@pytest.mark.slow
def test_ceilings_are_measured_once_a_record_belongs_on_a_roofline(scratch):
    scratch.suite(SUITE)
    project, run = Project.load(scratch.path / "asv.conf.json"), ("run", "--device", "cpu", "--mode", "eager")
    assert "ideal_speedup is inf" in scratch.cli(*run, "-b", "plain|absurd", status=1).stdout
    assert ceilings.latest(project, pytest.fail) == {}

    scratch.cli(*run, "-b", "stated")
    (record,) = (record for record in scratch.records() if record.case.shape == "stated")
    seen = record.inspection
    assert (seen.precision, seen.ideal_speedup, seen.ideal_saving) == ("bf16", 4, 2)
    measured = ceilings.latest(project, pytest.fail)[record.machine.name]
    assert measured.flops.keys() == {"fp32", "fp16", "bf16"}
    assert 1e9 < measured.flops["fp32"] < 1e13
    assert 1e8 < measured.bandwidth < 1e12

    ceilings.ensure(project, type("Idle", (), {"host": record}), [record], pytest.fail)
    (path,) = project.record_files("device.ceilings")
    assert json.loads(path.read_text())["format"] == 1
    path.write_text("{")
    warnings = []
    assert ceilings.latest(project, warnings.append) == {}
    assert str(path) in warnings[0]


@pytest.mark.gpu
def test_a_gpu_reaches_its_ceilings_by_the_wall_clock_too():
    device = torch.device("cuda")
    flops, bandwidth = peaks.flops(device), peaks.bandwidth(device)
    x = torch.randn(8192, 8192, device=device, dtype=torch.float16)

    def seconds(work):
        stretch = lambda: [[work() for _ in range(100)], torch.cuda.synchronize()]  # noqa: E731
        return timeit.repeat(stretch, number=1, repeat=3)[-1] / 100

    out = torch.empty_like(x)
    assert flops["fp16"] == pytest.approx(
        2 * 8192**3 / seconds(lambda: torch.mm(x, x.t(), out=out)), rel=0.25
    )
    assert bandwidth == pytest.approx(2 * x.nbytes / seconds(lambda: out.copy_(x)), rel=0.25)
    assert flops["fp32"] < flops["fp16"]
