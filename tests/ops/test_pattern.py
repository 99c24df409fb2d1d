import itertools
import random

import pytest
import torch

from sparse_compile.ops import blocks, pattern

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("row", "pruned"),
    [
        ([1, -4, 3, 2], [0, -4, 3, 0]),
        ([1, 1, 1, 1], [1, 1, 0, 0]),
        ([0, 0, 0, 5], [0, 0, 0, 5]),
        ([9, 8, NAN, -INF], [0, 0, NAN, -INF]),
        ([1, 2, 3, 4, 1, 3, 2], [0, 0, 3, 4, 0, 3, 2]),
    ],
)
def test_prune_keeps_the_two_largest(row, pruned):
    result = pattern.prune(torch.tensor([row], dtype=torch.float32))
    torch.testing.assert_close(result, torch.tensor([pruned], dtype=torch.float32), equal_nan=True)


def test_violation_names_the_first_crowded_group():
    weight = torch.zeros(3, 11)
    assert pattern.violation(weight) is None
    weight[2, 0:4] = weight[1, 8:11] = 1
    assert pattern.violation(weight) == "row 1, columns 8-10 hold 3 non-zeros"


def test_every_legal_group_gets_two_ascending_positions():
    legal = [group for group in itertools.product([0.0, 1.5], repeat=4) if sum(map(bool, group)) <= 2]
    weight = torch.tensor(legal)
    values, positions = pattern.compress(weight)
    assert ((positions & 3) < (positions >> 2)).all()  # the hardware's result is undefined otherwise
    assert torch.equal(pattern.expand(values, positions), weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_packing_is_lossless_at_any_shape(dtype):
    rng = random.Random(0)
    for _ in range(25):
        n, k = rng.randint(1, 200), rng.randint(1, 200)
        weight = pattern.prune(torch.randn(n, k, dtype=dtype)) * (torch.rand(n, k) < 0.8)
        packed = blocks.pack(weight)
        assert packed.shape == blocks.packed_shape(n, k, dtype)
        assert torch.equal(blocks.unpack(packed, n, k, dtype), weight)


def test_a_block_is_laid_out_as_wgmma_reads_it():
    weight = torch.zeros(64, 64, dtype=torch.float16)
    weight[29, 53], weight[29, 55] = 2, 3  # warp 1, g = 5, high half; t = 3, its second group
    block = blocks.pack(weight)[0, 0]
    at = 1024 + 3 * 128 + 1 * 64 + 5 * 8 + 2  # second k half, row band 3, column band 1, row 5, value 2
    assert block[:4096].view(torch.float16)[at : at + 2].tolist() == [2, 3]
    assert block[4096:].view(torch.int32)[32 + 4 * 5 + 3] == 0x44D44444
