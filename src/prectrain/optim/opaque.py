"""The general path for an optimizer of which nothing is known, and which may take a closure.

It may look across tensors or hold references of its own, so all its weights are decoded at once, and in place.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.torch_internals import foreach_mul_, version_of
from prectrain.optim.formats import Noise, Storage
from prectrain.optim.general import Step
from prectrain.optim.undo import Snapshot, masked_optimizer
from prectrain.precision.policy import HALF

# Parameters. A masked step copies weights and state, which for more costs more than waiting for the device.
_MOST_COPIED = 2**26


class Closure(NamedTuple):
    """The loss of the gradients in hand, and a function for a new loss, with its gradients and their factor."""

    loss: Tensor | None
    evaluate: Callable[[], tuple[Any, Mapping[Tensor, Tensor], Tensor | float]]


def multiply_plain(grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
    """Leave out the gradients of half-precision weights, which would underflow until they are upcast."""
    if not isinstance(factor, Tensor) and factor == 1:
        return
    if plain := [grad for param, grad in grads.items() if param.dtype not in HALF]:
        foreach_mul_(plain, factor)


class Opaque:
    """Steps any optimizer.

    Attributes:
        half_keys: of the state that the optimizer itself chooses to keep in half precision. It sees only fp32
            weights here, so that is any that it makes in a step. Other such state took its dtype from the weights.
    """

    def __init__(self, optimizer: Optimizer, storage: Storage) -> None:
        self.optimizer, self.storage = optimizer, storage
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.takes_closure = closure is not None
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.half_keys: set[Any] = set()
        self._stored: dict[Tensor, Tensor] = {}  # by weight, its own memory while it is decoded

    def is_small(self) -> bool:
        return sum(param.numel() for param in self._trained()) <= _MOST_COPIED

    def _trained(self) -> list[Tensor]:
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        return [param for param in params if param.requires_grad and not torch.nn.parameter.is_lazy(param)]

    def step(self, step: Step, closure: Closure | None, evaluates_again: bool | None) -> bool:
        """Return whether the optimizer evaluates the loss again, which the first step finds out."""
        extras = (self.storage.extra_of(param) for param in self._trained())
        held = [*self._trained(), *(extra for extra in extras if extra is not None)]
        with ExitStack() as stack:
            if step.finite is not None:
                stack.enter_context(masked_optimizer(step.finite, self.optimizer, held))
            elif closure and (evaluates_again or self.is_small()):
                stack.enter_context(self._undone_on_failure(held))
            stack.enter_context(self.decoded(step.noise))
            self._hand_over(step.grads, step.factor, step.finite)
            if not closure:
                self.optimizer.step()
            elif evaluates_again or not self._steps_without_closure():
                self.optimizer.step(closure=self._closure(closure))
                return True
        return bool(evaluates_again)

    def _steps_without_closure(self) -> bool:
        """Try. Nearly every `step` takes a closure, and one that does not need it may compute otherwise with it."""
        small = self.is_small()
        grads = [(p, p.grad.clone()) for p in self._trained() if small and p.grad is not None]
        try:
            with self._undone_on_failure(self._trained() if small else []):
                self.optimizer.step()
        except Exception as error:  # an assertion, an error class of its own, or a call of None
            if not small and "closure" not in repr(error).lower():
                raise
            for param, grad in grads:
                param.grad = grad
            return False
        return True

    @contextmanager
    def _undone_on_failure(self, tensors: list[Tensor]) -> Iterator[None]:
        """By the time that it evaluates the loss again, an optimizer has moved the weights."""
        copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
        snapshot = Snapshot([self.optimizer], Optimizer, with_tensors=True)
        try:
            yield
        except BaseException:
            snapshot.restore()
            for tensor, before in copies:
                tensor.detach().copy_(before)
            raise

    @contextmanager
    def decoded(self, noise: Noise | None = None) -> Iterator[None]:
        """Have every trained weight be fp32 for the block."""
        if self._stored:  # the optimizer calls its own `train`
            yield
            return
        stored = self._stored = {param: param.data for param in self._trained() if param.dtype in HALF}
        extras = {param: self.storage.extra_of(param) for param in stored}
        grads = {param: param.grad for param in stored}
        try:
            for param, data in stored.items():
                _point(param, self.storage.weights(data.dtype).decode(data, extras[param]))
                self.upcast_state(param)
            yield
        finally:
            self._stored = {}
            for param, data in stored.items():
                if param.dtype not in HALF:
                    self.storage.weights(data.dtype).encode(param.data, data, extras[param], noise)
                _point(param, data)
                param.grad = grads[param]
            self.note_half_keys(self.optimizer.state)

    def _hand_over(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float, finite: Tensor | None) -> None:
        for param, grad in grads.items():
            if param in self._stored:
                param.grad = grad.float() * factor
            if finite is not None and param.grad is not None:  # for whatever the mask cannot reach
                param.grad = param.grad.where(finite, 0)

    def _closure(self, closure: Closure) -> Callable[[], Any]:
        """LBFGS first asks for the gradient that it has been given. SAM first moves the weights."""

        def versions() -> list[Any]:
            params = self._trained()
            return [
                (version_of(p), p.data_ptr(), id(p.grad), p.grad is not None and version_of(p.grad)) for p in params
            ]

        given: list[Any] | None = versions()

        def call() -> Any:
            nonlocal given
            fresh, given = given == versions(), None
            if fresh:
                return closure.loss
            values = {param: param.data for param in self._stored}
            try:
                for param, data in self._stored.items():
                    _point(param, data.copy_(values[param]))
                loss, grads, factor = closure.evaluate()
                multiply_plain(grads, factor)
            finally:
                for param, data in values.items():
                    _point(param, data)
            self._hand_over(grads, factor, None)
            return loss

        return call

    def note_half_keys(self, states: Mapping[Any, Any], beside_fp32: bool = False) -> None:
        """With `beside_fp32`, the weights' dtype is not known, and only state that is partly in fp32 counts."""
        for state in (each for each in states.values() if isinstance(each, dict)):
            dtypes = {key: value.dtype for key, value in state.items() if isinstance(value, Tensor)}
            if not beside_fp32 or any(dtype == torch.float32 and state[key].dim() for key, dtype in dtypes.items()):
                self.half_keys.update(key for key, dtype in dtypes.items() if dtype in HALF)

    def upcast_state(self, param: Tensor) -> None:
        state = self.optimizer.state.get(param, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dtype in HALF and key not in self.half_keys:
                state[key] = value.float()


def _point(param: Any, data: Tensor) -> None:
    """Have `param` be `data`, with no gradient. Assigning `.data` alone leaves the tensors inside a subclass."""
    param.grad = None
    param.data = data
    for name in param.__tensor_flatten__()[0] if hasattr(param, "__tensor_flatten__") else ():
        setattr(param, name, getattr(data, name))
