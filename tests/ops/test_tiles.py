import itertools
import random

import pytest
import torch

from sparse_compile.ops import blocks, pattern
from sparse_compile.ops.tiles import pack_tiles, prune_tiles, reference_mask, tile_mask

ROWS = [row for row in itertools.product([0, 1], repeat=4) if sum(row) == 2]
PATTERNS = torch.tensor(list(itertools.product(ROWS, repeat=4)))
PATTERNS = PATTERNS[(PATTERNS.sum(1) == 2).all(1)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def awkward(n, k, device):
    """Magnitudes far apart, with zeros and ties."""
    matrix = torch.randn(n, k) * (2 * torch.randn(n, k)).exp()
    matrix[torch.rand(n, k) < 0.2] = 0
    matrix[4:8], matrix[8:12], matrix[12:16] = 0, -1, matrix[12:16] * 1e-39
    return matrix.to(device)


def test_a_tile_keeps_the_most_that_any_pattern_could(device):
    tiles = torch.randn(500, 4, 4)
    kept = prune_tiles(tiles.flatten(0, 1).to(device)).cpu().abs().view(500, 16).sum(1)
    best = (tiles.abs()[:, None] * PATTERNS).sum((2, 3)).amax(1)
    assert len(PATTERNS) == 90
    assert (best - kept <= tiles.abs().amax((1, 2)) * 8 / 2048).all()
    assert (kept >= best * (1 - 1e-6)).float().mean() > 0.98


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_matrix_becomes_2_4_both_ways_as_on_a_cpu_and_stays_so(device, dtype):
    rng = random.Random(0)
    for n, k in [(0, 5), (1, 1), (64, 64), *((rng.randint(1, 300), rng.randint(1, 300)) for _ in range(6))]:
        matrix = awkward(n, k, device).to(dtype)
        pruned = prune_tiles(matrix)
        assert torch.equal(tile_mask(matrix).cpu(), reference_mask(matrix.cpu()))
        assert pattern.violation(pruned) is pattern.violation(pruned.t()) is None
        assert torch.equal(prune_tiles(pruned), pruned)


@pytest.mark.parametrize("master", [torch.float32, torch.float16, torch.bfloat16])
def test_both_packed_forms_are_the_pruned_matrix(target, master):
    if target.backend == "cusparselt":
        pytest.skip("has a layout of its own")
    for n, k in (1, 3), (64, 128), (131, 70):
        for matrix in awkward(n, k, target.device).to(master), awkward(k, n, target.device).to(master).t():
            packed, transposed = pack_tiles(matrix, target.dtype, target.backend)
            expected = matrix.where(reference_mask(matrix), 0).to(target.dtype)
            assert torch.equal(blocks.unpack(packed, n, k, target.dtype), expected)
            assert torch.equal(blocks.unpack(transposed, k, n, target.dtype), expected.t())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_no_row_or_column_loses_its_nan_or_infinity(device, poison):
    matrix = torch.randn(41, 53, device=device, dtype=torch.float16)
    matrix[torch.rand_like(matrix) < 0.01] = matrix[-1, -1] = poison
    matrix[:4, :4] = poison
    assert tile_mask(matrix)[~matrix.isfinite()].all()
    both = pack_tiles(matrix, matrix.dtype, "reference" if device == "cpu" else "sm80")
    for packed, dense in zip(both, (matrix, matrix.t()), strict=True):
        padded = blocks.unpack(packed, 64, 64, matrix.dtype)[: len(dense)]
        assert not padded.isfinite().all(1)[~dense.isfinite().all(1)].any()


def test_opcheck(device):
    matrix = torch.randn(70, 36, device=device)
    torch.library.opcheck(tile_mask, (matrix,))
    torch.library.opcheck(pack_tiles, (matrix, torch.bfloat16, "reference" if device == "cpu" else "sm80"))
    with pytest.raises(RuntimeError, match=r"only a matrix of floats is pruned, not \(36,\)"):
        tile_mask(matrix[0])
