"""This rank's batches, and the way back to any position in them after a restart."""

import copy
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.randomness import preserved_randomness, random_state, set_generator_states, set_random_state
from prectrain.base.tensors import count_examples, named_tensors
from prectrain.base.torch_internals import end_workers, persistent_workers, set_resume_message
from prectrain.parallel.split import Split, is_indexed, is_stateful, samplers_of
from prectrain.parallel.world import World

_MOST_DRAWS = 1000  # of 5 kB each
_UNKNOWN = torch.empty(0, dtype=torch.uint8, device="cpu")


@dataclass(frozen=True)
class Fingerprint:
    """Enough of a data set to tell it from another, whatever its batch size. None stands for unknown.

    Attributes:
        size: its number of examples.
        digest: of the first example of a pass.
        batch_size: of the first batch of a pass.
    """

    size: int | None = None
    digest: str | None = None
    batch_size: int | None = None

    @classmethod
    def of(cls, source: object, first_batch: object) -> "Fingerprint":
        digest = hashlib.sha256()
        for _, tensor in named_tensors(first_batch):
            if tensor.layout == torch.strided and not tensor.is_nested:
                row = torch.atleast_1d(tensor.detach())[:1].cpu().resolve_conj().flatten().clone()
                digest.update(row.view(torch.uint8).numpy())
        return cls(_size(source), digest.hexdigest(), count_examples(first_batch))

    def has_other_size(self, source: object) -> bool:
        return self.size is not None and _size(source) not in (None, self.size)


def _size(source: Any) -> int | None:
    if isinstance(source, list | tuple):
        return sum(map(count_examples, source))
    has_size = is_indexed(source) and source.batch_sampler is not None and hasattr(source.dataset, "__len__")
    return len(source.dataset) if has_size else None


@dataclass
class Position:
    """Where training stands in its data.

    A position is found again by drawing the same random numbers, and dropping the batches already used.
    """

    taken: int = 0  # batches of this epoch, on each rank
    examples: int = 0  # in those, on all ranks
    data: Fingerprint = field(default_factory=Fingerprint)
    exhausted: bool = False
    starts: list[dict[str, Any]] = field(default_factory=list)  # the last has the generators at the epoch's start
    draws: dict[int, torch.Tensor] = field(default_factory=dict)  # torch's generator before certain batches
    generators: list[torch.Tensor] | None = None  # these three are set only by a checkpoint
    loader: Any = None
    split: dict[str, Any] | None = None


def check_batches(name: str, source: object) -> None:
    is_dataset = (isinstance(source, Dataset) and not isinstance(source, IterableDataset)) or _holds_rows(source)
    if is_dataset or isinstance(source, str) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        hint = " Wrap it: DataLoader(dataset, batch_size=64)." if is_dataset else ""
        raise PrectrainError(
            f"{name} must be an iterable of batches, such as a DataLoader or a list, but is a "
            f"{type(source).__name__}.{hint}"
        )


def _holds_rows(source: Any) -> bool:
    """Whether this is a Hugging Face data set of examples, and not of the batches that its `batch` method makes."""
    if not hasattr(source, "column_names") or not hasattr(source, "with_format"):
        return False
    if isinstance(source, Mapping):
        raise PrectrainError(
            f"This {type(source).__name__} holds the splits {', '.join(source)}. Wrap one in a DataLoader."
        )
    ranks = [getattr(value, "ndim", 0) for row in islice(source.with_format("numpy"), 1) for value in row.values()]
    return bool(ranks) and (min(ranks) == 0 or max(ranks) < 2)


class _WorkerSeed:
    """Seeds a loader's worker as it arrives there, in the message by which torch starts the worker's next pass."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __reduce__(self) -> tuple[Callable[[int], None], tuple[int]]:
        return _seed_worker, (self.seed,)


def _seed_worker(seed: int) -> None:
    if worker := get_worker_info():
        own = int(np.random.SeedSequence([seed, worker.id]).generate_state(1)[0])
        torch.default_generator.manual_seed(own)
        random.seed(own)
        np.random.seed([own, 1])  # with one number, its stream would be torch's


class ResumableLoader:
    """Reads `source`, which is any iterable of batches, and can go on from a `Position` in it."""

    def __init__(self, source: Any, world: World, rank_data: str = "auto", name: str = "training") -> None:
        """`name` is training, validation or evaluation."""
        self.source, self.world = source, world
        self._parts = samplers_of(source)
        generators = [getattr(part, "generator", None) for part in self._parts]
        self.generators = list({id(g): g for g in generators if isinstance(g, torch.Generator)}.values())
        self.stateful = is_stateful(source)
        self.number = 0  # tells a pass from the others of the run. The first has 0.
        self._iterator: Iterator[object] = iter(())
        self._begun: Iterator[object] | None = None  # a pass of a generator, which cannot be started again
        self._before_peek: dict[str, Any] | None = None
        self.continues = False  # whether the user has shown that a position is one in this data
        self.in_place = False  # whether the source stands at that position already
        # A stream may reshuffle at any point, from a generator that dropout draws on too.
        self._may_reshuffle = not (is_indexed(source) or self.stateful or isinstance(source, list | tuple))
        self._after_draws = _UNKNOWN  # torch's generator as the stream last left it
        self._mark: tuple[dict[str, Any], dict[str, Any] | None] | None = None
        self.split = Split(source, world, self.generators, rank_data, name, self._start) if world.size > 1 else None
        self.sharded = self.split.loader if self.split else source  # what this rank reads

    def length(self) -> int | None:
        """Return the number of batches of the rank that has most, if that is known."""
        try:
            own = self.split.length() if self.split else len(self.source)
        except TypeError:
            own = -1
        lengths = [int(each) for (each,) in self.world.exchange([own])]
        return None if -1 in lengths else max(lengths)

    def __iter__(self) -> Iterator[object]:
        return iter(self.split) if self.split else self._start(self.source)

    def _start(self, loader: Any) -> Iterator[object]:
        """Start a pass. Persistent workers are seeded for it, so that it does not depend on the passes before it."""
        if not (isinstance(loader, DataLoader) and loader.persistent_workers):
            return iter(loader)
        if not self.number and not self.stateful:
            end_workers(loader)  # torch seeds the new ones
        elif persistent_workers(loader) is None and not self.stateful:
            with preserved_randomness(generators=self.generators):  # an uninterrupted run has its workers already
                iter(loader)
        if (workers := persistent_workers(loader)) is None:
            return iter(loader)
        # The seed follows from the generators, but is not drawn: a hand-written loop draws nothing here.
        state = torch.cat([torch.get_rng_state(), *self.generator_states()])
        set_resume_message(workers, _WorkerSeed(crc32(state.numpy().data, self.number)))
        try:
            return iter(loader)
        finally:
            set_resume_message(workers, None)

    def follow(self, earlier: "ResumableLoader | None", position: Position, resumed: bool) -> None:
        """Take over from that of an earlier `fit`, which stopped at `position`."""
        self.continues = resumed or (earlier is not None and earlier.is_over(self.source))
        if earlier is not None and earlier.source is self.source:
            self.in_place = isinstance(self.source, Iterator)
            if self.stateful and position.taken and not position.loader:
                snapshot = earlier.snapshot()
                position.loader, position.split = snapshot["loader"], snapshot["split"]

    def is_over(self, source: object) -> bool:
        """Whether `source` is this loader's, or a loader of the same data set."""
        return getattr(source, "dataset", source) is getattr(self.source, "dataset", self.source)

    def open(self, epoch: int, position: Position, device: torch.device) -> bool:
        """Start an epoch at `position`. Return False instead if that is a place in other data."""
        resumed, has_state = position.generators is not None, self.stateful and position.loader is not None
        if position.taken and self.world.any(position.data.has_other_size(self.source)):
            return False
        self.number, self._after_draws = epoch, _UNKNOWN
        if resumed and (position.exhausted or not position.taken):
            self._restore_between_epochs(position, has_state, device)
        if not position.taken:
            position.starts = [{"global": random_state(), "own": self.generator_states()}]
            self._set_epoch(epoch)
            self._iterator, self._begun = self._begun or iter(self), None
            self._after_draws = torch.get_rng_state()
        elif not position.exhausted:
            with preserved_randomness(device):
                own = self.generator_states()
                self._rewind(epoch, position.starts[-1])
                if has_state:
                    self._resume_from_state(position)
                else:
                    self._iterator = iter(self)
                    if not self.in_place and not self._skip_to(position):
                        self.set_generator_states(own)
                        return False
        position.generators = position.loader = position.split = None
        self.in_place = False
        return True

    def _resume_from_state(self, position: Position) -> None:
        self.source.load_state_dict(position.loader)
        self._iterator = self.split.resumed(position.split) if self.split and position.split else iter(self)
        self.set_generator_states(generators := position.generators or [])
        if self.split:  # for a checkpoint before the next fetch, as a batch may have been read ahead
            self._before_peek = {"generators": generators, "loader": position.loader, "split": position.split}

    def mark(self) -> None:
        """Note what `undo_fetch` needs. A fetch that succeeds here is void if a signal ends another rank's."""
        if self.split:
            # Only a loader's workers can be killed under it, and a loader with workers keeps its state ready.
            has_workers = self.stateful and bool(getattr(self.source, "num_workers", None))
            self._mark = random_state(), self.snapshot() if has_workers else None

    def undo_fetch(self, position: Position) -> bool:
        """Go back to the mark, as far as a checkpoint is concerned. Return whether the source's state allows it."""
        if self._mark:
            set_random_state(self._mark[0])
            self._before_peek = self._mark[1] or self._before_peek
        if not position.taken:
            self._undo_open(position)
        return not self.stateful or bool(position.taken and self._mark and self._mark[1])

    def _undo_open(self, position: Position) -> None:
        """Put the generators back as they were before an epoch of which nothing was used."""
        set_random_state(position.starts[-1]["global"])
        self.set_generator_states(position.starts.pop()["own"])

    def _restore_between_epochs(self, position: Position, has_state: bool, device: torch.device) -> None:
        if has_state:
            self.source.load_state_dict(position.loader)
            # torchdata's applies its state, and draws, in the next iter.
            if isinstance(self.source, DataLoader):
                with preserved_randomness(device):
                    iter(self.source)
        self.set_generator_states(position.generators or [])

    def _skip_to(self, position: Position) -> bool:
        """Drop the batches that were used, unless the first shows that this is other data."""
        if 0 in position.draws:
            torch.set_rng_state(position.draws[0])
        first = list(islice(self._iterator, 1))
        self._iterator = chain(first, self._iterator)
        was, now = position.data, Fingerprint.of(self.source, first[0] if first else None)
        if self.world.any(self.world.is_main and was.digest not in (None, now.digest)):
            if not self.continues:
                self._begun = self._iterator if isinstance(self.source, Iterator) else None
                return False
            warn("this epoch's first example is not what it was, so its order or its augmentation differs now.")
        if self.world.any(was.batch_size not in (None, now.batch_size)):
            self._skip_examples(position)
        else:
            self._fast_forward(position)
        position.data = now
        return True

    def _fast_forward(self, position: Position) -> None:
        if len(position.draws) == _MOST_DRAWS:
            warn("this data draws random numbers all along, so its order may differ here. Give it a state_dict.")
        for index in range(position.taken):
            if index and index in position.draws:
                torch.set_rng_state(position.draws[index])
            next(self._iterator, None)

    def _skip_examples(self, position: Position) -> None:
        """With another batch size, drop only batches all of whose examples were used."""
        used, iterator = position.examples, self._iterator
        position.taken, position.examples, position.draws = 0, 0, {}
        for batch in chain(iterator, repeat(None)):
            count = int(sum(n for (n,) in self.world.exchange([0 if batch is None else count_examples(batch)])))
            if not count or position.examples + count > used:
                self._iterator = chain([] if batch is None else [batch], iterator)
                break
            position.taken, position.examples = position.taken + 1, position.examples + count
        again = f", so {used - position.examples} come again" if used > position.examples else ""
        warn(
            f"the batches have another size now. The epoch goes on after its first {position.examples} examples{again}."
        )

    def _rewind(self, epoch: int, start: dict[str, Any]) -> None:
        set_random_state(start["global"])
        self.set_generator_states(start["own"])
        self._set_epoch(epoch)

    def generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.generators]

    def set_generator_states(self, states: list[torch.Tensor]) -> None:
        set_generator_states(self.generators, states)

    def _set_epoch(self, epoch: int) -> None:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def peek(self, position: Position) -> bool:
        """Return whether there is another batch, which stays to be taken."""
        before = self.snapshot()
        ahead = self.take(1, position)
        self._iterator, self._before_peek = chain(ahead, self._iterator), before if ahead else None
        return bool(ahead)

    def take(self, count: int, position: Position) -> list[object]:
        self._before_peek = None
        if not self._may_reshuffle or len(position.draws) == _MOST_DRAWS:
            return list(islice(self._iterator, count))
        before = torch.default_generator.get_state()
        batches = list(islice(self._iterator, count))
        if not before.equal(after := torch.default_generator.get_state()):
            # Fast-forwarding comes to the same numbers by itself, unless something else has drawn since the stream did.
            if not before.equal(self._after_draws):
                position.draws[position.taken] = before
            self._after_draws = after
        return batches

    def close(self) -> None:
        """Let the workers of an unfinished epoch end."""
        self._iterator = iter(())

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint needs besides the position."""
        return self._before_peek or {
            "generators": self.generator_states(),
            "loader": copy.deepcopy(self.source.state_dict()) if self.stateful else None,
            "split": self.split.state_dict() if self.split and self.stateful else None,
        }
