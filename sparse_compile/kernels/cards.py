"""Which card a Triton kernel's tiles are for. Unlike `launch`, this needs none of NVIDIA's packages."""

import functools

import torch


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
