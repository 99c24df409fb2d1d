import codecs
import contextlib
import json
import random
from multiprocessing.pool import ThreadPool
from unittest import mock

import asv.results
import msgspec
import pytest
from asv.graph import Graph

from sparse_compile.harness import asv_files, asv_haste, parallel
from sparse_compile.harness.archive import Archive
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Source, Stack, State
from sparse_compile.harness.store import read_records


def some_records(make_record, rng, count):
    return [
        make_record(
            rng.choice(["dense", "µ"]),
            tuple(rng.uniform(1, 2) for _ in range(rng.randint(1, 5))),
            rng.choice([State.OK, State.OK, State.FAILED]),
            round=number,
            source=Source(rng.choice("abc") * 40, 0, rng.choice([None, None, "dirty"])),
            stack=Stack("3.11", {"torch": rng.choice(["2.9.0", "2.13.0"])}),
        )
        for number in range(count)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_snapshots_hold_the_clean_records_however_the_files_were_saved_or_damaged(
    tmp_path, make_record, seed
):
    rng, paths = random.Random(seed), [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    whole = some_records(make_record, rng, 40)
    for path, part in zip(paths, (whole[:20], whole[20:]), strict=True):
        lines = list(map(msgspec.json.encode, part))
        hollow = lines[0].replace(b'"round":', b'"round":"x","r":')
        for junk in (
            b"",
            b"\xff",
            b"[]",
            lines[0][:50],
            hollow,
            lines[0].replace(b'"committed":0', b'"committed":null'),
        ):
            lines.insert(rng.randint(1, len(lines)), junk)
        path.write_bytes(rng.choice([b"", codecs.BOM_UTF8]) + rng.choice([b"\n", b"\r\n"]).join(lines))

    expected, warnings = [], []
    assert list(read_records(paths, expected.append)) == whole
    assert len(expected) == 10
    found = []
    for snapshot in Archive.read(paths, warnings.append).snapshots:
        found += (records := snapshot.records(warnings.append))
        assert all((record.source, record.stack) == (snapshot.source, snapshot.stack) for record in records)
    assert sorted(found, key=lambda record: record.round) == [r for r in whole if r.source.is_clean_commit]
    assert set(warnings) <= set(expected)
    assert len(warnings) >= 8  # a hollow record of uncommitted code is never opened


def test_asvs_files_are_written_as_asv_would_and_only_when_their_records_change(
    scratch, make_record, monkeypatch
):
    scratch.store(records := some_records(make_record, random.Random(0), 60))
    project = Project.load(scratch.path / "asv.conf.json")

    def files(folder=project.results, read=lambda path: path.stat().st_mtime_ns):
        return {path.name: read(path) for path in folder.glob("box/*-py*.json")}

    def content(path):
        return json.loads(path.read_text(), parse_constant=str)

    monkeypatch.setattr(parallel, "_MANY_RECORDS", 0)
    asv_files.sync(project, pytest.fail)
    monkeypatch.setattr(asv_haste, "applied", contextlib.nullcontext)
    asv_files.write(
        [r for r in records if r.source.is_clean_commit], stock := scratch.path / "stock", pytest.fail
    )
    assert files(read=content) == files(stock, content)

    before = files()
    scratch.store([make_record(run="later", second=1)])
    asv_files.sync(project, pytest.fail)
    assert len(before) == 6
    assert [name for name, written in files().items() if written != before[name]] == [
        "aaaaaaaa-py3.11-torch2.13.0.json"
    ]


def test_the_quicker_statistics_are_asvs():
    rng = random.Random(0)
    for count in range(1, 200):
        samples = [rng.lognormvariate(0, 1) for _ in range(count)]
        with asv_haste.applied():
            quick = asv.results.compute_stats(samples, 3)
        assert quick == asv.results.compute_stats(samples, 3)


def test_a_large_grid_costs_publishing_only_its_measured_cases_and_gets_asvs_steps():
    rng, graphs = random.Random(0), [kind("suite.time", {}) for kind in (Graph, asv_haste.QuickGraph)]
    for revision in range(30):
        values = [1 + (revision > 15) + rng.random() / 100, *[None] * 500, 1.0 if revision == 7 else None]
        for graph in graphs:
            graph.add_data_point(revision, values)
    stock, quick = graphs
    with ThreadPool(1) as pool:
        quick.detect_steps(spy := mock.Mock(wraps=pool))
        assert quick.get_steps() == stock.get_steps()
    assert [len(steps) for steps in quick.get_steps() if steps] == [2, 1]
    assert spy.apply_async.call_count == 2
    with mock.patch.object(Graph, "get_steps") as walk:
        quick.get_steps()
    walk.assert_not_called()
