"""Small tensors that are kept in fp32 where the code asks for half precision, until they meet a large activation.

Positions, schedules and boxes are small, and rounding them does more harm than rounding any activation. A *kept*
tensor carries the dtype that was asked for as an attribute, and so does what is computed from it. Nothing here
depends on values, so eager, compiled and resumed runs agree. Only the report does: a checked step follows each kept
tensor, and reports it if rounding would have changed a result.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from prectrain.precision.calls import Call, Run, size
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, dtype_name
from prectrain.rules import casts, losses
from prectrain.rules.reporter import Draft, Reporter, probing
from prectrain.rules.rule import RuleSet, Stage, repairs_half, rule

SMALL = 2**16  # elements in a tensor that may be kept
SMALL_ACTIVATION = 2**12  # elements in an activation that a kept tensor may upcast
FEW = 4  # numbers in a row of coordinates

_ASKED = "_prectrain_dtype"  # on a kept tensor. fp32 marks one that is only followed for the report.
_ARITHMETIC = ("add", "sub", "rsub", "mul")
_JOINS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack")
_CASTS = ("to", "type", "float")
# These give fp32 whatever they are given.
_GIVING_FP32 = frozenset((*casts.ALWAYS_FP32, *casts.FP32_LIST, *losses.PARAMETERS))
# Where a small rounding error can become a large one.
_SENSITIVE = {
    *(*_ARITHMETIC, "sin", "cos", "tan", "polar", "exp", "log", "log1p", "pow", "prod", "cumprod", "diff"),
    *("remainder", "mod", "fmod", "frac", "floor", "round", "long", "int", "cdist", "grid_sample"),
}
_TOLERANCE = 0.05

_GRIDS = ("arange", "range", "linspace", "logspace", "fftfreq", "rfftfreq")
_WINDOWS = tuple(f"{kind}_window" for kind in ("hann", "hamming", "blackman", "bartlett", "kaiser"))
_UNIFORM = ("rand", "rand_like")
_RANDOM = (*_UNIFORM, "randn", "randn_like", "normal", "randint", "randint_like", "randperm")
_LITERALS = ("tensor", "as_tensor", "asarray", "new_tensor", "scalar_tensor")
_FILLED = {"full": 1, "full_like": 1, "new_full": 2}  # where each takes its value
FACTORIES = frozenset((*_GRIDS, *_WINDOWS, *_RANDOM, *_LITERALS, *_FILLED))
_NAMED_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16}
_ROUNDED = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16)  # half holds any bool or byte
# Where each takes the two tensors that it multiplies.
_MATRIX_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "addr": 1}
_FILTERS = ("linear", *casts.CONVOLUTIONS)


class _Origin(NamedTuple):
    dtype: torch.dtype
    draft: Draft


def asked_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the half dtype that a kept tensor stands for, or None for any other tensor."""
    dtype = getattr(tensor, _ASKED, None)
    return dtype if dtype in HALF and tensor.dtype == torch.float32 else None


def any_marked(arguments: Iterable[object]) -> bool:
    for value in arguments:
        if isinstance(value, Tensor) and getattr(value, _ASKED, None) is not None:
            return True
        if (type(value) is list or type(value) is tuple) and any_marked(value):
            return True
    return False


def as_asked(call: Call) -> Call:
    destination = call.destination
    return call.map(lambda t: t if t is destination or asked_dtype(t) is None else t.to(asked_dtype(t)))


def is_small(tensor: Tensor, limit: int = SMALL) -> bool:
    """Whether a tensor has few elements, or only a few for each example, box or position."""
    if size(tensor) <= limit or tensor.dim() == 1:
        return True
    return tensor.dim() <= 3 and not tensor.is_nested and tensor.shape[-1] <= FEW


def is_worth_keeping(tensor: Tensor) -> bool:
    """With three axes or more, all but the smallest tensors are features, masks or finished rotary tables."""
    table = tensor.dim() < 3 or tensor.is_nested or tensor.shape[-1] <= FEW
    return size(tensor) > 0 and is_small(tensor, SMALL if table else SMALL_ACTIVATION)


class Kept(RuleSet):
    def __init__(self, plan: Plan, report: Reporter) -> None:
        super().__init__(plan, report)
        self.halves = plan.halves
        self.in_use = False  # whether any call may have a marked argument: looking costs each call a little
        self.has_kept = False
        self._origins = WeakIdKeyDictionary()

    def start_pass(self) -> None:
        self.in_use = self.has_kept

    def keep(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.has_kept:
            self.has_kept = self.in_use = True
        setattr(tensor, _ASKED, dtype)
        return tensor

    def follow(self, tensor: Tensor, dtype: torch.dtype, op: str, what: str, fix: str) -> None:
        """On a checked step, report `what` once it shows that `tensor` would have been wrong in `dtype`."""
        if (draft := self.report.draft(op, what, fix)) is None:
            return
        with probing():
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

    # The calls whose results are kept.

    @rule(*FACTORIES, when=repairs_half, stage=Stage.KEPT_RESULTS)
    def factory(self, run_next: Run, call: Call) -> object:
        """Positions beyond 256 are not whole numbers in bf16, and a uniform draw is 0 once in 256."""
        dtype = call.kwargs.get("dtype")
        if dtype is None and (call.name.endswith("_like") or call.name.startswith("new_")):
            dtype = call.get(0, "input").dtype
        if dtype not in self.halves or call.kwargs.get("out") is not None or call.kwargs.get("requires_grad"):
            return run_next(call)
        if call.name in _FILLED:
            value = call.get(_FILLED[call.name], "fill_value")
            if not isinstance(value, Tensor) and (value <= 0 or value == 1):  # masks, zeros and ones
                return run_next(call)
        result = run_next(call.with_arguments(call.args, {**call.kwargs, "dtype": torch.float32}))
        if (call.name in _LITERALS or call.name in _FILLED) and (result.requires_grad or not is_worth_keeping(result)):
            return result.to(dtype)
        result = self.keep(_other_than(result, call), dtype)
        if self.report.may_read:
            what, fix = f"made it in fp32, as {dtype_name(dtype)} is too coarse", "pass dtype=torch.float32"
            if call.name in _UNIFORM:
                self.report.repaired(call.name, what, fix)
            else:
                self.follow(result, dtype, call.name, what, fix)
        return result

    @rule("uniform_", "exponential_", when=repairs_half, stage=Stage.KEPT_RESULTS)
    def draw_in_place(self, run_next: Run, call: Call) -> object:
        """The destination keeps its dtype, but rounding an fp32 draw at least leaves small values their odds."""
        destination = call.destination  # none for nn.init's namesake
        if destination is None or destination.dtype not in self.halves or isinstance(destination, torch.nn.Parameter):
            return run_next(call)
        exact = torch.empty_like(destination, dtype=torch.float32)
        exact = run_next(call.with_arguments((exact, *call.args[1:]), call.kwargs))
        if call.name == "uniform_" and call.get(2, "to") in (None, 1):
            exact = exact.clamp(max=1 - torch.finfo(destination.dtype).eps / 2)  # it must not round up to 1
        if self.report.may_read:
            what = f"drew it in fp32 and rounded, as a {dtype_name(destination.dtype)} draw is biased"
            self.report.repaired(call.name, what, "draw into an fp32 tensor")
        return destination.copy_(exact)

    @rule("to", "type", "type_as", *_NAMED_CASTS, when=repairs_half, stage=Stage.KEPT_RESULTS)
    def small_cast(self, run_next: Run, call: Call) -> object:
        """A schedule, timestep or box is cast to match another tensor, not to be rounded."""
        source = call.args[0]
        if source.dtype not in _ROUNDED or source.requires_grad or isinstance(source, torch.nn.Parameter):
            return run_next(call)
        dtype, device = _target(call)
        if dtype is None or dtype not in self.halves or source.layout != torch.strided or not is_worth_keeping(source):
            return run_next(call)
        if device is None and call.name == "to":
            exact = call.map(lambda given: torch.float32, torch.dtype)
        else:
            exact = Call("to", Tensor.to, (source, device or source.device, torch.float32), {})
        result = self.keep(_other_than(run_next(exact), call), dtype)
        if self.report.may_read:
            what = f"kept a small tensor in fp32, as {dtype_name(dtype)} is too coarse for it"
            self.follow(result, dtype, call.name, what, "cast the result of the arithmetic instead")
        return result

    @rule(
        *_MATRIX_PRODUCTS,
        *_FILTERS,
        "einsum",
        "tensordot",
        "inner",
        "vecdot",
        when=repairs_half,
        stage=Stage.KEPT_RESULTS,
    )
    def weightless_product(self, run_next: Run, call: Call) -> object:
        """Autocast is for products with weights and for attention, not for rotary angles or a fixed blur."""
        for arg in call.args[:2]:  # nearly every product is settled here, at little cost
            if isinstance(arg, Tensor) and (
                arg.dtype != torch.float32 or (type(arg) is torch.nn.Parameter and arg.requires_grad)
            ):
                return run_next(call)
        if not _is_weightless(call) or (dtype := call.compute()) == torch.float32:
            return run_next(call)
        result = self.keep(run_next(call.computing_in(torch.float32)), dtype)
        if self.report.may_read:
            what = f"ran a product with no weight in fp32, as {dtype_name(dtype)} is too coarse for it"
            self.follow(result, dtype, call.name, what, "run it under torch.autocast(enabled=False)")
        return result

    # The calls that take a kept tensor.

    @rule(when=repairs_half, stage=Stage.KEPT_OPERANDS)
    def with_kept_operand(self, run_next: Run, call: Call) -> object:
        tensors = call.tensors()
        dtypes = [dtype for dtype in map(asked_dtype, tensors) if dtype is not None]
        result = self._run_kept(run_next, call, tensors, dtypes[0]) if dtypes else run_next(call)
        if self.report.may_read:
            self._compare(call, tensors, result)
        return result

    def _run_kept(self, run_next: Run, call: Call, tensors: list[Tensor], dtype: torch.dtype) -> object:
        destination, halves = call.destination, [tensor for tensor in tensors if tensor.dtype in HALF]
        if destination is not None:
            if asked_dtype(destination) is not None:
                return self._keep_all(run_next(call.map(lambda t: t.float() if t.dtype in HALF else t)), dtype)
            promotes = call.name.removesuffix("_") in (*_ARITHMETIC, "div")
            return run_next(as_asked(call) if destination.dtype in HALF and not promotes else call)
        if call.name == "view" and isinstance(call.get(1, "dtype"), torch.dtype):  # it reads the bits
            return run_next(as_asked(call))
        large = max([0, *[size(tensor) for tensor in halves if not is_small(tensor, SMALL_ACTIVATION)]])
        if large and (call.name in _JOINS or (call.name in _ARITHMETIC and _fits_in(halves[0], tensors))):
            return run_next(call.map(lambda t: _downcast(t, dtype, call.name) if asked_dtype(t) else t))
        result = run_next(call)
        if call.name in _CASTS and (call.name == "float" or torch.float32 in _given_dtypes(call)):
            return result.view_as(result) if result is tensors[0] else result  # now fp32 by request
        promoted = [t for t in tensors if t.dtype == torch.float32 and t.dim() and asked_dtype(t) is None]
        if call.name in _GIVING_FP32 or (promoted and call.name not in casts.NORMS):
            return result
        is_fp32 = isinstance(result, Tensor) and result.dtype == torch.float32
        if large and is_fp32 and size(result) <= large:
            return _downcast(result, dtype, call.name)
        return self._keep_all(result, dtype)

    def _keep_all(self, result: object, dtype: torch.dtype) -> object:
        if torch.compiler.is_dynamo_compiling() and isinstance(result, tuple | list):
            if type(result) is not tuple and type(result) is not list:
                return result
            # The tracer can set no attribute on one of several results, but can on a view of it.
            result = type(result)([p.view_as(p) if isinstance(p, Tensor) else p for p in result])
        for part in _fp32_parts(result):
            if asked_dtype(part) is None:
                self.keep(part, dtype)
        return result

    def _compare(self, call: Call, tensors: list[Tensor], result: object) -> None:
        """Report the origins of `tensors` if their rounding would have changed `result`, or else follow it."""
        origins = [self._origins[tensor] for tensor in tensors if tensor in self._origins]
        if origins and call.name in _SENSITIVE and call.destination is None and isinstance(result, Tensor):
            with probing():
                if size(result) > 16 * SMALL:
                    return
                rounded = call.map(lambda t: t.to(origins[0].dtype).float() if t in self._origins else t).run()
                if _differs(rounded, result):
                    for origin in origins:
                        self.report.publish(origin.draft)
                    return
        for part in _fp32_parts(result) if origins else ():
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


def _downcast(tensor: Tensor, dtype: torch.dtype, op: str) -> Tensor:
    """A mask made with torch.finfo(mask.dtype).min has fp32's minimum, which would round to -inf."""
    return (tensor.clamp(min=torch.finfo(dtype).min) if op in ("add", "where") else tensor).to(dtype)


def _given_dtypes(call: Call) -> list[torch.dtype]:
    return [arg for arg in (*call.args, *call.kwargs.values()) if isinstance(arg, torch.dtype)]


def _fp32_parts(result: object) -> list[Tensor]:
    parts = result if isinstance(result, tuple | list) else (result,)
    return [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.float32]


def _differs(rounded: Tensor, exact: Tensor) -> bool:
    if not exact.is_floating_point() and not exact.is_complex():
        return bool((rounded != exact).any())
    usable = exact.isfinite() & (exact.real > -1e4)
    error, length = (rounded - exact).where(usable, 0).abs(), exact.where(usable, 0).abs()
    return not error.float().norm() <= _TOLERANCE * length.float().norm()


def _other_than(result: Tensor, call: Call) -> Tensor:
    """A cast to the dtype that a tensor has returns the tensor itself, where the code expects a copy."""
    return result.clone() if call.args and result is call.args[0] else result


def _target(call: Call) -> tuple[torch.dtype | None, torch.device | None]:
    """Return the dtype that a cast asks for, and the device if it takes that from another tensor."""
    for arg in (*call.args[1:], *call.kwargs.values()):
        if isinstance(arg, Tensor):
            return asked_dtype(arg) or arg.dtype, arg.device
        if isinstance(arg, torch.dtype):
            return arg, None
        if call.name == "type" and isinstance(arg, str) and arg.count(".") == (1 if call.args[0].is_cpu else 2):
            return _NAMED_CASTS.get(arg.rpartition(".")[2].removesuffix("Tensor").lower()), None
    return _NAMED_CASTS.get(call.name), None


def _is_weightless(call: Call) -> bool:
    """Whether a product of fp32 tensors is an outer one, or applies a small constant."""
    tensors = call.tensors()
    if call.destination is not None or len(tensors) < 2 or {tensor.dtype for tensor in tensors} != {torch.float32}:
        return False
    if call.name in _FILTERS:
        window = call.get(1, "weight")
        if casts.parameters_in(call):  # a frozen layer is no constant, unless it only blurs each channel
            blurs = call.name != "linear" and len(tensors) == 2 and window.shape[1] == 1
            return blurs and not window.requires_grad
        return _is_constant(window)
    if casts.parameters_in(call):
        return False
    factors = tensors[_MATRIX_PRODUCTS.get(call.name, 0) :]
    if any([_is_constant(factor) for factor in factors]):  # noqa: C419
        return True
    if call.name == "einsum":
        return isinstance(call.args[0], str) and _sums_nothing(call.args[0])
    return call.name == "addr" or (call.name in _MATRIX_PRODUCTS and factors[0].shape[-1] == 1)


def _is_constant(tensor: Tensor) -> bool:
    return not tensor.requires_grad and is_small(tensor)


def _sums_nothing(equation: str) -> bool:
    operands, arrow, output = equation.partition("->")
    letters = [letter for letter in operands if letter.isalpha()]
    return all([letter in output if arrow else letters.count(letter) == 1 for letter in letters])  # noqa: C419
