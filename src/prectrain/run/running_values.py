"""Saving what training has changed outside any state_dict, such as a running mean on a Trainer subclass.

Variables are compared with how the run found them, and only those that differ are saved. So a setting that the
user changes before resuming takes effect.
"""

import dis
import io
from collections import deque
from collections.abc import Collection, Iterable, Iterator, MutableMapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.tensors import bit_patterns, map_tensors
from prectrain.base.torch_internals import own_tensors
from prectrain.base.types import StateDict
from prectrain.base.variables import Variables, attributes_of, used_by_code_of
from prectrain.precision.policy import HALF
from prectrain.run.callback import Callback
from prectrain.step.engine import Engine
from prectrain.step.savepoint import as_generator

_TRAINER_KEYS = frozenset({"model", "callbacks", "metrics", "device", "_engine", "_run"})
_MODULE_KEYS = frozenset(vars(nn.Module()))
_HOOK_KEYS = sorted(key for key in _MODULE_KEYS if key.endswith(("forward_hooks", "forward_pre_hooks")))
_PARAMETERS = "._parameters"  # after a module's name
_KIND = "prectrain: kind"  # the key that marks a value which a checkpoint cannot hold as it is
_NO_DATA = object()
_LONGEST = 4096  # items of a container that are searched for modules and other objects
_MOST_HASHED = 2**18  # elements of a tensor, evenly spaced. All are summed, which is faster and stays on the device.


class _Namespace(NamedTuple):
    """An object's attributes, a module's parameters or buffers, a function's variables, or a container of objects.

    Attributes:
        data: those of the `entries` that a checkpoint can hold, encoded.
        in_network: whether it is of a module of the model, whose attributes are often caches or activations.
    """

    entries: MutableMapping[Any, Any]
    data: dict[str | int, object]
    in_network: bool


class _Fingerprint(NamedTuple):
    shapes: list[torch.Size]  # of its tensors
    contents: object  # with checksums in place of each tensor
    is_statistic: bool = False  # whether it holds one tensor, which is a real number or a vector of them


class RunningValues:
    def __init__(self) -> None:
        self._initial: dict[tuple[str, object], _Fingerprint] = {}  # by namespace and key
        self._in_own_loop = False

    def remember_initial(self, engine: Engine) -> None:
        found = _Search(engine).namespaces.items()
        self._initial = {(name, key): _fingerprint(each.data[key]) for name, each in found for key in each.data}

    def begin_own_loop(self, engine: Engine) -> None:
        """What has been set since the Trainer was made, as in a subclass's `__init__`, is not training's doing."""
        if not self._in_own_loop:
            self._in_own_loop = True
            self.remember_initial(engine)

    def state_dict(self, engine: Engine) -> StateDict:
        """Call this on every rank. Each saves its own values, but the weights of modules are rank 0's."""
        search, absent = _Search(engine), _Fingerprint([], _NO_DATA)
        changed, carried = {}, {}
        for name, (_, data, in_network) in search.namespaces.items():
            pairs = {key: (self._initial.get((name, key), absent), _fingerprint(data[key])) for key in data}
            differing = {key: data[key] for key, (was, now) in pairs.items() if was != now}
            grown = {key for key, pair in pairs.items() if in_network and _has_grown(*pair)}
            if differing and not grown:
                changed[name] = differing
            elif grown & search.attributes_read:  # one that no code reads is only the user's data, left lying
                carried[name] = {key: differing[key] for key in differing.keys() - (grown - search.attributes_read)}
        weights = {name: changed.pop(name) for name in list(changed) if name.endswith(_PARAMETERS)}
        return {
            "class": type(engine.owner()).__name__,
            "weights": weights,
            "ranks": engine.world.gather(map_tensors(Tensor.cpu, changed)),
            "carried": {engine.plan.policy.name: engine.world.gather(map_tensors(Tensor.cpu, carried))},
        }

    def check(self, state: StateDict, engine: Engine, path: object) -> None:
        """Raise if `state` holds weights that the Trainer which is to go on from it has no place for."""
        if not engine.optimizers or state["class"] != type(engine.owner()).__name__:
            return
        search = _Search(engine)
        namespaces = search.namespaces
        for name, saved in state["weights"].items():
            own = namespaces[name].entries if name in namespaces else {}
            fits = all(getattr(own.get(key), "shape", None) == value.shape for key, value in saved.items())
            if not fits and name.partition(".")[0] in namespaces:  # or else it belongs to another loss
                raise PrectrainError(
                    f"{path} holds weights for {name.removesuffix(_PARAMETERS)}, which training had changed, but "
                    "that module is missing here or has other shapes. Build it as it was, in __init__. "
                    "Nothing was loaded."
                )
        if missing := [name for name in (*state["weights"], *state["ranks"][0]) if name not in namespaces]:
            warn(f"{missing[0]} does not exist yet, so it starts over. Make it in __init__ to have it restored.")
        if search.iterators:
            warn(f"{search.iterators[0]} is an iterator, whose position no checkpoint holds, so it is not restored.")

    def load_state_dict(self, state: StateDict, engine: Engine) -> None:
        search, rank = _Search(engine), engine.world.rank % len(state["ranks"])
        carried = state["carried"].get(engine.plan.policy.name) if engine.optimizers else None
        for name, values in (state["weights"] | state["ranks"][rank] | (carried[rank] if carried else {})).items():
            if name in search.namespaces:
                entries = search.namespaces[name].entries
                for key, value in values.items():
                    with suppress(KeyError):  # a variable or a class that the code no longer has
                        entries[key] = _restored(entries.get(key), search.codec.decoded(value))


class _Search:
    """Finds the namespaces that the Trainer, its loss and its modules reach, through attributes and through code."""

    def __init__(self, engine: Engine) -> None:
        trainer, roots = engine.owner(), {**engine.plan.roots, **engine.weights.modules}
        self.namespaces: dict[str, _Namespace] = {}
        self.iterators: list[str] = []
        self.attributes_read: set[object] = set()  # by the user's code, of any object
        self.codec = _Codec(engine.device, [*_saved_tensors(roots.values()), *engine.optimizers.values()])
        self._networks = {module for root in engine.plan.roots.values() for module in root.modules()}
        self._seen: dict[int, object] = {id(trainer): trainer}
        self._found: deque[tuple[object, bool]] = deque([(trainer, False)])  # whose code is still to be searched
        for prefix, root in (roots | {"loss_fn": engine.settings.loss_fn}).items():
            self._visit(prefix or "model", root, in_network=False)
        self._add("trainer", vars(trainer), False, _TRAINER_KEYS)
        self._add("settings", _settings_of(trainer, engine.settings.model), False)
        # Last, so that an object is named after an attribute where it has one. A Trainer that only evaluates leaves
        # globals and closures alone, as one that is training may share them.
        while self._found and engine.optimizers:
            self._visit_code(*self._found.popleft())

    def _add(
        self, name: str, entries: MutableMapping[Any, Any], in_network: bool, skipped: Collection[str] = ()
    ) -> None:
        namespace = self.namespaces[name] = _Namespace(entries, {}, in_network)
        # Globals come in no fixed order, which would decide the name of an object that has two.
        for key, value in sorted(entries.items()) if isinstance(entries, Variables) else list(entries.items()):
            is_activation = in_network and isinstance(value, Tensor) and value.requires_grad
            if key in skipped or is_activation:
                continue
            if (encoded := self.codec.encoded(value)) is _NO_DATA:
                self._visit(f"{name}.{key}", value, in_network)
            elif isinstance(key, str | int):
                namespace.data[key] = encoded

    def _visit(self, name: str, value: object, in_network: bool) -> None:
        if id(value) in self._seen or isinstance(value, Tensor):
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            self._add_module(name, value)
        elif isinstance(value, dict | list | tuple):
            if len(value) <= _LONGEST:
                self._add(name, value if isinstance(value, dict) else dict(enumerate(value)), in_network)
        elif not _has_state_dict(value):
            self._found.append((value, in_network))
            attributes = attributes_of(value)
            for suffix, entries in attributes.items():
                self._add(name + suffix, entries, in_network)
            if isinstance(value, Iterator) and not (attributes or isinstance(value, io.IOBase)):
                self.iterators.append(name)

    def _add_module(self, name: str, module: nn.Module) -> None:
        in_network = module in self._networks
        self._found.append((module, in_network))
        self._add(name, vars(module), in_network, _MODULE_KEYS)
        params, buffers, _ = own_tensors(module)
        if isinstance(buffers, dict):  # TorchScript's are not
            self._add(name + "._buffers", buffers, in_network)
            self._add(name + _PARAMETERS, params, in_network)
        for hook in (hook for key in _HOOK_KEYS for hook in vars(module)[key].values()):
            self._visit(f"{name}.{getattr(hook, '__name__', type(hook).__name__)}", hook, in_network)
        for key, child in module.named_children():
            self._visit(f"{name}.{key}", child, in_network=False)

    def _visit_code(self, value: object, in_network: bool) -> None:
        """Add the closure, the globals and the defaults of a function, or the attributes of a class."""
        if isinstance(value, type) and _is_record(value):
            self.codec.classes[value.__qualname__] = value
        for used in used_by_code_of(value):
            unread: Collection[str] = ()
            if isinstance(value, FunctionType) and isinstance(used, Variables):  # so the function is the user's
                reads = _reads(value.__code__)
                self.attributes_read |= reads.attributes
                unread = [key for key in used if not reads.needs(key, used[key])]
            if isinstance(used, type | FunctionType):
                self._visit("", used, in_network)
            elif isinstance(used, Variables | dict | tuple) and isinstance(value, type | FunctionType) and used:
                name = value.__qualname__.replace("<locals>.", "").replace(".", ":")
                while name in self.namespaces:
                    name += "'"
                self._add(name, dict(enumerate(used)) if isinstance(used, tuple) else used, in_network, unread)


def _saved_tensors(roots: Iterable[nn.Module]) -> Iterator[Tensor]:
    for module in (module for root in roots for module in root.modules()):
        yield from module.parameters(recurse=False)
        yield from (each for key, each in module.named_buffers(recurse=False) if key not in own_tensors(module)[2])


def _settings_of(trainer: object, model: nn.Module) -> Variables:
    """Return what a schedule in a callback may switch. A model that is in eval mode as a whole is not training."""
    places: dict[str, tuple[object, str]] = {key: (trainer, key) for key in ("accumulate", "clip_norm")}
    places |= {f"{name}.requires_grad": (param, "requires_grad") for name, param in model.named_parameters()}
    if model.training:
        places |= {f"{name}.training": (module, "training") for name, module in model.named_modules() if name}
    return Variables(places)


class _Reads(NamedTuple):
    """The names that a function reads. What it only writes to, such as a log, cannot change what it computes."""

    attributes: set[str]
    variables: set[str]
    added_to: set[str]  # variables that stand before `.append` or the like, or before `[key] =`

    def needs(self, variable: str, value: object) -> bool:
        is_log = isinstance(value, list | dict | set | deque)
        return variable in self.variables or (variable in self.added_to and not is_log)


@lru_cache(maxsize=1024)
def _reads(code: CodeType) -> _Reads:
    ops, reads = list(dis.get_instructions(code)), _Reads(set(), set(), set())
    for op, second, third in zip(ops, ops[1:], [*ops[2:], ops[-1]], strict=False):
        if op.opname in ("LOAD_ATTR", "LOAD_CONST") and isinstance(op.argval, str):  # a constant, for `getattr`
            reads.attributes.add(op.argval)
        elif op.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            adds = second.argval in ("append", "extend", "add", "update") or third.opname == "STORE_SUBSCR"
            (reads.added_to if adds else reads.variables).add(op.argval)
    inner = [_reads(each) for each in code.co_consts if isinstance(each, CodeType)]
    return _Reads(*(set().union(*names) for names in zip(reads, *inner, strict=True)))


def _is_record(kind: type) -> bool:
    return issubclass(kind, Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _has_state_dict(value: object) -> bool:
    kind = type(value)
    return getattr(kind, "state_dict", None) not in (None, Callback.state_dict) and hasattr(kind, "load_state_dict")


class _State(NamedTuple):
    """The state of a generator or of an object with a state_dict, which only that object can take."""

    value: Any


class _Codec:
    """Turns data into what `torch.load(weights_only=True)` reads, and back.

    Attributes:
        classes: the user's, by name, of which enums and named tuples are made again.
    """

    def __init__(self, device: torch.device, saved_elsewhere: Iterable[object]) -> None:
        self.device = device
        self.classes: dict[str, Any] = {}
        self._left_out = set(map(id, saved_elsewhere))  # and the containers that are being encoded

    def encoded(self, value: Any) -> object:
        """Return `value` as a checkpoint can hold it, or `_NO_DATA`."""
        if type(value) in (bool, int, float, str, type(None)):
            return value
        if id(value) in self._left_out or isinstance(value, nn.Module | Callback | DataLoader | Dataset):
            return _NO_DATA
        if isinstance(value, Tensor):
            is_dense = value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
            if not is_dense or type(value) not in (Tensor, nn.Parameter):
                return _NO_DATA
            is_placed = value.device.type == self.device.type and not isinstance(value, nn.Parameter)
            return {_KIND: "placed", "value": value.detach()} if is_placed else value.detach()
        if (type(value) is np.ndarray and value.flags.writeable) or isinstance(value, np.generic):  # so no mapped file
            with suppress(TypeError):  # a dtype that torch does not have
                array = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
                return {_KIND: "array", "value": torch.from_numpy(array)}
        if generator := as_generator(value):
            return self._marked("generator", generator.get_state())
        if _has_state_dict(value):
            with suppress(NotImplementedError):  # as a base class may say for what has no state
                return self._marked("state_dict", value.state_dict())
        if _is_record(type(value)):
            self.classes[name := type(value).__qualname__] = type(value)
            return self._marked("instance", [value.value] if isinstance(value, Enum) else list(value), of=name)
        if isinstance(value, set):
            return self._marked("set", list(value))
        if isinstance(value, deque):
            return self._marked("deque", list(value), maxlen=value.maxlen)
        if isinstance(value, dict):
            items = self._encoded_items(value, value.items())
            return _NO_DATA if items is None else {_KIND: "dict", "value": items}
        if type(value) in (list, tuple):
            parts = self._encoded_items(value, value)
            return _NO_DATA if parts is None else type(value)(parts)
        return _NO_DATA

    def _encoded_items(self, container: object, items: Iterable[object]) -> list[object] | None:
        """Return None if an item is no data, or the container holds itself."""
        self._left_out.add(id(container))
        parts = []
        for item in items:
            parts.append(self.encoded(item))
            if parts[-1] is _NO_DATA:
                break
        self._left_out.remove(id(container))
        return None if parts and parts[-1] is _NO_DATA else parts

    def _marked(self, kind: str, value: object, **options: object) -> object:
        encoded = self.encoded(value)
        return _NO_DATA if encoded is _NO_DATA else {_KIND: kind, "value": encoded, **options}

    def decoded(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        if isinstance(value, list | tuple):
            return type(value)(map(self.decoded, value))
        if not isinstance(value, dict):
            return value
        inner = self.decoded(value["value"])
        match value[_KIND]:
            case "placed":
                return inner.to(self.device)
            case "array":
                return inner.numpy()[()]
            case "instance":
                return self.classes[value["of"]](*inner)
            case "deque":
                return deque(inner, value["maxlen"])
            case "set":
                return set(inner)
            case "dict":
                return dict(inner)
        return _State(inner)


@torch.no_grad()
def _restored(current: Any, saved: Any) -> Any:
    """Return the value for a variable. What an optimizer or other code may also refer to is filled in place."""
    if isinstance(saved, _State):
        if generator := as_generator(current):
            generator.set_state(map_tensors(Tensor.cpu, saved.value))
        elif _has_state_dict(current):
            current.load_state_dict(saved.value)
        return current
    if isinstance(current, Tensor) and isinstance(saved, Tensor):
        if isinstance(current, nn.Parameter) or (current.requires_grad and current.is_leaf):
            return current.copy_(saved) if current.shape == saved.shape else current
        if current.dtype in HALF:  # as this run's policy has cast it
            return saved.to(current.dtype)
    if isinstance(current, dict | list) and isinstance(current, type(saved)):
        current.clear()
        current.update(saved) if isinstance(current, dict) else current.extend(saved)
        return current
    return saved


def _has_grown(was: _Fingerprint, now: _Fingerprint) -> bool:
    """A module's tensor that is new or has grown is a cache or a hidden state, made for one policy and its batches.

    So only training under that policy takes it up. But a running statistic, which serving needs too, often starts as
    None and becomes one number or one vector.
    """
    return was.shapes != now.shapes and not (now.is_statistic and not was.shapes)


def _fingerprint(value: object) -> _Fingerprint:
    tensors: list[Tensor] = []

    def checksums(tensor: Tensor) -> tuple[int, int]:
        tensors.append(tensor)
        bits = bit_patterns(tensor)
        hashed = bits[:: len(bits) // _MOST_HASHED | 1].contiguous().cpu()
        return crc32(hashed.numpy().data), int(bits.sum(dtype=torch.int32))

    contents = map_tensors(checksums, value)
    is_statistic = len(tensors) == 1 and tensors[0].is_floating_point() and tensors[0].squeeze().ndim < 2
    return _Fingerprint([tensor.shape for tensor in tensors], contents, is_statistic)
