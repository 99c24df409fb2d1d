"""The host side of sm80_sparse_gemm.cu: the shape of a tile, and what follows from it."""

from dataclasses import dataclass
from typing import ClassVar

from sparse_compile.kernels.launch import Gpu, Kernel, Launch
from sparse_compile.kernels.product import STEP_BYTES, Form, Product, ceil_div


@dataclass(frozen=True)
class Sm80Tiling:
    """The kernel's compile-time parameters, which the top of the .cu file explains."""

    SOURCE: ClassVar = "sm80_sparse_gemm"

    tile_m: int
    bands: int
    teams: int
    stages: int
    warps_n: int = 1
    warps_m: int = 1
    splits: int = 1

    @property
    def tile_n(self) -> int:
        return 16 * self.bands * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n * self.teams

    def stage_bytes(self, form: Form) -> int:
        return STEP_BYTES * self.tile_m + form.block_bytes * self.tile_n // 64

    def shared_bytes(self, form: Form) -> int:
        parts = self.teams * self.splits
        inbox = ceil_div(self.tile_m * self.tile_n // 128, self.splits) * parts * 512 if parts > 1 else 0
        return max(self.teams * self.stages * self.stage_bytes(form), inbox)

    def fits(self, form: Form, k_bytes: int, gpu: Gpu) -> bool:
        has_room = self.shared_bytes(form) <= gpu.shared_bytes
        return has_room and not form.needs_hopper and (self.splits == 1 or gpu.is_hopper)

    def grid(self, m: int, n: int) -> int:
        return ceil_div(m, self.tile_m) * ceil_div(n, self.tile_n) * self.splits

    def defines(self, form: Form) -> dict[str, object]:
        fields = {name.upper(): value for name, value in vars(self).items()}
        return {**fields, **form.defines(self.SOURCE), "SHARED_BYTES": self.shared_bytes(form)}

    def bind(self, kernel: Kernel, form: Form, product: Product, stream: int) -> Launch:
        return Launch(kernel, self.grid(product.m, product.n), stream, product)
