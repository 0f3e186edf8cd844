"""Short digests of examples, by which ranks compare their data without sending it."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError, user_line, warn
from prectrain.base.tensors import count_examples, named_leaves
from prectrain.parallel.link import known_to_all
from prectrain.parallel.world import World

_MOST_VALUES = 4096  # of one array, evenly spaced, and of the leaves of one object
_DEEPEST = 3  # objects within objects
_EXAMPLES, _STEPS = 2048, 100  # on each rank, at which repeats are counted if the epoch has not ended


def leaf_digests(value: object) -> list[int]:
    """Return a digest for each array, text and number in `value`."""
    return [_digest(leaf) for leaf in _values(value)]


def digest(value: object) -> int:
    return crc32(repr(leaf_digests(value)).encode())


def example_digests(batch: object) -> list[int]:
    """Return a digest for each example of a batch, or one for all of it where it has no rows."""
    count = count_examples(batch)
    columns = [leaf for leaf in _values(batch) if getattr(leaf, "ndim", 0) and len(leaf) == count]
    return [crc32(repr(list(map(_digest, row))).encode()) for row in zip(*columns, strict=True)] or [digest(batch)]


def _values(value: object, depth: int = 0) -> Iterator[Any]:
    """Yield the leaves by name, since a dict made from a set has no fixed order, and look inside other objects."""
    for _, leaf in sorted(islice(named_leaves(value), _MOST_VALUES), key=lambda pair: pair[0]):
        if isinstance(leaf, Tensor):
            yield from leaf.unbind() if leaf.is_nested else [leaf.detach().to_dense()]
        elif isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            yield from _values(leaf.tolist(), depth)
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            yield leaf
        elif hasattr(leaf, "__array_interface__"):  # an array, or a PIL image
            yield np.asarray(leaf)
        elif depth < _DEEPEST and hasattr(leaf, "__dict__") and (hasattr(leaf, "to") or not callable(leaf)):
            yield from _values(vars(leaf), depth + 1)


def _digest(leaf: Any) -> int:
    if not isinstance(leaf, Tensor | np.ndarray):
        return crc32(repr(leaf).encode())
    flat = leaf.reshape(-1)
    sample: Any = flat[:: len(flat) // _MOST_VALUES | 1]  # an odd step, so as not to follow one column
    if isinstance(sample, Tensor):
        sample = sample.cpu().resolve_conj().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return crc32(sample.tobytes(), crc32(repr(tuple(leaf.shape)).encode()))


class Repeats:
    """Compares the ranks' first examples. If the split was only `guessed`, many repeats are an error."""

    def __init__(self, world: World, guessed: bool) -> None:
        self.world, self.guessed = world, guessed
        self._digests: list[int] = []
        self._examples = self._steps = 0

    def add(self, batches: Iterable[object], examples: int, ended: bool) -> bool:
        """Take this rank's batches of a step with so many `examples` in all. Return whether the check was made."""
        self._digests += [each for batch in batches for each in example_digests(batch)[:_EXAMPLES]]
        self._examples, self._steps = self._examples + examples, self._steps + 1
        due = ended or self._steps == _STEPS or self._examples >= _EXAMPLES * self.world.size
        if due:
            self._check(self.world.gather(self._digests))
        return due

    def _check(self, ranks: list[list[int]]) -> None:
        size, total, distinct = len(ranks), sum(map(len, ranks)), sum(len(set(each)) for each in ranks)
        across, within = distinct - len(set().union(*ranks)), total - distinct
        # Data with duplicates, or drawn with replacement, repeats size - 1 times as often across ranks as within.
        # A DistributedSampler pads with fewer examples than there are ranks.
        if across < 4 * (size - 1) * within + 4 * size:
            return
        found = f"{across} of the first {total} training examples at {user_line()} also came on another rank"
        if self.guessed and 4 * across >= total / size:
            raise known_to_all(
                PrectrainError(
                    f"{found}, though the ranks' data had looked split between them. If all are meant to have the "
                    "same data, make it with the same seed on each, or for a list or a stream pass "
                    "rank_data='same'. To train on it as it is, pass rank_data='split'."
                )
            )
        if self.world.is_main:
            warn(f"{found}, so some are trained on more than once in an epoch.")
