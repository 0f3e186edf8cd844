"""Tensors that stay in fp32 where the code asks for half precision, until they meet a large activation.

Positions, schedules and boxes are small, and rounding them does more harm than rounding any activation. Such a
*held* tensor carries the dtype that was asked for as an attribute, and so does what is computed from it. Nothing
here depends on values, so eager, compiled and resumed runs agree. Only the report does: a checked step follows
each held tensor, and reports it if rounding would have changed a result.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from prectrain.precision import rules
from prectrain.precision.calls import Call, Run, size
from prectrain.precision.policy import HALF
from prectrain.rules import losses, values
from prectrain.rules.reporter import Draft, Reporter

SMALL = 2**16  # elements in a tensor that may be held
SMALL_ACTIVATION = 2**12  # elements in an activation that a held tensor may widen
FEW = 4  # numbers in a row of coordinates

_ASKED = "_prectrain_dtype"  # on a held tensor. fp32 marks one that is only followed for the report.
_ARITHMETIC = ("add", "sub", "rsub", "mul")
_JOINS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack")
_CASTS = ("to", "type", "float")
# These give fp32 whatever they are given.
_WIDENING = frozenset((*rules.ALWAYS_FP32, *rules.CUDA_FP32_LIST, *rules.UNLISTED_TOTALS, *losses.PARAMETERS))
# Where a small rounding error can become a large one.
_SENSITIVE = {
    *(*_ARITHMETIC, "sin", "cos", "tan", "polar", "exp", "log", "log1p", "pow", "prod", "cumprod", "diff"),
    *("remainder", "mod", "fmod", "frac", "floor", "round", "long", "int", "cdist", "grid_sample"),
}
_TOLERANCE = 0.05


class _Origin(NamedTuple):
    dtype: torch.dtype
    draft: Draft


def asked_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the half dtype that a held tensor stands for, or None for any other tensor."""
    dtype = getattr(tensor, _ASKED, None)
    return dtype if dtype in HALF and tensor.dtype == torch.float32 else None


def any_marked(arguments: Any) -> bool:
    for value in arguments:
        if isinstance(value, Tensor) and getattr(value, _ASKED, None) is not None:
            return True
        if (type(value) is list or type(value) is tuple) and any_marked(value):
            return True
    return False


def narrowed(call: Call) -> Call:
    destination = call.destination
    return call.map(lambda t: t if t is destination or asked_dtype(t) is None else t.to(asked_dtype(t)))


def is_small(tensor: Tensor, limit: int = SMALL) -> bool:
    """Whether a tensor has few elements, or only a few for each example, box or position."""
    if size(tensor) <= limit or tensor.dim() == 1:
        return True
    return tensor.dim() <= 3 and not tensor.is_nested and tensor.shape[-1] <= FEW


def is_worth_holding(tensor: Tensor) -> bool:
    """With three axes or more, all but the smallest tensors are features, masks or finished rotary tables."""
    table = tensor.dim() < 3 or tensor.is_nested or tensor.shape[-1] <= FEW
    return size(tensor) > 0 and is_small(tensor, SMALL if table else SMALL_ACTIVATION)


class Held:
    """Marks held tensors, and runs the calls that take them."""

    def __init__(self, report: Reporter) -> None:
        self.report = report
        self.in_use = False  # whether any call may have a marked argument: looking costs each call a little
        self._holds = False
        self._origins = WeakIdKeyDictionary()

    def start_pass(self) -> None:
        self.in_use = self._holds

    def hold(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._holds:
            self._holds = self.in_use = True
        setattr(tensor, _ASKED, dtype)
        return tensor

    def follow(self, tensor: Tensor, dtype: torch.dtype, op: str, what: str, fix: str) -> None:
        """On a checked step, report `what` once it shows that `tensor` would have been wrong in `dtype`."""
        if (draft := self.report.draft(op, what, fix)) is None:
            return
        with values.probing():
            rounded = tensor.to(dtype)
            whole = asked_dtype(tensor) is not None and bool((tensor % 1 == 0).all())
            # Large negative numbers are masks, whose exact value does not matter.
            if ((rounded != tensor) & (tensor > 0) & (whole | rounded.isinf())).any():
                self.report.publish(draft)
            else:
                self._pass_on(tensor, _Origin(dtype, draft))

    def _pass_on(self, tensor: Tensor, origin: _Origin) -> None:
        if not hasattr(tensor, _ASKED):
            setattr(tensor, _ASKED, torch.float32)
        self._origins[tensor], self.in_use = origin, True

    def run(self, then: Run, call: Call) -> Any:
        """Run a call that has a marked argument."""
        tensors = call.tensors()
        dtypes = [asked_dtype(tensor) for tensor in tensors if asked_dtype(tensor) is not None]
        result = self._run_held(then, call, tensors, dtypes[0]) if dtypes else then(call)
        if values.is_checked(self.report):
            self._compare(call, tensors, result)
        return result

    def _run_held(self, then: Run, call: Call, tensors: list[Tensor], dtype: Any) -> Any:
        destination, halves = call.destination, [tensor for tensor in tensors if tensor.dtype in HALF]
        if destination is not None:
            if asked_dtype(destination) is not None:
                return self._hold_all(then(call.map(lambda t: t.float() if t.dtype in HALF else t)), dtype)
            promotes = call.name.removesuffix("_") in (*_ARITHMETIC, "div")
            return then(narrowed(call) if destination.dtype in HALF and not promotes else call)
        if call.name == "view" and isinstance(call.get(1, "dtype"), torch.dtype):  # it reads the bits
            return then(narrowed(call))
        large = max([0, *[size(tensor) for tensor in halves if not is_small(tensor, SMALL_ACTIVATION)]])
        if large and (call.name in _JOINS or (call.name in _ARITHMETIC and _fits_in(halves[0], tensors))):
            return then(call.map(lambda t: _narrow(t, dtype, call.name) if asked_dtype(t) else t))
        result = then(call)
        if call.name in _CASTS and (call.name == "float" or torch.float32 in _given_dtypes(call)):
            return result.view_as(result) if result is tensors[0] else result  # now fp32 by request
        promoted = [t for t in tensors if t.dtype == torch.float32 and t.dim() and asked_dtype(t) is None]
        if call.name in _WIDENING or (promoted and call.name not in rules.NORMS):
            return result
        is_wide = isinstance(result, Tensor) and result.dtype == torch.float32
        if large and is_wide and size(result) <= large:
            return _narrow(result, dtype, call.name)
        return self._hold_all(result, dtype)

    def _hold_all(self, result: Any, dtype: torch.dtype) -> Any:
        if torch.compiler.is_dynamo_compiling() and isinstance(result, tuple | list):
            if type(result) is not tuple and type(result) is not list:
                return result
            # The tracer can set no attribute on one of several results, but can on a view of it.
            result = type(result)([p.view_as(p) if isinstance(p, Tensor) else p for p in result])
        for part in _wide_parts(result):
            if asked_dtype(part) is None:
                self.hold(part, dtype)
        return result

    def _compare(self, call: Call, tensors: list[Tensor], result: Any) -> None:
        """Report the origins of `tensors` if their rounding would have changed `result`, or else follow it."""
        origins = [self._origins[tensor] for tensor in tensors if tensor in self._origins]
        if origins and call.name in _SENSITIVE and call.destination is None and isinstance(result, Tensor):
            with values.probing():
                if size(result) > 16 * SMALL:
                    return
                rounded = call.map(lambda t: t.to(origins[0].dtype).float() if t in self._origins else t).run()
                if _differs(rounded, result):
                    for origin in origins:
                        self.report.publish(origin.draft)
                    return
        for part in _wide_parts(result) if origins else ():
            self._pass_on(part, origins[0])


def _fits_in(activation: Tensor, tensors: list[Tensor]) -> bool:
    """Whether every tensor broadcasts into `activation`, so that the result is an activation like it."""
    for tensor in tensors:
        if tensor.dim() > activation.dim() or size(tensor) > size(activation):
            return False
        for axis in range(-tensor.dim(), 0):
            if activation.shape[axis] == 1 and tensor.shape[axis] != 1:
                return False
    return True


def _narrow(tensor: Tensor, dtype: torch.dtype, op: str) -> Tensor:
    """A mask made with torch.finfo(mask.dtype).min has fp32's minimum, which would round to -inf."""
    return (tensor.clamp(min=torch.finfo(dtype).min) if op in ("add", "where") else tensor).to(dtype)


def _given_dtypes(call: Call) -> list[torch.dtype]:
    return [arg for arg in (*call.args, *call.kwargs.values()) if isinstance(arg, torch.dtype)]


def _wide_parts(result: Any) -> list[Tensor]:
    parts = result if isinstance(result, tuple | list) else (result,)
    return [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.float32]


def _differs(rounded: Tensor, exact: Tensor) -> bool:
    if not exact.is_floating_point() and not exact.is_complex():
        return bool((rounded != exact).any())
    usable = exact.isfinite() & (exact.real > -1e4)
    error, length = (rounded - exact).where(usable, 0).abs(), exact.where(usable, 0).abs()
    return not error.float().norm() <= _TOLERANCE * length.float().norm()
