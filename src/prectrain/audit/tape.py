"""Making a Step of a loop of the user's own, by recording its calls of modules and of torch."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from prectrain.audit.sites import user_place
from prectrain.base.modules import patched
from prectrain.base.tensors import map_tensors, tensors_in
from prectrain.base.torch_internals import CALL, no_torch_function
from prectrain.passes.outcome import MicroBatch, Step
from prectrain.precision.calls import Args, Function, Kwargs

_MOST_BLOCKS = 8


class _Ref:
    """Stands for a tensor in a recorded call: an input of the tape, or a result of an earlier call."""


class _Call(NamedTuple):
    function: Function
    arguments: tuple[Args, Kwargs]
    results: list[_Ref]
    grad_enabled: bool
    autocast: bool
    place: tuple[str, int]


class Tape(TorchFunctionMode):
    """Records the outermost calls in a step's `autocast` blocks. A module's call is one entry, and runs unwatched."""

    def __init__(self, roots: Mapping[str, nn.Module], device: torch.device, most_backwards: int) -> None:
        super().__init__()
        self._blocks = self._backwards = 0
        self._most_backwards = most_backwards
        self._modules = {module for root in roots.values() for module in root.modules()}
        self._state = {id(each) for root in roots.values() for each in (*root.parameters(), *root.buffers())}
        self._device_type = device.type
        self._calls: list[_Call] = []
        self._refs = WeakIdKeyDictionary()
        self._inputs: dict[_Ref, Tensor] = {}
        self._outputs: list[Tensor] = []  # of the modules in the last block
        self._is_whole = True  # whether the tape holds all that lies between the modules and a loss on it
        self._on, self._is_on = ExitStack(), False

    @property
    def is_full(self) -> bool:
        """A rerun keeps all that it computes, so the further batches of an accumulation step are left out."""
        return self._backwards >= self._most_backwards or self._blocks > _MOST_BLOCKS

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._blocks, self._outputs = self._blocks + 1, []
        if self.is_full:
            yield
            return
        self._start()
        with self._on:
            yield

    def _start(self) -> None:
        self._on.enter_context(patched([(module, CALL, self._recorded_call(module)) for module in self._modules]))
        self._on.enter_context(patched([(self, "_is_on", True)]))
        self._on.enter_context(self)

    def _recorded_call(self, module: nn.Module) -> MethodType:
        """Return a bound method, since a copy that is made of the module inside a block keeps it."""
        reference, unrecorded = weakref.ref(self), getattr(module, CALL).__func__

        def call(module: nn.Module, *args: object, **kwargs: object) -> object:
            tape = None if torch.compiler.is_compiling() else reference()
            if tape is None or not tape._is_on or module not in tape._modules:
                return unrecorded(module, *args, **kwargs)
            with tape.paused():
                result = unrecorded(module, *args, **kwargs)
                tape._record(module, args, kwargs, result)
                tape._outputs += [each for each in tensors_in(result) if each.requires_grad]
            return result

        return MethodType(call, module)

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self._is_on
        self._on.close()
        try:
            yield
        finally:
            if was_on:
                self._start()

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = func(*args, **kwargs or {})
        if not torch.compiler.is_compiling() and (func is Tensor.__setitem__ or tensors_in(result)):
            self._record(func, args, kwargs or {}, result)
        return result

    def _record(self, function: Function, args: Args, kwargs: Kwargs, result: object) -> None:
        arguments, results = map_tensors(self._ref, (args, kwargs)), []
        for tensor in tensors_in(result):
            results.append(_Ref())
            self._refs[tensor] = results[-1], tensor.requires_grad
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(self._device_type)
        self._calls.append(_Call(function, arguments, results, *modes, user_place()))

    def _ref(self, tensor: Tensor) -> _Ref | Tensor:
        if id(tensor) in self._state or isinstance(tensor, nn.Parameter):
            return tensor
        if tensor not in self._refs:
            self._refs[tensor] = _Ref(), False
            self._inputs[self._refs[tensor][0]] = tensor.detach().requires_grad_(tensor.requires_grad)
        ref, had_gradient = self._refs[tensor]
        if tensor.grad_fn and not had_gradient:  # it was made outside the blocks, or by a custom function
            self._is_whole = False
        return ref

    def add_backward(self, loss: Tensor, backward: Callable[[Tensor], None]) -> None:
        """Record a backward pass. Where the loss cannot be rerun, record its gradient at the modules' outputs."""
        if self.is_full:
            return
        with self.paused(), no_torch_function():
            outputs, self._outputs = self._outputs, []
            if loss in self._refs and self._refs[loss][1] and self._is_whole:
                self._record(backward, (loss,), {}, None)
                self._backwards += 1
            elif ends := _nearest(loss, outputs):
                grads = torch.autograd.grad(loss, ends, retain_graph=True)
                self._record(partial(_backward_from, backward), (ends, grads), {}, None)
                self._backwards += 1

    def step(self) -> Step:
        return Step(self._rerun, [MicroBatch(list(self._inputs.values()))], self._backwards > 0, moved=True)

    def _rerun(self, inputs: Any) -> object:
        values, result = dict(zip(self._inputs, inputs, strict=True)), None
        for call in self._calls:
            args, kwargs = map_tensors(lambda t: t, call.arguments, lambda v: values[v] if isinstance(v, _Ref) else v)
            result = self._rerun_call(call, args, kwargs, call.place)
            values.update(zip(call.results, tensors_in(result), strict=True))
        return result

    def _rerun_call(self, call: _Call, args: Args, kwargs: Kwargs, recorded_at: tuple[str, int]) -> object:
        """The Locator reads `recorded_at` from this frame."""
        with ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(call.grad_enabled))
            if not call.autocast:
                modes.enter_context(torch.autocast(self._device_type, enabled=False))
            return call.function(*args, **kwargs)


def _nearest(loss: Tensor, outputs: list[Tensor]) -> list[Tensor]:
    """Return those of `outputs` that the backward pass from `loss` reaches first."""
    ends = {each.grad_fn for each in outputs}
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [] if node in ends else [each for each, _ in node.next_functions]
    return [each for each in outputs if each.grad_fn in seen]


def _backward_from(backward: Callable[[Tensor], None], outputs: list[Tensor], grads: list[Tensor]) -> None:
    # Its value is zero under every plan, as it says nothing of the true loss.
    terms = [((each - each.detach()).float() * grad).sum() for each, grad in zip(outputs, grads, strict=True)]
    backward(torch.stack(terms).sum())
