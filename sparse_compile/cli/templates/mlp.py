import torch

import sparse_compile
from sparse_compile.harness import Suite, Workload


class Mlp(Suite):
    shapes = [(64, 256), (4096, 4096)]
    shape_names = ("tokens", "width")
    sizes = {"smoke": [(64, 256)]}  # what a CPU runs by default
    variants = ["dense", "sparse24"]  # the first is the baseline of every speed-up

    def build(self, shape, variant, device):
        tokens, width = shape
        model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.GELU()).to(device, torch.bfloat16)
        if variant == "sparse24":
            sparse_compile.sparsify_(model, prune=True)
        x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)
        # Both are optional, and put the case on the site's roofline.
        return Workload(model, x, flops=2 * tokens * width**2, bytes=2 * width * (2 * tokens + width))
