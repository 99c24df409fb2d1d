"""How Sweeps lays out the block-sparse experiments, from made-up records of their real shapes."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sparse_compile.harness.cases import Case, Mode
from sparse_compile.harness.records import Source

sys.path.insert(0, str(Path(__file__).parents[3]))

from benchmarks._block_shapes import FULL

UNRELATED = [{"M": 1, "K": 30}, {"M": 2, "K": 10}, {"M": 3, "K": 20}]


def speedup(shape):
    return 100 / (100 - shape["sparsity"]) * (0.9 if shape["hidden"] == 1024 else 0.5)


@pytest.fixture(scope="module")
def site(new_scratch, make_record):
    repo = new_scratch()
    source = Source(repo.commit(), 0)

    def pair(suite, shape, gain):
        name = "-".join(map(str, shape.values()))
        for variant, time in ("dense", 1), ("ours", 1 / gain):
            case = Case(suite, 1, name, (), variant, Mode.EAGER, "dense", None, shape)
            yield replace(make_record(time=time, source=source), case=case)

    shapes = [shape._asdict() for shape in FULL]
    repo.store([record for shape in shapes for record in pair("toy.Blocks", shape, speedup(shape))])
    repo.store([record for shape in UNRELATED for record in pair("toy.Unrelated", shape, 2)])
    sizes = [shape for shape in shapes if shape["experiment"] == "block-size"]
    repo.store([record for shape in sizes[:-1] for record in pair("toy.Gap", shape, 2)])
    repo.cli("site")
    return repo.path / "html"


def against(user):
    return user.find("#filter-x").input_value()


def test_each_experiment_opens_against_what_it_varies(site, visit):
    user = visit().go(site, "sweeps.html")
    assert against(user) == "sparsity"
    assert user.traces("speedup")["ours"]["x"] == [*range(10, 100, 10), None] * 2

    assert against(user.choose(**{"p.experiment": "pattern"})) == "mask"
    masks = {shape.mask for shape in FULL if shape.experiment == "pattern"}
    assert set(user.find("[data-chart=speedup] .xtick").all_text_contents()) == masks
    assert not user.traces("speedup", "key")

    assert against(user.choose(**{"p.experiment": "block-size"})) == "block"


def test_an_axis_opens_the_experiment_that_varies_it(site, visit):
    user = visit().go(site, "sweeps.html").choose(x="block")
    assert user.find("[id='filter-p.experiment']").input_value() == "block-size"


def test_an_axis_that_follows_the_swept_one_breaks_no_line(site, visit):
    user = visit().go(site, "sweeps.html?x=block&p.hidden=8192")
    shapes = [shape._asdict() for shape in FULL if (shape.experiment, shape.hidden) == ("block-size", 8192)]
    line = user.traces("speedup")["ours"]
    assert line["x"] == [32, 64, 128, 256, None]
    assert line["y"][:4] == pytest.approx([speedup(shape) for shape in shapes])
    assert user.text("#following") == "With block, these change too: sparsity."


def test_a_case_that_was_not_measured_changes_neither_the_axis_nor_the_lines(site, visit):
    user = visit().go(site, "sweeps.html?suite=toy.Gap")
    assert against(user) == "block"
    assert user.traces("speedup")["ours"]["x"] == [32, 64, 128, 256, None, 32, 64, 128, None]


def test_against_a_category_each_value_opens_with_one_point(site, visit):
    def drawn(**sizes):
        line = user.traces("speedup")["ours"]
        shapes = [one._asdict() for one in FULL if one.experiment == "pattern"]
        expected = sorted((one["mask"], speedup(one)) for one in shapes if sizes.items() <= one.items())
        points = sorted((x, y) for x, y in zip(line["x"], line["y"], strict=True) if x)
        assert points == [(mask, pytest.approx(gain)) for mask, gain in expected]

    user = visit().go(site, "sweeps.html?p.experiment=pattern")
    drawn(sequence=1024, hidden=1024)
    user.choose(**{"p.sequence": "2048"})
    drawn(sequence=2048, hidden=1024)
    user.choose(**{"p.sequence": "", "p.hidden": ""})
    drawn()
    user.go(site, "sweeps.html?p.experiment=pattern&p.hidden=8192")
    drawn(sequence=1024, hidden=8192)


def test_shapes_that_only_happen_to_pair_up_are_not_joined(site, visit):
    user = visit().go(site, "sweeps.html?suite=toy.Unrelated&x=M")
    assert user.traces("speedup")["ours"]["x"] == [1, None, 2, None, 3, None]
    assert user.text("#following") == ""


def test_the_legend_tells_a_variants_lines_apart(site, visit):
    user = visit().go(site, "sweeps.html")
    line, keys = user.traces("speedup")["ours"], user.traces("speedup", "key")
    assert user.find("[data-chart=speedup] .legendtext").all_text_contents() == ["ours", *keys]
    is_open = {name: key["marker"]["symbol"].endswith("-open") for name, key in keys.items()}
    assert is_open == {"hidden 1024": False, "hidden 8192": True}
    for x, y, symbol in zip(line["x"], line["y"], line["marker"]["symbol"], strict=True):
        hidden = 8192 if symbol.endswith("-open") else 1024
        assert x is None or y == pytest.approx(speedup({"sparsity": x, "hidden": hidden}))
