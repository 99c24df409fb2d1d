import random
from dataclasses import replace

import pytest

from sparse_compile.harness.cases import Entry
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.forecast import Shard
from sparse_compile.harness.records import Cost


@pytest.mark.parametrize("seed", range(10))
def test_shards_divide_the_cases_evenly_and_keep_variants_together(make_record, seed):
    rng, past, seconds = random.Random(seed), [], {}
    for shape in range(rng.randint(8, 40)):
        for variant in "dense", "sparse":
            record = make_record(variant, cost=Cost(total=rng.uniform(1, 100)))
            past.append(replace(record, case=replace(record.case, shape=str(shape))))
            seconds[past[-1].case] = record.cost.total
    entries, total = [Entry(record.case, frozenset(), 1, False, None) for record in past], rng.randint(1, 8)
    shards = [[e.case for e in Shard(n, total).of(entries, "cpu", past)] for n in range(1, total + 1)]

    assert sorted(map(str, sum(shards, []))) == sorted(map(str, seconds))  # noqa: RUF017
    assert all(case.contest in shard for shard in shards for case in shard)
    loads = [sum(map(seconds.get, shard)) for shard in shards]
    assert max(loads) - min(loads) <= 200  # one contest


def test_no_shard_is_left_without_a_case_that_can_run(make_record):
    cases = [replace(make_record().case, shape=str(shape)) for shape in range(6)]
    entries = [Entry(case, frozenset(), 1, number < 4, None) for number, case in enumerate(cases)]
    assert all(not Shard(n, 2).of(entries, "cpu", [])[-1].cuda_only for n in (1, 2))
    with pytest.raises(UsageError, match="cannot fill 3 shards: 2 is the most"):
        Shard(1, 3).of(entries, "cpu", [])
