"""Noticing changes in the Python state around a model, which a replay can neither see nor make."""

from collections import deque
from collections.abc import Collection, Container, Iterator, Mapping
from itertools import chain, zip_longest
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

_LONGEST = 256  # of a longer container, only the length is watched
_NEVER_READ = set(vars(nn.Module())) - {
    *("_parameters", "_buffers", "_modules"),
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
}
_ABSENT = object()


class Change(NamedTuple):
    container: str
    name: str  # as the user would write it


class Watch:
    """Remembers what some containers hold. Looking is fast enough to be done before every replay."""

    def __init__(self, containers: Mapping[str, Any], ignored: Container[str] = ()) -> None:
        self._containers = {name: each for name, each in containers.items() if name not in ignored}
        self._items = {name: _items(each) for name, each in self._containers.items()}
        self._lengths = list(map(len, self._containers.values()))
        short = [each for each in self._containers.values() if 0 < len(each) <= _LONGEST]
        self._views = [each.values() if isinstance(each, dict) else each for each in short]
        self._values = list(chain.from_iterable(self._views))

    def change(self) -> Change | None:
        lengths = list(map(len, self._containers.values()))
        if lengths == self._lengths and all(map(is_, chain.from_iterable(self._views), self._values)):
            return None
        for (name, container), was, length in zip(self._containers.items(), self._lengths, lengths, strict=True):
            pairs = zip_longest(self._items[name], _items(container), fillvalue=(None, _ABSENT))
            for (old_key, old), (key, new) in pairs:
                if old is not new and not _are_equal_values(old, new):
                    key = old_key if key is None else key
                    return Change(name, f"{name}{key}" if name.endswith(".") else f"{name}[{key!r}]")
            if was != length:
                return Change(name, name)
        self._values = list(chain.from_iterable(self._views))
        return None


def _items(container: Collection[Any]) -> list[tuple[Any, Any]]:
    if len(container) > _LONGEST:
        return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _are_equal_values(old: object, new: object) -> bool:
    return type(old) is type(new) and isinstance(old, int | float | str) and old == new


def containers_of(method: object, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return by name the attributes of a method's Trainer, of its modules and of the other objects that it holds."""
    trainer = getattr(method, "__self__", None)
    seen: set[int] = set()
    owners = [("self", trainer), *modules.items(), ("self.loss_fn", getattr(trainer, "loss_fn", None))]
    owners += [(f"self.{key}", value) for key, value in getattr(trainer, "__dict__", {}).items()]
    found = {}
    for prefix, root in owners:
        for name, owner in _parts(prefix, root):
            is_ours = owner is not trainer and type(owner).__module__.startswith("prectrain.")
            if id(owner) in seen or (is_ours and not isinstance(owner, nn.Module)):
                continue
            seen.add(id(owner))
            found[f"{name}."] = vars(owner)
            for key, value in vars(owner).items():
                if isinstance(value, dict | list | set | deque) and key not in _NEVER_READ:
                    found[f"{name}.{key}"] = value
    return found


def _parts(prefix: str, owner: object) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, nn.Module):
        yield from owner.named_modules(prefix=prefix)
    elif isinstance(getattr(owner, "__dict__", None), dict) and not isinstance(owner, Tensor):
        yield prefix, owner
