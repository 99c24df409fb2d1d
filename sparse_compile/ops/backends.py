"""The ways to store and multiply a 2:4 weight, and which of them a weight gets."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sparse_compile.ops import blocks

SIXTEEN_BITS = (torch.float16, torch.bfloat16)

# A label for whoever reads a profile; the harness copies it to the record.
NOT_ACCELERATED = "sparse_compile reference back end: not accelerated"

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class NotAcceleratedWarning(UserWarning):
    """Something was left dense, or runs on a slower back end than its GPU could have had."""


class Extras(NamedTuple):
    """What a product may have beyond its bias: activation(x w^T * scales + bias) + residual."""

    scales: tuple[torch.Tensor, torch.Tensor] | None = None  # of the rows of an 8-bit x and weight
    dtype: torch.dtype | None = None  # of the result, if x is 8-bit
    activation: str = "none"
    residual: torch.Tensor | None = None
    tiling: str = ""  # the kernel's; by default a heuristic chooses


PLAIN = Extras()


class Reference:
    """Plain torch: unpacks the weight on every call. Runs anywhere, and is slower than dense."""

    name = "reference"
    has_kernels = False  # of this project's

    def obstacle(
        self, device: torch.device, dtype: torch.dtype, stored: torch.dtype | None = None
    ) -> str | None:
        """Why this back end cannot run there, or None if it can. `stored` is an 8-bit weight's type."""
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
        self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int, extras: Extras = PLAIN
    ) -> torch.Tensor:
        """x[..., k] with the first n rows, into a contiguous result. No size may be 0."""
        matrix = x.reshape(-1, x.shape[-1])
        if extras.scales is None:
            y = self._product(matrix, packed, bias, n)
        else:
            x_scale, w_scale = extras.scales
            y = self._product(matrix, packed, None, n) * x_scale.reshape(-1, 1) * w_scale
            y = (y if bias is None else y + bias).to(extras.dtype)
        return finish(y.view(*x.shape[:-1], n), extras)

    def _product(
        self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int
    ) -> torch.Tensor:
        with torch.profiler.record_function(NOT_ACCELERATED):
            weight = self.unpack(packed, n, x.shape[1], x.dtype)
            if x.itemsize > 1:
                return F.linear(x, weight, bias)
            if x.dtype is torch.int8 and x.is_cpu:
                return torch._int_mm(x.contiguous(), weight.t().clone(memory_format=torch.contiguous_format))
            with torch.autocast(x.device.type, enabled=False):
                return F.linear(x.float(), weight.float())


def finish(y: torch.Tensor, extras: Extras) -> torch.Tensor:
    y = ACTIVATIONS[extras.activation](y)
    return y if extras.residual is None else y.add_(extras.residual.reshape(y.shape))


def _sparse_cores_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return f"sparse tensor cores need an NVIDIA GPU, and this is {device.type}"
    if dtype not in SIXTEEN_BITS:
        return f"the sparse kernels take float16 or bfloat16, not {str(dtype).removeprefix('torch.')}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"sparse tensor cores came with Ampere, and {torch.cuda.get_device_name(device)} is older"
    return None


@functools.cache
def _sparse_gemm() -> Callable[..., torch.Tensor]:
    from sparse_compile.kernels.sparse_gemm import sparse_gemm  # needs NVIDIA's packages

    return sparse_gemm


class Sm80(Reference):
    """This project's mma.sp kernel, on the reference's layout."""

    name = "sm80"
    has_kernels = True
    CARDS, OLDEST = "Ampere, Ada and Hopper", (8, 0)

    def obstacle(
        self, device: torch.device, dtype: torch.dtype, stored: torch.dtype | None = None
    ) -> str | None:
        if reason := _sparse_cores_obstacle(device, dtype):
            return reason
        capability, card = torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)
        if not self.OLDEST <= capability <= (9, 0):
            return f"the kernel is for {self.CARDS}, and this is {card}"
        if stored is torch.float8_e4m3fn and capability < (8, 9):
            return f"fp8 tensor cores came with Ada, and {card} is older"
        try:
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError) as error:
            return f"NVRTC does not load ({error}); pip install cuda-bindings nvidia-cuda-nvrtc"
        return None

    def linear(
        self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int, extras: Extras = PLAIN
    ) -> torch.Tensor:
        scales, dtype, activation, residual, tiling = extras
        return _sparse_gemm()(tiling or self.name, x, packed, bias, n, scales, dtype, activation, residual)


class Sm90(Sm80):
    """The same for few rows of x, and this project's wgmma.sp kernel for many."""

    name = "sm90"
    CARDS, OLDEST = "Hopper", (9, 0)


class CuSparseLt(Reference):
    """NVIDIA's library, through torch. Its layout is private; the bytes are kept as [padded rows, rest]."""

    name = "cusparselt"
    EDGE = 64  # weights are padded to this, at which the library adds no padding of its own
    ROWS = 8  # and inputs to this many rows

    def obstacle(
        self, device: torch.device, dtype: torch.dtype, stored: torch.dtype | None = None
    ) -> str | None:
        if reason := _sparse_cores_obstacle(device, dtype):
            return reason
        if stored is not None:
            return "it has no 8-bit products here"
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

    def _product(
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


class Dense(Reference):
    """For a layer that cannot gain: the matrix as it is, with its zeros, and torch's own product."""

    name = "dense"

    def obstacle(
        self, device: torch.device, dtype: torch.dtype, stored: torch.dtype | None = None
    ) -> str | None:
        return None if stored is None else "it has no 8-bit products"

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.clone(memory_format=torch.contiguous_format)

    def unpack(self, packed: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
        return packed[:n].clone()

    def holds(self, packed: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> bool:
        return False  # its products are torch's, and never reach this project's ops

    def narrow(self, packed: torch.Tensor, start: int, stop: int) -> tuple[torch.Tensor, int]:
        return packed[start:stop], 0


BACKENDS = {
    backend.name: backend for backend in (Sm90(), Sm80(), CuSparseLt(), Reference(), Dense())
}  # best first


@functools.cache
def best_backend(device: torch.device, dtype: torch.dtype, stored: torch.dtype | None = None) -> str:
    return next(name for name, backend in BACKENDS.items() if backend.obstacle(device, dtype, stored) is None)


def runs_kernels(device: torch.device) -> bool:
    """Whether the kernels that prune and round can run there."""
    return BACKENDS[best_backend(device, torch.float16)].has_kernels


def cannot_gain(n: int, k: int, dtype: torch.dtype) -> bool:
    """Whether padding to whole blocks takes back all that the zeros save, in bytes and in products."""
    return math.prod(blocks.packed_shape(n, k, dtype)) >= n * k * dtype.itemsize


def backend_for(n: int, k: int, device: torch.device, dtype: torch.dtype, stored: torch.dtype | None) -> str:
    """The back end of a weight for which none was asked."""
    best = best_backend(device, dtype, stored)
    return "dense" if best != "reference" and stored is None and cannot_gain(n, k, dtype) else best
