import math
import random
from collections import Counter
from dataclasses import replace

import pytest
from scipy import stats

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.records import Compilation, Kernel, State
from sparse_compile.report import evidence, policy
from sparse_compile.report.policy import Acceptance, Thresholds
from sparse_compile.report.verdicts import Verdict, is_open, judge

BAD = [state for state in State if state is not State.OK]


def verdict(sides, aspect=None, acceptances=()):
    (judgement,) = judge(*sides, Thresholds(), acceptances)
    return (judgement.finding(aspect) if aspect else judgement).verdict.value


def compiled(seconds):
    return {"seen": {"compilation": Compilation("inductor", False, True, seconds, 0, 0)}}


def simulate(make_record, effects, noise, seed):
    """Judges as `compare` does, round after round. Now and then a process is far slower than the rest."""
    rng, olds, news = random.Random(seed), [], []
    todo, number = list(range(len(effects))), 0
    while todo:
        number += 1
        for case in todo:
            for run, records, effect in ("old", olds, 1), ("new", news, effects[case]):
                level = 1e-3 * effect * math.exp(rng.gauss(0, noise)) * (1.5 if rng.random() < 0.01 else 1)
                samples = tuple(level * math.exp(rng.gauss(0, noise)) for _ in range(8))
                records.append(make_record(str(case), samples, run=run, round=number, duel="old"))
        judgements = judge(olds, news, Thresholds())
        todo = [int(j.case.variant) for j in judgements if is_open(j, 2, 12)]
    return Counter((effects[int(j.case.variant)], j.verdict.value) for j in judgements)


@pytest.mark.parametrize("seed", range(2))
def test_among_hundreds_of_cases_only_the_slower_are_accused(make_record, seed):
    counts = simulate(make_record, [1] * 200 + [1.15] * 20, 0.015, seed)
    assert counts[1, "regressed"] == counts[1, "improved"] == counts[1.15, "unchanged"] == 0
    assert counts[1, "unchanged"] >= 170
    assert counts[1.15, "regressed"] >= 19


def test_heavy_noise_is_inconclusive_and_never_a_regression(make_record):
    counts = simulate(make_record, [1] * 100, 0.3, 0)
    assert counts[1, "regressed"] == 0
    assert counts[1, "inconclusive"] >= 90


def test_the_intervals_are_students_and_welchs():
    rng = random.Random(0)
    old, new = ([[math.exp(rng.gauss(0, spread))] for _ in range(6)] for spread in (0.1, 0.3))
    logs = [[math.log(samples[0]) for samples in side] for side in (new, old)]
    assert evidence.paired(old, new).bounds(0.05) == pytest.approx(
        stats.ttest_rel(*logs).confidence_interval(0.9)
    )
    welch = stats.ttest_ind(*logs, equal_var=False).confidence_interval(0.9)
    assert evidence.unpaired(old, new).bounds(0.05) == pytest.approx(welch)


def test_swapping_the_sides_swaps_the_verdict(make_sides):
    rng = random.Random(0)
    opposite = {"regressed": "improved", "improved": "regressed"}
    for _ in range(100):
        effect, noise = rng.choice([0.8, 1, 1.05, 1.3]), rng.choice([0.001, 0.03])
        rounds = [
            [{"time": level * math.exp(rng.gauss(0, noise))} for _ in range(5)] for level in (1, effect)
        ]
        forward = verdict(sides := make_sides(*rounds), "time")
        assert verdict(sides[::-1], "time") == opposite.get(forward, forward)


@pytest.mark.parametrize(("rounds", "expected"), [(1, "inconclusive"), (2, "inconclusive"), (3, "regressed")])
def test_a_suspect_is_measured_again_before_it_is_accused(make_sides, rounds, expected):
    (judgement,) = judge(*make_sides({"time": 1}, {"time": 2}, rounds), Thresholds())
    assert (judgement.verdict, is_open(judgement, 2, 12)) == (expected, expected == "inconclusive")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"time": 1e-3}, {"time": 1.03e-3}, "unchanged"),
        ({"time": 1e-3, "host": (1e-4,)}, {"time": 1.03e-3}, "regressed"),  # the GPU sets the pace
        ({"time": 1e-3, "host": (1e-3,)}, {"time": 1.03e-3}, "unchanged"),
        ({"time": 2e-6}, {"time": 2.5e-6}, "unchanged"),  # under the floor
        ({"seen": {"peak_memory": 10**6}}, {"seen": {"peak_memory": 1_020_000}}, "regressed"),
        ({"seen": {"peak_memory": 0}}, {"seen": {"peak_memory": 512}}, "unchanged"),
        (compiled(10), compiled(14), "regressed"),
        (compiled(0), compiled(0.5), "unchanged"),
        (compiled(None), compiled(14), "unchanged"),
    ],
)
def test_each_metric_has_a_threshold_and_a_floor(make_sides, old, new, expected):
    assert verdict(make_sides(old, new)) == expected


@pytest.mark.parametrize("state", BAD)
def test_a_case_that_broke_is_a_regression_unless_it_was_broken_before(make_sides, state):
    assert verdict(make_sides({}, {"state": state, "known": True})) == "regressed"
    assert verdict(make_sides({"state": state}, {})) == "improved"
    assert {verdict(make_sides({"state": other}, {"state": state})) for other in BAD} == {"not compared"}


@pytest.mark.parametrize(("failures", "expected"), [(1, "inconclusive"), (2, "regressed")])
def test_one_failed_round_is_no_proof(make_sides, failures, expected):
    new = [{"state": State.FAILED}] * failures + [{}] * (4 - failures)
    assert verdict(make_sides({}, new)) == expected


@pytest.mark.parametrize("kernel", ["sm90_sparse_gemm", "aten::_int_mm"])
def test_losing_the_sparse_or_int8_kernels_is_a_regression_even_if_it_is_faster(make_sides, kernel):
    old = {"seen": {"kernels": (Kernel(kernel, 3, 1e-4),)}}
    new = {"time": 1e-4, "seen": {"kernels": (Kernel("triton_poi_fused_sparse_int8_0", 1, 1e-4),)}}
    assert verdict(make_sides(old, new), "kernels") == verdict(make_sides(old, new)) == "regressed"


def test_sides_measured_apart_need_more_than_one_round_and_room_for_drift(make_record):
    def apart(ratio, rounds):
        levels = [1 + 0.01 * (-1) ** n for n in range(rounds)]
        return [
            [make_record(time=k * x, run=str(k), round=n) for n, x in enumerate(levels)] for k in (1, ratio)
        ]

    assert verdict(apart(3, 1), "time") == verdict(apart(1.06, 6), "time") == "inconclusive"
    assert verdict(apart(1.3, 6), "time") == "regressed"


def test_the_last_comparison_of_two_sides_outranks_their_other_records(make_sides, make_record):
    old, new = make_sides({}, {})
    earlier = [
        [replace(r, run=f"early {r.run}", duel="early") for r in side] for side in make_sides({}, {"time": 9})
    ]
    later = [[replace(r, finished=r.finished.replace(hour=1)) for r in side] for side in (old, new)]
    alone = make_record(time=5, run="alone", second=30)
    assert verdict([[*earlier[0], *later[0]], [*earlier[1], alone, *later[1], *later[1]]]) == "unchanged"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("toy.Toy(4x8, torchao-2:4, eager)", Verdict.ACCEPTED),
        ("Toy.*eager", Verdict.ACCEPTED),
        ("Toy.* time", Verdict.REGRESSED),  # the memory is not accepted
        ("Other(", Verdict.REGRESSED),
    ],
)
def test_a_regression_is_accepted_by_name(make_sides, pattern, expected):
    sides = make_sides({}, {"time": 1, "seen": {"peak_memory": 2**30}}, variant="torchao-2:4")
    assert verdict(sides, acceptances=[Acceptance.parse(f"{pattern}: it is worth it: really")]) == expected


def test_options_override_the_configured_thresholds():
    limits = policy.thresholds({"time": {"relative": 0.2, "floor": 1}}, ["time=7.5%"])
    assert (limits.time.relative, limits.time.floor, limits.gpu_time) == (0.075, 1, Thresholds().gpu_time)


@pytest.mark.parametrize(
    "configured", [[], {"time": 0.1}, {"speed": {}}, {"time": {"percent": 5}}, {"time": {"floor": -1}}]
)
def test_a_bad_threshold_is_refused(configured):
    with pytest.raises(UsageError, match="threshold"):
        policy.thresholds(configured)
