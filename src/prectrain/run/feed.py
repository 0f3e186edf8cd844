"""This rank's batches: split across ranks, and able to return to any position after a restart."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

from prectrain.base.errors import PrectrainError, notice
from prectrain.base.randomness import preserved_randomness, random_state, set_random_state
from prectrain.base.tensors import named_tensors
from prectrain.parallel.world import World

_MOST_DRAWS = 1000  # of 5 kB each
_LONGEST_REPLAY = 20_000  # batches of earlier epochs that are loaded again to restore persistent workers


@dataclass
class Position:
    """Where training stands in its data.

    A position is found again by drawing the same random numbers, and dropping the batches already used.
    """

    taken: int = 0  # batches of this epoch, on each rank
    exhausted: bool = False
    starts: list[dict[str, Any]] = field(default_factory=list)  # the generators at the start of each epoch
    draws: dict[int, torch.Tensor] = field(default_factory=dict)  # torch's generator before certain batches
    generators: list[torch.Tensor] | None = None  # these two are set only by a checkpoint
    loader: Any = None


def check_batches(name: str, source: object) -> None:
    is_dataset = isinstance(source, Dataset) and not isinstance(source, IterableDataset)
    if (
        is_dataset
        or isinstance(source, str)
        or not (isinstance(source, Iterable) or hasattr(source, "__getitem__"))
    ):
        raise PrectrainError(
            f"{name} must be an iterable of batches, such as a DataLoader or a list, but is a "
            f"{type(source).__name__}.{' Wrap it: DataLoader(dataset, batch_size=64).' * is_dataset}"
        )


class Feed:
    def __init__(self, source: Any, world: World, exact: bool = False) -> None:
        """With `exact`, no example may come twice, as DistributedSampler's padding would have it."""
        self.source = self.loader = source
        self.world = world
        samplers = [
            getattr(source, "sampler", None),
            getattr(getattr(source, "batch_sampler", None), "sampler", None),
        ]
        self._parts = list({id(part): part for part in (source, *samplers) if part is not None}.values())
        generators = [getattr(part, "generator", None) for part in self._parts]
        self.generators = list({id(g): g for g in generators if isinstance(g, torch.Generator)}.values())
        self.stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self.persistent = bool(getattr(source, "persistent_workers", False))
        self._stride: bool | None = False  # whether to take every n-th batch; None until the first is seen
        self._iterator: Iterator[Any] = iter(())
        # A stream may reshuffle at any point, from a generator that dropout draws on too.
        indexed = isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)
        self._may_reshuffle = not (indexed or self.stateful or isinstance(source, list | tuple))
        self._after_fetch: torch.Tensor | None = None
        if world.size > 1:
            self._split(exact)

    def _split(self, exact: bool) -> None:
        source = self.source
        by_sampler = any(isinstance(part, DistributedSampler) for part in self._parts)
        indexed = type(source) is DataLoader and not isinstance(source.dataset, IterableDataset)
        if not indexed or source.batch_sampler is None:
            self._stride = False if by_sampler else None
        elif by_sampler and exact and source.batch_size:
            in_order = BatchSampler(range(len(source.dataset)), source.batch_size, drop_last=False)
            self.loader = _with_batches(source, _EveryNth(in_order, self.world))
        elif not by_sampler:
            with preserved_randomness(), self.world.shared_randomness(self.generators):
                states = self.generator_states()
                indices = list(islice(source.batch_sampler, 1))
                first = [source.dataset[index] for batch in indices for index in batch[:1]]
                self.set_generator_states(states)
            if self._same_on_all_ranks(first, indices):
                self.loader = _with_batches(source, _EveryNth(source.batch_sampler, self.world))

    def _same_on_all_ranks(self, sample: Any, indices: Any = None) -> bool:
        """Data that the user has split already must not be split again, or most of it would be lost."""
        digest = hashlib.sha256(repr(indices).encode())
        for _, tensor in named_tensors(sample):
            digest.update(
                tensor.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
            )
        same = len(set(self.world.gather(digest.digest()))) == 1
        if not same and self.world.is_main:
            notice("the ranks were given different data, so it is taken as already split between them.")
        return same

    def _own_length(self) -> int:
        if self._stride is None and hasattr(self.loader, "__len__"):
            with preserved_randomness(), self.world.shared_randomness(self.generators):
                self._stride = self.stateful or self._same_on_all_ranks(list(islice(self.loader, 1)))
        return -(-len(self.loader) // (self.world.size if self._stride else 1))

    def length(self) -> int | None:
        """Return the number of batches of the rank that has most, if that is known."""
        try:
            return max(self.world.gather(self._own_length()))
        except TypeError:
            return None

    def __iter__(self) -> Iterator[Any]:
        if self.world.size == 1:
            return iter(self.loader)
        with self.world.shared_randomness(self.generators):
            iterator = iter(self.loader)
            first = list(islice(iterator, 1))
        if self._stride is None:
            self._stride = self._same_on_all_ranks(first)
        batches = chain(first, iterator)
        return _every_nth(batches, self.world) if self._stride else batches

    def open(self, epoch: int, position: Position, device: torch.device, carry_on: bool = False) -> None:
        """Start an epoch at `position`. With `carry_on`, the source stands there already."""
        resumed = position.generators is not None
        if self.persistent and resumed and epoch:
            with preserved_randomness(device):
                self._restore_workers(epoch, position)
        has_state = self.stateful and position.loader is not None
        if resumed and (position.exhausted or not position.taken):
            self._restore_between_epochs(position, has_state, device)
        if not position.taken:
            start = {"global": random_state(), "own": self.generator_states()}
            position.starts = [*position.starts, start] if self.persistent else [start]
            self._set_epoch(epoch)
            self._iterator = iter(self)
        elif not position.exhausted:
            with preserved_randomness(device):
                self._rewind(epoch, position.starts[-1])
                if has_state:
                    self.source.load_state_dict(position.loader)
                self._iterator = iter(self)
                if has_state:
                    self.set_generator_states(position.generators or [])
                elif not carry_on:
                    self._replay(position)
        position.generators = position.loader = None

    def _restore_between_epochs(self, position: Position, has_state: bool, device: torch.device) -> None:
        if has_state:
            self.source.load_state_dict(position.loader)
            # torchdata's applies its state, and draws, in the next iter.
            if isinstance(self.source, DataLoader):
                with preserved_randomness(device):
                    iter(self.source)
        self.set_generator_states(position.generators or [])

    def _replay(self, position: Position) -> None:
        if len(position.draws) == _MOST_DRAWS:
            notice(
                "this data draws random numbers all along, so its order may differ here. Give it a state_dict."
            )
        for index in range(position.taken):
            if index in position.draws:
                torch.set_rng_state(position.draws[index])
            next(self._iterator, None)

    def _restore_workers(self, epoch: int, position: Position) -> None:
        """Persistent workers are seeded once, so their generators depend on every batch that they have made."""
        earlier = position.starts[:epoch]
        if len(earlier) < epoch or epoch * (self.length() or 0) > _LONGEST_REPLAY:
            notice("persistent workers restart their random numbers here; without them, resuming is exact.")
            iter(self)
            return
        for number, start in enumerate(earlier):
            self._rewind(number, start)
            for _ in self:
                pass

    def _rewind(self, epoch: int, start: dict[str, Any]) -> None:
        set_random_state(start["global"])
        self.set_generator_states(start["own"])
        self._set_epoch(epoch)

    def generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.generators]

    def set_generator_states(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self.generators, states, strict=False):
            generator.set_state(state.clone())

    def _set_epoch(self, epoch: int) -> None:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def take(self, count: int, position: Position) -> list[Any]:
        if not self._may_reshuffle or len(position.draws) == _MOST_DRAWS:
            return list(islice(self._iterator, count))
        before, previous = torch.get_rng_state(), self._after_fetch
        batches = list(islice(self._iterator, count))
        self._after_fetch = torch.get_rng_state()
        # A replay comes to the same numbers by itself, unless something else has drawn since the last fetch.
        if not before.equal(self._after_fetch) and (previous is None or not before.equal(previous)):
            position.draws[position.taken] = before
        return batches

    def close(self) -> None:
        """Let the workers of an unfinished epoch end."""
        self._iterator = iter(())

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint needs besides the position."""
        return {
            "generators": self.generator_states(),
            "loader": self.source.state_dict() if self.stateful else None,
        }


def _every_nth(items: Iterable[Any], world: World) -> Iterator[Any]:
    """Read whole rounds, so that the source stands at the same place on every rank."""
    iterator = iter(items)
    while round_ := list(islice(iterator, world.size)):
        yield from round_[world.rank : world.rank + 1]


class _EveryNth:
    """A batch sampler with this rank's share of another's batches, so that it loads no others."""

    def __init__(self, batches: Any, world: World) -> None:
        self.batches, self.world = batches, world

    def __iter__(self) -> Iterator[Any]:
        return _every_nth(self.batches, self.world)

    def __len__(self) -> int:
        return len(range(self.world.rank, len(self.batches), self.world.size))


def _with_batches(loader: DataLoader[Any], batches: _EveryNth) -> DataLoader[Any]:
    replaced = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
    keys = [
        key for key in inspect.signature(DataLoader.__init__).parameters if key not in ("self", *replaced)
    ]
    return DataLoader(batch_sampler=batches, **{key: getattr(loader, key) for key in keys})
