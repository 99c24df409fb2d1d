import random

import pytest

from sparse_compile.cli.bisect import search

SUITE = """
import dep

class Toy(Suite):
    shapes, variants = [8], ["a"]

    def build(self, shape, variant, device):
        x = torch.rand(shape)
        return Workload(lambda x: (time.sleep(dep.PAUSE), x * dep.SCALE)[1], x, reference=x)
"""
PACKAGE = '[project]\nname = "dep"\nversion = "1"\n[tool.setuptools]\npy-modules = ["dep"]\n'
GOOD, WRONG, SLOW = "PAUSE, SCALE = 0, 1", "PAUSE, SCALE = 0, 2", "PAUSE, SCALE = 0.005, 1"
EAGER = ["--device=cpu", "-b", "eager"]


def test_the_search_ends_around_the_change_whatever_is_skipped():
    rng = random.Random(0)
    for _ in range(300):
        count = rng.randint(2, 60)
        culprit = rng.randrange(1, count)
        skipped = set(rng.sample(range(1, count - 1), rng.choice([0, (count - 2) // 3])))
        answers, asked = [None if i in skipped else i >= culprit for i in range(count)], []
        good, bad = search(count, lambda i, answers=answers, asked=asked: asked.append(i) or answers[i])
        assert good < culprit <= bad
        assert set(range(good + 1, bad)) <= skipped
        assert len(asked) == len(set(asked)) <= (count if skipped else count.bit_length())


def test_a_slowdown_is_traced_to_its_commit_past_points_that_do_not_build_or_run(scratch):
    scratch.suite(SUITE)
    steps = [{"dep.py": GOOD}, {"dep.py": "1 / 0"}, {"dep.py": GOOD, "setup.py": "1 / 0"}]
    commits = [scratch.commit(files) for files in steps]
    scratch.git("rm", "-q", "setup.py")
    commits += [scratch.commit(), scratch.commit({"dep.py": SLOW}), scratch.commit()]

    done = scratch.cli("bisect", commits[0], "main", *EAGER, "--threshold=time=100%")
    assert f"First bad: {commits[4]} Change" in done.stdout
    assert f"{commits[2][:8]} is skipped" in done.stderr
    assert "host: " in done.stdout

    done = scratch.cli("bisect", commits[0], commits[3], *EAGER, "--max-rounds=1", status=2)
    assert "nothing to bisect" in done.stderr


@pytest.mark.slow
def test_released_versions_are_bisected_in_pep_440_order(scratch, make_wheel, tmp_path):
    scratch.suite(SUITE)
    scratch.commit()
    for version, code in ("0.8", GOOD), ("0.9", WRONG), ("0.10", WRONG):
        make_wheel(tmp_path, "dep", version, code)
    offline = ["--find-links", str(tmp_path), "--no-index", "--max-rounds=1"]
    assert "First bad: dep==0.9\n" in scratch.cli("bisect", "dep==0.8", "dep==0.10", *EAGER, *offline).stdout


@pytest.mark.slow
def test_a_dependencys_checkout_is_bisected_and_what_cannot_be_told_is_listed(scratch, new_scratch):
    scratch.suite(SUITE)
    scratch.commit()
    checkout = new_scratch()
    checkout.commit({"dep.py": GOOD, "pyproject.toml": PACKAGE})
    unbuilt = checkout.commit({"pyproject.toml": "["})
    bad = checkout.commit({"dep.py": WRONG, "pyproject.toml": PACKAGE})
    options = ["--repo", str(checkout.path), "--no-index", "--max-rounds=1"]
    out = scratch.cli("bisect", "main~2", "main", *EAGER, *options).stdout
    assert f"Could not be told: {unbuilt}" in out
    assert f"is one of those, or: {bad}" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["main", "main~1"], "give the good end first"),
        (["main~1", "a==1"], "two revisions, or two exact versions"),
        (["a==1", "b==2"], "two revisions, or two exact versions"),
        (["a==1", "a==2", "--no-index"], "cannot list the versions of a"),
        (["x", "y", "--repo", "/nonexistent"], "not a git checkout"),
    ],
)
def test_ends_that_span_nothing_are_refused(scratch, capsys, arguments, message):
    scratch.commit()
    scratch.commit()
    status, _, err = scratch.call(capsys, "bisect", "-b", ".", *arguments)
    assert message in err
    assert status == 2
