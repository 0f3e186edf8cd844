"""The function mode that sees each torch call of a step, and applies the plan and the repairs to it."""

from typing import Any

import torch
from torch import Tensor, overrides
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_compiling

from prectrain.precision import rules
from prectrain.precision.calls import Call, op_name
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF
from prectrain.repair import fixes, losses, ranges, values
from prectrain.repair.reporter import Reporter

_LOOKUPS = ("embedding", "embedding_bag")


class PrecisionMode(overrides.TorchFunctionMode):
    """Most calls pass straight through. Those that a rule names, and those that fail, get a closer look."""

    def __init__(self, plan: Plan, weights: dict[int, torch.dtype], report: Reporter) -> None:
        """`weights` maps the id of a parameter to the dtype that operations on it compute in."""
        super().__init__()
        self.report, self.weights, self.emulated = report, weights, plan.emulated
        self.repair = plan.policy.repair != "none"
        self.half = bool(plan.halves)
        self.fp32_ops = _with_in_place(tuple(plan.policy.fp32_ops)) | set(
            rules.ALWAYS_FP32 if self.half else ()
        )
        # A compiled graph cannot try, fail and try again, so it replays what the eager first step needed.
        self.learned: dict[str, dict[tuple[Any, ...], tuple[fixes.Fix, ...]]] = {}
        self.constant_ops = (
            _with_in_place(ranges.WITH_CONSTANTS) if self.repair and self.half else frozenset()
        )
        checks_overflow = self.repair and torch.float16 in plan.halves and plan.device.type == "cpu"
        self.holds_masks = self.repair and torch.float16 in plan.halves
        self.overflow_ops = frozenset(ranges.OVERFLOWING if checks_overflow else ())
        ruled = {
            *losses.PARAMETERS,
            *self.fp32_ops,
            *self.constant_ops,
            *self.overflow_ops,
            "grad",
            "backward",
        }
        if plan.device.type != "cpu":
            ruled |= {*_LOOKUPS}
        if self.half:
            ruled |= {
                *rules.NORMS,
                *rules.RECURRENT,
                *rules.UNCAST,
                *ranges.TO_COMPLEX,
            }
        if self.holds_masks:
            ruled |= {*ranges.WITH_MASKS}
        self.ruled = frozenset(ruled | set(rules.WITH_WEIGHTS if weights else ()))
        self.on_cpu_in_fp32 = plan.device.type == "cpu" and not self.half
        self._names: dict[Any, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return self._traced(Call(op_name(func), func, args, kwargs))
        name = self._names.get(func)
        if name is None:
            name = self._names[func] = op_name(func)
        try:
            if name not in self.ruled or (self.on_cpu_in_fp32 and losses.is_plain_loss(name, args, kwargs)):
                return func(*args, **kwargs)
            if name == "grad" or name == "backward":
                return self._differentiate(func, args, kwargs)
            return self._run(Call(name, func, args, kwargs))
        except fixes.FAILURES as error:
            if not self.repair or name in ("grad", "backward"):
                raise
            failure = error
        call = Call(name, func, args, kwargs)
        try:
            result, applied = fixes.retry(call, failure, self._run, self.report)
        finally:
            del failure  # its traceback holds this frame, and so the step's activations
        self.learned.setdefault(name, {})[_signature(call)] = applied
        return result

    def _traced(self, call: Call) -> Any:
        if call.name in self.learned:
            for fix in self.learned[call.name].get(_signature(call), ()):
                call = fix(call, self.report)
        return self._run(call) if call.name in self.ruled else call.run()

    def _run(self, call: Call) -> Any:
        if call.name in self.fp32_ops:
            return self._by_rule(call.in_fp32()) if call.name in losses.PARAMETERS else call.in_fp32().run()
        if self.weights and call.name in rules.WITH_WEIGHTS:
            sources = [t if t._base is None else t._base for t in call.tensors()]  # sees through `weight.T`
            planned = [t for t in sources if isinstance(t, torch.nn.Parameter) and id(t) in self.weights]
            if planned:
                dtypes = [self.weights[id(t)] for t in planned if t.dim() > 1]
                return rules.run_with_weight(call, dtypes[0] if dtypes else None, self._by_rule)
        return self._by_rule(call)

    def _by_rule(self, call: Call) -> Any:
        name, eager = call.name, not is_compiling()
        if name in losses.PARAMETERS:
            return losses.run_loss(call, self.report, self.repair)
        if name in _LOOKUPS and self.repair and values.must_look_first(call.tensors()[0], self.report):
            fixes.check_indices(call, self.report)
        if not self.half:
            return call.run()
        if name in rules.NORMS:
            return rules.run_norm(call)
        if name in rules.RECURRENT:
            return rules.run_recurrent(call, self.emulated)
        if name in rules.UNCAST:
            return rules.run_uncast(call)
        if name in ranges.WITH_MASKS and self.holds_masks:
            call = ranges.hold_masks(call, self.report)
        if name in self.constant_ops:
            return ranges.hold_constants(call, self.report).run()
        if name in ranges.TO_COMPLEX and self.repair and call.tensors()[0].dtype in HALF:
            return ranges.widened(call, self.report, "complex numbers have no usable half precision").run()
        result = call.run()
        if eager and name in self.overflow_ops and ranges.overflowed(call, result):
            self.learned.setdefault(name, {})[_signature(call)] = (_in_fp32,)
            return ranges.widened(call, self.report, "the result is too large for fp16").run()
        return result

    def _differentiate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keep the mode on in a backward pass that the user starts, as for a gradient penalty."""
        if func not in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            return func(*args, **kwargs)
        if (
            kwargs.get("is_grads_batched")
            or kwargs.get("materialize_grads")
            or kwargs.get("inputs") is not None
        ):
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


def _with_in_place(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(name + suffix for name in names for suffix in ("", "_"))


def _signature(call: Call) -> tuple[Any, ...]:
    return tuple([(tensor.dtype, tensor.device.type) for tensor in call.tensors()])


def _in_fp32(call: Call, report: Reporter) -> Call:
    return call.in_fp32()
