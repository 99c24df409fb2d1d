"""Where the Triton kernels can run."""

import functools
import importlib.util

import torch

from sparse_compile.ops.backends import SIXTEEN_BITS


@functools.cache
def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU from Ampere on"
    if dtype not in SIXTEEN_BITS:
        return f"the kernels take float16 or bfloat16, not {str(dtype).removeprefix('torch.')}"
    return None if importlib.util.find_spec("triton") else "the kernels need Triton"
