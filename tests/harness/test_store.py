from pathlib import Path

import pytest

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.records import State, decisive, latest_rounds
from sparse_compile.harness.scrub import scrub
from sparse_compile.harness.store import Run, read_records


def test_a_cut_at_any_byte_loses_only_the_record_being_written(tmp_path, make_record):
    records = [make_record(), make_record("other", state=State.FAILED, reason="µ")]
    run = Run(tmp_path / "run.jsonl")
    for record in records:
        run.append(record)
    whole = run.path.read_bytes()
    assert list(read_records([run.path], pytest.fail)) == records
    for cut in range(whole.index(b"\n") + 2, len(whole) - 1):
        run.path.write_bytes(whole[:cut])
        warnings = []
        assert list(read_records([run.path], warnings.append)) == records[:1]
        assert "line 2 of" in warnings[0]


def test_a_newer_format_is_refused_by_name(tmp_path):
    (path := tmp_path / "future.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(UsageError, match=r"future\.jsonl holds records of format 2"):
        list(read_records([path], pytest.fail))


def test_a_later_run_replaces_an_earlier_one_and_one_bad_round_decides(make_record):
    old, good = make_record(run="a", second=0), make_record(run="b", round=2, second=2)
    bad = make_record(run="b", second=1, state=State.WRONG)
    assert latest_rounds([good, old, bad, good]) == {old.case: [bad, good]}
    assert decisive([good, bad, good]) is bad


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ('File "/home/ann/lib/mylib/op.py", line 3', 'File "mylib/op.py", line 3'),
        ("in /home/ann/.venv/lib/python3.12/site-packages/torch/x.py:9", "in torch/x.py:9"),
        ("cannot open '/data/ann/weights.pt'", "cannot open 'weights.pt'"),
        (
            "see https://example.com/a/b for m/2 and (a)/(b)/c",
            "see https://example.com/a/b for m/2 and (a)/(b)/c",
        ),
    ],
)
def test_paths_are_scrubbed(text, scrubbed):
    assert scrub(text, Layout(["/home/ann/lib"], [], "/home/ann/lib/benchmarks")) == scrubbed


def test_the_committed_records_open_whole_and_stay_small():
    paths = sorted((Path(__file__).parents[2] / "results").rglob("*.jsonl"))
    records = list(read_records(paths, pytest.fail))
    assert len(records) == sum(len(path.read_bytes().splitlines()) for path in paths) > 0
    assert not any(record.source.changes for record in records)
    assert sum(path.stat().st_size for path in paths) < 5e6
