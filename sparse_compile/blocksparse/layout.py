"""Which blocks of the score matrix are kept."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparse_compile.ops.blocksparse.index import Index, index_of, pairs_of

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

BLOCKS = 32, 64, 128, 256


def count_blocks(length: int, block: int) -> int:
    if block not in BLOCKS:
        raise ValueError(
            f"a block has {', '.join(map(str, BLOCKS[:-1]))} or {BLOCKS[-1]} tokens, not {block!r}"
        )
    if operator.index(length) < 1:
        raise ValueError(f"a layout has at least one token, not {length}")
    return -(-length // block)


def _by_head(mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool or mask.ndim not in (2, 3) or not mask.numel():
        found = f"{list(mask.shape)} of {mask.dtype}"
        raise ValueError(f"a mask is [rows, columns] or [heads, rows, columns] of torch.bool, not {found}")
    return mask if mask.ndim == 3 else mask[None]


def _tiled(matrices: Tensor, block: int) -> Tensor:
    """[..., rows, columns, block, block], padded with zeros."""
    padded = F.pad(matrices, (0, -matrices.shape[-1] % block, 0, -matrices.shape[-2] % block))
    return padded.unflatten(-1, (-1, block)).unflatten(-3, (-1, block)).transpose(-2, -3)


def _touched(tokens: Tensor, block: int) -> Tensor:
    return _tiled(tokens, block).any(-1).any(-1)


def _refuse_cuts(is_cut: Tensor, block: int) -> None:
    if is_cut.any():
        head, row, column = is_cut.nonzero()[0].tolist()
        raise ValueError(
            f"the mask keeps only part of the block of {block} at query {row * block}, key {column * block} "
            f"(head {head}); pass cover=True to keep such blocks whole"
        )


class BlockLayout(nn.Module):
    """The kept blocks: for each head, or the same for all. As part of a model, it follows that to its device.

    Args:
        mask: True for a kept block; [rows, columns], or [heads, rows, columns].
        block: the tokens along each side of one.
        length: the tokens in all, or those of the queries and of the keys. The default fills every block.
    """

    pairs: Tensor | None = None  # also for a pickled layout that has none

    def __init__(self, mask: Tensor, block: int, length: int | tuple[int, int] | None = None) -> None:
        super().__init__()
        mask = _by_head(mask).clone(memory_format=torch.contiguous_format)
        self.heads, rows, columns = mask.shape
        lengths = (rows * block, columns * block) if length is None else length
        self.queries, self.keys = map(
            operator.index, lengths if isinstance(lengths, tuple) else [lengths] * 2
        )
        self.block = operator.index(block)
        down, across = count_blocks(self.queries, block), count_blocks(self.keys, block)
        if (down, across) != (rows, columns):
            raise ValueError(
                f"{self.queries} queries and {self.keys} keys make {down}x{across} blocks of {block}, "
                f"but the mask has {rows}x{columns}"
            )
        # As buffers, these would make torch.compile start anew for each number of kept blocks.
        self.mask, self.table = mask, index_of(mask)
        self.pairs = pairs_of(mask) if self.block == 32 else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Takes only the device, also from `to_empty` or `type`: the kernels trust the table."""
        device = fn(self.table[:0]).device
        self.mask, self.table = self.mask.to(device), self.table.to(device)
        self.pairs = None if self.pairs is None else self.pairs.to(device)
        return self

    @property
    def sizes(self) -> list[int]:
        return [self.heads, self.queries, self.keys, self.block]

    @property
    def _index(self) -> Index:
        return Index(self.table, *self.sizes)

    @property
    def kept(self) -> int:
        """Blocks, in all of the layout's own heads."""
        return self._index.kept

    @property
    def density(self) -> float:
        return self.kept / self.mask.numel()

    def extra_repr(self) -> str:
        heads = f"{self.heads} heads" if self.heads > 1 else "shared"
        return f"{self.queries}x{self.keys} in blocks of {self.block}, {heads}, {self.density:.1%} kept"

    def _combined(self, other: object, how: Callable[[Tensor, Tensor], Tensor]) -> "BlockLayout":
        if not isinstance(other, BlockLayout):
            return NotImplemented
        if self.sizes[1:] != other.sizes[1:] or len({1, self.heads, other.heads}) > 2:
            raise ValueError(f"{self} and {other} differ in their lengths, blocks or heads")
        mask = how(self.mask, other.mask.to(self.mask.device))
        return BlockLayout(mask, self.block, (self.queries, self.keys))

    def __or__(self, other: "BlockLayout") -> "BlockLayout":
        return self._combined(other, operator.or_)

    def __and__(self, other: "BlockLayout") -> "BlockLayout":
        return self._combined(other, operator.and_)

    @classmethod
    def from_dense(cls, mask: Tensor, block: int, *, cover: bool = False) -> Self:
        """From a mask of tokens, True where a query sees a key. `cover` keeps the blocks that it cuts."""
        tokens = _by_head(mask)
        count_blocks(tokens.shape[1], block)
        kept = _touched(tokens, block)
        if not cover:
            _refuse_cuts(kept & _touched(~tokens, block), block)
        return cls(kept, block, (tokens.shape[1], tokens.shape[2]))

    def to_dense(self) -> Tensor:
        """The mask of tokens, [heads or 1, queries, keys]."""
        tokens = self.mask.repeat_interleave(self.block, 1).repeat_interleave(self.block, 2)
        return tokens[:, : self.queries, : self.keys]

    @classmethod
    def from_block_mask(cls, block_mask: "BlockMask", *, cover: bool = False) -> Self:
        """From `flex_attention`'s. `cover` keeps the blocks that its `mask_mod` cuts."""
        from torch.nn.attention.flex_attention import BlockMask, create_mask

        (batch, heads, queries, keys), (block, width) = block_mask.shape, block_mask.BLOCK_SIZE
        if batch != 1 or block != width:
            found = f"a batch of {batch} and blocks of {block}x{width}"
            raise ValueError(
                f"a layout has square blocks and serves a whole batch, but this mask has {found}"
            )
        rows, columns = count_blocks(queries, block), count_blocks(keys, block)
        kept = block_mask.to_dense()[0, :, :rows, :columns].bool()
        listed = BlockMask.from_kv_blocks(block_mask.kv_num_blocks, block_mask.kv_indices)
        is_cut = listed.to_dense()[0, :, :rows, :columns].bool()  # or may be: only these meet the mask_mod
        for row in [] if cover else is_cut.any(2).any(0).nonzero().flatten().tolist():
            seen = create_mask(
                _from_query(block_mask.mask_mod, row * block),
                *(1, heads, min(block, queries - row * block), keys),
                device=kept.device,
            )
            is_cut[:, row] &= _touched(~seen[0], block)[:, 0]
        if not cover:
            _refuse_cuts(is_cut, block)
        return cls(kept, block, (queries, keys))

    def to_block_mask(self) -> "BlockMask":
        """For `flex_attention`, with every kept block a full one."""
        from torch.nn.attention.flex_attention import BlockMask

        mask, block, is_shared = self.mask, self.block, self.heads == 1

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask[0 if is_shared else head, query // block, key // block]

        counts = mask.sum(2, dtype=torch.int32)[None]
        columns = mask.int().argsort(dim=2, descending=True, stable=True).int()[None]
        partial = torch.zeros_like(counts), torch.zeros_like(columns)
        return BlockMask.from_kv_blocks(*partial, counts, columns, block, sees, (self.queries, self.keys))

    def gather(self, matrices: Tensor) -> Tensor:
        """The kept blocks of [batch, heads, queries, keys], as `sddmm` gives them: for a bias, say."""
        if matrices.shape[2:] != (self.queries, self.keys) or self.heads not in (1, matrices.shape[1]):
            raise ValueError(f"{list(matrices.shape)} is not [batch, heads, queries, keys] of {self._index}")
        return _tiled(matrices, self.block)[:, self.mask.expand(matrices.shape[1], -1, -1)]

    def scatter(self, scores: Tensor, heads: int) -> Tensor:
        """The dense matrices of such scores, with zeros elsewhere: for a look, or for a check."""
        self._index.check_scores(scores, scores.new_empty((len(scores), heads)))
        mask = self.mask.expand(heads, -1, -1)
        tiles = scores.new_zeros((len(scores), *mask.shape, self.block, self.block))
        tiles[:, mask] = scores
        return tiles.transpose(3, 4).flatten(4).flatten(2, 3)[..., : self.queries, : self.keys]


def _from_query(sees: Callable[..., Tensor], first: int) -> Callable[..., Tensor]:
    return lambda batch, head, query, key: sees(batch, head, query + first, key)
