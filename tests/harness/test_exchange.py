import json
import zipfile
from dataclasses import replace

import msgspec
import pytest

from sparse_compile.harness import exchange
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.records import Source, Stack
from sparse_compile.harness.store import read_records


def lines(*records):
    return b"".join(msgspec.json.encode(record) + b"\n" for record in records)


class Inbox:
    def __init__(self, path):
        self.path, self.folder, self.warnings = path, path / "deep/results", []

    def archive(self, files):
        with zipfile.ZipFile(path := self.path / "sent.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path

    def merge(self, *sources):
        return exchange.merge(sources, self.folder, self.path / "lock", self.warnings.append)[:2]

    def written(self):
        return sorted(str(path.relative_to(self.path)) for path in self.path.glob("deep/**/*.*"))

    def records(self):
        return list(read_records(sorted(self.folder.rglob("*.jsonl")), pytest.fail))


@pytest.fixture
def inbox(tmp_path):
    return Inbox(tmp_path)


def test_merging_adds_only_what_is_new_whatever_the_paths(inbox, make_record):
    dense, sparse, other = make_record(), make_record("sparse"), make_record(run="b")
    assert inbox.merge(inbox.archive({"../../x.jsonl": lines(dense), "__MACOSX/._x.jsonl": b"\0\5"})) == (
        1,
        0,
    )
    (shard := inbox.path / "shard/records").mkdir(parents=True)
    (shard / "renamed.jsonl").write_bytes(
        b"\xef\xbb\xbf" + lines(dense, sparse, other).replace(b"\n", b"\r\n")
    )
    assert inbox.merge(shard.parent, shard / "renamed.jsonl") == (2, 4)
    assert inbox.merge(shard.parent, inbox.folder) == (0, 6)
    assert (inbox.records(), inbox.warnings) == ([dense, sparse, other], [])
    assert inbox.written() == ["deep/results/box/a.jsonl", "deep/results/box/b.jsonl"]


def test_a_different_measurement_overwrites_nothing(inbox, make_record):
    inbox.merge(inbox.archive({"a.jsonl": lines(make_record())}))
    with pytest.raises(
        UsageError, match=r"sent.zip/a.jsonl has a different measurement of toy.Toy\(4x8, dense"
    ):
        inbox.merge(inbox.archive({"a.jsonl": lines(make_record(run="new"), make_record(time=2e-3))}))
    assert inbox.records() == [make_record()]


def test_a_damaged_line_is_named_and_the_rest_is_merged(inbox, make_record):
    assert inbox.merge(inbox.archive({"a.jsonl": lines(make_record()) + b'{"case'})) == (1, 0)
    assert "line 2 of" in inbox.warnings[0]


def test_records_that_the_site_will_not_show_are_pointed_out(inbox, make_record):
    assert inbox.merge(
        inbox.archive({"a.jsonl": lines(make_record(source=Source("a" * 40, 0, "edits")))})
    ) == (1, 0)
    assert "1 of these records are of uncommitted code" in inbox.warnings[0]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda record: replace(record, run="../a"),
        lambda record: replace(record, machine=replace(record.machine, name="..")),
        lambda record: replace(record, stack=Stack("3.11", {"torch": "/../../x"})),
        lambda record: replace(record, source=Source("../x", 0)),
    ],
)
def test_a_record_cannot_name_a_path(inbox, make_record, spoil):
    with pytest.raises(UsageError, match="cannot be part of a file's name"):
        inbox.merge(inbox.archive({"a.jsonl": lines(make_record(run="fine"), spoil(make_record()))}))
    assert inbox.written() == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": ""}, "holds no records"),
        ({"a.jsonl": '{"format": 2}'}, "a.jsonl holds records of format 2; upgrade"),
        ({"sparse-compile.json": json.dumps({"format": 2})}, "archive of format 2; upgrade"),
        ({"sparse-compile.json": "["}, "not a folder, or a zip archive that can be read"),
        ({"a.jsonl": bytes(10**6)}, "over the limit"),
    ],
)
def test_bad_archives_are_refused(inbox, monkeypatch, files, message):
    monkeypatch.setattr(exchange, "MOST_BYTES", 10**5)
    with pytest.raises(UsageError, match=message):
        inbox.merge(inbox.archive(files))
    assert inbox.written() == []


def test_an_archive_that_was_cut_short_is_refused(inbox, make_record):
    path = inbox.archive({"a.jsonl": lines(make_record())})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UsageError, match=r"sent\.zip is not a folder, or a zip archive"):
        inbox.merge(path)
