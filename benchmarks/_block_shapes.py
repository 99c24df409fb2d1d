"""The three experiments of the block-sparse suites, and their layouts."""

import itertools
from typing import Any, NamedTuple

import sparse_compile

BATCH, HEADS = 32, 16
_TWIN = "random-as-"


class Shape(NamedTuple):
    experiment: str
    mask: str
    sparsity: int  # in percent of the blocks
    sequence: int
    hidden: int
    block: int

    @property
    def tokens(self) -> tuple[int, int, int, int]:
        """Of q, k and v: batch, heads, sequence and a head's size."""
        batch, heads = (2, 2) if self.experiment == "smoke" else (BATCH, HEADS)
        return batch, heads, self.sequence, self.hidden // heads

    def layout(self) -> Any:
        masks, heads, sizes = sparse_compile.blocksparse, self.tokens[1], (self.sequence, self.block)
        if self.mask.startswith("random"):
            is_twin = self.mask.startswith(_TWIN)
            density = _density(self.mask, *sizes) if is_twin else 1 - self.sparsity / 100
            return masks.random(*sizes, density, heads=heads)
        return getattr(masks, self.mask)(*sizes, **{"heads": heads} if self.mask == "bigbird" else {})

    def useful_scores(self, layout: Any) -> float:
        """In the whole batch. Small blocks waste less on a triangle, and one experiment is to show that."""
        batch, heads, length, _ = self.tokens
        is_exact = self.experiment == "block-size"
        return batch * heads * (length * (length + 1) / 2 if is_exact else layout.density * length**2)


def _density(mask: str, sequence: int, block: int) -> float:
    """Known without the library, so that every commit lists the same cases."""
    n = sequence // block
    side = n**0.5
    kept = {
        "causal": n * (n + 1) / 2,
        "bigbird": 10 * n - 18,
        "axial": n * (2 * side - 1),
        "local": (3 * side - 2) ** 2,
    }
    return kept[mask.removeprefix(_TWIN)] / n**2


def _patterned(experiment: str, mask: str, sequence: int, hidden: int, block: int = 64) -> Shape:
    return Shape(
        experiment, mask, round(100 - 100 * _density(mask, sequence, block)), sequence, hidden, block
    )


SMOKE = Shape("smoke", "random", 50, 128, 32, 32)
QUICK = Shape("sparsity", "random", 80, 2048, 1024, 64)
FULL = [
    *(
        _patterned("pattern", twin + mask, sequence, hidden)
        for sequence, hidden in itertools.product((1024, 2048), (1024, 4096, 8192))
        for mask in ("causal", "bigbird")
        for twin in ("", _TWIN)
    ),
    *(_patterned("pattern", mask, 1024, 1024) for mask in ("axial", "local")),
    *(
        Shape("sparsity", "random", sparsity, 2048, hidden, 64)
        for hidden, sparsity in itertools.product((1024, 8192), range(10, 100, 10))
    ),
    *(
        _patterned("block-size", "causal", 2048, hidden, block)
        for hidden, block in itertools.product((1024, 8192), (32, 64, 128, 256))
    ),
]
# For whole attention: the experiments skip the size that most language models have.
HEADS_OF_128 = [Shape("sparsity", "random", sparsity, 2048, 2048, 64) for sparsity in (50, 70, 90)]
# Also for attention, whose hardest case this is: small blocks that lie at random.
BLOCKS_OF_32 = [
    Shape("sparsity", "random", sparsity, 2048, hidden, 32)
    for hidden, sparsity in itertools.product((1024, 2048), (50, 70, 90))
]
ATTENTION = [*FULL, *HEADS_OF_128, *BLOCKS_OF_32]
