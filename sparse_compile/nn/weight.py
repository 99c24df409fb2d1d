"""The packed weight. What torch's ops do with it is in `products`, `views` and `copies`.

It is a tensor subclass rather than a layer because some parents never call their linears:
`nn.MultiheadAttention` multiplies by the weights itself, and `nn.TransformerEncoderLayer` hands them to one
fused dense op unless one of them overrides `__torch_function__`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import return_and_correct_aliasing

from sparse_compile.nn import shortcut
from sparse_compile.nn.stored import FORMAT, Stored, check_format
from sparse_compile.ops import direct, pattern
from sparse_compile.ops.backends import BACKENDS, backend_for
from sparse_compile.ops.linear import check_input, fused24, linear24, unpack24
from sparse_compile.ops.quantize import SCHEMES, quantize_input, quantize_rows

Handler = TypeVar("Handler", bound=Callable[..., Any])

_HANDLERS: dict[Any, Callable[..., Any]] = {}


def handles(*ops: Any) -> Callable[[Handler], Handler]:
    """Registers what these aten ops do when they meet a packed weight."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


class View(NamedTuple):
    """How a tensor reads the packed bytes: some rows of them, maybe transposed, maybe repeated in a batch."""

    backend: str
    dtype: torch.dtype
    rows: int
    columns: int
    first_row: int = 0
    partial: bool = False  # the bytes hold other rows too
    transposed: bool = False
    quantized: torch.dtype | None = None  # the type of the bytes, if it is not `dtype`


class Sparse24Weight(torch.Tensor):
    """A frozen, packed 2:4 matrix. Products with its transpose run sparse."""

    packed: torch.Tensor
    scale: torch.Tensor | None  # of an 8-bit weight: one for each packed row, up to the last that is read
    reads: View

    @staticmethod
    def __new__(
        cls, packed: torch.Tensor, reads: View, batch: Sequence[int] = (), scale: torch.Tensor | None = None
    ) -> Sparse24Weight:
        step = -1 if reads.transposed else 1
        return torch.Tensor._make_wrapper_subclass(
            cls,
            (*batch, *(reads.rows, reads.columns)[::step]),
            strides=(*(0 for _ in batch), *(reads.columns, 1)[::step]),
            dtype=reads.dtype,
            device=packed.device,
        )

    def __init__(
        self, packed: torch.Tensor, reads: View, batch: Sequence[int] = (), scale: torch.Tensor | None = None
    ) -> None:
        self.packed, self.reads, self.scale = packed, reads, scale

    @classmethod
    def from_dense(
        cls, weight: torch.Tensor, backend: str | None = None, quantize: str | None = None
    ) -> Sparse24Weight:
        """Packs a matrix that is 2:4 already, for the best back end of its device unless one is named.

        With `quantize`, "int8" or "fp8", each row is rounded to 8 bits with a scale of its own.
        """
        weight = weight.detach()
        if where := pattern.violation(weight):
            raise ValueError(f"weight is not 2:4 ({where})")
        if quantize is None:
            return cls.from_entries(weight, None, weight.dtype, backend)
        if quantize not in SCHEMES:
            raise ValueError(f"quantize must be one of {', '.join(map(repr, SCHEMES))}, not {quantize!r}")
        entries, scale = quantize_rows(weight, SCHEMES[quantize])
        return cls.from_entries(entries, scale.flatten(), weight.dtype, backend)

    @classmethod
    def from_entries(
        cls, entries: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype, backend: str | None = None
    ) -> Sparse24Weight:
        """The inverse of `entries`. It does not check the pattern."""
        (rows, columns), quantized = entries.shape, None if scale is None else entries.dtype
        backend = backend or backend_for(rows, columns, entries.device, dtype, quantized)
        if backend not in BACKENDS:
            raise ValueError(f"there is no back end {backend!r}; choose from {', '.join(BACKENDS)}")
        if obstacle := BACKENDS[backend].obstacle(entries.device, dtype, quantized):
            raise ValueError(f"the {backend} back end cannot run here: {obstacle}")
        packed = BACKENDS[backend].pack(entries.to(quantized or dtype))
        return cls(packed, View(backend, dtype, rows, columns, quantized=quantized), scale=scale)

    @property
    def backend(self) -> str:
        """One of sm90, sm80, cusparselt, dense and reference, which is not accelerated."""
        return self.reads.backend

    @property
    def quantize(self) -> str | None:
        """ "int8", "fp8" or None."""
        return next((name for name, dtype in SCHEMES.items() if dtype is self.reads.quantized), None)

    def entries(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The rows as they are stored, with their zeros, and if they are 8-bit their scales."""
        view = self.reads
        if view.backend == "dense":
            return self.packed.clone(), None
        stored, last_row = view.quantized or view.dtype, view.first_row + view.rows
        rows = unpack24(self.packed, last_row, view.columns, stored, view.backend)[view.first_row :]
        return rows, None if self.scale is None else self.scale[view.first_row :].clone()

    def to_dense(self) -> torch.Tensor:  # type: ignore[override]
        dense, scale = self.entries()
        if scale is not None:
            dense = (dense.float() * scale[:, None]).to(self.dtype)
        return (dense.t() if self.reads.transposed else dense).expand(self.shape)

    def to_stored(self) -> Stored:
        return Stored.of(*whole(self, "saving").entries())

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """x times the transpose of the rows, plus bias. With 8-bit rows, it gives no gradient."""
        view = self.reads
        check_input(x, view.dtype, view.rows, view.columns)
        if view.backend == "dense":
            return F.linear(x, self.packed, bias)
        if view.quantized is None:
            return self._product(x, None, bias)
        return self._product(*quantize_input(x, view.quantized, BACKENDS[view.backend].has_kernels), bias)

    def scaled_linear(
        self, q: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The product alone, for an input that is 8-bit already, with one fp32 scale for each of its rows."""
        view = whole(self, "scaled_linear").reads
        if view.quantized is None:
            raise ValueError("scaled_linear needs a weight that was packed with quantize=")
        check_input(q, view.quantized, view.rows, view.columns)
        return self._product(q, scale, bias)

    def _product(
        self, x: torch.Tensor, x_scale: torch.Tensor | None, bias: torch.Tensor | None
    ) -> torch.Tensor:
        view = self.reads
        operands = x, self.packed, None if view.first_row else bias, view.first_row + view.rows, view.backend
        if self.scale is None:
            y = linear24(*operands)
        else:
            y = fused24(*operands, x_scale, self.scale, view.dtype, "none", None, "")
        if not view.first_row:
            return y
        return y[..., view.first_row :].contiguous() if bias is None else y[..., view.first_row :] + bias

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise refusal("assigning to .data")  # torch would accept it, and leave the packed bytes in use

    def share_memory_(self) -> Sparse24Weight:
        for name in self.__tensor_flatten__()[0]:  # this tensor's own storage has no data
            getattr(self, name).share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.packed.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        backend = "reference (not accelerated)" if self.backend == "reference" else self.backend
        dtype = f"{self.dtype} as {self.quantize}" if self.quantize else self.dtype
        return f"Sparse24Weight({tuple(self.shape)}, {dtype}, device={self.device}, backend={backend})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # torch 2.11 keys its compile cache on a fake tensor's pickle, which must therefore name the layout.
        if is_fake(self.packed):
            return Sparse24Weight, (self.packed, self.reads, tuple(self.shape[:-2]), self.scale)
        values, positions, columns, scale = self.to_stored()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return load_weight, (FORMAT, values, positions, columns, is_parameter, scale, self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], View]:
        return ["packed"] if self.scale is None else ["packed", "scale"], self.reads

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], reads: View, size: Sequence[int], stride: Sequence[int]
    ) -> Sparse24Weight:
        return Sparse24Weight(inner["packed"], reads, size[:-2], inner.get("scale"))

    def _stable_hash_for_caching(self) -> str:
        """What later releases key their compile cache on."""
        return repr((self.reads, self.shape, self.packed.shape, self.device))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = func is F.linear and not kwargs and type(args[1]) is cls
        if is_linear and not torch.compiler.is_compiling() and (y := shortcut.linear(*args)) is not None:
            return y
        with torch._C.DisableTorchFunctionSubclass():
            # The dispatcher would reach the same op, but add the bias apart where x is not contiguous.
            if is_linear and _is_plain_linear(*args):
                return args[1].linear(args[0], *args[2:])
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if handler := _HANDLERS.get(func):
            result = handler(*args, **kwargs)
            return return_and_correct_aliasing(func, args, kwargs, result) if func.is_view else result
        # Under inference_mode, ops such as linear and matmul arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        raise refusal(str(func))


def _is_plain_linear(x: torch.Tensor, weight: Sparse24Weight, bias: torch.Tensor | None = None) -> bool:
    return (
        not weight.reads.transposed
        and not weight.requires_grad  # the op would silently give it no gradient
        and (bias is None or bias.shape == (weight.reads.rows,))
        and (weight.scale is None or not direct.needs_gradient(x, bias))
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._are_functorch_transforms_active()  # they refuse a custom op's gradient
        and not torch.compiler.is_exporting()  # an exported graph names no back end, so it runs on any device
    )


def load_weight(
    stored_format: int,
    values: torch.Tensor,
    positions: torch.Tensor,
    columns: int,
    is_parameter: bool,
    scale: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Rebuilds a pickled weight. Checkpoints name this function, so it must keep its name and module."""
    check_format(stored_format)
    entries = Stored(values, positions, columns, scale).entries()
    weight = Sparse24Weight.from_entries(entries, scale, dtype or values.dtype)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([load_weight])


def refusal(operation: str) -> NotImplementedError:
    return NotImplementedError(
        f"a packed 2:4 weight does not support {operation}; leave its layer out with sparsify_'s filter, "
        "or call sparse_compile.densify_(model) first"
    )


def whole(weight: Sparse24Weight, operation: str) -> Sparse24Weight:
    if weight.reads.transposed or weight.ndim != 2:
        raise refusal(f"{operation} once it is transposed or expanded")
    return weight
