"""Telling whether the ranks' loaders of an indexed data set give the same examples, without running them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from prectrain.base.randomness import preserved_randomness
from prectrain.parallel.digests import digest, leaf_digests
from prectrain.parallel.world import World

PROBES = 8  # examples by which data sets are compared
_WHOLE_SAMPLERS = ("SequentialSampler", "RandomSampler")  # torch's, and torchdata's


class LoaderComparison(NamedTuple):
    same_examples: bool  # among those that were looked at
    orders_differ: bool
    sizes: Sequence[int] = ()


def is_indexed(source: Any) -> bool:
    return isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)


def whole_sampler(loader: DataLoader[Any]) -> str | None:
    """Return the name of the loader's sampler, if it is a stock one over the whole data set."""
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    modules = [type(each).__module__ for each in (sampler, batches) if each is not None]
    is_stock = all(module.startswith(("torch.", "torchdata.")) for module in modules)
    return type(sampler).__name__ if is_stock and type(sampler).__name__ in _WHOLE_SAMPLERS else None


@contextmanager
def looking(world: World, generators: Sequence[torch.Generator]) -> Iterator[None]:
    """A block in which the ranks draw alike, and after which nothing has been drawn."""
    states = [generator.get_state() for generator in generators]
    with preserved_randomness(), world.shared_randomness(generators):
        yield
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


def compare(loader: Any, world: World, generators: Sequence[torch.Generator], stated_same: bool) -> LoaderComparison:
    if sampler := whole_sampler(loader):
        sizes, samplers = zip(*world.gather((len(loader.dataset), sampler)), strict=True)
        same = _same_examples(loader.dataset, _spaced(range(min(sizes))), world, generators)
        return LoaderComparison(same, len(set(samplers)) > 1, list(dict.fromkeys(sizes)))
    # A sampler of the user's own may split the data, or only shuffle it by a generator that is not shared.
    ends = _has_length(loader.batch_sampler)
    with looking(world, generators):
        indices = [index for batch in islice(loader.batch_sampler, None if ends else PROBES) for index in batch]
    own = digest(repr(indices)), digest(repr(sorted(map(repr, indices))))
    orders_differ, contents_differ = (len(set(each)) > 1 for each in zip(*world.exchange(own), strict=True))
    if orders_differ and not (ends and (stated_same or not contents_differ)):
        return LoaderComparison(False, True)
    probes = world.broadcast(_spaced(indices))
    return LoaderComparison(_same_examples(loader.dataset, probes, world, generators), orders_differ)


def _same_examples(dataset: Any, indices: Sequence[Any], world: World, generators: Sequence[torch.Generator]) -> bool:
    """Each is loaded twice, to leave out the parts that an augmentation with a generator of its own changes."""
    loads = []
    for _ in range(2):
        with looking(world, generators):
            loads.append([leaf_digests(dataset[index]) for index in indices])
    # A part that changed in any example is left out of all, since a random flip leaves half as they were.
    changed = {n for pair in zip(*loads, strict=True) for n, (a, b) in enumerate(zip(*pair, strict=False)) if a != b}
    ranks, changes = zip(*world.gather((loads[0], changed)), strict=True)
    changed = changed.union(*changes)
    kept = [[[part for n, part in enumerate(example) if n not in changed] for example in rank] for rank in ranks]
    return all(rank == kept[0] for rank in kept)


def _has_length(batches: Any) -> bool:
    try:
        len(batches)
    except TypeError:  # BatchSampler has a __len__ even where its sampler has none
        return False
    return True


def _spaced(items: Sequence[Any]) -> list[Any]:
    return list(items[:: max(len(items) // PROBES, 1)][:PROBES])
