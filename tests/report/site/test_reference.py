"""The pages of the committed results, as stock `asv publish` writes them."""

import functools
import http.server
import json
import random
import re
import shlex
import shutil
import statistics
import threading
from pathlib import Path

import pytest

from sparse_compile.harness.records import State, latest_rounds
from sparse_compile.harness.store import read_records
from sparse_compile.report import units

RESULTS = Path(__file__).parents[3] / "results"
GPU, OTHER_GPU, CPU = "h200-xeon-16c", "h100-80gb-hbm3-xeon-16c", "xeon-2.00ghz-2c"
PAGES = ["History", "Compare", "Support", "Sweeps", "Overview"]


@pytest.fixture(scope="module")
def repo(new_scratch):
    """Like a shallow clone, it has the records and none of their commits."""
    repo = new_scratch()
    shutil.copytree(RESULTS, repo.path / "results")
    repo.commit()
    repo.asv("publish")
    repo.site = repo.path / "html"
    return repo


@functools.cache
def records():
    return list(read_records(sorted(RESULTS.rglob("*.jsonl")), pytest.fail))


def pooled(rounds):
    return statistics.median(sample for record in rounds for sample in record.timing.samples)


def test_the_int8_regression_is_on_the_first_screen_and_leads_to_its_cause(repo, visit, capsys):
    user = visit().go(repo.site)
    for number in 0, 1:
        row = user.find("#table-changes tbody tr").nth(number)
        said = ("worse", "torchao-int8", "no int8 kernel", "torchao 0.14.1 → 0.15.0", "regressed")
        assert all(words in row.inner_text() for words in said)
        assert row.bounding_box()["y"] + row.bounding_box()["height"] < user.page.viewport_size["height"]

    user.follow(user.find("#table-changes tr", has_text="H200").first.get_by_text("regressed"))
    assert "the int8 products vanished" in user.text("article.card")
    _, _, *arguments = shlex.split(re.sub(r"'[0-9a-f]{12} ", "'", user.text("#sides pre")))  # git lacks them
    status, out, _ = repo.call(capsys, "compare", *arguments, "--format", "json")
    expected, shown = json.loads(out)["cases"], user.csv("verdicts")
    assert status == 1
    assert [row["Verdict"] for row in shown] == [case["verdict"] for case in expected]
    assert user.find("article.card li").all_inner_texts() == expected[0]["causes"].splitlines()
    assert float(shown[1]["Time (ratio)"]) == expected[1]["time_ratio"]


def test_history_along_versions_draws_the_records_and_their_failures(repo, visit):
    user = visit().go(repo.site).open("History").choose(along="torchao", machine=CPU)
    user.choose(**{"p.products": "step"})
    versions = user.find("[data-chart=time] .xtick").all_text_contents()
    assert versions == ["0.13.0", "0.14.1", "0.15.0", "0.16.0", "0.17.0", "0.18.0"]

    commit = next(r.source for r in records() if r.stack.packages["torchao"] == "0.13.0")
    ours = [r for r in records() if r.source == commit and r.stack.packages["torch"] == "2.13.0+cpu"]
    times, memories = user.traces("time"), user.traces("peak_memory")
    assert times.keys() == {"fp16", "torchao-int8", "torchao-int8-swap"}
    for place, version in enumerate(versions):
        there = (r for r in ours if r.stack.packages["torchao"] == version and "step" in str(r.case))
        for case, rounds in latest_rounds(there).items():
            time, ok = times[case.variant], rounds[0].state is State.OK
            assert time["y"][place] == (pytest.approx(1e3 * pooled(rounds)) if ok else None)
            assert memories[case.variant]["y"][place] == (
                rounds[0].inspection.peak_memory / 1024 if ok else None
            )
            if ok:
                top = time["y"][place] + time["error_y"]["array"][place]
                below = [1e3 * sample <= top + 1e-9 for r in rounds for sample in r.timing.samples]
                assert statistics.fmean(below) == pytest.approx(0.75, abs=0.03)
    assert user.traces("time", "fault")["wrong"]["x"] == [2, 3, 4, 5]

    user.click_mark(user.find("[data-chart=time] .xy2 .point").first)
    said = ("wrong (known)", "no int8 kernel", "torchao 0.15.0", "aten::mm", "tolerance", commit.commit[:8])
    assert all(words in user.dialog() for words in said)
    user.page.reload()
    assert "torchao==0.15.0" in user.settle().dialog()


def test_the_support_matrix_says_which_versions_work(repo, visit):
    user = visit().go(repo.site).open("Support").choose(machine=GPU)
    table = {(row["Variant"], row["Mode"]): row for row in reversed(user.csv(f"support-{GPU}"))}

    def cell(variant, mode, torchao):
        return table[variant, mode][f"torch 2.11.0+cu130, torchao {torchao}, Python 3.12"]

    assert cell("torchao-int8", "cudagraph", "0.14.1").startswith("ok")
    assert cell("torchao-int8", "cudagraph", "0.15.0").startswith("wrong; wrong: the profile shows no int8")
    assert cell("torchao-int8-swap", "cudagraph", "0.18.0").startswith("slower than fp16; 0.1")
    assert "INTERNAL ASSERT" in cell("torchao-2:4-weight", "eager", "0.17.0")
    assert cell("torch-cutlass-2:4", "eager", "0.17.0").endswith("need compute capability 8.x")
    assert cell("torch-cutlass-2:4", "eager", "0.14.1") == ""

    user.find(".cell", has_text="failed").first.click()
    user.find("#table-cases tr", has_text="failed").first.get_by_role("button").click()
    assert "Traceback" in user.dialog()
    user.page.keyboard.press("Escape")
    assert "All of cudagraph is unsupported: CUDA graphs need a GPU" in user.choose(machine=CPU).text()


def test_sweeps_draw_the_records_the_ideal_and_the_measured_roofs(repo, visit):
    user = visit().go(repo.site, "sweeps.html?suite=linear.LinearInference&x=N&p.M=16&p.K=4096")
    for machine, mode in (GPU, "cudagraph"), (OTHER_GPU, "cudagraph"), (CPU, "eager"):
        latest = latest_rounds(r for r in records() if r.machine.name == machine and r.case.mode == mode)
        rounds = {(c.variant, c.shape): found for c, found in latest.items() if "bf16" in str(c)}
        dense, sparse = (
            [pooled(rounds[variant, f"16x4096x{n}"]) for n in (1024, 4096, 14336)]
            for variant in ("dense", "sparse24")
        )
        draws = functools.partial(user.traces, within=f"[data-machine='{machine}']")
        assert draws("speedup")["sparse24"]["x"][:3] == [1024, 4096, 14336]
        assert draws("speedup")["sparse24"]["y"][:3] == pytest.approx(
            [a / b for a, b in zip(dense, sparse, strict=True)]
        )
        assert draws("speedup", "ideal")["ideal"]["y"][:3] == pytest.approx([16 / 9] * 3)
        assert draws("tflops")["dense"]["y"][1] == pytest.approx(2 * 16 * 4096 * 4096 / dense[1] / 1e12)
        peaks = [
            rounds[variant, "16x4096x4096"][0].inspection.peak_memory for variant in ("dense", "sparse24")
        ]
        assert draws("saving")["sparse24"]["y"][1] == pytest.approx(peaks[0] / peaks[1])

        ceilings = json.loads((RESULTS / machine / "device.ceilings").read_text())
        (roof,) = draws("roofline", "roof").values()
        heights = [min(ceilings["flops"]["bf16"], x * ceilings["bandwidth"]) / 1e12 for x in roof["x"]]
        assert roof["y"] == pytest.approx(heights)
        assert draws("roofline")["dense"]["x"][1] == pytest.approx(16 * 4096 / (32 + 4096))


def test_sweeps_tie_two_sizes_together_on_each_card(repo, visit):
    user = visit().go(repo.site, "sweeps.html?x=M&p.K=10240").choose(**{"p.N": "same"})
    for machine, card, sizes in (GPU, "H200", [3072, 8192]), (OTHER_GPU, "H100", range(3072, 20481, 1024)):
        drawn = user.traces("speedup", within=f"[data-machine='{machine}']")
        assert drawn["sparse24"]["x"] == [*sizes, None]
        dense = [row for row in user.csv("sweep") if row["Variant"] == "dense" and card in row["Machine"]]
        times = [float(row["Time (s)"]) for row in dense]
        roof = json.loads((RESULTS / machine / "device.ceilings").read_text())["flops"]["bf16"]
        shares = [float(row["Of the roof (share)"]) for row in dense]
        rates = [2 * m * 10240 * m / time for m, time in zip(sizes, times, strict=True)]
        assert shares == pytest.approx([rate / roof for rate in rates])
        assert statistics.median(shares) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("experiment", "axis", "values"),
    [("sparsity", "sparsity", range(10, 100, 10)), ("block-size", "block", [32, 64, 128, 256])],
)
def test_sweeps_draw_a_block_sparse_experiment_beside_its_ideal(repo, visit, experiment, axis, values):
    query = f"suite=block_sparse.Spmm&p.experiment={experiment}&p.hidden=1024"
    user, chosen = visit().go(repo.site, f"sweeps.html?{query}"), {"experiment": experiment, "hidden": 1024}
    draws = functools.partial(user.traces, "speedup", within=f"[data-machine='{GPU}']")
    ours = (r for r in records() if r.machine.name == GPU and r.case.suite == "block_sparse.Spmm")
    rounds = {
        (case.variant, case.dimensions[axis]): found
        for case, found in latest_rounds(ours).items()
        if chosen.items() <= case.dimensions.items() and case.mode == "cudagraph"
    }
    for variant in "block-sparse", "torch-bsr", "torch-csr-fp32":
        speedups = [pooled(rounds["dense", x]) / pooled(rounds[variant, x]) for x in values]
        assert draws()[variant]["x"] == [*values, None]
        assert draws()[variant]["y"][:-1] == pytest.approx(speedups)
    ideals = [2 if axis == "block" else 100 / (100 - x) for x in values]
    assert draws("ideal")["ideal"]["y"][:-1] == pytest.approx(ideals, rel=0.05)


def test_attentions_sparsity_sweep_opens_on_lines_that_can_be_told_apart(repo, visit):
    user = visit().go(repo.site, "sweeps.html?suite=block_sparse.Attention&p.experiment=sparsity")
    draws = functools.partial(user.traces, "speedup", within=f"[data-machine='{GPU}']")
    assert list(draws("key")) == ["block 32", "block 64"]
    assert set(draws()["block-sparse"]["x"]) == {*range(10, 100, 10), None}


@pytest.mark.parametrize("suite", ["Sddmm", "Spmm", "Attention"])
def test_sweeps_draw_the_pattern_experiment_with_each_mask(repo, visit, suite):
    query = f"suite=block_sparse.{suite}&p.experiment=pattern" + "&p.passes=both" * (suite == "Attention")
    user = visit().go(repo.site, f"sweeps.html?{query}")
    chosen = {"experiment": "pattern", "sequence": 1024, "hidden": 1024}
    ours = (r for r in records() if r.machine.name == GPU and r.case.suite == f"block_sparse.{suite}")
    times = {
        (case.variant, case.dimensions["mask"]): pooled(found)
        for case, found in latest_rounds(ours).items()
        if chosen.items() <= case.dimensions.items() and "forward" not in str(case)
    }
    drawn = {
        (variant, mask): speedup
        for variant, line in user.traces("speedup").items()
        for mask, speedup in zip(line["x"], line["y"], strict=True)
        if mask
    }
    assert drawn == pytest.approx(
        {key: times["dense", key[1]] / time for key, time in times.items() if key[0] != "dense"}
    )
    pictured = [re.search(r"mask: (\S+)", text)[1] for text in user.find("#masks figure").all_inner_texts()]
    assert sorted(pictured) == sorted({mask for _, mask in times})
    assert len(pictured) == 6


def contrast(one, other):
    def luminance(colour):
        parts = [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
        linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    darker, lighter = sorted(map(luminance, (one, other)))
    return lighter / darker


COLOURS = """nodes => [...new Set(nodes.map(node => {
    let ground = node;
    while (getComputedStyle(ground).backgroundColor.startsWith("rgba")) ground = ground.parentElement;
    const ink = getComputedStyle(node)[node.tagName === "text" ? "fill" : "color"];
    return `${ink}/${getComputedStyle(ground).backgroundColor}`;
}))]"""


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_every_page_is_legible_and_fits_the_screen(repo, visit, scheme, width):
    user = visit(color_scheme=scheme, viewport={"width": width, "height": 720}).go(repo.site)
    for name in PAGES:
        assert user.open(name).text("h1") == name
        assert user.rows(user.find(".table").first.get_attribute("id").removeprefix("table-"))
        assert user.page.evaluate("document.documentElement.scrollWidth") == width
        pairs = user.find("td:not(.again), th, a, .badge, .help, .muted, select, .xtick text").evaluate_all(
            COLOURS
        )
        assert min(contrast(*pair.split("/")) for pair in pairs) >= 4.5
    ground = user.page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (contrast(ground, "rgb(0, 0, 0)") < 2) == (scheme == "dark")


def test_the_pages_work_from_a_server_under_a_sub_path(repo, visit):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Quiet, directory=repo.path.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}/{repo.path.name}/html"
        user = visit(origin=root).go(root, "")
        user.follow(user.find("#table-changes a").first)
        assert user.traces("time", "fault")["wrong"]
        assert "airspeed velocity" in user.page.request.get(user.find("#asv").evaluate("a => a.href")).text()
        server.shutdown()


def test_the_pages_write_figures_as_the_commands_do(repo, visit):
    rng = random.Random(0)
    values = [10 ** rng.uniform(-7, 11) for _ in range(300)] + [0, 999.4e-6, 999.6e-6, 1023, 2**20]
    written = visit().go(repo.site).page.evaluate("values => values.map(v => [seconds(v), size(v)])", values)
    assert written == [[units.seconds(value), units.size(value)] for value in values]
