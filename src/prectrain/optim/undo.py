"""Undoing a step whose gradients were not finite, though the host took it without knowing.

What is on the device is put back there, under a flag, within the step. What is on the host is put back from a
`Snapshot`, once the flag has been read.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.torch_internals import foreach_add_, foreach_mul, foreach_mul_

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ON_DEVICE = object()


@contextmanager
def masked(finite: Tensor | None, tensors: Iterable[Any]) -> Iterator[None]:
    """Undo the block's writes to `tensors`, which must not overlap, unless `finite`.

    `where` would take a kernel for each tensor. Multiplying bit patterns by 0 or 1 takes three for all.
    """
    if finite is None:
        yield
        return
    bits = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.device == finite.device:
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            kind = _INTEGERS[real.element_size()]
            bits[kind].append(real.detach().view(kind))
    before = {kind: foreach_mul(views, (~finite).to(kind)) for kind, views in bits.items()}
    yield
    for kind, views in bits.items():
        foreach_mul_(views, finite.to(kind))
        foreach_add_(views, before[kind])


@contextmanager
def masked_optimizer(finite: Tensor, optimizer: Optimizer, weights: list[Tensor]) -> Iterator[None]:
    """As `masked`, for `weights` and all that an optimizer holds, which may overlap or be replaced."""

    def parts(value: Any) -> list[Tensor]:
        if not isinstance(value, Tensor) or value.device != finite.device or value.layout != torch.strided:
            return []
        return _inner_tensors(value, plain=type(finite))

    places = [weights, *_containers([optimizer], Optimizer)]
    before = [{key: [part.detach().clone() for part in parts(value)] for key, value in _items(each)} for each in places]
    yield
    for container, copies in zip(places, before, strict=True):
        for key, value in _items(container):
            for now, old in zip(parts(value), copies.get(key, ()), strict=False):
                if now.shape == old.shape:
                    torch.where(finite, now.detach(), old.to(now.dtype), out=now.detach())


def wraps_tensors(value: Any, plain: type) -> bool:
    """`plain` is the class of an ordinary tensor on the device."""
    return hasattr(value, "__tensor_flatten__") and type(value) is not plain


def _inner_tensors(tensor: Any, plain: type) -> list[Tensor]:
    if not wraps_tensors(tensor, plain):
        return [tensor]
    return [inner for name in tensor.__tensor_flatten__()[0] for inner in _inner_tensors(getattr(tensor, name), plain)]


class Snapshot:
    """The numbers, keys and CPU scalars in `roots` and in the objects of type `into` that they hold."""

    def __init__(self, roots: list[Any], into: type, with_tensors: bool = False) -> None:
        """`with_tensors` also notes which tensors are held, and so keeps those alive that get replaced."""

        def kept(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.is_cpu and not value.dim():
                return value.clone()
            return value if with_tensors else _ON_DEVICE

        self._contents = [
            (each, {key: kept(value) for key, value in _items(each)})
            for each in _containers(roots, into)
            if not isinstance(each, tuple)
        ]

    def restore(self) -> None:
        for container, contents in self._contents:
            now = dict(_items(container))
            restored = {}
            for key, value in contents.items():
                if isinstance(value, Tensor) and not value.dim():
                    restored[key] = value.clone()  # it may be restored again
                elif value is not _ON_DEVICE or key in now:
                    restored[key] = now[key] if value is _ON_DEVICE else value
            container.clear()
            if isinstance(container, dict):
                container.update(restored)
            else:
                container.extend(restored.values())


def _containers(roots: list[Any], into: type) -> list[Any]:
    found, waiting = {}, [root if isinstance(root, dict | list) else vars(root) for root in roots]
    while waiting:
        container = waiting.pop()
        if id(container) not in found:
            found[id(container)] = container
            for key, value in _items(container):
                if isinstance(value, into):
                    waiting.append(vars(value))
                elif isinstance(value, dict | list | tuple) and not (isinstance(key, str) and key == "params"):
                    waiting.append(value)
    return list(found.values())


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)
