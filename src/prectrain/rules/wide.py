"""The calls whose results are held in fp32: factories, casts of small tensors, and products with no weight."""

from typing import Any

import torch
from torch import Tensor

from prectrain.precision import rules
from prectrain.precision.calls import Call, Rule, Run
from prectrain.precision.policy import HALF, dtype_name
from prectrain.rules import values
from prectrain.rules.held import Held, asked_dtype, is_small, is_worth_holding

_GRIDS = ("arange", "range", "linspace", "logspace", "fftfreq", "rfftfreq")
_WINDOWS = tuple(f"{kind}_window" for kind in ("hann", "hamming", "blackman", "bartlett", "kaiser"))
_UNIFORM = ("rand", "rand_like")
_RANDOM = (*_UNIFORM, "randn", "randn_like", "normal", "randint", "randint_like", "randperm")
_LITERALS = ("tensor", "as_tensor", "asarray", "new_tensor", "scalar_tensor")
_FILLED = {"full": 1, "full_like": 1, "new_full": 2}  # where each takes its value
FACTORIES = frozenset((*_GRIDS, *_WINDOWS, *_RANDOM, *_LITERALS, *_FILLED))
_DRAWN_IN_PLACE = ("uniform_", "exponential_")
_NAMED_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16}
_ROUNDED = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16)  # half holds any bool or byte
# Where each takes the two tensors that it multiplies.
_MATRIX_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "addr": 1}
_FILTERS = ("linear", *rules.CONVOLUTIONS)
_OTHER_PRODUCTS = ("einsum", "tensordot", "inner", "vecdot")


class Wide:
    def __init__(self, held: Held, halves: tuple[torch.dtype, ...]) -> None:
        self.held, self.report, self.halves = held, held.report, halves

    def rules(self) -> list[Rule]:
        return [
            Rule(FACTORIES, self._make),
            Rule(frozenset(_DRAWN_IN_PLACE), self._draw),
            Rule(frozenset(("to", "type", "type_as", *_NAMED_CASTS)), self._cast),
            Rule(frozenset((*_MATRIX_PRODUCTS, *_FILTERS, *_OTHER_PRODUCTS)), self._multiply),
        ]

    def _make(self, then: Run, call: Call) -> Any:
        """Positions beyond 256 are not whole numbers in bf16, and a uniform draw is 0 once in 256."""
        dtype = call.kwargs.get("dtype")
        if dtype is None and (call.name.endswith("_like") or call.name.startswith("new_")):
            dtype = call.get(0, "input").dtype
        if dtype not in self.halves or call.kwargs.get("out") is not None or call.kwargs.get("requires_grad"):
            return then(call)
        if call.name in _FILLED:
            value = call.get(_FILLED[call.name], "fill_value")
            if not isinstance(value, Tensor) and (value <= 0 or value == 1):  # masks, zeros and ones
                return then(call)
        result = then(call.with_arguments(call.args, {**call.kwargs, "dtype": torch.float32}))
        if (call.name in _LITERALS or call.name in _FILLED) and (result.requires_grad or not is_worth_holding(result)):
            return result.to(dtype)
        result = self.held.hold(_other_than(result, call), dtype)
        if values.is_checked(self.report):
            what, fix = f"made it in fp32, as {dtype_name(dtype)} is too coarse", "pass dtype=torch.float32"
            if call.name in _UNIFORM:
                self.report.repaired(call.name, what, fix)
            else:
                self.held.follow(result, dtype, call.name, what, fix)
        return result

    def _draw(self, then: Run, call: Call) -> Any:
        """The destination keeps its dtype, but rounding an fp32 draw at least leaves small values their odds."""
        destination = call.destination  # none for nn.init's namesake
        if destination is None or destination.dtype not in self.halves or isinstance(destination, torch.nn.Parameter):
            return then(call)
        wide = torch.empty_like(destination, dtype=torch.float32)
        wide = then(call.with_arguments((wide, *call.args[1:]), call.kwargs))
        if call.name == "uniform_" and call.get(2, "to") in (None, 1):
            wide = wide.clamp(max=1 - torch.finfo(destination.dtype).eps / 2)  # it must not round up to 1
        if values.is_checked(self.report):
            what = f"drew it in fp32 and rounded, as a {dtype_name(destination.dtype)} draw is biased"
            self.report.repaired(call.name, what, "draw into an fp32 tensor")
        return destination.copy_(wide)

    def _cast(self, then: Run, call: Call) -> Any:
        """A schedule, timestep or box is cast to match another tensor, not to be rounded."""
        source = call.args[0]
        if source.dtype not in _ROUNDED or source.requires_grad or isinstance(source, torch.nn.Parameter):
            return then(call)
        dtype, device = _target(call)
        if dtype not in self.halves or source.layout != torch.strided or not is_worth_holding(source):
            return then(call)
        if device is None and call.name == "to":
            wide = call.map(lambda given: torch.float32, torch.dtype)
        else:
            wide = Call("to", Tensor.to, (source, device or source.device, torch.float32), {})
        result = self.held.hold(_other_than(then(wide), call), dtype)
        if values.is_checked(self.report):
            what = f"kept a small tensor in fp32, as {dtype_name(dtype)} is too coarse for it"
            self.held.follow(result, dtype, call.name, what, "cast the result of the arithmetic instead")
        return result

    def _multiply(self, then: Run, call: Call) -> Any:
        """Autocast is for products with weights and for attention, not for rotary angles or a fixed blur."""
        for arg in call.args[:2]:  # nearly every product is settled here, at little cost
            if isinstance(arg, Tensor) and (
                arg.dtype != torch.float32 or (type(arg) is torch.nn.Parameter and arg.requires_grad)
            ):
                return then(call)
        if not _is_weightless(call) or (dtype := call.compute()) == torch.float32:
            return then(call)
        result = self.held.hold(then(call.computing_in(torch.float32)), dtype)
        if values.is_checked(self.report):
            what = f"ran a product with no weight in fp32, as {dtype_name(dtype)} is too coarse for it"
            self.held.follow(result, dtype, call.name, what, "run it under torch.autocast(enabled=False)")
        return result

    def follow_listed(self, then: Run, call: Call) -> Any:
        """Say where the CPU's result owes its accuracy to the fp32 list, which stock autocast there lacks."""
        result = then(call)
        if values.is_checked(self.report) and isinstance(result, Tensor) and result.dtype == torch.float32:
            halves = [tensor.dtype for tensor in call.tensors() if tensor.dtype in HALF]
            if halves and is_small(result):
                what = f"ran it in fp32, as CUDA's autocast does and {dtype_name(halves[0])} would be far off"
                self.held.follow(result, halves[0], call.name, what, "call .float() on its input")
        return result


def _other_than(result: Tensor, call: Call) -> Tensor:
    """A cast to the dtype that a tensor has returns the tensor itself, where the code expects a copy."""
    return result.clone() if call.args and result is call.args[0] else result


def _target(call: Call) -> tuple[Any, Any]:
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
        if rules.parameters_in(call):  # a frozen layer is no constant, unless it only blurs each channel
            blurs = call.name != "linear" and len(tensors) == 2 and window.shape[1] == 1
            return blurs and not window.requires_grad
        return _is_constant(window)
    if rules.parameters_in(call):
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
