"""The micro-batches of one step, each with its loss weight.

They are all fetched before the step, so that each one's share is known even in the short last step of an epoch.
"""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.randomness import random_state, set_random_state
from prectrain.base.tensors import count_examples
from prectrain.passes.outcome import MicroBatch, Step
from prectrain.run.averages import WeightedBatch
from prectrain.run.loader import Fingerprint, ResumableLoader
from prectrain.run.signals import Interrupts
from prectrain.run.state import RunState, Steps, is_default
from prectrain.step.denominators import CountRules, Denominators, Watched, has_one_label_per_example
from prectrain.step.engine import Engine

_MOST_WEIGHTLESS = 10_000  # batches in a row, for data that never ends


class LossWeights:
    """Gives each batch the weight with which accumulation and averages equal one large batch.

    Attributes:
        measures: whether the loss is the user's own, so that only running it shows what it is a mean over.
    """

    def __init__(self, steps: Steps, engine: Engine, training: bool = True) -> None:
        self.steps, self.engine, self.training = steps, engine, training
        self._has_own_weight = not is_default(steps, "batch_weight")
        self._has_own_loss = not is_default(steps, "compute_loss")
        self._has_own_step = not is_default(steps, "train_step" if training else "eval_step")

    @property
    def measures(self) -> bool:
        weighting = self.engine.weighting
        is_own = self._has_own_loss or not weighting.is_known
        return is_own and not self._has_own_weight and (not self.training or len(self.engine.optimizers) == 1)

    def weigh(self, batch: object) -> WeightedBatch:
        """Return a batch with its weights, as far as they are known without running it."""
        engine = self.engine
        examples = count_examples(batch)
        weight: float = examples
        if self._has_own_weight or engine.layout.is_named:
            weight = float(self.steps.batch_weight(batch))
            if not 0 <= weight < math.inf:
                raise PrectrainError(f"batch_weight must return a finite number of at least 0, but returned {weight}.")
        if self._has_own_weight or self._has_own_loss:
            return WeightedBatch(batch, examples, weight, weight)
        # Labels that are on the device already are not waited for where only a training log would gain by it.
        may_wait = engine.settings.accumulate > 1 or engine.world.size > 1 or not self.training
        terms = engine.weighting.terms(batch, weight, may_wait)
        return WeightedBatch(batch, examples, weight, weight if terms is None else terms, terms is None)

    def loss_weight(self, batch: object, rules: CountRules, may_run: bool) -> float | None:
        """Return the loss weight of a batch on this rank alone. A summed loss has none."""
        if may_run and self.measures and self.engine.world.size == 1:
            count = rules.known(batch)
            return rules.learn(batch, self._measure(batch)) if count is None else count
        if (count := rules.guess(batch)) is not None:
            return count
        weighted = self.weigh(batch)
        return None if weighted.is_sum else weighted.loss_weight

    def reweigh(self, batches: Sequence[WeightedBatch]) -> None:
        """Give a step's batches the weights that a loss of the user's own calls for. Call this on every rank."""
        rules, world, waiting = self.engine.weighting.learned, self.engine.world, deque(batches)
        if not rules.has_begun and all(has_one_label_per_example(each.batch) for each in batches):
            waiting.clear()
        while True:
            while waiting and (count := rules.known(waiting[0].batch)) is not None:
                waiting.popleft().loss_weight = count
            # The user's code may hold collectives, so a rank with nothing to measure runs another's batch.
            if not (found := world.lend([waiting[0].batch] if waiting else [])):
                return
            measured = self._measure(found[0])
            if waiting:
                waiting.popleft().loss_weight = rules.learn(found[0], measured)

    def _measure(self, batch: object) -> float | None:
        """Return what the loss of `batch` is a mean over, from a trial."""
        steps, engine = self.steps, self.engine
        if self.training and self._has_own_step:  # `backward` expects the policy's mode to be the innermost
            watched = Watched(steps.train_step, outside=True)
        else:
            watched = Watched(steps.compute_loss if self.training else steps.eval_step)
        step, around = Step(watched, [MicroBatch(batch)], self.training), watched.mode if watched.outside else None
        engine.trial(step, engine.plan, around=around, keep=lambda _, grad: grad.sum())
        return watched.denominator(batch)


def own_loop_watch(steps: Steps, engine: Engine, batch: object) -> AbstractContextManager[object]:
    """Return a context for a forward pass in the user's loop. No trial can repeat that, so it is watched itself."""
    if not steps._run.global_step:
        steps._run.running_values.begin_own_loop(engine)
    weighting = engine.weighting
    if weighting.watch is None and engine.settings.accumulate > 1 and LossWeights(steps, engine).measures:
        is_plain = not weighting.learned.has_begun and has_one_label_per_example(batch)
        if batch is None or not (is_plain or weighting.learned.known(batch)):
            weighting.watch = Denominators(count_examples(batch))
    return weighting.watch or nullcontext()


def own_loop_weight(steps: Steps, engine: Engine, batch: object, loss: object = None) -> float | None:
    """Return the loss weight of the batch that the user's loop has last moved, if any, and got `loss` from."""
    weighting = engine.weighting
    watch, weighting.watch = weighting.watch, None
    measured = watch.of(loss) if watch else None
    if batch is None:
        return 1.0 if measured is None else float(measured)
    if measured is not None:
        return weighting.learned.learn(batch, measured)
    return LossWeights(steps, engine).loss_weight(batch, weighting.learned, may_run=False)


def part_weight(steps: Steps, engine: Engine, part: object) -> float | None:
    """Return the loss weight of a part of a training batch that is split to save memory."""
    return LossWeights(steps, engine).loss_weight(part, engine.weighting.learned, may_run=True)


class Accumulation:
    """Fetches each step's batches, and keeps the run's position in its data."""

    def __init__(
        self, steps: Steps, engine: Engine, loader: ResumableLoader, state: RunState, interrupts: Interrupts
    ) -> None:
        self.loader, self.state, self.interrupts = loader, state, interrupts
        self.loss_weights, self.world = LossWeights(steps, engine), loader.world
        self._weightless = 0
        self._filler: Sequence[object] = []

    def open(self, device: torch.device) -> bool:
        """Open the loader. If a signal kills its workers meanwhile, stop as if the epoch had not begun."""
        loader, state, opened, stopped_by = self.loader, self.state, False, 0
        position = replace(state.position, starts=list(state.position.starts))
        randomness, generators = random_state(), loader.generator_states()
        try:
            opened = loader.open(state.epoch, state.position, device)
        except BaseException as error:
            self.interrupts.put_off(error)
            stopped_by = self.interrupts.number
        if stopped_by := self.world.max(stopped_by):
            state.position = position
            set_random_state(randomness)
            loader.set_generator_states(generators)
            raise self.interrupts.exception(stopped_by, resumable=not loader.stateful or position.loader is not None)
        return opened

    def fetch(self, size: int) -> list[WeightedBatch] | None:
        """Return the next `size` batches, less those that count for nothing, or None at the end of the epoch."""
        loader, ranks, position, stopped_by = self.loader, self.world.size, self.state.position, 0
        if ranks > 1:
            loader.mark()
        try:
            batches = [] if position.exhausted else loader.take(size, position)
        except BaseException as error:
            self.interrupts.put_off(error)  # a signal to the whole job kills the loader's workers too
            batches, stopped_by = [], self.interrupts.number
        weighted = list(map(self.loss_weights.weigh, batches))
        if (size > 1 or ranks > 1) and self.loss_weights.measures:
            self.loss_weights.reweigh(weighted)
        count, examples, total, counted = len(batches), 0, 0.0, []
        for each in weighted:
            examples, total = examples + each.examples, total + each.loss_weight
            if each.loss_weight:  # a batch that counts for nothing, as with every label masked, would have a NaN mean
                counted.append(each)
        counts = [len(counted)]
        if ranks > 1:
            told = self.world.exchange((count, examples, total, len(counted), stopped_by))
            fetched, seen, totals, counting, stops = zip(*told, strict=True)
            count, examples, total = int(max(fetched)), int(sum(seen)), sum(totals) / ranks
            counts, stopped_by = list(map(int, counting)), int(max(stops))
        if stopped_by:
            raise self._stop(stopped_by, size)
        if batches and not position.taken:
            position.data = Fingerprint.of(loader.source, batches[0])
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
        for each in counted:
            each.share, each.part = ranks if each.is_sum else each.loss_weight / total, 1 / sum(counts)
        return counted if ranks == 1 else counted + self._padding(counted, counts)

    def peek(self) -> bool:
        """Return whether any rank has another batch."""
        more, stopped_by = False, 0
        self.loader.mark()
        try:
            more = self.loader.peek(self.state.position)
        except BaseException as error:
            self.interrupts.put_off(error)
            stopped_by = self.interrupts.number
        anywhere, stopped_by = (int(max(each)) for each in zip(*self.world.exchange([more, stopped_by]), strict=True))
        if stopped_by:
            raise self._stop(stopped_by, 1)
        if not anywhere:
            self._check_split([], 0, ended=True)
        return bool(anywhere)

    def _check_split(self, batches: list[object], examples: int, ended: bool) -> None:
        split = self.loader.split
        if split and split.repeats and split.repeats.add(batches, examples, ended):
            split.repeats = None

    def _stop(self, number: int, size: int) -> BaseException:
        # A loader's own state may have counted batches that were fetched, and are now lost.
        resumable = self.loader.undo_fetch(self.state.position) or size == self.world.size == 1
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

    def _padding(self, own: list[WeightedBatch], counts: list[int]) -> list[WeightedBatch]:
        """Every rank must join every collective, so one that is short of batches repeats one at weight zero."""
        self._filler = [own[-1].batch] if own else self._filler
        if min(counts) == 0 < max(counts):
            self._filler = self.world.lend(self._filler)
        return [WeightedBatch(batch) for batch in self._filler] * (max(counts) - len(own))
