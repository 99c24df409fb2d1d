"""Block-sparse attention: layouts, the usual masks, and products that touch only the kept blocks."""

from sparse_compile.blocksparse.functions import attention, sddmm, softmax, spmm
from sparse_compile.blocksparse.layout import BlockLayout
from sparse_compile.blocksparse.masks import axial, bigbird, causal, local, random

__all__ = [
    "BlockLayout",
    "attention",
    "axial",
    "bigbird",
    "causal",
    "local",
    "random",
    "sddmm",
    "softmax",
    "spmm",
]
