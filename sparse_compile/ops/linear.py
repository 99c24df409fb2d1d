"""`torch.ops.sparse_compile.linear24`, `fused24` and `unpack24`: schemas, checks, fakes and gradients."""

from typing import Any

import torch

from sparse_compile.ops.backends import ACTIVATIONS, BACKENDS, Extras, finish

_library = torch.library.Library("sparse_compile", "FRAGMENT")
_PRODUCT = "Tensor x, Tensor packed, Tensor? bias, int out_features, str backend"
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides
_library.define(f"linear24({_PRODUCT}) -> Tensor", tags=_TAGS)
_library.define(
    f"fused24({_PRODUCT}, Tensor? x_scale, Tensor? w_scale, ScalarType dtype, str activation, "
    "Tensor? residual, str tiling) -> Tensor",
    tags=_TAGS,
)
_library.define(
    "unpack24(Tensor packed, int out_features, int in_features, ScalarType dtype, str backend) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)

# x[..., k] times the first `out_features` rows of the packed weight, transposed, plus bias; contiguous.
linear24 = torch.ops.sparse_compile.linear24.default
# The same with what `Extras` describes, and no gradient. The residual may be any reshaping of the result.
fused24 = torch.ops.sparse_compile.fused24.default
# Those rows, dense.
unpack24 = torch.ops.sparse_compile.unpack24.default


def _different_devices(*tensors: torch.Tensor | None) -> RuntimeError:
    devices = ", ".join(str(tensor.device) for tensor in tensors if tensor is not None)
    return RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")


def check_operand(
    name: str, tensor: torch.Tensor | None, x: torch.Tensor, count: int, dtype: torch.dtype
) -> None:
    if tensor is None or tensor.numel() != count or tensor.dtype != dtype:
        found = None if tensor is None else f"{tuple(tensor.shape)} of {tensor.dtype}"
        raise RuntimeError(f"{name} must be {count} values of {dtype}, not {found}")
    if tensor.device != x.device:
        raise _different_devices(x, tensor)


def check_input(x: torch.Tensor, dtype: torch.dtype, n: int, k: int) -> None:
    """Raises as `nn.Linear` would."""
    if x.dtype != dtype:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {x.dtype} and {dtype}")
    if x.ndim == 0 or x.shape[-1] != k:
        raise RuntimeError(
            f"mat1 and mat2 shapes cannot be multiplied ({'x'.join(map(str, x.shape))} and {k}x{n})"
        )


def check_packed(x: torch.Tensor, packed: torch.Tensor, n: int, backend: str) -> None:
    if packed.device != x.device:
        raise _different_devices(x, packed)
    is_bytes = packed.dtype == torch.uint8 and packed.is_contiguous()
    if not (is_bytes and BACKENDS[backend].holds(packed, n, x.shape[-1], x.dtype)):
        raise RuntimeError(f"packed is not a {n}x{x.shape[-1]} {x.dtype} weight of the {backend} back end")


def _linear24(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, n: int, backend: str
) -> torch.Tensor:
    return _fused24(x, packed, bias, n, backend, None, None, x.dtype, "none", None, "")


def _fused24(
    x: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    n: int,
    backend: str,
    x_scale: Any,
    w_scale: Any,
    dtype: torch.dtype,
    activation: str,
    residual: torch.Tensor | None,
    tiling: str,
) -> torch.Tensor:
    # Kernels get bare addresses, so whatever would take them out of bounds stops here.
    check_packed(x, packed, n, backend)
    scales, rows = None, x.shape[:-1].numel()
    if x.itemsize == 1:
        check_operand("x_scale", x_scale, x, rows, torch.float32)
        check_operand("w_scale", w_scale, x, n, torch.float32)
        scales = x_scale, w_scale
    elif x_scale is not None or w_scale is not None or dtype != x.dtype:
        raise RuntimeError(f"scales and another dtype go with an 8-bit x, and this is {x.dtype}")
    if residual is not None:
        check_operand("residual", residual, x, rows * n, dtype)
    if activation not in ACTIVATIONS:
        raise RuntimeError(f"there is no activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
    if bias is not None:
        check_operand("bias", bias, x, n, dtype)

    extras = Extras(scales, dtype, activation, residual, tiling)
    if x.numel() and n:
        return BACKENDS[backend].linear(x, packed, bias, n, extras)
    y = x.new_zeros((*x.shape[:-1], n), dtype=dtype)
    return finish(y if bias is None else y.add_(bias), extras)


def _unpack24(
    packed: torch.Tensor, out_features: int, in_features: int, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    return BACKENDS[backend].unpack(packed, out_features, in_features, dtype)


_library.impl("linear24", _linear24, "CompositeExplicitAutograd")
_library.impl("fused24", _fused24, "CompositeExplicitAutograd")
_library.impl("unpack24", _unpack24, "CompositeExplicitAutograd")


@torch.library.register_fake(linear24, lib=_library)
@torch.library.register_fake(fused24, lib=_library)
def _fake_product(
    x: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    out_features: int,
    backend: str,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    *_: object,
) -> torch.Tensor:
    if packed.device != x.device:
        raise _different_devices(x, packed)
    return x.new_empty((*x.shape[:-1], out_features), dtype=dtype)


@torch.library.register_fake(unpack24, lib=_library)
def _fake_unpack24(
    packed: torch.Tensor, out_features: int, in_features: int, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    return packed.new_empty((out_features, in_features), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, packed, _, out_features, backend = inputs
    ctx.save_for_backward(packed)
    ctx.weight = (out_features, int(x.shape[-1]), x.dtype, backend)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    # The transposed weight is not 2:4, so the input's gradient is a dense product.
    grad_x = grad @ unpack24(*ctx.saved_tensors, *ctx.weight) if ctx.needs_input_grad[0] else None
    grad_bias = grad.sum_to_size(grad.shape[-1]) if ctx.needs_input_grad[2] else None
    return grad_x, None, grad_bias, None, None


torch.library.register_autograd(linear24, _backward, setup_context=_save, lib=_library)
