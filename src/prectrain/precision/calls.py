"""One call of a torch function, as a value that rules can inspect and rewrite.

`torch.compile` traces this code, so it keeps to plain loops, tuples and dicts.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from prectrain.base import torch_internals

# What a function mode or a dispatch mode is handed.
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "matmul", "and", "or", "xor")
_ALIASES = {
    **{f"__{side}{name}__": name for name in _OPERATORS for side in ("", "r")},
    **{f"__i{name}__": name + "_" for name in _OPERATORS},
    "__invert__": "bitwise_not",
    "__getitem__": "indexing",
    "__setitem__": "indexed assignment",
    "__array__": "numpy",
    "log_sigmoid": "logsigmoid",
}
_PREFIXES = ("special_", "linalg_", "fft_")


def op_name(func: object) -> str:
    """Return one name for all spellings of an operation: torch.add, Tensor.add and + are "add"."""
    name = getattr(func, "__name__", "")
    return _ALIASES.get(name) or (name.partition("_")[2] if name.startswith(_PREFIXES) else name)


def written_arguments(func: object) -> tuple[tuple[int, str], ...]:
    """Return the position and name of each argument that a function writes to, though its name does not say so."""
    return _written_arguments(func)  # the tracer takes this result as a constant, but would trace a cached function


@cache
def _written_arguments(func: object) -> tuple[tuple[int, str], ...]:
    name = getattr(func, "__name__", "")
    if name in ("batch_norm", "instance_norm"):  # their schemas leave the statistics out
        first = 1 if func is getattr(torch.nn.functional, name) else 3
        return (first, "running_mean"), (first + 1, "running_var")
    if name.startswith("_foreach_"):
        return ((0, "self"),) if name.endswith("_") else ()
    operator = getattr(torch.ops.aten, name, None) if func is getattr(torch, name, None) else func
    return torch_internals.written_arguments(getattr(operator, "default", operator))


def among(tensor: Tensor, others: Iterable[object]) -> bool:
    """`in` would compare values."""
    return any([tensor is other for other in others])  # noqa: C419


def with_in_place(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name + suffix for name in names for suffix in ("", "_"))


class Call:
    def __init__(self, name: str, func: Function, args: Args, kwargs: Kwargs) -> None:
        self.name, self.func, self.args, self.kwargs = name, func, args, kwargs
        self.autocast: tuple[str, torch.dtype] | None = None  # set to run under another autocast
        self.write_to: list[Tensor] = []  # set where copies stand in for what the call writes to

    def run(self) -> Any:
        if self.autocast is None:
            result = self.func(*self.args, **self.kwargs)
        else:
            with autocast(*self.autocast):
                result = self.func(*self.args, **self.kwargs)
        if self.write_to:
            for real, copy in zip(self.write_to, self.written(), strict=True):
                if real is not copy:
                    (real if real.shape == copy.shape else real.resize_(copy.shape)).copy_(copy)
                    result = real if result is copy else result
        return result

    @property
    def destination(self) -> Tensor | None:
        """The tensor that the call writes into, if any."""
        out = self.kwargs.get("out")
        if isinstance(out, Tensor):
            return out
        in_place = self.name == "indexed assignment" or (self.name.endswith("_") and self.name[0] != "_")
        if (in_place or self.kwargs.get("inplace")) and self.args and isinstance(self.args[0], Tensor):
            return self.args[0]
        return None

    def written(self) -> list[Tensor]:
        """Return all that the call writes into: its destination, or else such state as running statistics."""
        found: list[Tensor] = []
        if (destination := self.destination) is not None:
            return [destination]
        _collect([self.kwargs.get("out"), *[self.get(*place) for place in written_arguments(self.func)]], found)
        return found

    def writing_as(self, original: "Call") -> "Call":
        """Return this rewrite of `original`, such that what it writes into a copy reaches the real tensor."""
        call, real = self.with_arguments(self.args, self.kwargs), original.write_to or original.written()
        if any([old is not new for old, new in zip(real, self.written(), strict=True)]):  # noqa: C419
            call.write_to = real
        return call

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        _collect(self.args, found)
        _collect(tuple(self.kwargs.values()), found)
        return found

    def compute(self) -> torch.dtype:
        """Return the dtype of the autocast that the call runs under, or fp32 for none."""
        if self.autocast is not None:
            return self.autocast[1]
        tensors = self.tensors()
        return current_compute(tensors[0].device.type) if tensors else torch.float32

    def get(self, position: int, *keywords: str) -> Any:
        for keyword in keywords:
            if keyword in self.kwargs:
                return self.kwargs[keyword]
        return self.args[position] if position < len(self.args) else None

    def with_arguments(self, args: Args, kwargs: Kwargs) -> "Call":
        call = Call(self.name, self.func, args, kwargs)
        call.autocast, call.write_to = self.autocast, self.write_to
        return call

    def map(self, fn: Callable[[Any], Any], kind: type | tuple[type, ...] = Tensor) -> "Call":
        """Return the call with `fn` applied to each argument of type `kind`, also inside lists."""
        kwargs = {key: _map(fn, value, kind) for key, value in self.kwargs.items()}
        return self.with_arguments(_map(fn, self.args, kind), kwargs)

    def computing_in(self, dtype: torch.dtype) -> "Call":
        """Return the call under an autocast to `dtype`, or for fp32 under none."""
        call = self.with_arguments(self.args, self.kwargs)
        devices = [tensor.device.type for tensor in self.tensors()]
        call.autocast = (devices[0], dtype) if devices else None
        return call

    def in_fp32(self) -> "Call":
        """Return the call on upcast operands, with autocast off."""
        return self.map(_upcast).computing_in(torch.float32).writing_as(self)


Run = Callable[[Call], Any]


class _Autocast:
    """What `torch.autocast` sets, without its checks of the device, which take ten times as long."""

    def __init__(self, device_type: str, dtype: torch.dtype) -> None:
        self.device_type, self.dtype = device_type, dtype

    def __enter__(self) -> None:
        kind, on = self.device_type, self.dtype != torch.float32
        self.before = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        self.cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_enabled(kind, on)
        torch.set_autocast_cache_enabled(False)
        if on:
            torch.set_autocast_dtype(kind, self.dtype)

    def __exit__(self, *error: object) -> None:
        torch.set_autocast_enabled(self.device_type, self.before[0])
        torch.set_autocast_dtype(self.device_type, self.before[1])
        torch.set_autocast_cache_enabled(self.cached)


def autocast(device_type: str, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Autocast to `dtype`, or off for fp32. Its weight cache would go stale, or lose gradients."""
    if not torch.compiler.is_compiling():  # tracers know only torch's own class
        return _Autocast(device_type, dtype)
    if dtype == torch.float32:
        return torch.autocast(device_type, enabled=False, cache_enabled=False)
    return torch.autocast(device_type, dtype, cache_enabled=False)


def current_compute(device_type: str) -> torch.dtype:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32


def size(tensor: Tensor) -> int:
    """Return the number of elements. An export goes by its example's, or it would refuse other batch sizes."""
    count: Any = tensor.numel()
    return int(count.node.hint or sys.maxsize) if isinstance(count, torch.SymInt) else count


def _upcast(tensor: Tensor) -> Tensor:
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor


def _map(fn: Callable[[Any], Any], value: Any, kind: type | tuple[type, ...]) -> Any:
    if isinstance(value, kind):
        return fn(value)
    if type(value) is tuple:
        return tuple([_map(fn, item, kind) for item in value])
    if type(value) is list:
        return [_map(fn, item, kind) for item in value]
    return value


def _collect(values: Iterable[object], found: list[Tensor]) -> None:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is tuple or type(value) is list:
            _collect(value, found)
