"""Parameters as another plan stores them, without a second copy of the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.torch_internals import (
    gradient_hooks,
    make_wrapper_subclass,
    no_function_override,
    no_torch_function,
    schema_of,
    tree_map_only,
)

_LARGEST_COPY = 2**14  # elements of a parameter that is simply copied


def stand_in(param: Tensor, value: Callable[[], Tensor], dtype: torch.dtype, copy: bool = False) -> nn.Parameter:
    """Return a parameter like `param` that holds `value()` in `dtype`. Unless `copy`, a large one holds no memory."""
    source = _Source(lambda: value().to(param.device, dtype, copy=True))
    if copy or param.numel() <= _LARGEST_COPY:
        data = source.read()
    else:
        meta = torch.empty_strided(param.shape, param.stride(), dtype=dtype, device="meta")
        data = _Converted(meta, param.device, source, lambda whole: whole)
    result = nn.Parameter(data, param.requires_grad)
    for hook in gradient_hooks(param):
        result.register_hook(hook)
    return result


def memory_of(tensor: Tensor) -> object:
    """Return an object that a tensor shares with its views."""
    return tensor.source if isinstance(tensor, _Converted) else tensor.untyped_storage()


class _Source:
    """Makes a value for each use, until something writes to it."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make = make
        self.kept: Tensor | None = None

    def read(self, keep: bool = False) -> Tensor:
        value = self.make() if self.kept is None else self.kept
        if keep:
            self.kept = value
        return value


class _Converted(Tensor):
    """A weight, or a view of one, that is converted for each operation. Autograd saves this, and so no memory."""

    meta: Tensor
    source: _Source
    view_of: Callable[[Tensor], Tensor]

    __torch_function__ = no_function_override  # type: ignore[assignment]

    def __new__(
        cls, meta: Tensor, device: torch.device, source: _Source, view_of: Callable[[Tensor], Tensor]
    ) -> "_Converted":
        tensor: Any = make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        tensor.meta, tensor.source, tensor.view_of = meta, source, view_of
        return tensor

    def __init__(self, *args: object) -> None:
        pass

    def value(self, keep: bool = False) -> Tensor:
        return self.view_of(self.source.read(keep))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with no_torch_function():  # the policy's rules are for the model's own calls
            if func.is_view and isinstance(base := args[0], cls):
                meta = func(base.meta, *args[1:], **kwargs)
                if isinstance(meta, Tensor):
                    return cls(meta, base.device, base.source, lambda x: func(base.view_of(x), *args[1:], **kwargs))
            writes = schema_of(func).is_mutable
            written = tree_map_only(cls, lambda each: each.value(keep=writes), args[:1])
            others, kwargs = tree_map_only(cls, cls.value, (args[1:], kwargs))
            return func(*written, *others, **kwargs)

    # What does not go through the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)

    def data_ptr(self) -> int:
        return self.value(keep=True).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.value(keep=True).numpy(force=force)

    def tolist(self) -> Any:
        return self.value().tolist()
