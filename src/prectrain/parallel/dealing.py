"""Dealing out batches in turn, from a source that every rank reads for itself."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from prectrain.base.randomness import random_state, set_random_state
from prectrain.parallel.world import World


def rounds_of(items: Iterable[Any], world: World) -> Iterator[list[Any]]:
    """Read whole rounds, so that the source stands at the same place on every rank."""
    iterator = iter(items)
    while round_ := list(islice(iterator, world.size)):
        yield round_


def own_share(rounds: Iterable[list[Any]], world: World) -> Iterator[Any]:
    for round_ in rounds:
        yield from round_[world.rank : world.rank + 1]


class DrawnAlike:
    """An iterator whose source draws on a copy of the global generators, as they are when this is made.

    Made while the ranks share their random numbers, it keeps a shuffle buffer in the same order on all of them,
    whatever else they draw in between.
    """

    def __init__(self, items: Iterator[Any], world: World, state: dict[str, Any] | None = None) -> None:
        self.items, self.world = items, world
        self.state = state or dict.fromkeys(("start", "now"), random_state())

    def __iter__(self) -> "DrawnAlike":
        return self

    def __next__(self) -> Any:
        own, start = random_state(), self.state["start"]
        set_random_state(self.state["now"])
        try:
            return next(self.items)
        except StopIteration:
            if self.world.is_main:  # generators that only the source uses go on from here, as in one process
                own |= {key: now for key, now in random_state().items() if _equal(own[key], start[key])}
            raise
        finally:
            self.state = {"start": start, "now": random_state()}
            set_random_state(own)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple):
        return all(map(_equal, first, second))
    return first.equal(second) if isinstance(first, Tensor) else bool(first == second)


class OwnBatches:
    """A batch sampler with this rank's share of another's batches, so that it loads no others."""

    def __init__(self, batches: Any, world: World, draws_all_along: bool = False) -> None:
        self.batches, self.world, self.draws_all_along = batches, world, draws_all_along

    def __iter__(self) -> Iterator[Any]:
        rounds = rounds_of(self.batches, self.world)
        first = list(islice(rounds, 1))
        rest = DrawnAlike(rounds, self.world) if self.draws_all_along else rounds
        yield from own_share(chain(first, rest), self.world)

    def __len__(self) -> int:
        return len(range(self.world.rank, len(self.batches), self.world.size))


def with_batches(loader: DataLoader[Any], batches: OwnBatches) -> DataLoader[Any]:
    replaced = ("self", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
    keys = [key for key in inspect.signature(DataLoader.__init__).parameters if key not in replaced]
    return DataLoader(batch_sampler=batches, **{key: getattr(loader, key) for key in keys})
