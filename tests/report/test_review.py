import csv
import io
import json

from sparse_compile.harness.records import Break, Compilation, Kernel, Stack, State
from sparse_compile.report import causes, review
from sparse_compile.report.policy import Thresholds
from sparse_compile.report.verdicts import judge


def explained(sides):
    (judgement,) = judge(*sides, Thresholds())
    return causes.causes(judgement)


def step(time, host, **kernels):
    return {
        "time": time,
        "host": (host,),
        "seen": {"kernels": tuple(Kernel(n, 1, t) for n, t in kernels.items())},
    }


def test_the_kernel_that_slowed_is_named_whatever_number_inductor_gave_it(make_sides):
    old = step(1e-3, 1e-4, gemm=5e-4, triton_poi_fused_add_1=5e-4)
    new = step(2e-3, 1e-4, gemm=5.1e-4, triton_poi_fused_add_7=1.5e-3)
    assert explained(make_sides(old, new)) == [
        "kernel slowed: triton_poi_fused_add (500 µs → 1.50 ms)",
        "host time 100 µs → 100 µs, device time 1.00 ms → 2.01 ms",
    ]


def test_a_slower_host_is_told_from_a_slower_device(make_sides):
    (cause,) = explained(make_sides(step(1e-3, 1e-4, gemm=1e-3), step(3e-3, 3e-3, gemm=1e-3)))
    assert cause.startswith("host: the CPU takes longer")


def test_only_what_is_new_in_the_compilers_log_is_a_cause(make_sides):
    def side(time, graphed, *told):
        return {
            "time": time,
            "seen": {"graphed": graphed, "compilation": Compilation("inductor", False, True, 1, *told)},
        }

    moved, added = Break("m.py", 9, "print(x)", "old"), Break("m.py", 3, "x.item()", "item")
    old = side(1, True, 1, 0, (Break("m.py", 5, "print(x)", "old"),))
    new = side(2, False, 2, 1, (added, moved), ("f: n == 0",), ("mutated inputs",))
    assert explained(make_sides(old, new))[:4] == [
        "the step no longer runs in a CUDA graph",
        "new graph break at m.py:3, `x.item()`: item",
        "recompiles: 0 → 1; f: n == 0",
        "CUDA graph skipped: mutated inputs",
    ]


def rendered(form, *cases):
    olds, news = ([record for case in cases for record in case[side]] for side in (0, 1))
    judgements = judge(olds, news, Thresholds())
    return review.render(review.Review("a", "b", judgements, lambda j: f"again {j.case.variant}"), form)


def test_a_changed_output_is_shown_and_is_no_regression(make_sides):
    def case(variant, projection):
        prints = ({"seen": {"fingerprint": (1.0, value, 0, 0, 0)}} for value in (2.0, projection))
        return make_sides(*prints, variant=variant)

    text = rendered("markdown", case("same", 2.00001), case("moved", 2.02))
    assert "2 unchanged" in text
    assert "moved" in text.partition("the output changed by about 1.0e-02")[0].splitlines()[-1]
    assert "same" not in text


def test_a_changed_output_across_torch_versions_comes_with_a_caveat(make_sides):
    new = {"seen": {"fingerprint": (2.0,)}, "stack": Stack("3.11", {"torch": "2.16.0"})}
    assert "same seed" in rendered("markdown", make_sides({}, new))


def test_markdown_fits_a_comment_and_keeps_the_worst(make_sides):
    cases = [make_sides({}, {"time": 2e-3 + n * 1e-5}, variant=f"é{n}" + "é" * 100) for n in range(400)]
    text = rendered("markdown", *cases, make_sides({}, {"state": State.WRONG}, variant="broke"))
    assert len(text.encode()) < 65_536
    assert text.index("broke") < text.index("é399") < text.index("é398")
    assert f"{401 - text.count('#### ')} more cases did not fit" in text
    assert text.count("```") % 2 == 0


def test_users_text_stays_text(make_sides):
    case = make_sides({}, {"state": State.FAILED, "reason": "=1+1 <img src=x>\n# |"}, variant="=```x")
    text = rendered("markdown", case)
    assert r"=1+1 \<img src=x\> \# \|" in text
    assert "````sh\nagain =```x\n````" in text
    (row,) = csv.DictReader(io.StringIO(rendered("csv", case)))
    assert (row["variant"], row["reason"][:5]) == ("'=```x", "'=1+1")
    assert json.loads(rendered("json", case))["cases"][0]["variant"] == "=```x"
