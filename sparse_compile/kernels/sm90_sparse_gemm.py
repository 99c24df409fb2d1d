"""The host side of sm90_sparse_gemm.cu: its tilings, the choice among them, and the launch."""

import functools
from dataclasses import dataclass

import torch

from sparse_compile.kernels import jit
from sparse_compile.kernels.launch import INT, POINTER, Kernel, tensor_map

NAME = "sm90_sparse_gemm"
ARCH = "sm_90a"
ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}
ROW_ALIGNMENT = 8  # elements: the copy engine wants rows to start on 16 bytes


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Tiling:
    """The kernel's compile-time parameters, which the top of the .cu file explains."""

    tile_m: int
    consumers: int
    blocks: int
    stages: int
    cluster_m: int = 1
    cluster_n: int = 1
    store_rows: int = 64

    @property
    def tile_n(self) -> int:
        return 64 * self.consumers * self.blocks

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def load_bytes(self) -> int:
        """What a tile takes in for each 64 columns."""
        return 128 * self.tile_m + 72 * self.tile_n

    @property
    def shared_bytes(self) -> int:
        stage = _ceil_div(self.load_bytes, 1024) * 1024
        return self.stages * (stage + 16) + self.consumers * 2 * self.store_rows * 128

    def tiles(self, m: int, n: int) -> int:
        """Tiles of an m x n output, counting those that only complete a cluster."""
        down = _ceil_div(m, self.tile_m * self.cluster_m)
        return down * _ceil_div(n, self.tile_n * self.cluster_n) * self.cluster

    def cycles(self) -> float:
        """Roughly what 64 columns of a tile take: the tensor cores' time or L2's, as fitted on an H100."""
        from_l2 = 128 * self.tile_m / self.cluster_n + 72 * self.tile_n / self.cluster_m
        return max(self.tile_m * self.tile_n / 64 + self.load_bytes / 350, from_l2 / 42)

    def defines(self, dtype: torch.dtype) -> dict[str, object]:
        fields = {name.upper(): value for name, value in vars(self).items()}
        return {**fields, "ELEMENT": ELEMENTS[dtype], "SHARED_BYTES": self.shared_bytes}


TILINGS = (
    Tiling(tile_m=192, consumers=2, blocks=2, stages=5, cluster_m=2, store_rows=32),
    Tiling(tile_m=192, consumers=2, blocks=2, stages=4, cluster_n=2),
    Tiling(tile_m=256, consumers=2, blocks=1, stages=5, cluster_n=2, store_rows=32),
    Tiling(tile_m=128, consumers=2, blocks=1, stages=7),
    Tiling(tile_m=64, consumers=1, blocks=1, stages=16),
    Tiling(tile_m=16, consumers=1, blocks=1, stages=24, store_rows=16),
)


@functools.lru_cache(maxsize=4096)
def choose_tiling(m: int, n: int, multiprocessors: int) -> Tiling:
    """The tiling whose last wave of tiles should end first."""
    return min(TILINGS, key=lambda tiling: _ceil_div(tiling.tiles(m, n), multiprocessors) * tiling.cycles())


@functools.cache
def _multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def _load(tiling: Tiling, dtype: torch.dtype, device: int) -> Kernel:
    cubin = jit.cached_cubin(NAME, ARCH, tiling.defines(dtype))
    return Kernel(cubin, NAME, (None, None, POINTER, POINTER, INT, INT, INT), device, tiling.shared_bytes)


def _is_aligned(matrix: torch.Tensor) -> bool:
    row_stride, column_stride = matrix.stride()
    rows_apart = row_stride >= matrix.shape[1] and row_stride % ROW_ALIGNMENT == 0
    return column_stride == 1 and rows_apart and matrix.data_ptr() % 16 == 0


def _aligned_empty(like: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    padding = -columns % ROW_ALIGNMENT
    matrix = like.new_empty((rows, columns + padding))
    return matrix[:, :columns] if padding else matrix


def sparse_gemm(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int, tiling: Tiling | None = None
) -> torch.Tensor:
    """x[m, k] times the first n rows of the packed weight, transposed, plus bias. No size may be 0."""
    m, k = x.shape
    device = x.get_device()
    multiprocessors = _multiprocessors(device)
    tiling = tiling or choose_tiling(m, n, multiprocessors)
    if not _is_aligned(x):
        x = _aligned_empty(x, m, k).copy_(x)
    if bias is not None:
        bias = bias.contiguous()
    y = _aligned_empty(x, m, n)

    _load(tiling, x.dtype, device)(
        min(tiling.tiles(m, n), multiprocessors // tiling.cluster * tiling.cluster),
        128 * (tiling.consumers + 1),
        tensor_map(x, tiling.tile_m // tiling.cluster_n),
        tensor_map(y, tiling.store_rows),
        packed.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        m,
        n,
        k,
    )
    return y.clone(memory_format=torch.contiguous_format) if n % ROW_ALIGNMENT else y
