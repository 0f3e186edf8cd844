"""Stepping an optimizer of which nothing is known.

It may look across tensors or hold references of its own, so half-precision weights themselves widen for it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.optim.modes import Modes, has_modes
from prectrain.optim.undo import Snapshot, masked_optimizer
from prectrain.optim.update import Closure, Step, Update, multiply_plain
from prectrain.precision.policy import HALF

# Parameters. A masked step copies weights and state, which for more costs more than waiting for the device.
_MOST_COPIED = 2**26


class WholeUpdate(Update):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        self.takes_closure = closure is not None
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.evaluates_again = True if self.needs_closure else None if self.takes_closure else False
        self.modes = Modes(self.optimizer, self.weights, self._widened) if has_modes(self.optimizer) else None
        self._narrow: dict[Tensor, Tensor] = {}  # by weight, its own memory while it is widened

    def _path(self) -> str:
        return "on whole fp32 copies of all weights, with fp32 state, as it is not known to be safe in chunks"

    def why_wait(self) -> str | None:
        if self.evaluates_again:
            return "it evaluates the loss again"
        if self.plan.loss_scaling:
            return "only Adam, AdamW and SGD can skip a step on the device"
        if not self._is_small():
            return "undoing a non-finite step on the device would take a copy of its state"
        return None

    def waits(self, grads: Mapping[Tensor, Tensor]) -> bool:
        return self.evaluates_again is None or super().waits(grads)

    def _is_small(self) -> bool:
        return sum(param.numel() for param in self._trained()) <= _MOST_COPIED

    def _trained(self) -> list[Tensor]:
        return [p for p in self.params if p.requires_grad and not torch.nn.parameter.is_lazy(p)]

    def _steps_by_itself(self, grads: Mapping[Tensor, Tensor]) -> bool:
        return False

    def _step(self, step: Step) -> None:
        if self.modes:
            self.modes.train()
        with ExitStack() as stack:
            if step.finite is not None:
                self._snapshot = Snapshot([self.optimizer], Optimizer)
                stack.enter_context(masked_optimizer(step.finite, self.optimizer, self._stored()))
            elif step.closure and (self.evaluates_again or self._is_small()):
                stack.enter_context(self._undone_on_failure(self._stored()))
            stack.enter_context(self._widened(step.noise))
            self._hand_over(step.grads, step.factor, step.finite)
            if not step.closure:
                self.optimizer.step()
            elif self.evaluates_again or not self._steps_without_closure():
                self.optimizer.step(closure=self._closure(step.closure))
                self.evaluates_again = True
        self.evaluates_again = bool(self.evaluates_again)

    def _steps_without_closure(self) -> bool:
        """Try. Nearly every `step` takes a closure, and one that does not need it may compute otherwise with it."""
        small = self._is_small()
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

    def _stored(self) -> list[Tensor]:
        extras = (self.weights.extra_of(param) for param in self._trained() if param.dtype in HALF)
        return [*self._trained(), *(extra for extra in extras if extra is not None)]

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
    def _widened(self, noise: Callable[[], int | Tensor] | None = None) -> Iterator[None]:
        """Have every trained weight be fp32 for the block."""
        if self._narrow:  # the optimizer calls its own `train`
            yield
            return
        narrow = self._narrow = {param: param.data for param in self._trained() if param.dtype in HALF}
        extras = {param: self.weights.extra_of(param) for param in narrow}
        grads = {param: param.grad for param in narrow}
        try:
            for param, data in narrow.items():
                _point(param, self.weights.widen(data, extras[param]))
                self._widen_state(param)
            yield
        finally:
            self._narrow = {}
            for param, data in narrow.items():
                if param.dtype not in HALF:
                    self.weights.round(param.data, data, extras[param], noise)
                _point(param, data)
                param.grad = grads[param]
            self._note_half_keys()

    def _hand_over(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float, finite: Tensor | None) -> None:
        for param, grad in grads.items():
            if param in self._narrow:
                param.grad = grad.float() * factor
            if finite is not None and param.grad is not None:  # for whatever the mask cannot reach
                param.grad = param.grad.where(finite, 0)

    def _closure(self, closure: Closure) -> Callable[[], Any]:
        """LBFGS first asks for the gradient that it has been given. SAM first moves the weights."""

        def versions() -> list[Any]:
            return [(p._version, p.data_ptr(), id(p.grad), p.grad is not None and p.grad._version) for p in self.params]

        given: list[Any] | None = versions()

        def call() -> Any:
            nonlocal given
            fresh, given = given == versions(), None
            if fresh:
                return closure.loss
            wide = {param: param.data for param in self._narrow}
            try:
                for param, data in self._narrow.items():
                    _point(param, data.copy_(wide[param]))
                loss, grads, factor = closure.evaluate()
                multiply_plain(grads, factor)
            finally:
                for param, data in wide.items():
                    _point(param, data)
            self._hand_over(grads, factor, None)
            return loss

        return call

    # The optimizer sees only fp32 weights here, so half-precision state that it makes is its own choice. Other
    # such state took its dtype from the weights, in the constructor or in the user's hands.

    def _note_half_keys(self) -> None:
        states = (each for each in self.optimizer.state.values() if isinstance(each, dict))
        self._half_keys.update(key for each in states for key, value in each.items() if _is_half(value))

    def _widen_state(self, param: Tensor) -> None:
        state = self.optimizer.state.get(param, {})
        state.update({key: v.float() for key, v in state.items() if _is_half(v) and key not in self._half_keys})

    def rebind(self, new: Mapping[Tensor, Tensor]) -> None:
        for state in (each for each in self.optimizer.state.values() if isinstance(each, dict)):
            if any(isinstance(v, Tensor) and v.dim() and v.dtype == torch.float32 for v in state.values()):
                self._half_keys.update(key for key, value in state.items() if _is_half(value))
        super().rebind(new)
        for param in self.params:
            self._widen_state(param)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | (self.modes.state_dict() if self.modes else {})

    def _load(self, saved: Mapping[str, Any]) -> None:
        for state in saved["state_dict"].get("state", {}).values():
            if isinstance(state, dict):
                self._half_keys.update(key for key, value in state.items() if _is_half(value))
        with self._widened():  # or an optimizer inside this one would round its state to the weights' dtype
            super()._load(saved)
        if self.modes:
            self.modes.load_state_dict(saved)


def _point(param: Any, data: Tensor) -> None:
    """Have `param` be `data`, with no gradient. Assigning `.data` alone leaves the tensors inside a subclass."""
    param.grad = None
    param.data = data
    for name in param.__tensor_flatten__()[0] if hasattr(param, "__tensor_flatten__") else ():
        setattr(param, name, getattr(data, name))


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF
