"""Saving what training has changed outside any state_dict, such as a running mean on a Trainer subclass.

Attributes are compared with how the run found them, and only those that differ are saved. So a setting that the
user changes before resuming takes effect.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.tensors import bit_patterns, map_tensors, tensors_in
from prectrain.base.torch_internals import own_tensors
from prectrain.base.variables import attributes_of
from prectrain.precision.policy import HALF
from prectrain.run.callback import Callback
from prectrain.step.engine import Engine
from prectrain.step.savepoint import as_generator

Values = dict[str, dict[Any, object]]  # encoded, by the name of their namespace and their key in it

_TRAINER_KEYS = frozenset({"model", "callbacks", "metrics", "device", "_engine", "_run"})
_MODULE_KEYS = frozenset(vars(nn.Module()))
_KIND = "prectrain: kind"  # the key that marks a value which a checkpoint cannot hold as it is
_PARAMETERS, _BUFFERS = "._parameters", "._buffers"  # after a module's name
_NO_DATA = object()
_LONGEST = 4096  # items of a container that are searched for modules and other objects


class _Namespace(NamedTuple):
    """The `vars` of an object, a module's parameters or buffers, or a container of objects.

    Attributes:
        skipped: the keys that are not the user's, or that a state_dict holds.
        in_network: whether it is of a module of the model, whose attributes are often caches or activations.
    """

    entries: MutableMapping[Any, Any]
    skipped: frozenset[str] = frozenset()
    in_network: bool = False


class _Fingerprint(NamedTuple):
    shapes: list[tuple[int, ...]]  # of its tensors
    contents: object  # with a checksum for each tensor


class _State(NamedTuple):
    """The state of a generator or of an object with a state_dict, which only that object can take."""

    value: Any


class RunningValues:
    def __init__(self) -> None:
        self._initial: dict[tuple[str, object], _Fingerprint] = {}  # by namespace and key

    def remember_initial(self, engine: Engine) -> None:
        found = _Search(engine).values()
        self._initial = {(name, key): _fingerprint(each) for name, _, values in found for key, each in values.items()}

    def state_dict(self, engine: Engine) -> dict[str, Any]:
        """Call this on every rank. Each saves its own values, but the weights of modules are rank 0's."""
        changed: Values = {}
        for name, namespace, values in _Search(engine).values():
            absent = _Fingerprint([], _NO_DATA)
            pairs = {key: (self._initial.get((name, key), absent), _fingerprint(values[key])) for key in values}
            is_cache = namespace.in_network and any(_is_cache(values[key], *pairs[key]) for key in pairs)
            if not is_cache and (differing := {key: values[key] for key, (was, now) in pairs.items() if was != now}):
                changed[name] = differing
        weights = {name: changed.pop(name) for name in list(changed) if name.endswith(_PARAMETERS)}
        ranks = engine.world.gather(map_tensors(Tensor.cpu, changed))
        return {"class": type(engine.owner()).__name__, "weights": weights, "ranks": ranks}

    def check(self, state: Mapping[str, Any], engine: Engine, path: object) -> None:
        """Raise if `state` holds weights that the Trainer which is to go on from it has no place for."""
        if not engine.optimizers or state["class"] != type(engine.owner()).__name__:
            return
        namespaces = _Search(engine).namespaces
        for name, saved in state["weights"].items():
            own = namespaces[name].entries if name in namespaces else {}
            if any(getattr(own.get(key), "shape", None) != value.shape for key, value in saved.items()):
                raise PrectrainError(
                    f"{path} holds weights for {name.removesuffix(_PARAMETERS)}, which training had changed, but "
                    "that module is missing here or has other shapes. Build it as it was, in __init__. "
                    "Nothing was loaded."
                )
        if missing := [name for name in state["ranks"][0] if name not in namespaces]:
            warn(f"{missing[0]} does not exist yet, so it starts over. Make it in __init__ to have it restored.")

    def load_state_dict(self, state: Mapping[str, Any], engine: Engine) -> None:
        namespaces, ranks = _Search(engine).namespaces, state["ranks"]
        for name, values in (state["weights"] | ranks[engine.world.rank % len(ranks)]).items():
            if name in namespaces:
                entries, skipped, _ = namespaces[name]
                for key in values.keys() - skipped:
                    entries[key] = _restored(entries.get(key), _decoded(values[key], engine.device))


class _Search:
    """Finds the namespaces that the Trainer, its loss and its modules reach."""

    def __init__(self, engine: Engine) -> None:
        self.namespaces: dict[str, _Namespace] = {}
        self._optimizers = set(map(id, engine.optimizers.values()))
        self._device = engine.device
        roots = {**engine.plan.roots, **engine.weights.modules}
        self._saved_modules = {module for root in roots.values() for module in root.modules()}
        self._networks = {module for root in engine.plan.roots.values() for module in root.modules()}
        tensors = (each for root in roots.values() for each in (*root.parameters(), *root.buffers()))
        self._saved_tensors = set(map(id, tensors))
        self._open: set[int] = set()  # the ids of the containers that are being encoded
        self._seen = {id(engine.owner())}
        for prefix, root in (roots | {"loss_fn": engine.settings.loss_fn}).items():
            self._visit(prefix or "model", root, in_network=False)
        self._add("trainer", _Namespace(getattr(engine.owner(), "__dict__", {}), _TRAINER_KEYS))

    def _visit(self, name: str, value: object, in_network: bool) -> None:
        if id(value) in self._seen or isinstance(value, str | int | float | Tensor | None):
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._add_module(name, value)
        elif isinstance(value, dict | list | tuple) and len(value) <= _LONGEST and self._encoded(value) is _NO_DATA:
            self._add(
                name, _Namespace(value if isinstance(value, dict) else dict(enumerate(value)), frozenset(), in_network)
            )
        elif not _has_state_dict(value):
            for suffix, attributes in attributes_of(value).items():
                self._add(name + suffix, _Namespace(attributes, frozenset(), in_network))

    def _add_module(self, name: str, module: nn.Module) -> None:
        self._add(name, _Namespace(vars(module), _MODULE_KEYS, module in self._networks))
        is_saved = module in self._saved_modules
        params, buffers, unsaved = own_tensors(module)
        if isinstance(buffers, dict):  # TorchScript's are not
            skipped = frozenset(buffers.keys() - unsaved if is_saved else ())
            self.namespaces[name + _BUFFERS] = _Namespace(buffers, skipped, module in self._networks)
            if not is_saved:
                self.namespaces[name + _PARAMETERS] = _Namespace(params)
        for key, child in module.named_children():
            self._visit(f"{name}.{key}", child, in_network=False)

    def _add(self, name: str, namespace: _Namespace) -> None:
        self.namespaces[name] = namespace
        for key, value in list(namespace.entries.items()):
            if key not in namespace.skipped:
                self._visit(f"{name}.{key}", value, namespace.in_network)

    def values(self) -> Iterator[tuple[str, _Namespace, dict[Any, object]]]:
        """Yield each namespace with those of its values that are data, encoded."""
        for name, namespace in self.namespaces.items():
            values = {}
            for key, value in namespace.entries.items():
                is_activation = namespace.in_network and isinstance(value, Tensor) and value.requires_grad
                if isinstance(key, str | int) and key not in namespace.skipped and not is_activation:
                    values[key] = self._encoded(value, name.endswith(_BUFFERS))
            yield name, namespace, {key: value for key, value in values.items() if value is not _NO_DATA}

    def _encoded(self, value: Any, is_buffer: bool = False) -> object:
        """Return `value` as a checkpoint can hold it, or `_NO_DATA`."""
        if type(value) in (bool, int, float, str, type(None)):
            return value
        if isinstance(value, Tensor):
            is_dense = value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
            is_plain = is_dense and type(value) in (Tensor, nn.Parameter)
            if not is_plain or (id(value) in self._saved_tensors and not is_buffer):
                return _NO_DATA
            is_placed = value.device.type == self._device.type and not isinstance(value, nn.Parameter)
            return {_KIND: "placed", "value": value.detach()} if is_placed else value.detach()
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":  # no memmap
            array = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
            return {_KIND: "array", "value": torch.from_numpy(array)}
        if generator := as_generator(value):
            return self._marked("generator", generator.get_state())
        if _has_state_dict(value):
            is_saved = isinstance(value, nn.Module | Callback | DataLoader | Dataset) or id(value) in self._optimizers
            return _NO_DATA if is_saved else self._marked("state_dict", value.state_dict())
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
        if id(container) in self._open:
            return None
        self._open.add(id(container))
        parts = []
        for item in items:
            parts.append(self._encoded(item))
            if parts[-1] is _NO_DATA:
                break
        self._open.remove(id(container))
        return None if parts and parts[-1] is _NO_DATA else parts

    def _marked(self, kind: str, value: object, **options: object) -> object:
        encoded = self._encoded(value)
        return _NO_DATA if encoded is _NO_DATA else {_KIND: kind, "value": encoded, **options}


def _has_state_dict(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _decoded(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, list | tuple):
        return type(value)(_decoded(part, device) for part in value)
    if not isinstance(value, dict):
        return value
    kind = value[_KIND]
    inner = _decoded(value["value"], torch.device("cpu") if kind == "generator" else device)
    match kind:
        case "placed":
            return inner.to(device)
        case "array":
            return inner.numpy()[()]
        case "deque":
            return deque(inner, value["maxlen"])
        case "set":
            return set(inner)
        case "dict":
            return dict(inner)
    return _State(inner)


@torch.no_grad()
def _restored(current: Any, saved: Any) -> Any:
    """Return the value for an attribute. What an optimizer or other code may also refer to is filled in place."""
    if isinstance(saved, _State):
        if generator := as_generator(current):
            generator.set_state(saved.value)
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


def _is_cache(value: object, was: _Fingerprint, now: _Fingerprint) -> bool:
    """A tensor that is new or has grown is a cache, which the module's numbers describe, or holds the user's data.

    But a running statistic often starts as None, and becomes one number or one vector.
    """
    is_statistic = not was.shapes and len(now.shapes) == 1 and sum(size > 1 for size in now.shapes[0]) < 2
    return was.shapes != now.shapes and not (is_statistic and tensors_in(value)[0].is_floating_point())


def _fingerprint(value: object) -> _Fingerprint:
    shapes = [tuple(tensor.shape) for tensor in tensors_in(value)]
    return _Fingerprint(shapes, map_tensors(lambda tensor: crc32(bit_patterns(tensor).cpu().numpy().data), value))
