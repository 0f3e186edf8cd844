"""Optimizer state that is a tensor subclass, such as torchao's quantized moments.

A checkpoint holds the plain tensors inside, so that loading it runs no code from the file. They are reached
through `__tensor_flatten__`, the protocol that torch.compile asks of such classes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError

_TAG = "tensor_subclass"


def wraps_tensors(value: Any, plain: type) -> bool:
    """`plain` is the class of an ordinary tensor on the device."""
    return hasattr(value, "__tensor_flatten__") and type(value) is not plain


def inner_tensors(tensor: Any, plain: type) -> list[Tensor]:
    if not wraps_tensors(tensor, plain):
        return [tensor]
    return [inner for name in tensor.__tensor_flatten__()[0] for inner in inner_tensors(getattr(tensor, name), plain)]


def packed(value: Any, plain: type) -> Any:
    if not wraps_tensors(value, plain):
        return value
    names, context = value.__tensor_flatten__()
    return {
        _TAG: _name(type(value)),
        "tensors": {name: packed(getattr(value, name), plain) for name in names},
        "context": context,
        "shape": tuple(value.shape),
        "stride": value.stride(),
    }


def unpacked(value: Any, device: torch.device) -> Any:
    """Undo `packed`, with copies on `device`. The class is looked up among those imported already."""
    if not isinstance(value, dict) or _TAG not in value:
        return value
    kinds = {_name(kind): kind for kind in _subclasses(Tensor) if hasattr(kind, "__tensor_unflatten__")}
    if value[_TAG] not in kinds:
        raise PrectrainError(
            f"The checkpoint's optimizer state is a {value[_TAG]}, which this program has not imported. "
            "Install the release of that library that wrote the file, or load it with another optimizer."
        )
    tensors = {
        name: inner.to(device, copy=True) if isinstance(inner, Tensor) else unpacked(inner, device)
        for name, inner in value["tensors"].items()
    }
    return kinds[value[_TAG]].__tensor_unflatten__(tensors, value["context"], value["shape"], value["stride"])


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
