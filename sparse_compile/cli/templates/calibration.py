"""The cases of `sparse-compile calibrate`. A step repeats one small op; `planted` differs between commits."""

import itertools

import planted
import torch

from sparse_compile.harness import Suite, Where, Workload

OPS = {
    "matmul": lambda x, w: x @ w,
    "gelu": lambda x, w: torch.nn.functional.gelu(x),
    "softmax": lambda x, w: x.softmax(-1),
}
WIDTHS = [256, 768, 1536, 2048] if planted.ON_GPU else [64, 96, 128, 192]
MODES = ["eager", "cudagraph"] if planted.ON_GPU else ["eager"]


def grid(count, gpu_paced):
    """Shapes, and the one mode of each. In eager mode, the host sets the pace of a GPU's narrower steps."""
    kinds = [
        (op, width, mode)
        for width, op, mode in itertools.product(WIDTHS, OPS, MODES)
        if not (gpu_paced and planted.ON_GPU and mode == "eager" and width in WIDTHS[:2])
        if (op, width) != ("matmul", 2048)  # the next smaller reaches an H200's power cap already
    ]
    cases = [((op, width, n), mode) for n, (op, width, mode) in zip(range(count), itertools.cycle(kinds))]
    return [shape for shape, _ in cases], {"full": [Where(shape=[shape], mode=mode) for shape, mode in cases]}


class _Repeated(Suite):
    shape_names = ("op", "width", "number")
    variants = ["dense"]

    def workload(self, shape, device, repeats, more_memory=0):
        op, width, _ = shape
        rows, dtype = (16 * width, torch.bfloat16) if planted.ON_GPU else (4 * width, torch.float32)
        x = torch.randn(rows // 4 if op == "matmul" else rows, width, device=device, dtype=dtype)
        w = torch.randn(width, width, device=device, dtype=dtype)

        def step(x, w, ballast):
            for _ in range(repeats):
                y = OPS[op](x, w)
            return y

        peak = 3 * x.nbytes + w.nbytes  # two results are alive at once
        if planted.ON_GPU:  # with cuBLAS's workspace
            before = torch.cuda.memory_allocated()
            step(x, w, None)
            peak += torch.cuda.memory_allocated() - before
        return Workload(
            step, (x, w, torch.zeros(round(more_memory * peak), device=device, dtype=torch.uint8))
        )


class Same(_Repeated):
    shapes, sizes = grid(planted.CASES["identical"], gpu_paced=False)

    def build(self, shape, variant, device):
        return self.workload(shape, device, planted.REPEATS)


class Worse(_Repeated):
    shapes, sizes = grid(planted.CASES["planted"], gpu_paced=True)

    def build(self, shape, variant, device):
        return self.workload(shape, device, planted.REPEATS + planted.MORE_REPEATS, planted.MORE_MEMORY)
