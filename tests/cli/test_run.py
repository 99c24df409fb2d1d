import contextlib
import csv
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from sparse_compile.harness import gpu_lock
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Source, State

TOY = """
class Toy(Suite):
    shapes, variants = [4, 8], ["a"]

    def build(self, shape, variant, device):
        if shape == 8 and "STALL" in os.environ:
            open(os.environ["STALL"], "w").write(str(os.getpid()))
            time.sleep(600)
        return Workload(torch.sin, torch.randn(shape))
"""
NO_BUILD = "from sparse_compile.harness import Suite" + TOY.replace("def build", "def biuld")
EAGER = ("run", "--device", "cpu", "--mode", "eager")


@pytest.fixture
def toy(scratch):
    scratch.suite(TOY)
    scratch.commit({"mylib/__init__.py": ""})
    return scratch


def test_init_then_run_gives_a_table_and_a_site(scratch):
    (scratch.path / "asv.conf.json").unlink()
    assert "wrote benchmarks/mlp.py" in scratch.cli("init").stdout
    commit = scratch.commit()
    done = scratch.cli(*EAGER)
    assert all(
        word in done.stdout
        for word in ("speed-up", "1.00x", "sparse24", "KiB", "not accelerated", commit[:8])
    )
    assert " left] mlp.Mlp(64x256, dense, eager): " in done.stderr
    assert "Site: html/index.html" in done.stderr
    assert "mlp.Mlp.time" in json.loads((scratch.path / "html/index.json").read_text())["benchmarks"]
    assert scratch.git("status", "--porcelain") == ""
    assert "exists already" in scratch.cli("init", status=2).stderr


@pytest.mark.parametrize("obstacle", ["html/precious.html", "pyproject.toml"])
def test_init_keeps_the_site_out_of_html_where_that_would_do_harm(scratch, obstacle):
    (scratch.path / "asv.conf.json").unlink()
    scratch.write({obstacle: ""})
    scratch.cli("init")
    assert json.loads((scratch.path / "asv.conf.json").read_text())["html_dir"] == ".asv/html"


def test_list_measures_nothing(toy):
    assert toy.cli(*EAGER, "--list").stdout == "toy.Toy(4, a, eager)\ntoy.Toy(8, a, eager)\n"
    assert toy.records() == []


@pytest.mark.parametrize(
    ("arguments", "files", "env", "message"),
    [
        (["-b", "nope"], {}, {}, "matches -b 'nope'; --list shows the cases"),
        (["-b", "("], {}, {}, "-b '(' is not a regular expression"),
        (["--device", "cuda"], {}, {"CUDA_VISIBLE_DEVICES": ""}, "there is no GPU to measure on: torch"),
        (
            [],
            {"benchmarks/bad.py": "\nimport nope"},
            {},
            "benchmarks.bad does not import: ModuleNotFoundError",
        ),
        ([], {"benchmarks/bad.py": "def f(:"}, {}, "(bad.py, line 1)"),
        (
            [],
            {"benchmarks/bad.py": "import os; os.abort()"},
            {},
            "loading the suites failed: the worker was ended",
        ),
        (
            ["--device", "cpu"],
            {},
            {"CXX": "no-such-c++"},
            "needs a C++ compiler, and no-such-c++ was not found",
        ),
        ([], {"benchmarks/toy.py": NO_BUILD}, {}, "toy.Toy has no `build` method"),
        ([], {"asv.conf.json": "{"}, {}, "cannot read asv.conf.json"),
        (["--resume"], {}, {}, "there is no interrupted run"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(toy, arguments, files, env, message):
    toy.write(files)
    done = toy.cli("run", *arguments, status=2, **env)
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    assert message in line


def test_a_run_that_measures_nothing_is_no_pass(toy):
    assert "nothing was measured" in toy.cli("run", "--device", "cpu", "--mode", "cudagraph", status=2).stderr


def test_a_tree_without_git_is_measured_and_told_what_it_misses(new_scratch):
    tree = new_scratch(git=False)
    tree.suite(TOY)
    done = tree.cli(*EAGER, "--format", "csv", "--rounds", "2")
    assert [(row["state"], row["commit"]) for row in csv.DictReader(io.StringIO(done.stdout))] == [
        ("ok", "")
    ] * 2
    assert "no git history, so asv cannot" in done.stderr
    assert [record.round for record in tree.records()] == [1, 1, 2, 2]


def test_uncommitted_changes_are_marked_and_never_filed_under_the_commit(toy):
    toy.write({"mylib/__init__.py": "edited = True"})
    assert "with uncommitted changes" in toy.cli(*EAGER).stdout
    assert all(record.source.changes for record in toy.records())
    assert "No results found" in toy.asv("compare", "HEAD", "HEAD", status=1)


def test_an_edit_during_the_run_is_marked_from_then_on(toy):
    edit = f"if shape == 8: open({str(toy.path / 'mylib/__init__.py')!r}, 'w').write('edited = 1')"
    toy.suite(TOY.replace("        return Workload", f"        {edit}\n        return Workload"))
    toy.commit()
    toy.cli(*EAGER)
    assert [record.source.changes for record in toy.records()] == [None, "edited during the run"]


def test_what_counts_as_a_change(toy):
    source = Project.load(toy.path / "asv.conf.json").working_source
    toy.write({"table.csv": "", "mylib/__pycache__/x.pyc": ""})
    assert source().changes is None
    toy.write({"mylib/new.py": ""})
    added = source().changes
    toy.write({"mylib/new.py": "x = 1"})
    assert None not in {added, source().changes} and added != source().changes  # noqa: PT018


@pytest.mark.slow
def test_an_interrupted_run_keeps_its_cases_leaves_no_worker_and_resumes(toy, tmp_path):
    stall = tmp_path / "pid"
    process = toy.start("sparse_compile", *EAGER, STALL=str(stall))
    while not (stall.exists() and stall.read_text()):
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    (kept,) = toy.records()
    with contextlib.suppress(ProcessLookupError):
        for _ in range(100):
            os.kill(int(stall.read_text()), 0)
            time.sleep(0.1)
        pytest.fail("the worker lives on")

    toy.cli("run", "--resume", "--device", "cpu")
    first, second = toy.records()
    assert (first, second.run, second.case.shape, second.state) == (kept, kept.run, "8", State.OK)
    assert not list(toy.path.glob(".asv/**/*.plan"))


def test_faults_at_random_moments_lose_nothing():
    script = Path(__file__).parents[2] / "scripts/check_faults.py"
    done = subprocess.run([sys.executable, script, "3", "--within", "6"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 faults" in done.stdout


def test_each_gpu_gets_a_shard_and_the_table_has_them_all(toy):
    spy = 'open(os.environ["LOGS"] + f"/{shape}.log", "w").write(os.environ["CUDA_VISIBLE_DEVICES"])'
    toy.suite(TOY.replace("        return Workload", f"        {spy}\n        return Workload"))
    done = toy.cli(
        *EAGER, "--gpus", "all", "--format", "json", CUDA_VISIBLE_DEVICES="3,5", LOGS=str(toy.path)
    )
    assert [(case["shape"], case["state"]) for case in json.loads(done.stdout)["cases"]] == [
        ("4", "ok"),
        ("8", "ok"),
    ]
    assert [(toy.path / f"{shape}.log").read_text() for shape in (4, 8)] == ["3", "5"]


def test_a_failed_publish_leaves_the_last_site(toy, make_record):
    toy.store([make_record(source=Source(toy.git("rev-parse", "HEAD"), 0))])
    toy.asv("publish")
    site = {path: path.read_bytes() for path in (toy.path / "html").rglob("*") if path.is_file()}
    toy.configure(thresholds={"time": "fast"})
    assert "the pages were not written" in toy.asv("publish", status=1)
    assert site == {path: path.read_bytes() for path in (toy.path / "html").rglob("*") if path.is_file()}


def test_a_second_command_waits_for_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    held = [gpu_lock.acquire("card"), gpu_lock.acquire("card")]  # as the two sides of a comparison do
    code = "from sparse_compile.harness.gpu_lock import acquire; acquire('other'); acquire('card')"
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=env, stderr=subprocess.PIPE, text=True) as second:
        assert "waiting" in second.stderr.readline()
        for lock in held:
            with pytest.raises(subprocess.TimeoutExpired):
                second.wait(0.2)
            lock.release()
        assert second.wait(30) == 0


@pytest.mark.slow
def test_two_runs_at_once_both_keep_their_records(toy):
    runs = [toy.start("sparse_compile", *EAGER, "-b", rf"\({shape},") for shape in (4, 8)]
    assert [(run.communicate(), run.returncode)[1] for run in runs] == [0, 0]
    table = toy.asv("compare", "HEAD", "HEAD")
    assert all(f"time({shape}, a, eager)" in table for shape in (4, 8))
    assert "n/a" not in table


def test_help_publish_and_the_harness_import_neither_torch_nor_the_library():
    code = """if True:
        import sys, sparse_compile.cli.run, sparse_compile.harness.asv_plugin
        assert not {"torch", "sparse_compile.nn"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_doctor_says_what_works_and_why_the_rest_does_not(toy):
    lines = [
        " ".join(line.split()) for line in toy.cli("doctor", CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    ]
    for start in (
        "no GPU, cudagraph mode torch ",
        "no sm90 back end sparse tensor cores need an NVIDIA GPU",
        "ok reference back end a product's error is",
        "ok suites 1, with 6 cases",
        "ok history",
    ):
        assert any(line.startswith(start) for line in lines), start
