"""cuSPARSELt at its best: called directly, with a row-major result and the fastest of its algorithms."""

import functools

import torch
from torch import nn

from sparse_compile.harness import Unsupported

# The best ids of cuSPARSELt 0.8 on Hopper, which numbers each dtype's algorithms anew: 0 to 49 in fp16, and
# 0 to 20 in bf16. Ids 36 to 49 kill the CUDA context, and so does its own search.
_FOR_FEW_ROWS = {torch.float16: (3, 15, 16, 22, 29), torch.bfloat16: (10, 14, 15, 20)}
_FOR_MANY = {torch.float16: (1, 5, 6, 7, 27, 28, 33), torch.bfloat16: (12, 17, 20)}


class TunedCuSparseLt(nn.Module):
    def __init__(self, linear: nn.Linear, x: torch.Tensor) -> None:
        super().__init__()
        if x.dtype not in _FOR_MANY:
            raise Unsupported("the best algorithms are known for fp16 and bf16 alone")
        if (
            torch.cuda.get_device_capability() != (9, 0)
            or (torch.backends.cusparselt.version() or 0) // 100 != 8
        ):
            raise Unsupported(
                "the algorithms that are safe to try are known for cuSPARSELt 0.8 on Hopper alone"
            )
        if len(x) % 8:
            raise Unsupported("cuSPARSELt needs a multiple of 8 rows")
        self.bias = linear.bias
        self.packed = nn.Buffer(torch._cslt_compress(linear.weight.detach()).view(linear.out_features, -1))
        with torch.no_grad():
            algorithms = (_FOR_FEW_ROWS if len(x) <= 64 else _FOR_MANY)[x.dtype]
            self.algorithm = min(algorithms, key=functools.partial(self._time, x))

    def _product(self, x: torch.Tensor, algorithm: int) -> torch.Tensor:
        return torch._cslt_sparse_mm(self.packed, x.t(), self.bias, transpose_result=True, alg_id=algorithm)

    def _time(self, x: torch.Tensor, algorithm: int) -> float:
        """In a graph, since a call takes the host a millisecond."""
        from triton.testing import do_bench

        graph = torch.cuda.CUDAGraph()
        self._product(x, algorithm)
        with torch.cuda.graph(graph):
            self._product(x, algorithm)
        return do_bench(graph.replay, return_mode="median")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._product(x, self.algorithm)
