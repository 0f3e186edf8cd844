"""The function mode that sees each torch call of a step, and applies the plan and the repairs to it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, overrides
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_compiling, is_dynamo_compiling

from prectrain.precision.calls import Call, Run, op_name
from prectrain.rules import fixes, held
from prectrain.rules.rulebook import Rulebook


class _Route(NamedTuple):
    name: str
    run: Run | None  # None where no rule names the function
    run_marked: Run | None  # for a call with a held tensor among its arguments


class PrecisionMode(overrides.TorchFunctionMode):
    """Most calls pass straight through. Those that a rule names, and those that fail, get a closer look."""

    def __init__(self, rulebook: Rulebook) -> None:
        super().__init__()
        self.rulebook, self.held, self.report = rulebook, rulebook.held, rulebook.report
        # A compiled graph cannot try, fail and try again, so it replays what the eager first step needed.
        self.learned: dict[str, dict[tuple[Any, ...], tuple[fixes.Fix, ...]]] = {}
        self._routes: dict[Any, _Route] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or (self.learned and is_compiling()):  # the second is for an export
            return self._traced(Call(op_name(func), func, args, kwargs or {}))
        name, run, run_marked = self._routes.get(func) or self._add_route(func)
        if self.held.in_use and (held.any_marked(args) or (kwargs and held.any_marked(kwargs.values()))):
            run = run_marked
        try:
            if run is not None:
                return run(Call(name, func, args, kwargs or {}))
            if name != "grad" and name != "backward":
                return func(*args, **kwargs) if kwargs else func(*args)
        except fixes.FAILURES as error:
            if not self.rulebook.repairs or is_compiling():
                raise
            failure = error
        else:
            return self._differentiate(func, args, kwargs or {})
        call = Call(name, func, args, kwargs or {})
        try:
            result, applied = fixes.retry(call, failure, run or Call.run, self.report)
        finally:
            del failure  # its traceback holds this frame, and so the step's activations
        self.learned.setdefault(name, {})[_signature(call)] = applied
        return result

    def _add_route(self, func: Any) -> _Route:
        name = op_name(func)
        run = self.rulebook.chain(name, marked=False)
        route = _Route(name, None if run is Call.run else run, self.rulebook.chain(name, marked=True))
        if name == "grad" or name == "backward":
            route = _Route(name, None, None)
        self._routes[func] = route
        return route

    def _traced(self, call: Call) -> Any:
        if call.name == "tag_activation_checkpoint":
            return self._traced_checkpoint(call)
        if call.name in self.learned:
            for fix in self.learned[call.name].get(_signature(call), ()):
                call = fix(call, self.report)
        marked = self.rulebook.may_hold and held.any_marked((call.args, tuple(call.kwargs.values())))
        return self.rulebook.chain(call.name, marked)(call)

    def _traced_checkpoint(self, call: Call) -> Any:
        """To the tracer a checkpointed block is one call, and the mode is off while it handles a call."""
        # Private. Entering a mode counts as a side effect, which such a block must otherwise not have.
        unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer

        def block(*args: Any, **kwargs: Any) -> Any:
            unchecked(self.__enter__)
            result = call.args[0](*args, **kwargs)
            unchecked(self.__exit__, None, None, None)
            return result

        return call.func(block, *call.args[1:], **call.kwargs)

    def _differentiate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keep the mode on in a backward pass that the user starts, as for a gradient penalty."""
        if func not in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            return func(*args, **kwargs)
        if kwargs.get("is_grads_batched") or kwargs.get("materialize_grads") or kwargs.get("inputs") is not None:
            return func(*args, **kwargs)
        if func is Tensor.backward:
            func, args = torch.autograd.backward, ((args[0],),)
            kwargs = {"grad_tensors" if key == "gradient" else key: value for key, value in kwargs.items()}
        if not all(isinstance(tensor, Tensor) and tensor.requires_grad for group in args for tensor in group):
            return func(*args, **kwargs)
        # Given tensors, autograd would hand the call to this mode again. Given their edges, it does not.
        edges = [[get_gradient_edge(tensor) for tensor in group] for group in args]
        with self:
            return func(*edges, **kwargs)


class Lifted:
    """Takes a mode off for a block inside it. torch has only private functions for that."""

    def __init__(self, mode: PrecisionMode) -> None:
        self.mode = mode

    def __enter__(self) -> None:
        depth = torch._C._len_torch_function_stack()
        self.was_on = depth and torch._C._get_function_stack_at(depth - 1) is self.mode
        if self.was_on:
            torch._C._pop_torch_function_stack()

    def __exit__(self, *error: object) -> None:
        if self.was_on:
            torch._C._push_on_torch_function_stack(self.mode)


def _signature(call: Call) -> tuple[Any, ...]:
    return tuple([(tensor.dtype, tensor.device.type, held.asked_dtype(tensor)) for tensor in call.tensors()])
