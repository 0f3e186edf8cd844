"""Which of a source's batches are this rank's, so that every example comes once in a pass.

The ranks' data is either split between them already, and used as it is, or the same, and sharded round-robin:

- a list, by rank 0's order of its batches;
- a loader of an indexed data set, by its sampler, so that each rank loads only its own batches;
- any other source, by reading all of it on every rank with the same random numbers.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from prectrain.base.errors import PrectrainError, one_of, user_line, warn
from prectrain.base.modules import patched
from prectrain.base.randomness import preserved_randomness, random_state, set_random_state
from prectrain.base.types import StateDict
from prectrain.parallel.digests import Repeats, digest, leaf_digests
from prectrain.parallel.link import known_to_all
from prectrain.parallel.world import World

_PROBES = 8  # examples by which data sets are compared


def checked_rank_data(value: object) -> dict[str, str]:
    """Return the Trainer's `rank_data` by kind of data."""
    given = value if isinstance(value, Mapping) else {"train": value, "val": value}
    choices = ("auto", "same", "split")
    checked = {
        one_of("rank_data key", key, ("train", "val")): one_of("rank_data", each, choices)
        for key, each in given.items()
    }
    return {"train": "auto", "val": "auto"} | checked


def is_indexed(source: object) -> bool:
    return isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)


def samplers_of(source: object) -> list[Any]:
    """Return `source` and the samplers and loaders that it wraps, outermost first."""
    found = [source]
    for part in found:
        inner = (getattr(part, name, None) for name in ("sampler", "batch_sampler", "loader", "dataloader"))
        found += [each for each in inner if isinstance(each, Iterable) and not any(each is known for known in found)]
    return found


def is_stateful(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


class Split:
    """Iterates over this rank's batches. Every rank must make one, and read as often from it as the others.

    Attributes:
        loader: what is read: the source, or a loader like it that loads only this rank's batches.
        is_split: whether the ranks were given different parts. None until the first batch has shown it.
        repeats: the check of that, until it has been made.
    """

    def __init__(
        self,
        source: Any,
        world: World,
        generators: Sequence[torch.Generator],
        stated: str,
        name: str,
        start: Callable[[Any], Iterator[Any]],
    ) -> None:
        """`generators` are the source's own, `stated` is the user's `rank_data`, and `start` begins a loader's pass."""
        self.source = self.loader = source
        self.world, self.generators, self.stated, self.name, self._start = world, generators, stated, name, start
        self.is_split: bool | None = None
        self.repeats: Repeats | None = None
        self._is_certain = stated == "same"  # that the data is the same, whatever its batches look like
        self._own_batches: _OwnBatches | None = None
        self._sends_order = False  # whether only rank 0's sampler counts
        self._random: dict[str, Any] | None = None  # a shared stream's random state, at its "start" and "now"
        self._ahead: list[Any] = []  # what a look has taken from a source that can be read only once
        samplers = (each for each in samplers_of(source) if isinstance(each, DistributedSampler))
        self._distributed: list[Any] = [sampler for sampler in samplers if sampler.num_replicas > 1]
        kind = {
            "being a list": isinstance(source, list | tuple),
            "being a plain DataLoader": type(source) is DataLoader,
            "having a length": isinstance(source, Sized),
        }
        kind |= {"being indexed": is_indexed(source), "having a DistributedSampler": bool(self._distributed)}
        world.agree(f"the {name} data", kind)
        if self._distributed or stated == "split":
            self._decide(True, "has a DistributedSampler", guessed=False)
        elif _has_comparable_sampler(source):
            self._compare_loaders()

    # Finding out whether the data is the same.

    def _decide(self, is_split: bool, evidence: str, guessed: bool = True) -> None:
        self.is_split = is_split
        if is_split:
            self.repeats = Repeats(self.world, guessed)
        if self.world.is_main and self.stated == "auto" and (self.name != "evaluation" or (is_split and guessed)):
            taken = "as already split between them" if is_split else "as the same on all, and sharded round-robin"
            other = f" If it is not, pass rank_data={'same' if is_split else 'split'!r}." if guessed else ""
            warn(f"the {self.name} data of the {self.world.size} ranks {evidence}, so it is taken {taken}.{other}")

    def _raise(self, found: str, fix: str = "Give every rank the same data, or parts that do not overlap.") -> NoReturn:
        raise known_to_all(PrectrainError(f"The ranks' {self.name} data at {user_line()} {found}. {fix}"))

    @contextmanager
    def _looking(self) -> Iterator[None]:
        """A block in which the ranks draw alike, and after which nothing has been drawn."""
        with preserved_randomness(generators=self.generators), self.world.shared_randomness(self.generators):
            yield

    def _compare_loaders(self) -> None:
        source, world = self.source, self.world
        samplers = set(world.gather(_stock_sampler(source)))
        if None in samplers:  # one of the user's own may split the data, or only shuffle it
            with self._looking():
                indices: Sequence[Any] = [index for batch in source.batch_sampler for index in batch]
            sizes = []
            is_same = self._is_certain or len(set(world.gather(digest(repr(sorted(map(repr, indices))))))) == 1
        else:
            sizes = world.gather(len(source.dataset))
            indices, is_same = range(min(sizes)), True
        is_same = is_same and self._same_examples(
            world.broadcast(indices[:: max(len(indices) // _PROBES, 1)][:_PROBES])
        )
        if is_same and len(set(sizes)) > 1 and min(sizes) >= _PROBES:
            self._raise(f"has the same examples, but {_listed(sizes)} of them")
        if not is_same or len(set(sizes)) > 1:
            if self._is_certain:
                self._raise("differs, though rank_data says that it is the same")
            self._decide(True, "differs")
            return
        options = {key: getattr(source.batch_sampler, key, None) for key in ("batch_size", "drop_last")}
        world.agree(f"the {self.name} data", options)
        self._is_certain, self._sends_order = True, None in samplers or len(samplers) > 1
        self._decide(False, "has the same examples")
        if type(source) is DataLoader:
            self._own_batches = _OwnBatches(source.batch_sampler, world)
            replaced = ("self", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
            kept = [key for key in inspect.signature(DataLoader.__init__).parameters if key not in replaced]
            self.loader = DataLoader(batch_sampler=self._own_batches, **{key: getattr(source, key) for key in kept})

    def _same_examples(self, indices: Sequence[Any]) -> bool:
        """Load each twice, to leave out the parts that an augmentation with a generator of its own changes."""
        loads = []
        for _ in range(2):
            with self._looking():
                loads.append([leaf_digests(self.source.dataset[index]) for index in indices])
        # A part that changed in any example is left out of all, since a random flip leaves half as they were.
        pairs = zip(*loads, strict=True)
        changed = {n for pair in pairs for n, (a, b) in enumerate(zip(*pair, strict=False)) if a != b}
        changed = changed.union(*self.world.gather(changed))
        kept = [[part for n, part in enumerate(example) if n not in changed] for example in loads[0]]
        return all(other == kept for other in self.world.gather(kept))

    def _list_order(self) -> list[int] | None:
        """Return where this rank's list has rank 0's batches, or None if it does not have them."""
        own = [digest(batch) for batch in self.source]
        ranks = self.world.gather(own)
        counts = [Counter(each) for each in ranks]
        same = all(each == counts[0] for each in counts)
        if not same and not self._is_certain:
            shared = max((each & counts[0]).total() for each in counts[1:])
            if self.is_split is False or 2 * shared > min(map(len, ranks)):
                self._raise(
                    f"is alike only in part: of {_listed(list(map(len, ranks)))} batches, {shared} are the same"
                )
        if self.is_split is None:
            self._decide(not (same or self._is_certain), "has the same batches" if same else "differs")
        places: dict[int, list[int]] = {}
        for index in reversed(range(len(own))):
            places.setdefault(own[index], []).append(index)
        return [places[each].pop() for each in ranks[0]] if same else None

    def _compare_first(self, first: list[Any], failed: bool) -> None:
        digests, failures = zip(*self.world.exchange([digest(first), failed]), strict=True)
        if not any(failures):
            same = len(set(digests)) == 1
            self._decide(not (same or self._is_certain), "begins with the same batch" if same else "differs")

    def _look_ahead(self) -> None:
        source = self.source
        if isinstance(source, list | tuple):
            self._list_order()
            return
        with self._looking():
            state = copy.deepcopy(source.state_dict()) if is_stateful(source) else None
            first = list(islice(source, 1))
            if is_stateful(source):
                source.load_state_dict(state)
            elif isinstance(source, Iterator):
                self._ahead = first
        self._compare_first(first, failed=False)

    # A pass.

    def _unpadded(self) -> AbstractContextManager[None]:
        """Return a context in which a DistributedSampler gives each example once, so that ranks may get unlike shares.

        One that drops the last examples still does so in training.
        """
        patches = []
        for sampler in self._distributed:
            if (size := len(sampler.dataset)) < sampler.total_size or self.name != "training":
                own = len(range(sampler.rank, size, sampler.num_replicas))
                patches += [(sampler, "total_size", size), (sampler, "num_samples", own)]
        return patched(patches)

    def length(self) -> int:
        """Return this rank's number of batches, or that of the rank with most. Raise TypeError if it is unknown."""
        with self._unpadded():
            length = len(self.loader)
        if self.is_split is None:
            self._look_ahead()
        return length if self.is_split or self._own_batches is not None else -(-length // self.world.size)

    def __iter__(self) -> Iterator[Any]:
        world, first, error = self.world, self._ahead, None
        if self.is_split and self.stated == "split" and not self._distributed:
            return self._start(self.loader)
        if isinstance(self.source, list | tuple):
            order = None if self.is_split else self._list_order()
            if self.is_split or order is not None:
                return iter(self.source) if order is None else (self.source[n] for n in order[world.rank :: world.size])
        with world.shared_randomness(self.generators), self._unpadded():
            if self._own_batches is not None and self._sends_order:
                self._own_batches.batches = world.broadcast(list(self.source.batch_sampler))
            self._ahead = []
            try:
                rest = self._start(self.loader)
                first = first or list(islice(rest, 1))
            except Exception as caught:  # kept for the first fetch, where a signal may explain it
                rest, error = _failing(caught), caught
            if self.is_split is None:
                self._compare_first(first, failed=error is not None)
            batches = chain(first, rest)
            if self._own_batches is not None or self.is_split is not False:
                return batches
            self._random = dict.fromkeys(("start", "now"), random_state())
            return self._round_robin(batches)

    def _round_robin(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Read a batch for every rank, so that the source stands at the same place on all, and keep this rank's."""
        world = self.world
        while True:
            try:
                round_, error = self._read_alike(batches, world.size), None
            except BaseException as caught:
                round_, error = [], caught
            digests, failures = zip(*world.exchange([digest(round_), error is not None]), strict=True)
            if error:
                raise error
            if any(failures):
                return
            if len(set(digests)) > 1:
                if not self._is_certain:
                    self._raise(
                        "began with the same batch, but differs later",
                        "If each rank has its own part, pass rank_data='split'. If all have the same data, with "
                        "random numbers of their own, pass rank_data='same', and rank 0's batches are used.",
                    )
                round_ = world.broadcast(round_)
            yield from round_[world.rank : world.rank + 1]
            if len(round_) < world.size:  # some ranks have no batch, and will not ask again
                return

    def _read_alike(self, batches: Iterator[Any], count: int) -> list[Any]:
        """Read with the stream's own copy of the global generators, which keeps a shuffle buffer alike on all ranks."""
        assert self._random
        own, start, read = random_state(), self._random["start"], []
        set_random_state(self._random["now"])
        try:
            return (read := list(islice(batches, count)))
        finally:
            now = random_state()
            self._random = {"start": start, "now": now}
            if len(read) < count and self.world.is_main:  # as in one process, generators that only it uses go on
                own |= {key: now[key] for key in now if digest(own[key]) == digest(start[key])}
            set_random_state(own)

    # Sources with a state_dict, which go on from the middle of a pass.

    def state_dict(self) -> StateDict:
        return {"is_split": self.is_split, "random": self._random}

    def resumed(self, state: StateDict) -> Iterator[Any]:
        """Return the rest of a pass. Unlike `iter`, this reads nothing ahead."""
        if self.is_split is None:
            self.is_split = state["is_split"]
        with self.world.shared_randomness(self.generators), self._unpadded():
            batches = self._start(self.loader)
            self._random = state["random"] or dict.fromkeys(("start", "now"), random_state())
            return batches if self.is_split else self._round_robin(batches)


class _OwnBatches:
    """A batch sampler with this rank's share of another's batches."""

    def __init__(self, batches: Any, world: World) -> None:
        self.batches, self.world = batches, world

    def __iter__(self) -> Iterator[Any]:
        return islice(self.batches, self.world.rank, None, self.world.size)

    def __len__(self) -> int:
        return len(range(self.world.rank, len(self.batches), self.world.size))


def _stock_sampler(loader: DataLoader[Any]) -> str | None:
    """Return the name of the loader's sampler, if it is torch's or torchdata's over the whole data set."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    is_stock = all(
        type(each).__module__.startswith(("torch.", "torchdata.")) for each in (sampler, loader.batch_sampler)
    )
    name = type(sampler).__name__
    return name if is_stock and name in ("SequentialSampler", "RandomSampler") else None


def _has_comparable_sampler(source: Any) -> bool:
    """Only its batches can tell for an endless sampler, or a subclass's own, which may have state."""
    if not is_indexed(source) or source.batch_sampler is None:
        return False
    try:
        len(source)
    except TypeError:  # a loader has a __len__ even where its sampler has none
        return False
    return type(source) is DataLoader or _stock_sampler(source) is not None


def _listed(numbers: Sequence[int]) -> str:
    return " and ".join(map(str, dict.fromkeys(numbers)))


def _failing(error: Exception) -> Iterator[Any]:
    raise error
    yield
