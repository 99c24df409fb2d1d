import random

import pytest

from sparse_compile.harness.records import State
from sparse_compile.report.history import track_changes
from sparse_compile.report.policy import Thresholds
from sparse_compile.report.readings import Reading


def steps(make_record, heights, rng, rounds=1):
    track = {}
    for place, height in enumerate(heights):
        times = tuple(1e-3 * height * rng.gauss(1, 0.01) for _ in range(rounds))
        track[place] = Reading(State.OK, False, "", time=times[0], times=times)
    return [(change.after, change.worse) for change in track_changes(make_record().case, track, Thresholds())]


@pytest.mark.parametrize("length", [12, 40, 300])
def test_planted_steps_are_found_where_they_are_and_noise_is_not(make_record, length):
    rng = random.Random(length)
    for _ in range(10):
        up = rng.randint(3, length - 8)
        down = rng.randint(up + 4, length - 3)
        heights = [1.25 if up <= place < down else 1 for place in range(length)]
        assert steps(make_record, heights, rng) == [(up, True), (down, False)]
        assert steps(make_record, [1] * length, rng) == []


@pytest.mark.parametrize("length", [12, 100])
def test_one_round_is_no_evidence_and_hides_none(make_record, length):
    rng, flat = random.Random(0), [1] * length
    assert steps(make_record, [*flat, 1.5], rng) == []
    assert steps(make_record, [*flat, 1.5], rng, rounds=3) == [(length, True)]
    assert steps(make_record, [*flat, 9, *[1.5] * length], rng) == [(length + 1, True)]
