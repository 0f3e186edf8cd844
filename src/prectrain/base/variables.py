"""Where the user's code keeps state, for whatever has to save it or put it back."""

import dis
import inspect
import sys
import sysconfig
from argparse import Namespace
from collections import UserDict, UserList
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

_STATEFUL = (nn.Module, LRScheduler, SimpleNamespace, Namespace, UserDict, UserList)
_STANDARD_LIBRARY, _PACKAGE_FOLDERS = sysconfig.get_path("stdlib"), {"site-packages", "dist-packages"}


class Variables(MutableMapping[str, object]):
    """What is in no `vars` of its own, by name: slots, a class's attributes, globals and the cells of a closure."""

    def __init__(self, places: Mapping[str, tuple[object, str]]) -> None:
        """Each place is an object and the name of its attribute."""
        self._places = places

    def copy(self) -> dict[str, object]:
        return dict(self)

    def __getitem__(self, name: str) -> object:
        try:
            return getattr(*self._places[name])
        except (AttributeError, ValueError):  # an empty slot or cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        if self.get(name, self) is not value:  # a constant, such as a member of an Enum, refuses even its own value
            setattr(*self._places[name], value)

    def __delitem__(self, name: str) -> None:
        delattr(*self._places[name])

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._places if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)


@cache
def holds_state(kind: type) -> bool:
    """Whether to look inside an object. A library's, such as a logger or a file, may belong to another thread.

    One that can be moved `to` a device is a batch, such as a graph.
    """
    if issubclass(kind, _STATEFUL):
        return True
    if issubclass(kind, Tensor | Dataset | type) or kind.__module__.startswith("prectrain."):
        return False
    return is_dataclass(kind) or hasattr(kind, "to") or _is_users(kind.__module__)


def attributes_of(value: object) -> dict[str, MutableMapping[str, object]]:
    """Return the attributes of an object that holds state, by what follows its name."""
    if isinstance(value, MethodType):
        return {"": {"__self__": value.__self__}}
    if isinstance(value, partial):
        return {"": {"func": value.func, "args": value.args}, ".keywords": value.keywords}
    kind: type = type(value)
    if not holds_state(kind):
        return {}
    found: dict[str, MutableMapping[str, object]] = {"": vars(value)} if hasattr(value, "__dict__") else {}
    if slots := _slots_of(kind):
        found[".__slots__"] = Variables({name: (value, name) for name in slots})
    return found


def used_by_code_of(value: object) -> list[object]:
    """Return what else the user's function, method or class may change: closures, globals and class attributes."""
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, FunctionType):
        return _used_by(value)
    if not isinstance(value, type):
        kind: type = type(value)
        return [kind] if holds_state(kind) else []
    if not _is_users(value.__module__):
        return []
    members = vars(value)
    data = [name for name, each in members.items() if not name.startswith("__") and not hasattr(type(each), "__get__")]
    methods = [each for name, each in members.items() if isinstance(each, FunctionType) and name != "__init__"]
    return [*value.__bases__, *methods, Variables({name: (value, name) for name in data})]


def _used_by(function: FunctionType) -> list[object]:
    if not _is_users(function.__globals__.get("__name__") or ""):
        return [inspect.unwrap(function)]  # a library's decorator
    module = _Globals()
    module.__dict__ = function.__globals__
    places: dict[str, tuple[object, str]] = {name: (module, name) for name in _globals_in(function.__code__)}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    places |= {name: (cell, "cell_contents") for name, cell in cells}
    return [Variables(places), function.__defaults__, vars(function)]


class _Globals:
    """Has the globals of a function for its attributes."""


@lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> frozenset[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    return frozenset(own.union(*(_globals_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))))


@cache
def _slots_of(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


@cache
def _is_users(module: str) -> bool:
    if module.partition(".")[0] in ("prectrain", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return not file or (not file.startswith(_STANDARD_LIBRARY) and _PACKAGE_FOLDERS.isdisjoint(Path(file).parts))
