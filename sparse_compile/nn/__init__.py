"""What a model's owner touches."""

from sparse_compile.nn import copies, products, views  # noqa: F401  (they register the weight's ops)
from sparse_compile.nn.convert import NotAcceleratedWarning, densify_, sparsify_
from sparse_compile.nn.training import decay_pruned_, train_in_int8_
from sparse_compile.nn.weight import Sparse24Weight

__all__ = [
    "NotAcceleratedWarning",
    "Sparse24Weight",
    "decay_pruned_",
    "densify_",
    "sparsify_",
    "train_in_int8_",
]
