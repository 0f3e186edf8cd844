"""Changing the gradients that parameters hold."""

from collections.abc import Iterable

import torch
from torch import Tensor

from prectrain.precision.policy import HALF


def upcast_grads(params: Iterable[Tensor]) -> None:
    """Hold half-precision gradients in fp32. Autograd then adds to them in place, and loses no small term."""
    for param in params:
        if (grad := param.grad) is not None and grad.dtype in HALF:
            param.grad_dtype = None  # type: ignore[attr-defined]
            param.grad = grad.float()


def multiply_grads(params: Iterable[Tensor], factor: float) -> None:
    """Multiply in fp32 at least, since a gradient without its loss scale may be too small for fp16."""
    if factor != 1 and (holders := [param for param in dict.fromkeys(params) if param.grad is not None]):
        upcast_grads(holders)
        torch._foreach_mul_([param.grad for param in holders], factor)  # type: ignore[misc]
