"""A layout as the ops take it: one int32 tensor, and four sizes.

The tensor is made by `index_of`, and the ops trust its content. Blocks are numbered by head, row and column.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.kernels.product import ceil_div
from sparse_compile.ops.backends import NOT_ACCELERATED, NotAcceleratedWarning
from sparse_compile.ops.triton_support import triton_obstacle

if TYPE_CHECKING:
    from sparse_compile.kernels.blocksparse.lines import Lines

_MOST_PAIRED_WORK = 1.6  # blocks that are multiplied, for each that is kept


def index_of(mask: Tensor) -> Tensor:
    """Of a boolean [heads, rows, columns]: see `Index.parts`."""
    heads, rows, columns = mask.nonzero(as_tuple=True)
    places = (heads * mask.shape[2] + columns).argsort(stable=True)
    starts = (F.pad(mask.sum(axis).flatten().cumsum(0), (1, 0)) for axis in (2, 1))
    return torch.cat([*starts, columns, rows[places], places]).int()


def pairs_of(mask: Tensor) -> Tensor | None:
    """Its rows two by two, then its columns: where each pair starts, and the entries that `lines` describes.

    None if neighbours share so few blocks that each line is quicker alone.
    """
    counts, entries = [], []
    for lines in mask, mask.mT:
        padded = F.pad(lines, (0, 0, 0, lines.shape[1] % 2))
        bits = padded[:, ::2] + 2 * padded[:, 1::2]
        counts.append(bits.count_nonzero(2).flatten())
        entries.append((4 * torch.arange(bits.shape[2], device=mask.device) + bits)[bits > 0])
    if sum(map(len, entries)) > _MOST_PAIRED_WORK * int(mask.sum()):
        return None
    return torch.cat([F.pad(torch.cat(counts).cumsum(0), (1, 0)), *entries]).int()


class Index(NamedTuple):
    table: Tensor
    heads: int  # 1 if all share the layout
    queries: int
    keys: int
    block: int

    def __str__(self) -> str:
        heads = f" in {self.heads} heads" if self.heads > 1 else ""
        return f"a layout of {self.queries} queries and {self.keys} keys{heads}"

    @property
    def counts(self) -> tuple[int, int]:
        """Of rows and of columns of blocks."""
        return ceil_div(self.queries, self.block), ceil_div(self.keys, self.block)

    @property
    def kept(self) -> int:
        return (self.table.shape[0] - self.heads * sum(self.counts) - 2) // 3

    def parts(self) -> Sequence[Tensor]:
        """Where each row starts, and each column; each block's column; and by columns, its row and number."""
        starts = (self.heads * count + 1 for count in self.counts)
        return self.table.split_with_sizes([*starts, *[self.kept] * 3])

    def lines(self, transposed: bool = False) -> "Lines":
        from sparse_compile.kernels.blocksparse.lines import Lines  # needs Triton

        row_starts, column_starts, columns, rows, places = self.parts()
        if transposed:
            return Lines(column_starts, rows, places, self.heads, self.keys, self.queries, self.block)
        return Lines(row_starts, columns, None, self.heads, self.queries, self.keys, self.block)

    def paired_lines(self, pairs: Tensor, transposed: bool = False) -> "Lines":
        """`pairs` is made by `pairs_of`."""
        rows, columns = (self.heads * ceil_div(count, 2) for count in self.counts)
        starts, others = pairs[rows if transposed else 0 :], pairs[rows + columns + 1 :]
        return self.lines(transposed)._replace(starts=starts, others=others, places=None, paired=True)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """Each block's row and column, both counted through all the layout's heads."""
        (starts, _, columns, *_), (height, width) = self.parts(), self.counts
        rows = torch.repeat_interleave(starts.diff().long(), output_size=self.kept)
        return rows, rows // height * width + columns

    def visible(self, causal: bool = False) -> Tensor:
        """[kept, block, block]: all but the padding, and with `causal`, the keys after their query."""
        within = torch.arange(self.block, device=self.table.device)
        queries, keys = (
            (lines % count * self.block)[:, None] + within
            for lines, count in zip(self.coordinates(), self.counts, strict=True)
        )
        inside = (queries < self.queries)[:, :, None] & (keys < self.keys)[:, None, :]
        return inside & (keys[:, None, :] <= queries[:, :, None]) if causal else inside

    def scores_shape(self, batch: int, heads: int) -> tuple[int, ...]:
        return batch, heads // self.heads * self.kept, self.block, self.block

    def check_tokens(self, name: str, x: Tensor, length: int, like: Tensor) -> None:
        """The kernels get bare addresses, so whatever would take them out of bounds stops before them."""
        if x.ndim != 4 or x.shape[2] != length or self.heads not in (1, x.shape[1]):
            wanted = f"[batch, {self.heads if self.heads > 1 else 'heads'}, {length}, size]"
            raise RuntimeError(f"{name} is {list(x.shape)}, but {self} takes {wanted}")
        if x.shape[:2] != like.shape[:2]:
            raise RuntimeError(
                f"{name} is {list(x.shape)}, and differs in batch or heads from {list(like.shape)}"
            )
        self._check_kind(name, x, like.dtype)

    def check_scores(self, scores: Tensor, like: Tensor | None = None) -> None:
        """`like` has the batch and the heads. Without it, a shared layout's scores may be of any number."""
        if like is not None:
            wanted = self.scores_shape(*like.shape[:2])
        elif scores.ndim == 4:
            heads = scores.shape[1] // self.kept if self.heads == 1 and self.kept else self.heads
            wanted = self.scores_shape(scores.shape[0], heads)
        else:
            wanted = self.scores_shape(1, self.heads)
        if scores.shape != wanted:
            cause = f"{self} keeps {self.kept} blocks of {self.block}"
            raise RuntimeError(f"the scores are {list(scores.shape)}, not {list(wanted)}: {cause}")
        self._check_kind("the scores", scores, (scores if like is None else like).dtype)

    def _check_kind(self, name: str, x: Tensor, dtype: torch.dtype) -> None:
        if x.device != self.table.device:
            raise RuntimeError(
                f"{name}: on {x.device}, but the layout is on {self.table.device}; move it by .to"
            )
        if not x.is_floating_point() or x.itemsize == 1 or x.dtype != dtype:
            raise RuntimeError(
                f"{name}: {x.dtype}, but the operands must be floats of one dtype, from 16 bits up"
            )


def obstacle(x: Tensor) -> str | None:
    """Why the kernels cannot run on such an operand."""
    return triton_obstacle(x.device, x.dtype)


@contextlib.contextmanager
def reference(x: Tensor) -> Iterator[torch.dtype]:
    """Says that the kernels are not used, and gives the dtype in which to sum."""
    message = f"block-sparse attention is not accelerated: {obstacle(x)}"
    warnings.warn(message, NotAcceleratedWarning, stacklevel=1)
    with torch.profiler.record_function(NOT_ACCELERATED), torch.autocast(x.device.type, enabled=False):
        yield torch.promote_types(x.dtype, torch.float32)
