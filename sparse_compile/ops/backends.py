"""The three ways to store and multiply a 2:4 weight, and which of them a device gets."""

import functools

import torch
import torch.nn.functional as F

from sparse_compile.ops import blocks

SIXTEEN_BITS = (torch.float16, torch.bfloat16)


class Reference:
    """Plain torch: unpacks the weight on every call. Runs anywhere, and is slower than dense."""

    name = "reference"

    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this back end cannot run there, or None if it can."""
        return None

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        return blocks.pack(weight)

    def unpack(self, packed: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
        """The first n rows."""
        return blocks.unpack(packed, n, k, dtype)

    def holds(self, packed: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> bool:
        """Whether `packed` can be a weight of k columns and at least n rows."""
        down, across, block = blocks.packed_shape(n, k, dtype)
        return packed.shape[1:] == (across, block) and packed.shape[0] >= down

    def narrow(self, packed: torch.Tensor, start: int, stop: int) -> tuple[torch.Tensor, int]:
        """The least view of `packed` that holds rows start to stop, and where they start in it."""
        return packed[start // blocks.EDGE : -(-stop // blocks.EDGE)], start % blocks.EDGE

    def linear(
        self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int
    ) -> torch.Tensor:
        # The label is for whoever reads a profile; the harness copies it to the record.
        with torch.profiler.record_function("sparse_compile reference back end: not accelerated"):
            return F.linear(x, self.unpack(packed, n, x.shape[1], x.dtype), bias)


def _sparse_cores_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return f"sparse tensor cores need an NVIDIA GPU, and this is {device.type}"
    if dtype not in SIXTEEN_BITS:
        return f"the sparse kernels take float16 or bfloat16, not {str(dtype).removeprefix('torch.')}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"sparse tensor cores came with Ampere, and {torch.cuda.get_device_name(device)} is older"
    return None


class Sm90(Reference):
    """This project's wgmma.sp kernel, on the reference's layout."""

    name = "sm90"

    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if reason := _sparse_cores_obstacle(device, dtype):
            return reason
        if torch.cuda.get_device_capability(device) != (9, 0):
            return f"the kernel is for Hopper, and {torch.cuda.get_device_name(device)} is not"
        try:
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError) as error:
            return f"NVRTC does not load ({error}); pip install cuda-bindings nvidia-cuda-nvrtc"
        return None

    def linear(
        self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int
    ) -> torch.Tensor:
        from sparse_compile.kernels.sm90_sparse_gemm import sparse_gemm  # needs NVIDIA's packages

        return sparse_gemm(x, packed, bias, n)


class CuSparseLt(Reference):
    """NVIDIA's library, through torch. Its layout is private; the bytes are kept as [padded rows, rest]."""

    name = "cusparselt"
    EDGE = 64  # weights are padded to this, at which the library adds no padding of its own
    ROWS = 8  # and inputs to this many rows

    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if reason := _sparse_cores_obstacle(device, dtype):
            return reason
        return None if torch.backends.cusparselt.is_available() else "this torch was built without cuSPARSELt"

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        n, k = weight.shape
        padded = F.pad(weight, (0, -k % self.EDGE, 0, -n % self.EDGE)).contiguous()
        with torch.cuda.device(weight.device):
            return torch._cslt_compress(padded).view(len(padded), -1).view(torch.uint8)

    def unpack(self, packed: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
        identity = torch.eye(k, dtype=dtype, device=packed.device)
        return self.linear(identity, packed, None, n).t().clone(memory_format=torch.contiguous_format)

    def holds(self, packed: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> bool:
        # A row's kept values alone take a byte for each column.
        return packed.ndim == 2 and packed.shape[0] >= n and packed.shape[1] > k + -k % self.EDGE

    def narrow(self, packed: torch.Tensor, start: int, stop: int) -> tuple[torch.Tensor, int]:
        return packed.view(packed.shape), start

    def linear(
        self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int
    ) -> torch.Tensor:
        m, k = x.shape
        if m % self.ROWS or k % self.EDGE or x.data_ptr() % 16:
            x = F.pad(x, (0, -k % self.EDGE, 0, -m % self.ROWS))
        if bias is not None and (n < len(packed) or bias.data_ptr() % 16 or not bias.is_contiguous()):
            bias = F.pad(bias, (0, len(packed) - n))
        with torch.cuda.device(x.device):
            y = torch._cslt_sparse_mm(packed.view(x.dtype), x.contiguous().t(), bias, transpose_result=True)
        return y if y.shape == (m, n) else y[:m, :n].clone(memory_format=torch.contiguous_format)


BACKENDS = {backend.name: backend for backend in (Sm90(), CuSparseLt(), Reference())}  # best first


@functools.cache
def best_backend(device: torch.device, dtype: torch.dtype) -> str:
    return next(name for name, backend in BACKENDS.items() if backend.obstacle(device, dtype) is None)
