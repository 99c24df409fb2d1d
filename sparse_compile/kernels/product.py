"""The host's view of product.cuh: what is fixed when a kernel is built, and what a launch is given."""

import ctypes
from typing import NamedTuple

import torch

TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.int8: "s8", torch.float8_e4m3fn: "e4m3"}
STEP_BYTES = 128  # of K
LARGEST = 2**30  # the kernels count rows and columns in 32 bits, and tiles reach past the end


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Form(NamedTuple):
    operand: torch.dtype  # of x and the weight
    element: torch.dtype  # of the result
    activation: str = "none"
    residual: bool = False
    dense: bool = False  # the weight is plain int8 rows, with the stride of x
    turned: str = "none"  # or the one of "x" and "y" that is stored transposed

    @property
    def needs_hopper(self) -> bool:
        return self.dense or self.turned != "none"

    @property
    def scaled(self) -> bool:
        return self.operand.itemsize == 1

    @property
    def block_bytes(self) -> int:
        return 64 * STEP_BYTES if self.dense else 5120 if self.scaled else 4608

    def kernel_name(self, source: str) -> str:
        """What a profile shows."""
        fused = [self.activation] * (self.activation != "none") + ["residual"] * self.residual
        kernel = source.replace("sparse", "dense") if self.dense else source
        return "_".join([kernel, TYPES[self.operand], *fused])

    def defines(self, source: str) -> dict[str, object]:
        return {
            "NAME": self.kernel_name(source),
            "OPERAND": TYPES[self.operand],
            "SUM": "s32" if self.operand is torch.int8 else "f32",
            "ELEMENT": TYPES[self.element],
            "ACTIVATION": self.activation,
            "RESIDUAL": int(self.residual),
            "DENSE": int(self.dense),
            "TURNED": self.turned,
        }


class Product(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("x", "w", "bias", "residual", "x_scale", "w_scale", "y")),
        *((name, ctypes.c_uint64) for name in ("x_stride", "residual_stride", "y_stride")),
        *((name, ctypes.c_int) for name in ("m", "n", "k_bytes")),
    )
