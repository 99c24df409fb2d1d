"""Why a weight has the back end that it has, in words."""

import torch

from sparse_compile.nn.weight import Sparse24Weight
from sparse_compile.ops.backends import BACKENDS, backend_for


def shortfall(weight: Sparse24Weight) -> str | None:
    """What is amiss with a back end that was chosen for the weight, if anything."""
    view, device = weight.reads, weight.device
    obstacle = BACKENDS["sm80"].obstacle(device, view.dtype, view.quantized)
    if view.backend == "reference":
        return f"the reference back end, which is not accelerated: {obstacle}"
    if view.backend == "cusparselt" and torch.cuda.get_device_capability(device) <= (9, 0):
        return f"cuSPARSELt, not this project's kernels: {obstacle}"
    if view.backend == "dense":
        return "a dense product: padded to whole 64x64 blocks, they are too small to gain"
    return None


def why_backend(weight: Sparse24Weight) -> str:
    view = weight.reads
    best = backend_for(view.rows, view.columns, weight.device, view.dtype, view.quantized)
    if view.backend != best:
        return f"asked for; the default is {best}"
    return shortfall(weight) or "the best for this GPU"
