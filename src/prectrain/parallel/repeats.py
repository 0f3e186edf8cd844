"""Checking that data which is taken as split between the ranks really is."""

from collections.abc import Iterable
from typing import Any

from prectrain.base.errors import PrectrainError, notice, user_line
from prectrain.parallel.digests import example_digests
from prectrain.parallel.link import known_to_all
from prectrain.parallel.world import World

_EXAMPLES, _STEPS = 2048, 100  # on each rank, at which the check is made if the epoch has not ended


class Repeats:
    """Compares the ranks' first examples. If the split was only `guessed`, many repeats are refused."""

    def __init__(self, world: World, guessed: bool) -> None:
        self.world, self.guessed = world, guessed
        self._digests: list[int] = []
        self._examples = self._steps = 0

    def add(self, batches: Iterable[Any], examples: int, ended: bool) -> bool:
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
            notice(f"{found}, so some are trained on more than once in an epoch.")
