"""Says when a call may go straight to a kernel. A Python op takes the host longer than the launch itself."""

import torch
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad


def is_unobserved(x: torch.Tensor) -> bool:
    """Whether x is an ordinary tensor, and no tracer, transform or dispatch mode is at work."""
    return type(x) is torch.Tensor and not (
        x.is_nested
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
        or forward_ad._current_level >= 0
    )


def needs_gradient(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
