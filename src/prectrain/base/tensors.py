"""Walking any container of tensors.

torch's pytree does not serve for batches: it takes a dataclass, a `BatchEncoding` or any other class that nobody has
registered for a leaf, and it rebuilds containers in which nothing has changed.
"""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from prectrain.base.types import Batch

_SCALARS = frozenset({bool, int, float, str, type(None)})


class Deferred:
    """A tensor that is made only when it is needed, so that a checkpoint is written one tensor at a time."""

    def __init__(self, make: Callable[[], Tensor], shape: torch.Size, dtype: torch.dtype) -> None:
        self.make, self.shape, self.dtype = make, shape, dtype


def copied(state: Any) -> Any:
    """Return `state` with tensors of its own, which stay as they are while training goes on."""
    return map_tensors(
        lambda tensor: tensor.detach().clone(), state, lambda leaf: leaf.make() if isinstance(leaf, Deferred) else leaf
    )


def map_tensors(fn: Callable[[Tensor], Any], value: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """Return `value` with `fn` applied to each tensor in it, and `other` to each other leaf.

    Containers keep their type and are never changed in place. One in which nothing changes is returned as is.
    """
    if isinstance(value, Tensor):
        return fn(value)
    parts = _parts(value)
    if parts is None:
        return other(value) if other else value
    changed = {}
    for key, part in parts.items():
        mapped = map_tensors(fn, part, other)
        if mapped is not part:
            changed[key] = mapped
    return _rebuild(value, changed) if changed else value


def in_builtin_containers(value: object) -> object:
    """Return `value` in tuples and dicts alone, for a file that a process without the user's classes will read."""
    parts = None if isinstance(value, Tensor) else _parts(value)
    if parts is None:
        return value
    plain = {key: in_builtin_containers(part) for key, part in parts.items()}
    return tuple(plain.values()) if isinstance(value, tuple | list | deque) else plain


def leaves(value: object) -> list[object]:
    """Return everything in `value` that is no container, in the order of `map_tensors`."""
    parts = None if isinstance(value, Tensor) else _parts(value)
    if parts is None:
        return [value]
    found: list[object] = []
    for part in parts.values():
        found += [part] if type(part) is Tensor else leaves(part)
    return found


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def concatenated(batches: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Return one batch with the examples of all. Raise ValueError or RuntimeError if they do not fit together.

    `sizes` are their numbers of examples. Of a scalar, such as a loss that a model returns, the mean is taken.
    """
    first, pairs = batches[0], list(zip(batches, sizes, strict=True))
    if isinstance(first, Tensor):
        return torch.cat(list(batches)) if first.ndim else sum(each * size for each, size in pairs) / sum(sizes)
    if isinstance(first, list | tuple) and all(len(batch) == size for batch, size in pairs):
        has_rows = all(
            any(each.shape[:1] == (size,) for each in tensors_in(item)) for batch, size in pairs for item in batch
        )
        if not has_rows:  # an item for each example
            return [item for batch in batches for item in batch]
    parts = [_parts(batch) for batch in batches]
    if parts[0] is None:
        if any(batch is not first and batch != first for batch in batches):
            raise ValueError(f"cannot concatenate values of type {type(first).__name__}")
        return first
    columns = zip(*((each or {}).values() for each in parts), strict=True)
    return _rebuild(first, {key: concatenated(column, sizes) for key, column in zip(parts[0], columns, strict=True)})


def named_leaves(value: object, name: str = "batch") -> Iterator[tuple[str, object]]:
    """Yield each of `leaves` with the expression that reaches it, such as batch[0]['mask']."""
    parts = None if isinstance(value, Tensor) else _parts(value)
    if parts is None:
        yield name, value
        return
    for key, part in parts.items():
        by_index = isinstance(key, int) or isinstance(value, Mapping)
        yield from named_leaves(part, f"{name}[{key!r}]" if by_index else f"{name}.{key}")


def named_tensors(value: object, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    return ((path, leaf) for path, leaf in named_leaves(value, name) if isinstance(leaf, Tensor))


def count_examples(batch: Batch) -> int:
    """Return the batch size: the length of the first tensor, or of a list with one item per example."""
    if type(batch) in (tuple, list) and batch and type(batch[0]) is Tensor and (shape := batch[0].shape):
        return shape[0]  # the usual case, which should cost a small model nothing
    count = _count(batch, top=True)
    return 1 if count is None else count


def _count(value: Any, top: bool = False) -> int | None:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[0] if value.ndim else None
    if isinstance(graphs := getattr(value, "num_graphs", None), int):
        return graphs
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    parts = list((_parts(value) or {}).values())
    if not top and isinstance(value, list | tuple) and parts and all(isinstance(part, str) for part in parts):
        return len(parts)
    for part in parts:
        if top and _is_per_example(part, parts):
            return len(part)
        if (count := _count(part)) is not None:
            return count
    return None


def _is_per_example(part: Any, siblings: list[Any]) -> bool:
    """A detector's images are a list as long as its targets. Two views of one batch are not."""
    if not isinstance(part, list | tuple) or not part or not all(isinstance(item, Tensor) for item in part):
        return False
    lengths = {len(other) for other in siblings if other is not part and _has_length(other)}
    return lengths == {len(part)} and not isinstance(part, PackedSequence)


def _has_length(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.dim() > 0)


def describe(value: object, name: str = "batch") -> str:
    """Return the shapes and dtypes in `value`, for an error message."""
    found = [
        f"{path}: {str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
        for path, tensor in named_tensors(value, name)
    ]
    return ", ".join(found[:8] + ["..."] * (len(found) > 8)) or f"a {type(value).__name__} with no tensors"


def is_castable(tensor: Tensor) -> bool:
    """Whether a policy decides this tensor's dtype. Float8 values go with scales that only their owner knows."""
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1


def upcast_half(tensor: Tensor) -> Tensor:
    """Return a half-precision tensor in fp32, and any other as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def is_finite(tensor: Tensor) -> bool:
    tensor = tensor.detach()
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    # A sum is several times cheaper than isfinite, but can overflow by itself.
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())


def whole(tensor: Tensor) -> Tensor:
    """Return all of a tensor. A DTensor is gathered, for which every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, and any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def placed_like(tensor: Tensor, like: Any) -> Tensor:
    """Return `tensor` on the device of `like`, and if that is a DTensor, sharded as it is."""
    if not hasattr(like, "full_tensor"):
        return whole(tensor).to(like.device)
    from torch.distributed.tensor import DTensor, distribute_tensor  # slow to import

    mesh, placements = like.device_mesh, like.placements
    if not isinstance(tensor, DTensor):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    own = tensor.to_local().to(like.device)  # a shard from a checkpoint is on the CPU
    return DTensor.from_local(own, mesh, placements, shape=like.shape, stride=like.stride())


def bit_patterns(tensor: Tensor) -> Tensor:
    """Return a tensor's values as a flat tensor of integers."""
    values = tensor.detach().to_dense().resolve_conj().contiguous().reshape(-1)
    return values.view({1: torch.int8, 2: torch.int16}.get(values.element_size(), torch.int32))


def checksum(tensor: Tensor) -> Tensor:
    """Return a number by which to tell later whether a tensor was written to.

    One sum would wrap round when 512 values all double, or all change sign. That of an odd number of them cannot.
    """
    bits = bit_patterns(tensor)
    odd, rest = (part.sum(dtype=torch.int32).long() for part in bits.tensor_split([len(bits) // 2 | 1]))
    return odd * 2**32 + rest


def _parts(value: Any) -> dict[Any, Any] | None:
    if type(value) in _SCALARS:
        return None
    if isinstance(value, PackedSequence):  # torch wants batch_sizes on the CPU whatever the device
        return {0: value.data, 2: value.sorted_indices, 3: value.unsorted_indices}
    if isinstance(value, (tuple, list, deque)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _rebuild(value: Any, changed: dict[Any, Any]) -> Any:
    kind = type(value)
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if kind is list:
        return [changed.get(index, item) for index, item in enumerate(value)]
    if kind is dict:
        return {**value, **changed}
    if isinstance(value, (list, deque, dict, UserDict)):
        result = copy.copy(value)
        for key, part in changed.items():
            result[key] = part
        return result
    if isinstance(value, Mapping):  # a shallow copy of an unknown mapping would share its storage
        entries = {**value, **changed}
        for build in (lambda: kind(entries), lambda: kind(**entries)):
            try:
                return build()
            except TypeError:
                continue
        return entries
    result = copy.copy(value)
    for key, part in changed.items():
        object.__setattr__(result, key, part)  # also reaches frozen dataclasses
    return result
