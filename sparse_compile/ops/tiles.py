"""The pattern of training: each 4x4 tile keeps two of every row and two of every column.

So a matrix and its transpose are both 2:4. Of the 90 such patterns, a tile gets the one that keeps the
largest sum of magnitudes. Those are first rounded up to 12 bits of the tile's largest, which makes the choice
the same on every device. A tile that holds NaN or infinity is not pruned, since that could hide them.
"""

import itertools

import torch
import torch.nn.functional as F

from sparse_compile.ops import blocks
from sparse_compile.ops.backends import BACKENDS, NOT_ACCELERATED, runs_kernels

_ROWS = [row for row in itertools.product((0, 1), repeat=4) if sum(row) == 2]
_PATTERNS = [
    sum(tile, ())
    for tile in itertools.product(_ROWS, repeat=4)
    if {*map(sum, zip(*tile, strict=True))} == {2}
]
_AT_ONCE = 2**15  # tiles, each with 90 sums

_library = torch.library.Library("sparse_compile", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define("tile_mask(Tensor matrix) -> Tensor", tags=_TAGS)
_library.define("pack_tiles(Tensor matrix, ScalarType dtype, str backend) -> (Tensor, Tensor)", tags=_TAGS)

# Which entries are kept.
tile_mask = torch.ops.sparse_compile.tile_mask.default
# The pruned matrix and its transpose, in `dtype` and in the layout of `blocks`. It has no gradient.
pack_tiles = torch.ops.sparse_compile.pack_tiles.default


def reference_mask(matrix: torch.Tensor) -> torch.Tensor:
    (n, k), device = matrix.shape, matrix.device
    down, across = -(-n // 4), -(-k // 4)
    sizes = F.pad(matrix.detach().abs().float(), (0, -k % 4, 0, -n % 4))
    sizes = sizes.reshape(down, 4, across, 4).transpose(1, 2).reshape(-1, 16)
    largest = sizes.amax(1, keepdim=True)
    exponent = (largest.view(torch.int32) >> 23 & 255).clamp_min(11)
    scale = (265 - exponent << 23).view(torch.float32)  # takes the largest to under 4096

    # Below its size, a key has a bit for its place. So a sum of keys names its pattern, and no two are equal.
    bits = 1 << torch.arange(16, device=device)
    keys = (sizes.double() * scale).ceil().nan_to_num(0, 0) * 2**16 + bits
    patterns = torch.tensor(_PATTERNS, dtype=keys.dtype, device=device).t()
    best = torch.cat([(some @ patterns).amax(1, keepdim=True) for some in keys.split(_AT_ONCE)])
    kept = (best.long() & bits).bool() | ~largest.isfinite()
    return kept.view(down, across, 4, 4).transpose(1, 2).reshape(4 * down, 4 * across)[:n, :k].contiguous()


def prune_tiles(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.where(tile_mask(matrix.detach()), 0)


def _check(matrix: torch.Tensor) -> None:
    if matrix.ndim != 2 or not matrix.is_floating_point() or matrix.itemsize == 1:
        raise RuntimeError(f"only a matrix of floats is pruned, not {tuple(matrix.shape)} of {matrix.dtype}")


def _tile_mask(matrix: torch.Tensor) -> torch.Tensor:
    _check(matrix)
    if not matrix.numel() or not runs_kernels(matrix.device):
        with torch.profiler.record_function(NOT_ACCELERATED):
            return reference_mask(matrix)
    from sparse_compile.kernels import prune_tiles as kernel  # needs NVIDIA's packages

    return kernel.mask(matrix)


def _pack_tiles(matrix: torch.Tensor, dtype: torch.dtype, backend: str) -> tuple[torch.Tensor, torch.Tensor]:
    _check(matrix)
    if not matrix.numel():
        return _empty_packed(matrix, dtype, backend)
    if BACKENDS[backend].has_kernels and matrix.is_cuda:
        from sparse_compile.kernels import prune_tiles as kernel

        return kernel.pack_both(matrix, dtype)
    with torch.profiler.record_function(NOT_ACCELERATED):
        pruned = matrix.where(reference_mask(matrix), 0).to(dtype)
        return blocks.pack(pruned), blocks.pack(pruned.t())


_library.impl("tile_mask", _tile_mask, "CompositeExplicitAutograd")
_library.impl("pack_tiles", _pack_tiles, "CompositeExplicitAutograd")


@torch.library.register_fake(tile_mask, lib=_library)
def _fake_mask(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.new_empty(matrix.shape, dtype=torch.bool)


@torch.library.register_fake(pack_tiles, lib=_library)
def _empty_packed(
    matrix: torch.Tensor, dtype: torch.dtype, backend: str
) -> tuple[torch.Tensor, torch.Tensor]:
    n, k = matrix.shape
    return (
        matrix.new_empty(blocks.packed_shape(n, k, dtype), dtype=torch.uint8),
        matrix.new_empty(blocks.packed_shape(k, n, dtype), dtype=torch.uint8),
    )
