"""A linear layer's launches for one shape of input, with everything but the addresses worked out ahead."""

import torch

from sparse_compile.kernels import quantize_rows, sparse_gemm
from sparse_compile.kernels.product import Form

# What Inductor's code allocates with, in a third of torch.empty's time.
_empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class PreparedLinear:
    """For a contiguous x whose rows, and the result's, are multiples of 16 bytes."""

    def __init__(
        self,
        backend: str,
        shape: torch.Size,
        n: int,
        dtype: torch.dtype,
        quantized: torch.dtype | None,
        device: int,
    ) -> None:
        m, k, form = shape[:-1].numel(), shape[-1], Form(quantized or dtype, dtype)
        k_bytes, result = k * form.operand.itemsize, torch.empty((*shape[:-1], n), device="meta")
        self._device, self._result = device, (tuple(result.shape), result.stride(), dtype)
        self._plan = sparse_gemm.plan_for(backend, form, device, k_bytes, 0, 2 * n, m, n, k_bytes)
        self._quantizer = quantized and quantize_rows.plan_for(dtype, quantized, device, 2 * k, k, m, k)
        self._q_bytes, self._scratch = m * k, ((m * (k + 4),), (1,), torch.uint8)  # q, then its scales

    def __call__(
        self, x: torch.Tensor, packed: torch.Tensor, w_scale: torch.Tensor | None, bias: torch.Tensor | None
    ) -> torch.Tensor | None:
        """None if x is not aligned, or not on the current device."""
        x_at, x_scale_at, w_scale_at = x.data_ptr(), 0, 0
        if x_at % 16 or torch._C._cuda_getDevice() != self._device:
            return None
        stream, y = torch._C._cuda_getCurrentRawStream(self._device), _empty_strided_cuda(*self._result)
        if w_scale is not None:
            scratch = _empty_strided_cuda(*self._scratch)
            q_at = scratch.data_ptr()
            quantize_rows.launch_at(self._quantizer, stream, x_at, q_at, q_at + self._q_bytes)()
            x_at, x_scale_at, w_scale_at = q_at, q_at + self._q_bytes, w_scale.data_ptr()
        bias_at = 0 if bias is None else bias.data_ptr()
        sparse_gemm.launch_at(
            self._plan, stream, x_at, packed.data_ptr(), bias_at, 0, x_scale_at, w_scale_at, y.data_ptr()
        )()
        return y
