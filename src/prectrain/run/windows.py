"""The batches of one step, fetched before it so that each one's share is known, even in a short last window."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.randomness import random_state, set_random_state
from prectrain.base.tensors import count_examples
from prectrain.run.feed import Feed
from prectrain.run.position import Fingerprint
from prectrain.run.signals import Interrupts
from prectrain.run.state import RunState
from prectrain.run.steps import Steps, Weigher, Weight
from prectrain.step.engine import Engine

_MOST_WEIGHTLESS = 10_000  # batches in a row, for data that never ends


class Weighted(NamedTuple):
    batch: Any
    weight: Weight
    examples: int
    share: float  # of the step's gradient
    part: float = 0.0  # of the step's batches, on all ranks


class Windows:
    def __init__(self, steps: Steps, engine: Engine, feed: Feed, state: RunState, interrupts: Interrupts) -> None:
        self.feed, self.state, self.interrupts = feed, state, interrupts
        self.weigher, self.world = Weigher(steps, engine), feed.world
        self._weightless = 0
        self._filler: Any = None

    def open(self, device: torch.device) -> bool:
        """Call `Feed.open`. If a signal kills the workers while they start or replay, stop as if it had not begun."""
        feed, state, opened, stopped_by = self.feed, self.state, False, 0
        position = replace(state.position, starts=list(state.position.starts))
        randomness, generators = random_state(), feed.generator_states()
        try:
            opened = feed.open(state.epoch, state.position, device)
        except BaseException as error:
            self.interrupts.put_off(error)
            stopped_by = self.interrupts.number
        if stopped_by := int(max(number for (number,) in self.world.exchange([stopped_by]))):
            state.position = position
            set_random_state(randomness)
            feed.set_generator_states(generators)
            raise self.interrupts.exception(stopped_by, resumable=not feed.stateful or position.loader is not None)
        return opened

    def fetch(self, size: int) -> list[Weighted] | None:
        """Return the next `size` batches, less those that count for nothing, or None at the end of the epoch."""
        feed, ranks, position, stopped_by = self.feed, self.world.size, self.state.position, 0
        if ranks > 1:
            feed.mark()
        try:
            batches = [] if position.exhausted else feed.take(size, position)
        except BaseException as error:
            self.interrupts.put_off(error)  # a signal to the whole job kills the loader's workers too
            batches, stopped_by = [], self.interrupts.number
        count, examples, total, counted = len(batches), 0, 0.0, []
        for batch, weight in zip(batches, self.weigher.weigh_step(batches), strict=True):
            own_examples = count_examples(batch)
            examples, total = examples + own_examples, total + weight.loss
            if weight.loss:  # a batch that counts for nothing, as with every label masked, would have a NaN mean
                counted.append((batch, weight, own_examples))
        counts = [len(counted)]
        if ranks > 1:
            told = self.world.exchange((count, examples, total, len(counted), stopped_by))
            fetched, seen, totals, counting, stops = zip(*told, strict=True)
            count, examples, total = int(max(fetched)), int(sum(seen)), sum(totals) / ranks
            counts, stopped_by = list(map(int, counting)), int(max(stops))
        if stopped_by:
            raise self._stop(stopped_by, size)
        if batches and not position.taken:
            position.data = Fingerprint.of(feed.source, batches[0])
        position.taken += count
        position.examples += examples
        position.exhausted = count < size
        self.state.examples_seen += examples
        if ranks > 1:
            self._check_split(batches, examples, position.exhausted)
        self._weightless = 0 if total else self._weightless + count
        if not total:
            self._check_progress(ended=not count)
        if not count:
            return None
        window = [
            Weighted(batch, weight, own_examples, ranks if weight.is_sum else weight.loss / total, 1 / sum(counts))
            for batch, weight, own_examples in counted
        ]
        return window if ranks == 1 else window + self._padding(window, counts)

    def peek(self) -> bool:
        """Return whether any rank has another batch."""
        more, stopped_by = False, 0
        self.feed.mark()
        try:
            more = self.feed.peek(self.state.position)
        except BaseException as error:
            self.interrupts.put_off(error)
            stopped_by = self.interrupts.number
        anywhere, stopped_by = (int(max(each)) for each in zip(*self.world.exchange([more, stopped_by]), strict=True))
        if stopped_by:
            raise self._stop(stopped_by, 1)
        if not anywhere:
            self._check_split([], 0, ended=True)
        return bool(anywhere)

    def _check_split(self, batches: list[Any], examples: int, ended: bool) -> None:
        split = self.feed.split
        if split and split.repeats and split.repeats.add(batches, examples, ended):
            split.repeats = None

    def _stop(self, number: int, size: int) -> BaseException:
        # A loader's own state may have counted batches that were fetched, and are now lost.
        resumable = self.feed.undo_fetch(self.state.position) or size == self.world.size == 1
        return self.interrupts.exception(number, resumable)

    def _check_progress(self, ended: bool) -> None:
        taken, epoch = self.state.position.taken, self.state.epoch
        if ended and not taken and epoch:
            raise PrectrainError(
                f"The training data at {user_line()} is empty in epoch {epoch + 1}. A generator can be read only "
                "once: pass a list, a DataLoader or another object with __iter__."
            )
        if ended and not taken:
            raise PrectrainError(
                f"The training data at {user_line()} is empty: it gave no batches. Check the data set, and that "
                "drop_last does not drop its only batch."
            )
        if self._weightless >= (taken if ended else _MOST_WEIGHTLESS):
            raise PrectrainError(
                f"The run at {user_line()} cannot advance: {self._weightless} batches in a row have a weight of 0, as "
                "they have no rows or every label is ignored. Check the data, and batch_weight if you override it."
            )

    def _padding(self, window: list[Weighted], counts: list[int]) -> list[Weighted]:
        """Every rank must join every exchange, so one that is short of batches repeats one at weight zero."""
        self._filler = window[-1].batch if window else self._filler
        if min(counts) == 0 < max(counts):
            donor = counts.index(max(counts))
            self._filler = self.world.broadcast(self._filler, donor)
        return [Weighted(self._filler, Weight(0.0, 0.0), 0, 0.0)] * (max(counts) - len(window))
