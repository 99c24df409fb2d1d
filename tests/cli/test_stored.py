"""The commands that only read records: `compare --stored` and `history`."""

import json
import random
import subprocess
import sys

import pytest

from sparse_compile.harness.records import Machine, Source, Stack, State


@pytest.fixture(scope="module")
def repo(new_scratch, make_record):
    repo, rng = new_scratch(), random.Random(0)
    repo.commits = [repo.commit() for _ in range(12)]

    def store(commit, torchao, time, machine="box", torch="2.13.0", **fields):
        repo.store(
            [
                make_record(
                    time=time * rng.uniform(0.99, 1.01),
                    run=f"{commit}-{torch}-{torchao}-{machine}-{fields.get('variant')}",
                    round=number,
                    source=Source(repo.commits[commit], 0),
                    stack=Stack("3.11", {"torch": torch, "torchao": torchao}),
                    machine=Machine(
                        machine, "Linux", "x86_64", "Some CPU", 2, None if machine == "box" else machine
                    ),
                    **fields,
                )
                for number in range(4)
            ]
        )

    for commit in range(10):
        store(commit, "0.9.0", 1e-3 if commit < 6 else 2e-3)
    store(0, "0.10.0rc1", 1e-3)
    store(0, "0.10.0", 1e-3, seen={"peak_memory": 2**21})
    store(0, "0.11.0", 1e-3, state=State.WRONG)
    store(0, "0.11.0+git1.gabcdef12", 1e-3)
    store(0, "0.12.0", 1e-3, torch="2.14.0")
    store(10, "0.9.0", 4e-3, machine="h100")
    store(11, "0.9.0", 1e-3, variant="renamed")
    return repo


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["main~11", "main~7"], 0, "1 unchanged"),
        (["main~11", "main~3"], 1, "1 regressed"),
        (["main~3", "main~11"], 0, "1 improved"),
        (["main~11", "main~3", "--threshold", "time=150%"], 0, "1 unchanged"),
        (["main~11", "main~3", "--accept", "Toy: safer", "--accept", "Gone: old"], 0, "of Gone matches no"),
        (["torchao==0.9.0", "torchao==0.11.0"], 1, "ok → wrong"),
        (["torchao==0.9.0", "torchao==0.10.0"], 1, "changed versions: torchao 0.9.0 → 0.10.0"),
        (["main~11 torchao==0.10.0rc1", "main~3 torchao==0.9.0"], 1, "1 regressed"),
        (["main~3", "main~1", "--machine", "box", "--machine", "h100"], 1, "1 regressed"),
        (["main~3", "main~1"], 2, "measured on box and main~1 on h100"),
        (["main~3", "main"], 2, "no case in common"),
        (["main~3", "main~3"], 2, "the same stored records"),
        (["torchao==0.9.0", "torchao==0.12.0"], 2, "also differ in their code or their other packages"),
        (["torchao==0.9.0", "torchao==0.13.0"], 2, "no stored record"),
        (["torchao==0.11.0", "torchao==0.9.0"], 2, "no case is ok on both sides"),
        (["main~3", "main~4", "-b", "Other"], 2, "no stored record"),
        (["main~3", "mian"], 2, "'mian' is not a git revision"),
        (["main~3", "torchao=0.9"], 2, "is not a pin"),
        (["main~3", "main main~1"], 2, "two revisions"),
        (["main~3", ""], 2, "empty argument"),
        (["main~3", "main", "--stack", "main"], 2, "has a revision"),
        (["main~3", "main", "--accept", "Toy"], 2, "and a reason"),
        (["main~3", "main", "--threshold", "time=0.1"], 2, "like time=10%"),
        (["main~3", "main", "--rounds", "2"], 2, "measures nothing"),
    ],
)
def test_compare_stored(repo, capsys, arguments, status, said):
    actual, out, err = repo.call(capsys, "compare", "--stored", *arguments)
    assert said in (err if status == 2 else out)
    assert actual == status


def test_judging_stored_records_imports_no_torch(repo):
    code = "import sys, sparse_compile.cli as c; c.main(sys.argv[1:]); exit('torch' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, "compare", "--stored", "main~3", "main~4"], cwd=repo.path, check=True
    )


def points(repo, capsys, *arguments):
    _, out, _ = repo.call(capsys, "history", "--format", "json", *arguments)
    return [
        (point["before"], point["after"], point["aspect"], point["worse"])
        for point in json.loads(out)["cases"]
    ]


def test_history_finds_the_one_step_along_commits(repo, capsys):
    assert points(repo, capsys) == [(repo.commits[5], repo.commits[6], "time", True)]
    assert f"worse   {repo.commits[5][:8]} → {repo.commits[6][:8]}" in repo.call(capsys, "history")[1]


def test_history_goes_along_versions_in_pep_440_order(repo, capsys):
    assert points(repo, capsys, "--along", "torchao") == [
        ("0.10.0rc1", "0.10.0", "peak_memory", True),
        ("0.10.0", "0.11.0", "state", True),
    ]
    assert repo.call(capsys, "history", "--along", "numpy")[0] == 2
