"""Looking at modules and their tensors, and changing them for the length of a block."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Patch = tuple[object, str, object]
_ABSENT = object()


def dotted(*names: str) -> str:
    """Join the parts of a module's or a parameter's name. The model's own part is empty."""
    return ".".join(name for name in names if name)


def named_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return the parameters of modules that are given by prefix. A tied one stands under each of its names."""
    return {
        name: param
        for prefix, module in modules.items()
        for name, param in module.named_parameters(prefix, remove_duplicate=False)
    }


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


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the memory that `tensor` shares with its views, or None if it is lazy, sparse, sharded or quantised."""
    if nn.parameter.is_lazy(tensor) or hasattr(tensor, "placements") or tensor.layout != torch.strided:
        return None
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper counts if it only holds its values
        inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        if (inner.dtype, inner.shape) != (tensor.dtype, tensor.shape):
            return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # inside vmap
        return None


def extent(tensor: Tensor) -> range:
    """Return the positions in its storage from a tensor's first element to its last."""
    start = int(tensor.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + last + 1)


def overlapping(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Return the groups of distinct tensors that share memory, so that a write to one shows in another."""
    by_storage: dict[tuple[int, torch.dtype], list[Tensor]] = {}
    for tensor in dict.fromkeys(tensors):
        if (storage := storage_of(tensor)) is not None and not tensor.is_nested and tensor.numel():
            by_storage.setdefault((id(storage), tensor.dtype), []).append(tensor)
    groups: list[list[Tensor]] = []
    for sharers in (each for each in by_storage.values() if len(each) > 1):
        end = 0  # neighbours in one flat buffer, as an RNN's weights are, share nothing
        for tensor in sorted(sharers, key=Tensor.storage_offset):
            if extent(tensor).start >= end:
                groups.append([])
            groups[-1].append(tensor)
            end = max(end, extent(tensor).stop)
    return [group for group in groups if len(group) > 1]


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
