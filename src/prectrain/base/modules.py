"""Looking at modules, and changing them for the length of a block."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

Patch = tuple[object, str, Any]
_ABSENT = object()


def dotted(*names: str) -> str:
    """Join the parts of a module's or a parameter's name. The model's own part is empty."""
    return ".".join(name for name in names if name)


def forward_of(module: nn.Module) -> object:
    return inspect.getattr_static(type(module), "forward")  # a TorchScript class raises on plain access


def is_stock(module: nn.Module) -> bool:
    return getattr(forward_of(module), "__module__", "").startswith("torch.nn.")


def entry_modules(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield the outermost modules that have a forward: a ModuleDict of two networks gives both."""
    for module in modules:
        if forward_of(module) is nn.Module.forward:
            yield from entry_modules(module.children())
        else:
            yield module


@contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Shadow attributes on instances for the block. Hooks would do, but Ctrl-C skips their second half."""
    before = [vars(owner).get(key, _ABSENT) for owner, key, _ in patches]
    try:
        for owner, key, value in patches:
            vars(owner)[key] = value
        yield
    finally:
        for (owner, key, _), old in zip(patches, before, strict=True):
            if old is _ABSENT:
                vars(owner).pop(key, None)
            else:
                vars(owner)[key] = old
