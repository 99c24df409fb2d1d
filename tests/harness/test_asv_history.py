"""Stock asv over a copy of this project, one of whose commits slows the library down."""

import json
import re
import shutil
from pathlib import Path

import pytest

from sparse_compile.harness.records import State

ROOT = Path(__file__).parents[2]
SPARSE = r"LinearInference\.time\(.*sparse24, eager"


@pytest.fixture(scope="module")
def history(new_scratch):
    repo = new_scratch()
    for folder in "sparse_compile", "benchmarks":
        shutil.copytree(ROOT / folder, repo.path / folder, dirs_exist_ok=True)
    today = {
        name: (repo.path / name).read_text()
        for name in (
            "sparse_compile/__init__.py",
            "sparse_compile/harness/trial.py",
            "sparse_compile/ops/linear.py",
        )
    }
    op = today["sparse_compile/ops/linear.py"]
    slow_op = op.replace("    extras = ", "    __import__('time').sleep(0.03)\n    extras = ")
    assert slow_op != op

    repo.no_api = repo.commit({"sparse_compile/__init__.py": "", "sparse_compile/harness/trial.py": "1 / 0"})
    repo.first = repo.commit(today)
    repo.good = repo.commit()
    repo.slow = repo.commit({"sparse_compile/ops/linear.py": slow_op})
    repo.commit()
    repo.asv("run", f"{repo.first}..{repo.slow}", "-b", "LinearInference.*(dense|sparse24), eager")
    return repo


def row(table, name):
    (line,) = [line for line in table.splitlines() if name in line]
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_check_passes(history):
    assert "No problems found" in history.asv("check")


def test_compare_shows_the_slowdown(history):
    change, _, after, ratio, _ = row(
        history.asv("compare", history.good, history.slow), "time(64x128x256, bf16, sparse24"
    )
    assert change == "+"
    assert float(ratio) > 3
    assert re.fullmatch(r"\d\d\.\d±.*ms", after)


def test_publish_draws_both_commits_and_leaves_the_tree_clean(history):
    history.asv("publish")
    index = json.loads((history.path / "html/index.json").read_text())
    assert set(index["revision_to_hash"].values()) >= {history.good, history.slow}
    assert index["params"]["gpu"] == ["none"]
    (graph,) = history.path.glob("html/graphs/arch*/**/linear.LinearInference.time.json")
    (_, before), (_, after) = json.loads(graph.read_text())
    assert after[1] > 0.03 > before[1]
    assert history.git("status", "--porcelain") == ""


def test_a_truncated_asv_file_is_rebuilt_from_the_records(history):
    (path,) = history.path.glob(f".asv/results/*/{history.slow[:8]}-*.json")
    path.write_text(path.read_text()[:100])
    table = history.asv("compare", history.good, history.slow)
    assert "was damaged" in table
    assert row(table, "time(64x128x256, bf16, sparse24")[0] == "+"


def test_find_names_the_commit(history):
    assert f"Greatest regression found: {history.slow[:8]}" in history.asv(
        "find", f"{history.no_api}..HEAD", SPARSE
    )


def test_continuous_fails_on_it(history):
    assert "PERFORMANCE DECREASED" in history.asv(
        "continuous", history.good, history.slow, "-b", SPARSE, status=1
    )


def test_an_old_commit_is_measured_by_todays_harness_and_lacks_the_new_variant(history):
    history.asv("run", f"{history.no_api}^!", "-b", "LinearInference.*(dense|sparse24), eager")
    states = {
        r.case.variant: (r.state, r.reason) for r in history.records() if r.source.commit == history.no_api
    }
    assert states == {
        "dense": (State.OK, ""),
        "sparse24": (State.UNSUPPORTED, "needs sparse_compile.sparsify_, which is absent"),
    }
