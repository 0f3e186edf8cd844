"""The batches of one step, fetched before it so that each one's share is known, even in a short last window."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.tensors import count_examples
from prectrain.run.feed import Feed
from prectrain.run.position import Fingerprint
from prectrain.run.signals import Interrupts
from prectrain.run.state import RunState
from prectrain.run.steps import Steps, Weight, weigh
from prectrain.step.engine import Engine

_MOST_WEIGHTLESS = 10_000  # batches in a row, for data that never ends


class Weighted(NamedTuple):
    batch: Any
    weight: Weight
    share: float  # of the step's gradient
    part: float = 0.0  # of the step's batches, on all ranks


class _Fetched(NamedTuple):
    """What the ranks tell each other of their windows, by rank."""

    batches: Sequence[float]
    counting: Sequence[float]  # batches with a weight
    weight: Sequence[float]
    examples: Sequence[float]
    stopped_by: Sequence[float]  # the signal that cut the fetch short


class Windows:
    def __init__(self, steps: Steps, engine: Engine, feed: Feed, state: RunState, interrupts: Interrupts) -> None:
        self.steps, self.feed, self.state, self.interrupts = steps, feed, state, interrupts
        self.engine, self.world = engine, feed.world
        self._weightless = 0
        self._filler: Any = None

    def fetch(self, size: int) -> list[Weighted] | None:
        """Return the next `size` batches, less those that count for nothing, or None at the end of the epoch."""
        position, stopped_by = self.state.position, 0
        self.feed.mark()
        try:
            batches = [] if position.exhausted else self.feed.take(size, position)
        except BaseException as error:
            self.interrupts.put_off(error)  # a signal to the whole job kills the loader's workers too
            batches, stopped_by = [], self.interrupts.number
        weighed = [weigh(self.steps, self.engine, batch) for batch in batches]
        weights = [weight.loss for weight in weighed]
        own = (len(batches), sum(map(bool, weights)), sum(weights), sum(map(count_examples, batches)), stopped_by)
        ranks = _Fetched(*zip(*self.world.exchange(own), strict=True))
        if any(ranks.stopped_by):
            raise self._stop(int(max(ranks.stopped_by)), size)
        if batches and not position.taken:
            position.data = Fingerprint.of(self.feed.source, batches[0])
        count, examples, total = (
            int(max(ranks.batches)),
            int(sum(ranks.examples)),
            sum(ranks.weight) / self.world.size,
        )
        position.taken += count
        position.examples += examples
        position.exhausted = count < size
        self.state.examples_seen += examples
        self._check_split(batches, examples, position.exhausted)
        self._weightless = 0 if total else self._weightless + count
        if not total:
            self._check_progress(ended=not count)
        if not count:
            return None
        # A batch that counts for nothing, such as one with every label masked, would have a NaN mean.
        window = [
            Weighted(batch, w, self.world.size if w.is_sum else w.loss / total, 1 / sum(ranks.counting))
            for batch, w in zip(batches, weighed, strict=True)
            if w.loss
        ]
        return window if self.world.size == 1 else window + self._padding(window, list(map(int, ranks.counting)))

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
        return [Weighted(self._filler, Weight(0.0, 0.0), 0.0)] * (max(counts) - len(window))
