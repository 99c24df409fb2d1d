"""Stock asv in users' repositories."""

import inspect
import itertools
import json
import site
import subprocess
import venv
from collections import Counter

import pytest

from sparse_compile.harness.records import State

TOY = """
class Toy(Suite):
    shapes = {shapes}
    sizes = {{"smoke": [8], "quick": {shapes}}}
    variants = {variants}
    version = {version}

    def build(self, shape, variant, device):
        return Workload(torch.nn.Linear(shape, shape), torch.randn(4, shape))
"""


def published(scratch):
    """Each case's times along the commits, as asv's site has them."""
    scratch.asv("publish")
    grid = json.loads((scratch.path / "html/index.json").read_text())["benchmarks"]["toy.Toy.time"]["params"]
    (graph,) = scratch.path.glob("html/graphs/arch*/**/toy.Toy.time.json")
    series = zip(*(values for _, values in json.loads(graph.read_text())), strict=True)
    return {point[:2]: times for point, times in zip(itertools.product(*grid), series, strict=True)}


def test_history_survives_edits_to_a_suite_but_not_a_new_version(scratch):
    scratch.suite(TOY.format(shapes=[8], variants=["a"], version=1))
    scratch.commit()
    scratch.asv("run", "-b", "eager")
    (first,) = published(scratch)["8", "a"]

    scratch.suite("# A comment.\n" + TOY.format(shapes=[16, 8], variants=["new", "a"], version=1))
    scratch.commit()
    scratch.asv("run", "-b", "eager", SPARSE_COMPILE_SIZE="quick")
    times = published(scratch)
    assert times["8", "a"][0] == first
    assert times["8", "new"][0] is None
    assert all(series[1] > 0 for series in times.values())

    scratch.asv("run", "-b", "new, eager")  # another size, and fewer cases
    rerun = published(scratch)
    assert {point for point in times if rerun[point] != times[point]} == {("8", "new")}

    scratch.asv("run", "--dry-run", "-b", "eager")
    assert published(scratch) == rerun

    scratch.suite(TOY.format(shapes=[8], variants=["a"], version=2))
    scratch.commit()
    scratch.asv("run", "-b", "eager")
    assert [len(series) for series in published(scratch).values()] == [1]


def test_each_case_is_built_and_compiled_once_a_round_in_new_processes(scratch):
    scratch.suite(f"""
        def note(event):
            with open({str(scratch.path / "events.log")!r}, "a") as log:
                print(event, os.getpid(), file=log)

        @torch._dynamo.register_backend
        def counting(graph, inputs, mode):
            note("compile")
            return graph

        class Toy(Suite):
            shapes, variants = [8], ["a", "b"]

            def build(self, shape, variant, device):
                note("build")
                return Workload(torch.nn.Linear(8, 8), torch.randn(4, 8), backward=True, backend="counting")
        """)
    scratch.commit()
    output = scratch.asv("run", "-b", "max-autotune", "-a", "rounds=2")
    assert all(
        f"Toy.{name}" in output
        for name in ("time", "peak_memory", "compile_time", "graph_breaks", "recompiles")
    )

    events = [line.split() for line in (scratch.path / "events.log").read_text().splitlines()]
    assert Counter(event for event, _ in events) == {"build": 4, "compile": 4}
    assert len({pid for _, pid in events}) == 4
    assert [(r.round, r.inspection.compilation.backend) for r in scratch.records()] == [
        (n, "counting") for n in (1, 1, 2, 2)
    ]


@pytest.mark.parametrize("root", ["src", pytest.param(".", marks=pytest.mark.slow)])
def test_an_editable_install_does_not_stand_in_for_an_old_commit(scratch, tmp_path, root):
    """setuptools makes src/ editable by a path, and a flat layout by an import hook that fills in modules."""
    pyproject = f"""
        [project]
        name = "mylib"
        version = "1"
        entry-points.mylib = {{{{ {{}} = "mylib" }}}}
        [tool.setuptools.packages.find]
        where = ["{root}"]
        include = ["mylib*"]
    """
    old = scratch.commit(
        {"pyproject.toml": pyproject.format("old"), f"{root}/mylib/__init__.py": "SCALE = 1"}
    )
    scratch.suite("""
        from importlib.metadata import entry_points
        import mylib

        class Toy(Suite):
            shapes = [4]
            variants = ["scale", Variant("module", needs="mylib.added"), Variant("package", needs="mylib2")]

            def build(self, shape, variant, device):
                assert entry_points(group="mylib").names == {{1: "old", 5: "new"}[mylib.SCALE]}
                return Workload(lambda x: x * mylib.SCALE, torch.ones(4))

        def track_scale():
            return mylib.SCALE
        """)
    added = {f"{root}/mylib/added.py": "", f"{root}/mylib2/__init__.py": ""}
    new = scratch.commit(
        {"pyproject.toml": pyproject.format("new"), f"{root}/mylib/__init__.py": "SCALE = 5", **added}
    )

    venv.create(tmp_path)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    scratch.python = str(tmp_path / "bin/python")
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "-e", scratch.path]
    subprocess.run([scratch.python, "-m", "pip", *install], check=True)
    subprocess.run([scratch.python, "-c", "import mylib.added, mylib2"], check=True, cwd=tmp_path)

    scratch.asv("run", "ALL", "-b", "eager", "-b", "track_scale")
    seen = {(r.source.commit, r.case.variant): r for r in scratch.records()}
    assert [seen[commit, "scale"].inspection.fingerprint[0] for commit in (old, new)] == [2, 10]
    for variant in "module", "package":
        assert [seen[commit, variant].state for commit in (old, new)] == [State.UNSUPPORTED, State.OK]
    assert "5.00 | toy.track_scale" in " ".join(scratch.asv("compare", old, new).split())


@pytest.mark.slow
def test_a_failed_case_fails_asv_run_and_a_known_one_does_not(scratch):
    scratch.suite("""
        class Toy(Suite):
            shapes, variants = [8], ["ours", Variant("theirs", peer="them", known_failure="ZeroDivision")]

            def build(self, shape, variant, device):
                1 / 0
        """)
    scratch.commit()
    assert "failed (known): ZeroDivisionError" in scratch.asv("run", "-b", "theirs, eager")
    assert "failed: ZeroDivisionError" in scratch.asv("run", "-b", "ours, eager", status=2)


def test_a_matrix_is_refused_rather_than_mislabelled(scratch):
    scratch.commit()
    config = json.loads((scratch.path / "asv.conf.json").read_text())
    scratch.write({"asv.conf.json": json.dumps({**config, "matrix": {"req": {"torch": ["2.11"]}}})})
    assert "remove `matrix`" in scratch.asv("run", status=1)


def test_the_internals_of_asv_that_the_plugin_replaces_have_not_moved():
    from asv import runner
    from asv.benchmarks import Benchmarks
    from asv.commands import find, run

    assert run.run_benchmarks is find.run_benchmarks is runner.run_benchmarks
    assert {"results", "run_rounds", "extra_params", "quick"} <= set(
        inspect.signature(run.run_benchmarks).parameters
    )
    assert (
        str(inspect.signature(Benchmarks._disc_benchmarks))
        == "(conf, repo, environments, commit_hashes, check)"
    )
    assert runner.BenchmarkResult._fields == ("result", "samples", "number", "errcode", "stderr", "profile")
