"""`compare`, `profile` and `calibrate`, on real timings."""

import json
import shlex

import pytest

SUITE = """
import fcntl
import lib

class Toy(Suite):
    shapes = [512]
    variants = ["same", "sleeps", "copies", "breaks", "wrong", "broken", "accepted", "fills"]

    def build(self, shape, variant, device):
        x = torch.rand(shape, shape * (64 if device.type == "cuda" else 1), device=device)
        if variant == "fills":  # as if the device held only one side at a time
            try:
                fcntl.flock(device_memory := open(__file__), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise torch.OutOfMemoryError from None
            return Workload(lambda x: device_memory and x.sin(), x)
        return Workload(getattr(lib, variant), x, reference=lambda x: x.sin().cos())
"""
OLD = """
import time, torch
def same(x): return x.sin().cos()
sleeps = copies = wrong = accepted = same
def broken(x): raise ValueError
def breaks(x):
    y = x.sin()
    return y.cos()
"""
NEW = """
import time, torch
def same(x): return x.sin().cos()
def sleeps(x):
    time.sleep(0.02)
    return same(x)
def copies(x): return same(x.T.contiguous().T.contiguous())
def wrong(x): return x
accepted = wrong
def broken(x): raise TypeError
def breaks(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()
"""
COARSE = ["--threshold=time=100%", "--threshold=gpu_time=100%", "--size=full"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def repo(request, new_scratch):
    repo = new_scratch()
    repo.suite(SUITE)
    repo.commit({"lib.py": OLD})
    repo.commit({"lib.py": NEW})
    repo.git("commit", "--allow-empty", "-m", "Tidy\n\nAccept-Regression: accepted, eager: we know")
    repo.device = request.param
    return repo


def compare(repo, *arguments, status):
    out = repo.cli(
        "compare", "main~2", "main", "--device", repo.device, "--format=json", *arguments, status=status
    )
    return {case["variant"]: case for case in json.loads(out.stdout)["cases"]}


@pytest.fixture(scope="module")
def eager(repo):
    return compare(
        repo, *COARSE, "--mode=eager", "-b", "same|sleeps|copies|wrong|broken|accepted|fills", status=1
    )


def test_each_case_gets_its_verdict_worst_first(eager, repo):
    verdicts = {variant: case["verdict"] for variant, case in eager.items() if variant != "fills"}
    assert list(verdicts) == ["wrong", "sleeps", "copies", "accepted", "same", "broken"]
    assert list(verdicts.values()) == [*["regressed"] * 3, "accepted", "unchanged", "not compared"]
    assert eager["accepted"]["accepted"] == "we know"
    assert eager["wrong"]["output_changed"] > eager["sleeps"]["output_changed"]
    assert repo.git("status", "--porcelain") == ""


def test_a_sleep_is_laid_to_the_host_after_more_rounds(eager):
    assert eager["sleeps"]["causes"].splitlines()[1].startswith("host: ")
    assert eager["sleeps"]["new_rounds"] > eager["wrong"]["new_rounds"] == 2


def test_sides_that_do_not_fit_together_are_timed_apart_and_said_to_be(eager):
    assert (eager["fills"]["new_state"], eager["fills"]["old_state"]) == ("ok", "ok")
    assert eager["same"]["in_turns"] > eager["fills"]["in_turns"]


def test_an_extra_copy_is_named(eager):
    first, *_ = (
        line for line in eager["copies"]["causes"].splitlines() if line.startswith(("kernel", "host:"))
    )
    assert first.startswith("kernel appeared")
    assert "copy" in first or "elementwise_kernel" in first


def test_the_stored_records_get_the_same_verdicts(eager, repo):
    stored = compare(repo, "--stored", "--mode=eager", *COARSE[:2], status=1)
    assert [{**case, "reproduce": ""} for case in stored.values()] == [
        {**case, "reproduce": ""} for case in eager.values()
    ]


def test_the_command_under_a_regression_reproduces_that_one_case(eager, repo):
    program, *arguments = shlex.split(eager["wrong"]["reproduce"])
    assert program == "sparse-compile"
    assert repo.cli(*arguments, "--max-rounds=1", status=1).stdout.splitlines()[-1] == "1 regressed"


@pytest.mark.slow
def test_a_graph_break_is_named_with_its_line(repo):
    (case,) = compare(repo, "--size=full", "-b", "breaks, max", "--max-rounds=1", status=1).values()
    assert case["peak_memory_verdict"] == "regressed"
    assert (
        case["causes"]
        .splitlines()[1]
        .startswith("new graph break at lib.py:13, `torch._dynamo.graph_break()`")
    )


@pytest.mark.slow
def test_profile_writes_a_trace_and_the_generated_code(repo, tmp_path):
    before = repo.records()
    repo.cli("profile", "--device", repo.device, "--size=full", "-b", "breaks, max", "-o", str(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph1.py", "graph2.py", "trace.json"]
    assert "fused_cos" in (tmp_path / "graph2.py").read_text()
    assert any(
        "lib.py" in event["name"]
        for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    )
    assert repo.records() == before


def test_a_side_that_does_not_import_is_a_regression_and_a_comparison_with_it_no_pass(scratch, capsys):
    scratch.suite(SUITE)
    scratch.commit({"lib.py": OLD})
    scratch.write({"lib.py": "1 / 0"})
    done = scratch.cli(
        "compare", "main", ".", "--device=cpu", "-b", "same, eager", "--max-rounds=1", status=1
    )
    assert "ok → failed: benchmarks.toy does not import: ZeroDivisionError" in done.stdout
    status, _, err = scratch.call(capsys, "compare", ".", "main", "--stored")
    assert (status, "nothing was compared" in err) == (2, True)


@pytest.mark.slow
def test_calibrate_counts_verdicts_beside_asvs(scratch):
    done = scratch.cli("calibrate", "--device=cpu", "--identical=2", "--planted=1", "--format=json")
    rows = {(row["code"], row["metric"]): row for row in json.loads(done.stdout)["cases"]}
    larger = rows["planted", "peak_memory"]
    assert (larger["median change"], larger["regressed"], larger["asv compare"]) == ("+2.0%", 1, 0)
    assert (larger["asv at our threshold"], rows["identical", "peak_memory"]["unchanged"]) == (1, 2)


@pytest.mark.slow
def test_calibrate_keeps_its_own_counts_if_asv_fails(scratch):
    (scratch.path / "sitecustomize.py").write_text(
        "import sys, os\nif sys.orig_argv[1:4] == ['-m', 'asv', 'compare']: os._exit(1)"
    )
    arguments = "--device=cpu", "--identical=1", "--planted=1", "--format=json"
    done = scratch.cli("calibrate", *arguments, status=2, PYTHONPATH=str(scratch.path))
    assert "asv compare failed" in done.stderr
    assert [row["regressed"] for row in json.loads(done.stdout)["cases"]][1::2] == [0, 1]


@pytest.mark.gpu
def test_a_step_at_the_power_cap_gets_many_turns_of_one_long_sample(scratch):
    scratch.suite("""
        class Toy(Suite):
            shapes, variants = [4096], ["a"]

            def build(self, shape, variant, device):
                x = torch.randn(shape, shape, device=device, dtype=torch.bfloat16)
                return Workload(torch.mm, (x, x))
        """)
    scratch.commit()
    scratch.cli("compare", "main", ".", "-b", "cudagraph", "--max-rounds=1")
    old, new = (record.timing for record in scratch.records())
    assert len(old.samples) == len(new.samples) == len(new.clocks) >= 16
    assert new.number * min(new.samples) > 0.012
