"""Which of a source's batches are this rank's, so that every example comes once in a pass."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from prectrain.base.errors import PrectrainError, notice, one_of, user_line
from prectrain.parallel.dealing import DrawnAlike, OwnBatches, own_share, rounds_of, with_batches
from prectrain.parallel.digests import digest
from prectrain.parallel.link import known_to_all
from prectrain.parallel.loaders import PROBES, compare, is_indexed, looking, whole_sampler
from prectrain.parallel.repeats import Repeats
from prectrain.parallel.world import World


def checked_rank_data(value: Any) -> dict[str, str]:
    """Return the Trainer's `rank_data` by kind of data."""
    given = value if isinstance(value, Mapping) else {"train": value, "val": value}
    choices = ("auto", "same", "split")
    checked = {
        one_of("rank_data key", key, ("train", "val")): one_of("rank_data", each, choices)
        for key, each in given.items()
    }
    return {"train": "auto", "val": "auto"} | checked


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
        parts: Sequence[Any],
        generators: Sequence[torch.Generator],
        stated: str,
        name: str,
        start: Callable[[Any], Iterator[Any]],
    ) -> None:
        """`parts` are the source and its samplers, and `generators` theirs. `stated` is the user's `rank_data`."""
        self.source = self.loader = source
        self.world, self.generators, self.stated, self.name = world, generators, stated, name
        self._start = start
        self.is_split: bool | None = None
        self.repeats: Repeats | None = None
        self._sampler: OwnBatches | None = None
        self._orders_differ = False  # so that rank 0's has to be sent
        self._certain = stated == "same"  # that the data is the same, whatever its batches look like
        self._stream: DrawnAlike | None = None
        self._ahead: list[Any] = []  # what a look has taken from a source that can be read only once
        own_sampler = any(isinstance(p, DistributedSampler) and p.num_replicas > 1 for p in parts)
        plain = type(source) is DataLoader and is_indexed(source) and source.batch_sampler is not None
        kind = "a DataLoader" if plain else "a list" if isinstance(source, list | tuple) else "another iterable"
        kind += " with a DistributedSampler" * own_sampler + " of an indexed data set" * is_indexed(source)
        world.agree(f"the {name} data", {"its kind": kind, "having a length": isinstance(source, Sized)})
        if own_sampler and name != "training" and plain and source.batch_size:  # its padding would count twice
            self._load_own(BatchSampler(range(len(source.dataset)), source.batch_size, drop_last=False))
            self.is_split = False
        elif own_sampler or stated == "split":
            self._decide(True, "has a DistributedSampler" * own_sampler, guessed=False)
        # A subclass's sampler may have state, so unless it is a stock one, only its batches can tell.
        elif plain or (is_indexed(source) and whole_sampler(source)):
            self._compare_loaders(plain)

    def _decide(self, is_split: bool, evidence: str, guessed: bool = True) -> None:
        self.is_split = is_split
        if is_split:
            self.repeats = Repeats(self.world, guessed)
        if self.world.is_main and self.stated == "auto" and (is_split or self.name != "evaluation"):
            taken = "as already split between them" if is_split else "as the same on all, and dealt out in turn"
            other = f" If it is not, pass rank_data={'same' if is_split else 'split'!r}." * guessed
            notice(f"the {self.name} data of the {self.world.size} ranks {evidence}, so it is taken {taken}.{other}")

    def _refuse(self, found: str, fix: str = "Give every rank the same data, or parts that do not overlap.") -> None:
        raise known_to_all(PrectrainError(f"The ranks' {self.name} data at {user_line()} {found}. {fix}"))

    def _compare_loaders(self, plain: bool) -> None:
        found, batches = (compare(self.source, self.world, self.generators, self._certain), self.source.batch_sampler)
        if found.same_examples and len(found.sizes) > 1 and min(found.sizes) >= PROBES:
            self._refuse(f"has the same examples, but {_listed(found.sizes)} of them")
        if not found.same_examples or len(found.sizes) > 1:
            if self._certain:
                self._refuse("differs, though rank_data says that it is the same")
            self._decide(True, "differs")
            return
        keys = ("batch_size", "drop_last")
        self.world.agree(f"the {self.name} data", {key: getattr(batches, key, None) for key in keys})
        self._certain, self._orders_differ = True, found.orders_differ
        self._decide(False, "has the same examples")
        if plain:
            self._load_own(batches, draws_all_along=not whole_sampler(self.source))

    def _load_own(self, batches: Any, draws_all_along: bool = False) -> None:
        self._sampler = OwnBatches(batches, self.world, draws_all_along)
        self.loader = with_batches(self.source, self._sampler)

    # A pass.

    def length(self) -> int:
        """The number of batches of the rank that has most. Raises TypeError if that is unknown."""
        length = len(self.loader)
        if self.is_split is None:
            self._look_ahead()
        dealt = not self.is_split and not self._sampler
        return -(-length // self.world.size) if dealt else length

    def _look_ahead(self) -> None:
        source = self.source
        if isinstance(source, list | tuple):
            self._list_order()
            return
        with looking(self.world, self.generators):
            stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
            state = copy.deepcopy(source.state_dict()) if stateful else None
            first = list(islice(source, 1))
            if stateful:
                source.load_state_dict(state)
            elif isinstance(source, Iterator):
                self._ahead = first
        self._compare_first(first, failed=False)

    def _compare_first(self, first: list[Any], failed: bool) -> None:
        digests, failures = zip(*self.world.exchange([digest(first), failed]), strict=True)
        if not any(failures):
            same = len(set(digests)) == 1
            self._decide(not (same or self._certain), "begins with the same batch" if same else "differs")

    def __iter__(self) -> Iterator[Any]:
        world, first, error = self.world, self._ahead, None
        if self.is_split and self.stated == "split":
            return self._start(self.loader)
        if isinstance(self.source, list | tuple):
            order = None if self.is_split else self._list_order()
            if self.is_split or order is not None:
                return iter(self.source) if order is None else (self.source[n] for n in order[world.rank :: world.size])
        with world.shared_randomness(self.generators):
            if self._sampler and self._orders_differ:
                self._sampler.batches = world.broadcast(list(self.source.batch_sampler))
            self._ahead = []
            try:
                rest = self._start(self.loader)
                first = first or list(islice(rest, 1))
            except Exception as caught:  # kept for the first fetch, where a signal may explain it
                rest, error = _raising(caught), caught
            if self.is_split is None:
                self._compare_first(first, failed=error is not None)
            batches = chain(first, rest)
            return batches if self._sampler or self.is_split is not False else self._dealt(batches)

    def _list_order(self) -> list[int] | None:
        """Return where this rank's list has rank 0's batches, or None if it does not have them."""
        own = [digest(batch) for batch in self.source]
        ranks = self.world.gather(own)
        counts = [Counter(each) for each in ranks]
        same = all(each == counts[0] for each in counts)
        if not same and not self._certain:
            shared = max((each & counts[0]).total() for each in counts[1:])
            if self.is_split is False or 2 * shared > min(map(len, ranks)):
                self._refuse(
                    f"is alike only in part: of {_listed(list(map(len, ranks)))} batches, {shared} are the same"
                )
        if self.is_split is None:
            self._decide(not (same or self._certain), "has the same batches" if same else "differs")
        places: dict[int, list[int]] = {}
        for index in reversed(range(len(own))):
            places.setdefault(own[index], []).append(index)
        return [places[each].pop() for each in ranks[0]] if same else None

    def _dealt(self, batches: Iterator[Any], state: dict[str, Any] | None = None) -> Iterator[Any]:
        self._stream = DrawnAlike(rounds_of(batches, self.world), self.world, state)
        return own_share(self._checked(self._stream), self.world)

    def _checked(self, rounds: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """Compare each round. If the data is certainly the same, rank 0's stands wherever a rank has another."""
        while True:
            try:
                round_, error = next(rounds, []), None
            except BaseException as caught:
                round_, error = [], caught
            digests, failures = zip(*self.world.exchange([digest(round_), error is not None]), strict=True)
            if error:
                raise error
            if any(failures):
                return
            if len(set(digests)) > 1:
                if not self._certain:
                    self._refuse(
                        "began with the same batch, but differs later",
                        "If each rank has its own part, pass rank_data='split'. If all have the same data, with "
                        "random numbers of their own, pass rank_data='same', and rank 0's batches are used.",
                    )
                round_ = self.world.broadcast(round_)
            yield round_
            if len(round_) < self.world.size:  # some ranks have no batch, and will not ask again
                next(rounds, None)
                return

    # Sources with a state_dict, which go on from the middle of a pass.

    def state_dict(self) -> dict[str, Any]:
        return {"is_split": self.is_split, "random": self._stream.state if self._stream else None}

    def resumed(self, state: Mapping[str, Any]) -> Iterator[Any]:
        """Return the rest of a pass. Unlike `iter`, this reads nothing ahead."""
        if self.is_split is None:
            self.is_split = state["is_split"]
        with self.world.shared_randomness(self.generators):
            batches = self._start(self.loader)
            return batches if self.is_split else self._dealt(batches, state["random"])


def _listed(numbers: Sequence[int]) -> str:
    return " and ".join(map(str, dict.fromkeys(numbers)))


def _raising(error: Exception) -> Iterator[Any]:
    raise error
    yield
