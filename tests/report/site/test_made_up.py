"""The pages of a made-up history, whose every figure is known."""

import json
import random
import shlex
from dataclasses import replace

import pytest

from sparse_compile.harness.cases import Case, Mode
from sparse_compile.harness.records import Compilation, Kernel, Source, State

HTML = "<img src=x onerror=alert(1)></script><a href='https://example.com'>&amp;"
FORMULA = '=HYPERLINK("x", "a,b")\n@1'
SHAPES = range(1, 8)
SLOWED, BROKEN, COMMITS = 9, 4, 14


def case(suite, shape, variant, mode=Mode.EAGER, version=1, parameters=()):
    return Case(suite, version, str(shape), parameters, variant, mode, "dense", None, {})


@pytest.fixture(scope="module")
def repo(new_scratch, make_record):
    """At one commit every `fast` case slows by half. At another, and only there, one of them fails."""
    repo, rng = new_scratch(), random.Random(0)
    repo.configure(show_commit_url="https://example.com/commit/", project=HTML, site_compare_budget=3000)
    repo.commits = []
    for number in range(COMMITS):
        trailer = ["-m", "Accept-Regression: Toy(7, fast: it was wrong before"] * (number == SLOWED)
        repo.git("add", "-A")
        repo.git("commit", "-q", "--allow-empty", "-m", f"{FORMULA[:22]} {HTML} {number}", *trailer)
        repo.commits.append(repo.git("rev-parse", "HEAD"))
    repo.git("tag", "v1", repo.commits[1])
    repo.git("switch", "-qc", "pull")
    repo.commits.append(repo.commit())
    repo.git("switch", "-q", "main")

    stored = []
    for number, commit in enumerate(repo.commits):
        where = {"run": f"run{number}", "source": Source(commit, 1_700_000_000 + number), "second": number}

        def add(which, time, where=where, **fields):
            rounds = (
                make_record(time=time * rng.uniform(0.999, 1.001), round=n, **where, **fields)
                for n in range(3)
            )
            stored.extend(replace(record, case=which) for record in rounds)

        fast = 0.5e-3 * (1.5 if number >= SLOWED else 1) * (100 if number == COMMITS else 1)
        for shape in SHAPES:
            add(case("toy.Toy", shape, "dense"), 1e-3 * shape)
            fails = (
                {"state": State.FAILED, "reason": FORMULA + HTML} if (number, shape) == (BROKEN, 2) else {}
            )
            add(
                case("toy.Toy", shape, "fast"),
                fast * shape,
                seen={"peak_memory": 2**18, "ideal_saving": 8},
                **fails,
            )
        compiled = Compilation("inductor", False, True, 12.0 + number, 0, 0)
        odd = case("toy.Odd", 4, HTML, Mode.MAX_AUTOTUNE, 1 + (number > 1), (("__proto__", HTML),))
        add(odd, 1e-3, seen={"compilation": compiled, "kernels": (Kernel(HTML, 1, 1e-3),)}, notes=(HTML,))
    repo.store(stored)

    first = repo.path / ".asv/results/records/box/run0.jsonl"
    hollow = json.loads(first.read_text().splitlines()[0]) | {"timing": None}
    first.write_text(f'{first.read_text()}{{"format": 1, "ca\n{json.dumps(hollow)}\n')
    repo.output, repo.site = repo.asv("publish"), repo.path / "html"
    return repo


def test_damaged_records_are_named_once_and_on_the_overview(repo, visit):
    warnings = visit().go(repo.site).text("#warnings")
    for line in 46, 47:
        assert " ".join(repo.output.split()).count(f"damaged record on line {line} of") == 1
        assert f"damaged record on line {line} of records/box/run0.jsonl" in warnings


def test_the_overview_ranks_changes_and_sums_up_the_branchs_latest_commit(repo, visit):
    user = visit().go(repo.site)
    changes = [(row["Change"], row["Other cases"], row["What"][:11]) for row in user.csv("changes")]
    assert [change[:2] for change in changes] == [("worse", "6"), ("undone", "0"), ("better", "0")]
    assert [change[2][:5] for change in changes] == ["time ", "ok → ", "faile"]
    assert user.rows("box")[1:] == [
        ["dense", "1.00x", "1.00x", "7/7", "", "", "", ""],
        ["fast", "1.33x", "4.00x", "7/7", "", "", "", ""],
    ]
    assert user.rows("box")[0][-2:] == ["25.0 s", "1/1"]
    assert "No change point" in user.choose(suite="toy.Odd").text("#changes")


def test_history_marks_the_step_and_draws_the_failure(repo, visit):
    user = visit().go(repo.site, "history.html?suite=toy.Toy&shape=2")
    expected = [pytest.approx(1.5 if number >= SLOWED else 1, rel=2e-3) for number in range(COMMITS)]
    expected[BROKEN] = None
    assert user.traces("time")["fast"]["y"] == expected
    assert user.traces("time", "change")["got worse"]["x"] == [SLOWED]
    assert user.traces("time", "fault")["failed"]["x"] == [BROKEN]

    user.click_mark(user.find("[data-chart=time] .xy .trace").nth(1).locator(".point").nth(1))
    assert all(
        words in user.dialog() for words in ("toy.Toy(2, fast, eager)", "2.00x over dense", "256 KiB", "v1")
    )
    assert user.find("dialog a").get_attribute("href") == f"https://example.com/commit/{repo.commits[1]}"


def test_a_large_group_is_drawn_as_means_that_a_failure_does_not_move(repo, visit):
    user = visit().go(repo.site, "history.html?suite=toy.Toy")
    expected = [1.5 if number >= SLOWED else 1 for number in range(COMMITS)]
    assert user.traces("time")["fast, eager"]["y"] == pytest.approx(expected, rel=5e-3)
    user.click_mark(user.find("[data-chart=time] .xy2 .point"))
    assert "toy.Toy(2, fast, eager)" in user.dialog()


def test_a_suites_new_version_starts_its_history_afresh(repo, visit):
    user = visit().go(repo.site, "history.html?suite=toy.Odd")
    (line,) = user.traces("compile_time").values()
    assert (line["x"], line["y"]) == (list(range(2, COMMITS)), list(range(14, 12 + COMMITS)))


def test_compare_heeds_trailers_and_says_which_pairs_it_left_out(repo, visit, capsys):
    user = visit().go(repo.site)
    user.follow(user.find("#table-changes tbody tr").first.locator("a").last)
    assert user.text(".summary").split() == [
        "▲",
        "6",
        "regressed",
        "△",
        "1",
        "accepted",
        "=",
        "8",
        "unchanged",
    ]
    status, out, _ = repo.call(capsys, *shlex.split(user.text("#sides pre"))[1:], "--format", "json")
    causes = [line for one in json.loads(out)["cases"][:7] for line in one["causes"].splitlines()]
    assert (status, user.find("article.card li").all_inner_texts()) == (1, causes)

    user.choose(old=user.find("#filter-old option", has_text="(no verdicts)").nth(-2).get_attribute("value"))
    assert "this one was left out" in user.text("#verdicts")
    ratios = [float(row["Time (ratio)"]) for row in user.csv("figures") if "fast" in row["Case"]]
    assert ratios == pytest.approx([1.5] * 7, rel=5e-3)


def test_a_suite_that_names_nothing_is_swept_all_the_same(repo, visit):
    user = visit().go(repo.site, "sweeps.html")
    assert user.traces("saving")["fast"]["x"][:-1] == list(SHAPES)
    assert user.traces("saving", "ideal")["ideal"]["y"][:-1] == [8] * 7
    assert "which a roofline needs" in user.text()


def test_filters_and_sorting_live_in_the_address_and_work_by_keyboard(repo, visit):
    user = visit().go(repo.site, "history.html?suite=toy.Toy&shape=3")
    user.find("#filter-shape").focus()
    for key in "Tab", "End":
        user.page.keyboard.press(key)
    assert user.settle().traces("time").keys() == {"fast"}
    assert user.page.evaluate("document.activeElement.id") == "filter-variant"

    user.find("#table-points th button", has_text="Time").focus()
    for key in "Enter", "Enter":
        user.page.keyboard.press(key)
    user.page.reload()
    times = [float(row["Time (s)"]) for row in user.settle().csv("points")]
    assert (len(times), times) == (COMMITS, sorted(times, reverse=True))

    (button := user.find("#table-points td button").first).press("Enter")
    assert "2.25 ms" in user.dialog()
    user.page.keyboard.press("Escape")
    user.page.wait_for_function("!location.search.includes('record')")
    assert button.evaluate("button => button === document.activeElement")
    user.page.go_back()
    user.page.wait_for_function("document.querySelector('#filter-variant')?.value === ''")
    assert user.settle().traces("time").keys() == {"dense", "fast"}
    assert "“gone”, which has no results" in user.go(repo.site, "history.html?suite=gone").text("#notices")


def test_users_text_stays_text(repo, visit):
    user = visit().go(repo.site)
    assert user.page.title() == f"Overview · {HTML}"
    assert all(row["At"][0] != "=" for row in user.csv("changes"))
    for page in "index", "history", "compare", "support", "sweeps":
        user.go(repo.site, f"{page}.html?suite=toy.Odd")
        assert HTML in user.text()
        assert user.find("img, a[href='https://example.com'], svg a").count() == 0
    user.go(repo.site, "history.html?suite=toy.Odd")
    assert user.find("[data-chart=time] .legendtext").text_content() == HTML
    user.click_mark(user.find("[data-chart=time] .scatterlayer .point").first)
    assert user.dialog().count(HTML) >= 5
    assert user.find("img, svg a").count() == 0
    assert (
        HTML.replace(".", r"\.").replace("(1)", r"\(1\)") in shlex.split(user.text("dialog .command pre"))[4]
    )

    user.go(repo.site, "history.html?suite=toy.Toy&shape=2&variant=fast")
    assert [row["Reason"] for row in user.csv("points") if row["Reason"]] == [f"'{FORMULA}{HTML}"]


def test_asvs_own_pages_stay_and_links_to_them_still_arrive(repo, visit):
    assert "airspeed velocity" in (repo.site / "asv.html").read_text()
    feed = (repo.site / "regressions.xml").read_text()
    assert '"asv.html#toy.Toy.time' in feed
    assert "index.html" not in feed
    user = visit()
    user.page.route("**/asv.html", lambda route: route.fulfill(body="asv's page, without its CDNs"))
    user.page.goto(f"{repo.site.as_uri()}/index.html#toy.Toy.time?p-shape=2", wait_until="commit")
    user.page.wait_for_url("**/asv.html#toy.Toy.time?p-shape=2")


def test_a_range_of_one_commit_says_what_to_run_next(repo, visit, capsys, tmp_path):
    assert repo.call(capsys, "site", "main~3^!", "-o", str(tmp_path))[0] == 0
    user = visit().go(tmp_path)
    assert repo.commits[COMMITS - 4][:8] in user.text("#machines")
    assert user.find("#asv").count() == 0
    for name in "History", "Compare", "Overview":
        assert "asv run HEAD~5..HEAD" in user.open(name).text()


def test_with_no_results_publishing_says_what_to_run(scratch, visit):
    scratch.commit()
    scratch.asv("publish")
    user = visit().go(scratch.path / "html")
    for name in "Sweeps", "Overview":
        assert "sparse-compile run" in user.open(name).text()
    assert scratch.git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("files", "settings", "arguments", "message"),
    [
        ({"html/index.html": "mine"}, {}, [], "index.html is not one of our pages"),
        ({"html/sparse-compile/notes": "mine"}, {}, [], "is not part of a site"),
        ({}, {"site_compare_budget": "all"}, [], "give a number of records"),
        ({}, {}, ["mian~3..main"], "mian"),
        ({"results/a/new.jsonl": '{"format": 2}'}, {}, [], "holds records of format 2"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(scratch, capsys, files, settings, arguments, message):
    scratch.configure(**settings)
    scratch.commit(files)
    status, _, err = scratch.call(capsys, "site", *arguments)
    assert (status, message in err) == (2, True)
    assert {name: (scratch.path / name).read_text() for name in files} == files
