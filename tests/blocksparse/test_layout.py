import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from sparse_compile import blocksparse
from sparse_compile.blocksparse import BlockLayout


def picture(layout, head=0):
    return ["".join(".#"[kept] for kept in row) for row in layout.mask[head].tolist()]


def is_same(one, other):
    return (
        one.sizes == other.sizes and torch.equal(one.mask, other.mask) and torch.equal(one.table, other.table)
    )


def test_the_fixed_masks_look_as_they_should():
    assert picture(blocksparse.causal(90, 32)) == ["#..", "##.", "###"]
    assert picture(blocksparse.axial(9 * 64, 64))[::4] == ["####..#..", ".#.###.#.", "..#..####"]
    assert picture(blocksparse.local(9 * 64, 64))[::4] == ["##.##....", "#########", "....##.##"]
    bare = blocksparse.bigbird(7 * 32, 32, random_blocks=0)
    assert picture(bare)[1:] == ["#######", "####...", "#####..", "##.###.", "##..###", "##...##"]


def test_the_drawn_masks_follow_their_seed_alone_and_differ_by_head():
    state = torch.get_rng_state()
    for make in (
        (lambda **how: blocksparse.random(2048, 64, 0.3, **how)),
        lambda **how: blocksparse.bigbird(2048, 64, **how),
    ):
        layout = make(heads=16)
        assert is_same(layout, make(heads=16))
        assert picture(layout, 0) != picture(layout, 1)
        assert not is_same(layout, make(heads=16, seed=1))
    assert torch.equal(state, torch.get_rng_state())
    assert blocksparse.random(2048, 64, 0.3, heads=16).density == pytest.approx(0.3, abs=0.01)
    assert [blocksparse.random(99, 32, density).kept for density in (0, 1)] == [0, 16]

    drawn = layout.mask & ~blocksparse.bigbird(2048, 64, random_blocks=0).mask
    assert (drawn.sum(2)[:, 2:] == 3).all()
    assert blocksparse.bigbird(64, 64).density == 1


def test_layouts_combine_and_convert_without_loss():
    rng = random.Random(0)
    for _ in range(15):
        block, lengths = rng.choice([32, 64]), (rng.randint(1, 200), rng.randint(1, 200))
        counts = [-(-length // block) for length in lengths]
        one, other = (BlockLayout(torch.rand(heads, *counts) < 0.5, block, lengths) for heads in (3, 1))
        assert torch.equal((one | other).to_dense(), one.to_dense() | other.to_dense())
        assert torch.equal((other & one).to_dense(), one.to_dense() & other.to_dense())
        for layout in one, other:
            assert is_same(layout, BlockLayout.from_dense(layout.to_dense(), block))
            assert is_same(layout, BlockLayout.from_block_mask(layout.to_block_mask()))
            matrices = torch.randn(2, 3, *lengths)
            assert torch.equal(layout.scatter(layout.gather(matrices), 3), matrices * layout.to_dense())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("heads", [1, 2])
def test_flex_attention_takes_a_layout_and_gives_one_back(heads):
    layout = blocksparse.bigbird(300, 32, heads=heads, random_blocks=1)
    q, k, v = torch.randn(3, 1, 2, 300, 16)
    expected = F.scaled_dot_product_attention(q, k, v, layout.to_dense())
    torch.testing.assert_close(flex_attention(q, k, v, block_mask=layout.to_block_mask()), expected)

    # flex_attention lists the blocks at a ragged edge as partial, though its function cuts none.
    made = create_block_mask(layout.to_block_mask().mask_mod, None, heads, 300, 300, "cpu", BLOCK_SIZE=32)
    assert is_same(layout, BlockLayout.from_block_mask(made))


def test_a_mask_that_cuts_blocks_is_widened_only_on_request():
    triangle = create_block_mask(lambda b, h, q, k: (q >= k) | (q < 64), None, None, 150, 150, "cpu", 64)
    tokens = torch.ones(150, 150, dtype=torch.bool).tril().index_fill(0, torch.arange(64), True)
    for convert in (
        (lambda **how: BlockLayout.from_block_mask(triangle, **how)),
        lambda **how: BlockLayout.from_dense(tokens, 64, **how),
    ):
        with pytest.raises(ValueError, match=r"block of 64 at query 64, key 64 \(head 0\); pass cover=True"):
            convert()
        assert picture(convert(cover=True)) == ["###", "##.", "###"]


def test_a_layout_survives_what_is_done_to_its_model():
    model = torch.nn.ModuleDict({"layout": (layout := blocksparse.causal(100, 32))})
    assert not model.state_dict()
    for moved in (
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model).type(torch.half),
        copy.deepcopy(model).to_empty(device="cpu"),
    ):
        assert is_same(moved["layout"], layout)
    assert model.to("meta")["layout"].table.is_meta
    assert layout.pairs.is_meta
    assert repr(layout) == "BlockLayout(100x100 in blocks of 32, shared, 62.5% kept)"


def test_lines_of_32_are_paired_where_neighbours_share_their_blocks():
    for layout in blocksparse.causal(2048, 32), blocksparse.random(2048, 32, 0.5, heads=2):
        assert layout.pairs is not None
    for layout in blocksparse.causal(2048, 64), blocksparse.random(2048, 32, 0.1, heads=2):
        assert layout.pairs is None


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (
            lambda: blocksparse.axial(2048, 64),
            "2048 tokens make 32 blocks of 64; 1600 or 2304 tokens would do",
        ),
        (lambda: blocksparse.local(128, 64), "the local mask needs a square grid"),
        (lambda: blocksparse.local(256, 64, window=2), "odd number of blocks, not 2"),
        (lambda: blocksparse.causal(128, 48), "32, 64, 128 or 256 tokens, not 48"),
        (lambda: blocksparse.causal(0, 32), "at least one token, not 0"),
        (lambda: blocksparse.random(64, 32, 50), "from 0 to 1, not 50"),
        (lambda: blocksparse.random(64, 32, 0.5, heads=0), "at least one head, not 0"),
        (lambda: BlockLayout(torch.ones(2, 2), 32), r"not \[2, 2\] of torch.float32"),
        (
            lambda: BlockLayout(torch.ones(2, 2).bool(), 32, (65, 64)),
            "make 3x2 blocks of 32, but the mask has 2x2",
        ),
        (
            lambda: blocksparse.causal(64, 32) | blocksparse.causal(64, 64),
            "blocks of 32.* and .*blocks of 64",
        ),
        (
            lambda: blocksparse.bigbird(64, 32, heads=2) & blocksparse.bigbird(64, 32, heads=3),
            "2 heads.*3 heads",
        ),
    ],
)
def test_bad_input_is_refused_with_its_sizes(make, said):
    with pytest.raises(ValueError, match=said):
        make()
