"""The host side of sm90_sparse_gemm.cu: the shape of a tile, and what follows from it."""

import ctypes
from dataclasses import dataclass
from typing import ClassVar

import torch

from sparse_compile.kernels.launch import NO_MAP, Gpu, Kernel, Launch, tensor_map
from sparse_compile.kernels.product import STEP_BYTES, Form, Product, ceil_div

_SHARED_BYTES = 227 * 1024
_SLOT_ROWS = 32


@dataclass(frozen=True)
class Sm90Tiling:
    """The kernel's compile-time parameters, which the top of the .cu file explains."""

    SOURCE: ClassVar = "sm90_sparse_gemm"

    tile_m: int
    consumers: int
    blocks: int
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1
    most_stages: int = 16
    slots: int = 0

    @property
    def tile_n(self) -> int:
        return 64 * self.consumers * self.blocks

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.splits

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def _stage_bytes(self, form: Form) -> int:
        return ceil_div(STEP_BYTES * self.tile_m + form.block_bytes * self.tile_n // 64, 1024) * 1024

    @property
    def _barrier_bytes(self) -> int:
        return 8 * (2 + self.consumers)

    def _row_bytes(self, form: Form) -> int:
        """Of a chunk, with the row's scale."""
        return 2 * self.tile_n + 4 * form.scaled

    def _slots_bytes(self, form: Form) -> int:
        return self.slots * (_SLOT_ROWS * self._row_bytes(form) + self._barrier_bytes)

    def stages(self, form: Form) -> int:
        room = _SHARED_BYTES - self._slots_bytes(form)
        return min(self.most_stages, room // (self._stage_bytes(form) + self._barrier_bytes))

    def shared_bytes(self, form: Form) -> int:
        return self.stages(form) * (self._stage_bytes(form) + self._barrier_bytes) + self._slots_bytes(form)

    def _chunk_rows(self, form: Form) -> int:
        if form.turned == "y":
            return 64
        if self.slots:
            return _SLOT_ROWS
        most = self._stage_bytes(form) // self._row_bytes(form) // 8 * 8
        return ceil_div(self.tile_m, 8 * ceil_div(self.tile_m, most)) * 8

    def fits(self, form: Form, k_bytes: int, gpu: Gpu) -> bool:
        if not gpu.is_hopper or ceil_div(k_bytes, STEP_BYTES) < self.splits:
            return False
        if form.operand is torch.int8 and self.tile_m > 32 and self.tile_m % 16:  # no such instruction
            return False
        if self.slots and (form.needs_hopper or self.splits > 1 or self.tile_m < _SLOT_ROWS):
            return False
        if form.turned == "x" and (self.tile_m % 64 or self.cluster_n > 1):
            return False
        has_chunks = (
            self.splits == 1 and self.tile_m >= 64 and (self.tile_n + 2) * 128 <= self._stage_bytes(form)
        )
        if form.turned == "y" and not has_chunks:
            return False
        return self.splits == 1 or 4 * self.tile_m * self.tile_n <= self.stages(form) * self._stage_bytes(
            form
        )

    def grid(self, m: int, n: int) -> int:
        """Blocks for one tile each, counting those that only complete a cluster."""
        down, across = ceil_div(m, self.tile_m * self.cluster_m), ceil_div(n, self.tile_n * self.cluster_n)
        return down * across * self.cluster

    def defines(self, form: Form) -> dict[str, object]:
        sums = range(self.tile_m // 2)
        return {
            **{name.upper(): value for name, value in vars(self).items() if name != "most_stages"},
            **form.defines(self.SOURCE),
            "STAGES": self.stages(form),
            "CHUNK_ROWS": self._chunk_rows(form),
            "SHARED_BYTES": self.shared_bytes(form),
            "SUM_NAMES": ",".join(f"%{4 + i}" for i in sums),
            "SUM_OPERANDS": ",".join(f"D({i})" for i in sums),
        }

    def bind(self, kernel: Kernel, form: Form, product: Product, stream: int) -> Launch:
        m, n, device, rows = product.m, product.n, kernel.device, self._chunk_rows(form)
        x_box, blocks = (ceil_div(self.tile_m, 8 * self.cluster_n) * 8, STEP_BYTES), self.grid(m, n)
        if form.turned == "x":
            x = tensor_map(device, product.x, 2, (product.k_bytes // 2, m), product.x_stride, (64, 64))
        else:
            x = tensor_map(device, product.x, 1, (m, product.k_bytes), product.x_stride, x_box)
        y = residual = x_scale = NO_MAP
        if self.splits == 1:
            blocks = min(blocks, kernel.capacity(self.cluster))
            y = tensor_map(
                device, product.y, 2, (n, m) if form.turned == "y" else (m, n), product.y_stride, (rows, 64)
            )
            if form.residual:
                residual = tensor_map(
                    device, product.residual, 2, (m, n), product.residual_stride, (rows, 64)
                )
            if form.scaled or form.turned == "y":
                x_scale = tensor_map(device, product.x_scale, 4, (1, m), ceil_div(m, 4) * 16, (1, rows))
        maps = x + y + residual + x_scale
        if form.dense:
            w_box = self.tile_n // self.cluster_m, STEP_BYTES
            maps += tensor_map(device, product.w, 1, (n, product.k_bytes), product.x_stride, w_box)
        return Launch(kernel, blocks, stream, product, ctypes.create_string_buffer(maps))
