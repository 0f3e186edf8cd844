"""Guards on the Python values that a pass reads. A replay runs no Python, so it is valid only while they hold.

`Reads` notes the names on each line that runs. `Guards` then follows those names from the Trainer, from the globals and
from the closures, and remembers each value on the way. That may guard more than was read, which only costs speed.

Dynamo's guards would not do: they cover only code that Dynamo traces without a graph break, and a `train_step` has
one at `backward`.
"""

import array
import contextvars
import dis
import gc
import os
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache, lru_cache, partial
from itertools import compress, count
from operator import call, getitem, is_not
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prectrain.base.errors import user_line
from prectrain.base.torch_internals import GLOBAL_HOOKS, no_torch_function
from prectrain.graphs.trace import WAITS, Tracer

Reader = Callable[[], object]
TraceFunction = Callable[[FrameType, str, Any], Any]

_MOST_GUARDS, _MOST_BYTES = 100_000, 2**20  # checking more before each replay would cost what the graph saves
_LIBRARIES = {"prectrain", "torch", "torchao", "numpy", *sys.stdlib_module_names}
_VALUES = (type(None), int, float, complex, str, bytes, frozenset, np.generic, torch.dtype, torch.device)
_WRAPPERS = (partial, MethodType, BuiltinMethodType, MappingProxyType, staticmethod, classmethod, type(cache(int)))
_HIDDEN_STATE = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_OUTSIDE = {"time", "datetime", "io", "_io", "secrets", "uuid"}  # modules that give a new answer at each call
_READS_ALL_FIELDS = {"__dict__", "vars", "asdict", "astuple", "attrgetter", "model_dump"}
_RATES = {"param_groups", "get_last_lr"}
_CAPTURE_BLOCKERS = {
    "synchronize": f", which {WAITS}",
    "empty_cache": f", which {WAITS}",
    "manual_seed": "",
    **dict.fromkeys(("read_text", "read_bytes", "exists", "isfile", "is_file"), ", which looks at a file"),
    "get_rng_state": ", as checkpoint does unless preserve_rng_state=False",
}
_ABSENT = object()


def _is_library(module: object) -> bool:
    """A library's globals are taken for constants, and its code for reading only the objects of its own classes."""
    name = str(module)
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("prectrain.models")


@lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> Mapping[int | None, list[dis.Instruction]]:
    by_line = defaultdict(list)
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, str) and instruction.positions:
            by_line[instruction.positions.lineno].append(instruction)
    return by_line


class _Function(NamedTuple):
    """One of the user's that has run."""

    code: CodeType
    globals: dict[str, Any]
    lines: set[int]
    variables: dict[str, str]  # the globals and free variables, with the first line that has each


class Reads:
    """What the Python code of one pass has named.

    Attributes:
        attributes: for each name after a dot in the user's code, the first line that has it.
        functions: by the id of their code, since equal code in two files compares equal.
        computed: by an object's id, the names that `getattr` and `hasattr` were asked for.
        by_library: by module, the names in its functions that ran.
        lookups: the number of names on the user's lines so far, other than local variables and what only logs.
        compiled: whether a function from `torch.compile` was called.
    """

    def __init__(self, tracer: Tracer, backend: str) -> None:
        """`backend` is the module that implements the device, whose code is no part of the step."""
        self.tracer, self.backend = tracer, backend
        self.attributes: dict[str, str] = {}
        self.strings: set[str] = set()
        self.functions: dict[int, _Function] = {}
        self.imported: set[str] = set()
        self.computed: dict[int, set[str]] = defaultdict(set)
        self.by_library: dict[str, set[str]] = defaultdict(set)
        self.lookups, self.compiled = 0, False
        self._seen: set[CodeType] = set()
        self._spied: list[tuple[dict[str, Any], str]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        debugger = sys.gettrace()
        for function in self.functions.values():
            self._spy_on_lookups(function.code, function.globals)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(debugger)
            else:
                self.tracer.block("a debugger has stopped in it")
            while self._spied:
                namespace, name = self._spied.pop()
                del namespace[name]

    def _on_call(self, frame: FrameType, event: str, _: object) -> TraceFunction | None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if self.tracer.in_operator or module == self.backend:
            return None
        if not _is_library(module):
            self.functions.setdefault(id(code), _Function(code, frame.f_globals, set(), {}))
            self._spy_on_lookups(code, frame.f_globals)
            return self._on_line
        if code not in self._seen:
            self._seen.add(code)
            self.by_library[module].update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
            self.compiled |= code.co_name == "compile_wrapper"
            if module.startswith("torch."):
                self._note_call(code.co_name)
        return None

    def _on_line(self, frame: FrameType, event: str, _: object) -> TraceFunction | None:
        (code, _, lines, variables), line = self.functions[id(frame.f_code)], frame.f_lineno
        if event != "line" or line in lines:
            return self._on_line
        lines.add(line)
        where = user_line()
        for instruction in _instructions(code).get(line, ()):
            kind, name = instruction.opname, instruction.argval
            self.lookups += not kind.endswith(("_FAST", "_CONST")) and name not in ("log", "detach")
            if kind.endswith(("_GLOBAL", "_DEREF", "LOAD_CLOSURE")):
                variables.setdefault(name, where)
            elif kind == "IMPORT_NAME":
                package = frame.f_globals.get("__package__") or ""
                self.imported |= {name, f"{package}.{name}".rstrip(".")}
            elif instruction.opcode in dis.hasname:
                self.attributes.setdefault(name, where)
                self._note_call(name)
            elif kind == "LOAD_CONST":
                self.strings.add(name)
        return self._on_line

    def _note_call(self, name: str) -> None:
        if name in _CAPTURE_BLOCKERS:
            self.tracer.block(f"the code at {user_line()} calls {name}{_CAPTURE_BLOCKERS[name]}")

    def _spy_on_lookups(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """A computed name is on no line, so the two built-ins are shadowed in the module that uses them."""
        for builtin in (getattr, hasattr):
            if (name := builtin.__name__) in code.co_names and name not in namespace and code.co_name != "<module>":
                namespace[name] = partial(self._look_up, builtin)
                self._spied.append((namespace, name))

    def _look_up(self, builtin: Callable[..., object], owner: object, name: str, *default: object) -> object:
        self.computed[id(owner)].add(name)
        return builtin(owner, name, *default)


class _Place(NamedTuple):
    path: str  # as the user would write it
    where: str = ""  # the line that reads it

    def __str__(self) -> str:
        return f"{self.path} (used at {self.where})" if self.where else self.path


class Guards:
    """The values that a pass may have read. Each is fetched by one call of C, so checking thousands takes little time.

    Attributes:
        blocker: names something that the pass used and that cannot be guarded, if there is any.
    """

    def __init__(self, reads: Reads, method: object) -> None:
        self.blocker: str | None = None
        self._readers: list[Reader] = []
        self._places: list[_Place] = []
        self._values: list[object] = []
        _Walk(self, reads, getattr(method, "__self__", None)).run(method)

    def add(self, place: _Place | str, reader: Reader) -> object:
        """Guard what `reader` returns, and return it."""
        self._values.append(reader())
        self._readers.append(reader)
        self._places.append(_Place(place) if isinstance(place, str) else place)
        if len(self._readers) == _MOST_GUARDS:
            self.blocker = f"it can reach too many Python values to check before each replay, such as {place}"
        return self._values[-1]

    def values(self) -> list[object]:
        return [_read(reader) for reader in self._readers]

    def changed(self, since: list[object] | None = None) -> str | None:
        """Name the first value that is not what it was, after the traced pass or in an earlier result of `values`."""
        before = self._values if since is None else since
        try:
            suspects = list(compress(count(), map(is_not, map(call, self._readers), before)))
        except (LookupError, AttributeError, ValueError):  # a list is shorter, or a variable was deleted
            suspects = list(range(len(before)))
        for index in suspects:
            if not _are_equal(_read(self._readers[index]), before[index]):
                return str(self._places[index])
        return None


def _read(reader: Reader) -> object:
    try:
        return reader()
    except (LookupError, AttributeError, ValueError):
        return _ABSENT


def _are_equal(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, _VALUES) and bool(first == second))


class _Walk:
    """Adds a guard for each step from the roots to a value, breadth first, so that each gets its shortest name."""

    def __init__(self, guards: Guards, reads: Reads, trainer: object) -> None:
        self.guards, self.reads, self.trainer = guards, reads, trainer
        named = {*reads.attributes, *(name for each in reads.functions.values() for name in each.variables)}
        self.reads_all_fields = bool(named & _READS_ALL_FIELDS)
        self.names = frozenset(reads.attributes.keys() | (reads.strings if self.reads_all_fields else set()))
        self.waiting: deque[tuple[_Place, object]] = deque()
        self.seen: dict[int, object] = {}
        self.found: set[int] = set()  # the functions whose closures are guarded
        self._shared: dict[frozenset[str], frozenset[str]] = {}

    def run(self, method: object) -> None:
        reads = self.reads
        roots = {"self": self.trainer, "train_step": method, "os.environ": os.environ}
        self.waiting += [(_Place(name), root) for name, root in roots.items()]
        self.waiting += [(_Place(name), sys.modules.get(name)) for name in reads.imported]
        self.waiting += [(_Place("the hooks on all modules"), hooks) for hooks in GLOBAL_HOOKS]
        for code, namespace, _, variables in reads.functions.values():
            for name in variables.keys() - {*code.co_freevars, *code.co_cellvars}:
                self._follow(_Place(name, variables[name]), partial(namespace.get, name, _ABSENT))
                if name in ("print", "input", "open", "globals", "eval") and name not in namespace:
                    self._block(f"the code at {variables[name]} calls {name}, which a replay would not do")
        self._finish()
        # What is left was called by torch's C++, or from inside a library's wrapper. This searches the whole heap.
        known = self.found | {id(nested) for each in reads.functions.values() for nested in each.code.co_consts}
        if left := [each.code for key, each in reads.functions.items() if key not in known and each.code.co_freevars]:
            functions = (each for each in gc.get_referrers(*left) if isinstance(each, FunctionType))
            self.waiting += [(_Place(each.__name__), each) for each in functions]
            self._finish()

    def _finish(self) -> None:
        while self.waiting and not self.guards.blocker:
            place, value = self.waiting.popleft()
            if id(value) not in self.seen and value is not _ABSENT and not isinstance(value, _VALUES):
                self.seen[id(value)] = value
                self._visit(place, value)

    def _follow(self, place: _Place, reader: Reader) -> None:
        self.waiting.append((place, self.guards.add(place, reader)))

    def _block(self, blocker: str) -> None:
        self.guards.blocker = self.guards.blocker or blocker

    def _visit(self, place: _Place, value: Any) -> None:
        if isinstance(value, _HIDDEN_STATE) or _origin(value) in _OUTSIDE:
            self._block(f"{place} can give another value at each step, which a replay would not ask for")
        elif isinstance(value, Tensor | np.ndarray | bytearray | array.array):
            self._array(place, value)
        elif isinstance(value, _WRAPPERS):
            self.waiting += [(place, part) for part in gc.get_referents(value)]
        elif isinstance(value, weakref.ref):
            self.waiting.append((place, value()))
        elif isinstance(value, contextvars.ContextVar):
            self._follow(place, partial(value.get, _ABSENT))
        elif isinstance(value, ModuleType):
            self._module(place, value)
        else:
            if isinstance(value, FunctionType):
                self._function(place, value)
            self._items(place, value)
            if type(value) is not OrderedDict:  # each module has several, for its hooks
                self._attributes(place, value)

    def _module(self, place: _Place, module: ModuleType) -> None:
        """Of a library, only what the user's code names is guarded, and not what that holds."""
        fields, names = vars(module), self.names | self.reads.computed.get(id(module), set())
        if not _is_library(module.__name__):
            return self._namespace(place, fields, names)
        for name in fields.keys() & names:
            value = self.guards.add(part := self._attribute_place(place, name), partial(fields.get, name))
            if isinstance(value, ModuleType) and value.__name__.startswith(f"{module.__name__}."):
                self.waiting.append((part, value))

    def _array(self, place: _Place, values: Any) -> None:
        """The device reads a tensor's values anew at each replay. Those on the host are part of the recording."""
        if isinstance(values, Tensor):
            self.guards.add(f"{place.path}.requires_grad", partial(getattr, values, "requires_grad"))
            if values.requires_grad:
                self._follow(_Place(f"a hook on {place.path}"), partial(getattr, values, "_backward_hooks"))
            for name in vars(values).keys() & self.names:
                self.guards.add(f"{place.path}.{name}", partial(vars(values).get, name))
            if values.layout != torch.strided or values.is_nested or nn.parameter.is_lazy(values):
                return
            if not values.is_cpu:  # its storage, since asking for an address would pass for a write to a frozen weight
                self.guards.add(place, values.untyped_storage)
                return
        elif isinstance(values, np.ndarray) and values.dtype == object:
            self.waiting += [(place, item) for item in values.flat]
        if (values.nbytes if hasattr(values, "nbytes") else len(values)) > _MOST_BYTES:
            self._block(f"{place} is on the CPU, and too large to check before each replay")
        else:
            self.guards.add(place, partial(_bytes_of, values))

    def _function(self, place: _Place, function: FunctionType) -> None:
        code = function.__code__
        if id(code) not in self.reads.functions:
            return
        self.found.add(id(code))
        variables = self.reads.functions[id(code)].variables
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in variables:
                with suppress(ValueError):  # it has no value yet
                    self._follow(_Place(name, variables[name]), partial(getattr, cell, "cell_contents"))
        defaults = _Place(f"a default argument of {function.__name__}")
        for name in ("__defaults__", "__kwdefaults__"):
            self._follow(defaults, partial(getattr, function, name))

    def _items(self, place: _Place, container: object) -> None:
        """The built-in type's own methods are used, since those of a subclass may compute or load anything."""
        path, where = place
        if isinstance(container, set):
            self.guards.add(place, partial(frozenset, container))
        elif isinstance(container, tuple):
            self.waiting += [(_Place(f"{path}[{index}]", where), item) for index, item in enumerate(container)]
        elif isinstance(container, dict):
            self.guards.add(place, partial(dict.__len__, container))
            if type(container) is OrderedDict and len(container) > 1:
                self.guards.add(f"the order of {path}", lambda: hash(tuple(container)))
            for key in list(dict.keys(container))[:_MOST_GUARDS]:
                self._follow(_item_place(place, key), partial(dict.get, container, key, _ABSENT))
        elif isinstance(container, list | deque):
            self.guards.add(place, partial(len, container))
            for index in range(min(len(container), _MOST_GUARDS)):
                self._follow(_Place(f"{path}[{index}]", where), partial(getitem, container, index))

    def _attributes(self, place: _Place, owner: object) -> None:
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        by_library = (self.reads.by_library.get(each.__module__, ()) for each in classes)
        names = self.names.union(self.reads.computed.get(id(owner), ()), *by_library) - {"_engine", "_run"}
        names = frozenset(name for name in names if not name.startswith("__"))
        if isinstance(owner, type):
            for each in classes:
                if not _is_library(each.__module__):
                    self._namespace(_Place(each.__name__, place.where), vars(each), names)
            return
        self.waiting.append((place, type(owner)))
        for each in classes:
            for name in vars(each).keys() & names:
                self._descriptor(self._attribute_place(place, name), owner, name, vars(each)[name])
        if isinstance(fields := getattr(owner, "__dict__", None), dict):
            is_settings = type(owner).__name__.endswith("Namespace") or not _is_library(type(owner).__module__)
            if self.reads_all_fields and is_settings and not isinstance(owner, nn.Module) and owner is not self.trainer:
                names = names.union(fields)
            self._namespace(place, fields, names)

    def _descriptor(self, place: _Place, owner: object, name: str, descriptor: object) -> None:
        """A property of the user's shows what it reads by running. A slot does not, nor does one of the Trainer's."""
        reader = partial(getattr, owner, name, _ABSENT)
        if isinstance(descriptor, MemberDescriptorType | GetSetDescriptorType):
            if not isinstance(owner, FunctionType) and _are_equal(_read(reader), _read(reader)):
                self._follow(place, reader)
        elif owner is self.trainer and hasattr(descriptor, "__set__") and _is_ours(descriptor):
            self._follow(place, reader)

    def _namespace(self, place: _Place, fields: Mapping[str, object], names: Collection[str]) -> None:
        for name in [name for name in fields if name in names]:
            self._follow(self._attribute_place(place, name), partial(fields.get, name, _ABSENT))
        absent = frozenset(names).difference(fields)
        absent = self._shared.setdefault(absent, absent)
        self.guards.add(f"a new attribute of {place.path}", partial(absent.isdisjoint, fields))

    def _attribute_place(self, place: _Place, name: str) -> _Place:
        return _Place(f"{place.path}.{name}", self.reads.attributes.get(name, place.where))


def changes_in_step(trainer: object, reads: Reads) -> str | None:
    """Name what may change a guarded value inside `step`, when it is too late to stop a replay."""
    for callback in getattr(trainer, "callbacks", ()):
        if not _is_library(getattr(callback.on_before_step, "__module__", None)):
            return f"{type(callback).__name__}.on_before_step"
    return None if _RATES.isdisjoint(reads.attributes) else "a scheduler"


def _is_ours(descriptor: object) -> bool:
    return _is_library(getattr(descriptor, "fget", descriptor).__module__)


def _item_place(place: _Place, key: object) -> _Place:
    owner, _, name = place.path.rpartition(".")
    if name in ("_modules", "_parameters", "_buffers"):
        return _Place(f"{owner}.{key}", place.where)
    return _Place(f"{place.path}[{key!r}]" if isinstance(key, int | str) else f"{place.path}[...]", place.where)


def _origin(value: object) -> str | None:
    """The name of a module, or of the module that a class or a built-in function is from."""
    if isinstance(value, ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, BuiltinMethodType) or value is datetime else None


def _bytes_of(values: Tensor | np.ndarray | bytearray) -> bytes:
    if not isinstance(values, Tensor):
        return values.tobytes() if isinstance(values, np.ndarray) else bytes(values)
    with no_torch_function():
        return values.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
