"""The function mode that sees each torch call of a step, and applies the plan and the repairs to it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, overrides
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_compiling, is_dynamo_compiling

from prectrain.base import torch_internals
from prectrain.base.torch_internals import function_mode_at, function_mode_count, pop_function_mode, push_function_mode
from prectrain.precision.calls import Args, Call, Function, Kwargs, Run, autocast, op_name
from prectrain.precision.plan import Plan
from prectrain.rules import fixes
from prectrain.rules.bounds import Bounds
from prectrain.rules.casts import Casts
from prectrain.rules.fixes import AbortingDevices
from prectrain.rules.kept import Kept, any_marked, asked_dtype
from prectrain.rules.losses import Losses
from prectrain.rules.ranges import Ranges
from prectrain.rules.reporter import Reporter
from prectrain.rules.rule import Stage, repairs, repairs_half
from prectrain.rules.teachers import Teachers

Signature = tuple[tuple[torch.dtype, str, torch.dtype | None], ...]

_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Rulebook:
    """The rules that a plan needs, in their order."""

    def __init__(self, plan: Plan, report: Reporter) -> None:
        self.plan, self.report = plan, report
        self.kept = Kept(plan, report)
        self.teachers = Teachers(plan, report)
        self.bounds = Bounds(plan, report)
        stateless = [kind(plan, report) for kind in (Casts, Losses, Ranges, AbortingDevices)]
        sets = (self.kept, self.teachers, self.bounds, *stateless)
        self.rules = sorted((rule for each in sets for rule in each.rules()), key=lambda rule: rule.stage)

    def chain(self, name: str, marked: bool, last: Run = Call.run) -> Run:
        """Return what runs an operation through its rules. `marked` says that it takes a tensor kept in fp32."""
        run = last
        for rule in reversed(self.rules):
            if name in rule.names or (marked and rule.stage == Stage.KEPT_OPERANDS):
                run = partial(rule.run, run)
        return run


class _Route(NamedTuple):
    name: str
    run: Run | None  # None where no rule names the function
    run_marked: Run  # for a call that takes a tensor kept in fp32


class PrecisionMode(overrides.TorchFunctionMode):
    """Most calls pass straight through. Those that a rule names, and those that fail, get a closer look."""

    def __init__(self, rulebook: Rulebook, last: Run = Call.run) -> None:
        super().__init__()
        self.rulebook, self.kept, self.report = rulebook, rulebook.kept, rulebook.report
        # A compiled graph cannot try, fail and try again, so it replays what the eager first step needed.
        self.learned: dict[str, dict[Signature, tuple[fixes.Fix, ...]]] = {}
        self._last = last
        self._repairs, self._keeps = repairs(rulebook.plan), repairs_half(rulebook.plan)
        self._routes: dict[Callable[..., object], _Route] = {}

    def suspend(self) -> None:
        pop_function_mode()

    def resume(self) -> None:
        push_function_mode(self)

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if is_dynamo_compiling() or (self.learned and is_compiling()):  # the second is for an export
            return self._traced(Call(op_name(func), func, args, kwargs or {}))
        name, run, run_marked = self._routes.get(func) or self._add_route(func)
        if self.kept.in_use and (any_marked(args) or (kwargs and any_marked(kwargs.values()))):
            run = run_marked
        try:
            if run is None:
                return func(*args, **kwargs) if kwargs else func(*args)
            return run(Call(name, func, args, kwargs or {}))
        except fixes.FAILURES as error:
            if not self._repairs or is_compiling() or func in _DIFFERENTIATING:
                raise
            failure = error
        call = Call(name, func, args, kwargs or {})
        try:
            result, applied = fixes.retry(call, failure, run or Call.run, self.report)
        finally:
            del failure  # its traceback holds this frame, and so the step's activations
        self.learned.setdefault(name, {})[_signature(call)] = applied
        return result

    def _add_route(self, func: Callable[..., object]) -> _Route:
        name = op_name(func)
        run, run_marked = (self.rulebook.chain(name, marked, self._last) for marked in (False, True))
        if func in _DIFFERENTIATING:
            run = run_marked = self._differentiate
        self._routes[func] = _Route(name, None if run is self._last else run, run_marked)
        return self._routes[func]

    def _traced(self, call: Call) -> object:
        if call.name == "tag_activation_checkpoint":
            return self._traced_checkpoint(call)
        if call.name in self.learned:
            for fix in self.learned[call.name].get(_signature(call), ()):
                call = fix(call, self.report).writing_as(call)
        marked = self._keeps and any_marked((call.args, tuple(call.kwargs.values())))
        return self.rulebook.chain(call.name, marked)(call)

    def _traced_checkpoint(self, call: Call) -> object:
        """To the tracer a checkpointed block is one call, and the mode is off while it handles a call."""

        def block(*args: object, **kwargs: object) -> object:
            torch_internals.call_allowing_side_effects(self.__enter__)
            result = call.args[0](*args, **kwargs)
            torch_internals.call_allowing_side_effects(self.__exit__, None, None, None)
            return result

        return call.func(block, *call.args[1:], **call.kwargs)

    def _differentiate(self, call: Call) -> object:
        """Run a backward pass that the user starts, as for a gradient penalty, the way that ours runs.

        The mode stays on. Autocast is off, or it would downcast the gradients of the layers that are in fp32.
        """
        func, args, kwargs = call.func, call.args, call.kwargs
        if func is Tensor.backward and kwargs.get("inputs") is None:
            func, args = torch.autograd.backward, ((args[0],),)
            kwargs = {"grad_tensors" if key == "gradient" else key: value for key, value in kwargs.items()}
        with autocast(self.rulebook.plan.device.type, torch.float32):
            if kwargs.get("is_grads_batched") or kwargs.get("materialize_grads") or kwargs.get("inputs") is not None:
                return func(*args, **kwargs)
            if not all(isinstance(tensor, Tensor) and tensor.requires_grad for group in args for tensor in group):
                return func(*args, **kwargs)
            # Given tensors, autograd would hand the call to this mode again. Given their edges, it does not.
            edges = [[get_gradient_edge(tensor) for tensor in group] for group in args]
            with self:
                return func(*edges, **kwargs)


class Lifted:
    """Takes a context's mode off for a block inside a pass, such as the optimizer's step."""

    def __init__(self, mode: PrecisionMode) -> None:
        self.rulebook = mode.rulebook
        self.was_on: PrecisionMode | None = None

    def __enter__(self) -> Self:
        top = function_mode_at(count - 1) if (count := function_mode_count()) else None
        self.was_on = top if isinstance(top, PrecisionMode) and top.rulebook is self.rulebook else None
        if self.was_on is not None:
            self.was_on.suspend()
        return self

    def __exit__(self, *error: object) -> None:
        if self.was_on is not None:
            self.was_on.resume()


def _signature(call: Call) -> Signature:
    return tuple([(tensor.dtype, tensor.device.type, asked_dtype(tensor)) for tensor in call.tensors()])
