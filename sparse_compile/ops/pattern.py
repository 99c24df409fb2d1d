"""The 2:4 pattern: at most two non-zeros in each group of four neighbouring columns."""

import torch
import torch.nn.functional as F


def _groups(weight: torch.Tensor) -> torch.Tensor:
    """[n, k] -> [n, groups, 4], with zeros to complete the last group."""
    if weight.itemsize == 1:
        weight = weight.half()  # which is exact; torch has few ops for float8
    return F.pad(weight, (0, -weight.shape[1] % 4)).unflatten(1, (-1, 4))


def _largest_two(groups: torch.Tensor) -> torch.Tensor:
    """Marks the two largest magnitudes of each group. NaN is largest, and a tie goes to the left."""
    size = groups.abs().nan_to_num(nan=torch.inf, posinf=torch.inf).unbind(-1)
    beaten_by = torch.zeros_like(groups, dtype=torch.uint8)
    for right in range(4):
        for left in range(right):
            left_wins = size[left] >= size[right]
            beaten_by[..., right] += left_wins
            beaten_by[..., left] += ~left_wins
    return beaten_by < 2


def prune(weight: torch.Tensor) -> torch.Tensor:
    """A copy of `weight` with only the two largest magnitudes of each group."""
    groups = _groups(weight)
    return groups.where(_largest_two(groups), 0).flatten(1)[:, : weight.shape[1]].contiguous()


def violation(weight: torch.Tensor) -> str | None:
    """Where `weight` first breaks the pattern, in words; None if it is 2:4."""
    counts = (_groups(weight) != 0).sum(-1, dtype=torch.uint8)
    crowded = counts > 2
    if not crowded.any():
        return None
    row, group = divmod(int(crowded.flatten().byte().argmax()), counts.shape[1])
    last = min(4 * group + 3, weight.shape[1] - 1)
    return f"row {row}, columns {4 * group}-{last} hold {int(counts[row, group])} non-zeros"


def compress(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A 2:4 weight as its kept values [n, groups, 2] and their columns, `first | second << 2` [n, groups]."""
    groups = _groups(weight)
    kept = _largest_two(groups).byte()
    first, second = kept.argmax(-1), 3 - kept.flip(-1).argmax(-1)
    values = groups.gather(-1, torch.stack([first, second], -1))
    return values.to(weight.dtype), (first | second << 2).byte()


def expand(values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The inverse of `compress`, as [n, 4 * groups]."""
    columns = torch.stack([positions & 3, positions >> 2], -1).long()
    bits = values.view(torch.uint8) if values.itemsize == 1 else values
    return bits.new_zeros((*positions.shape, 4)).scatter_(-1, columns, bits).flatten(1).view(values.dtype)
