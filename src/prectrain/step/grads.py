"""Changing the gradients that parameters hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from prectrain.base.torch_internals import accumulation_hooks, foreach_mul_
from prectrain.precision.policy import HALF

Backward = Callable[[Tensor, Tensor, Sequence[Tensor] | None], None]  # from a loss and its gradient, into inputs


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
        foreach_mul_([param.grad for param in holders], factor)  # type: ignore[misc]


@contextmanager
def fresh_gradients(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Set aside each parameter's gradient, and the hooks that follow its accumulation, which may step or reduce."""
    leaves = [tensor for tensor in dict.fromkeys(tensors) if tensor.is_leaf and not nn.parameter.is_lazy(tensor)]
    saved = [(leaf.grad, leaf.requires_grad, dict(accumulation_hooks(leaf))) for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
            accumulation_hooks(leaf).clear()
        yield
    finally:
        for leaf, (grad, requires_grad, hooks) in zip(leaves, saved, strict=True):
            leaf.requires_grad_(requires_grad).grad = grad
            accumulation_hooks(leaf).clear()
            accumulation_hooks(leaf).update(hooks)
