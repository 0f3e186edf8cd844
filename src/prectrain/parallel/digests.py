"""Short digests of examples, by which ranks compare their data without sending it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from prectrain.base.tensors import count_examples

_MOST_VALUES = 4096  # of one array, evenly spaced
_MOST_PARTS = 256  # of one container
_DEEPEST = 6


def leaf_digests(value: Any) -> list[int]:
    """One for each array, text and number in `value`."""
    return [_digest(leaf) for leaf in _leaves(value)]


def digest(value: Any) -> int:
    return crc32(repr(leaf_digests(value)).encode())


def example_digests(batch: Any) -> list[int]:
    """One for each example of a batch, or one for all of it where it has no rows."""
    count = count_examples(batch)
    columns = [leaf for leaf in _leaves(batch) if getattr(leaf, "ndim", 0) and len(leaf) == count]
    return [digest(list(row)) for row in zip(*columns, strict=True)] or [digest(batch)]


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, Tensor):
        if value.is_nested:
            yield from value.unbind()
        else:
            yield value.detach().to_dense()
    elif isinstance(value, np.ndarray | str | bytes | int | float | np.generic) and not _holds_objects(value):
        yield value
    elif hasattr(value, "__array_interface__") and not isinstance(value, np.ndarray):  # a PIL image
        yield np.asarray(value)
    elif depth < _DEEPEST:
        for part in islice(_parts(value), _MOST_PARTS):
            yield from _leaves(part, depth + 1)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return (value[key] for key in sorted(value, key=str))  # a dict made from a set has no fixed order
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, Sequence):
        return value
    return () if callable(value) and not hasattr(value, "to") else getattr(value, "__dict__", {}).values()


def _digest(leaf: Any) -> int:
    if not isinstance(leaf, Tensor | np.ndarray):
        return crc32(repr(leaf).encode())
    flat = leaf.reshape(-1)
    sample: Any = flat[:: len(flat) // _MOST_VALUES | 1]  # an odd step, so as not to follow one column
    if isinstance(sample, Tensor):
        sample = sample.cpu().resolve_conj().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return crc32(sample.tobytes(), crc32(repr(tuple(leaf.shape)).encode()))
