"""What a run needs of the Trainer: the public names that subclasses override."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from prectrain.base.errors import PrectrainError
from prectrain.passes.outcome import MicroBatch, Step
from prectrain.step.denominators import CountRules, Watched, has_one_label_per_example
from prectrain.step.engine import Engine


class Steps(Protocol):
    model: nn.Module
    callbacks: list[Any]
    metrics: dict[str, Any]

    def to_device(self, batch: Any) -> Any: ...
    def batch_weight(self, batch: Any) -> float: ...
    def compute_loss(self, batch: Any) -> Any: ...
    def forward(self, batch: Any) -> Any: ...
    def train_step(self, batch: Any) -> Any: ...
    def eval_step(self, batch: Any) -> Any: ...
    def load(self, path: Any) -> None: ...


def is_default(steps: Steps, method: str) -> bool:
    """Whether a method is the Trainer's own."""
    return getattr(getattr(steps, method), "__module__", None) == "prectrain.trainer"


class Weight(NamedTuple):
    """What a batch counts for."""

    examples: float  # in the averages of metrics and logged values
    loss: float  # in the gradient and the average of the loss
    is_sum: bool = False  # whether the loss is one, and is not averaged at all


class Weigher:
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

    def weigh(self, batch: object) -> Weight:
        """Return a batch's weight as far as that is known without running it."""
        engine, examples = self.engine, float(self.steps.batch_weight(batch))
        if not 0 <= examples < math.inf:
            raise PrectrainError(f"batch_weight must return a finite number of at least 0, but returned {examples}.")
        if self._has_own_weight or self._has_own_loss:
            return Weight(examples, examples)
        if engine.weighting.is_sum:
            return Weight(examples, examples, True)
        # Labels that are on the device already are not waited for where only a training log would gain by it.
        may_wait = engine.settings.accumulate > 1 or engine.world.size > 1 or not self.training
        terms = engine.weighting.terms(batch, may_wait)
        return Weight(examples, examples if terms is None else float(terms))

    def loss_weight(self, batch: object, rules: CountRules, may_run: bool) -> float | None:
        """Return the loss weight of a batch on this rank alone. A summed loss has none."""
        if may_run and self.measures and self.engine.world.size == 1:
            count = rules.known(batch)
            return rules.learn(batch, self._measure(batch)) if count is None else count
        if (count := rules.guess(batch)) is not None:
            return count
        weight = self.weigh(batch)
        return None if weight.is_sum else weight.loss

    def weigh_step(self, batches: Sequence[object]) -> list[Weight]:
        """Return the weights of a training step's batches. Call this on every rank."""
        weights, engine = list(map(self.weigh, batches)), self.engine
        if (engine.settings.accumulate == 1 and engine.world.size == 1) or not self.measures:
            return weights
        rules, world, counts = engine.weighting.learned, engine.world, []
        if not rules.has_begun and all(map(has_one_label_per_example, batches)):
            counts = [weight.loss for weight in weights]
        while True:
            while len(counts) < len(batches) and (count := rules.known(batches[len(counts)])) is not None:
                counts.append(count)
            waiting = batches[len(counts) :]
            needs = [flag for (flag,) in world.exchange([bool(waiting)])]
            if not any(needs):
                return [Weight(weight.examples, count) for weight, count in zip(weights, counts, strict=True)]
            # The user's code may hold collectives, so a rank with nothing to measure runs another's batch.
            lent = None if all(needs) else world.broadcast(waiting[0] if waiting else None, needs.index(True))
            measured = self._measure(waiting[0] if waiting else lent)
            if waiting:
                counts.append(rules.learn(waiting[0], measured))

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


def own_loop_weight(steps: Steps, engine: Engine, batch: object) -> float | None:
    """Return the loss weight of a batch whose passes are under way, so that no trial may run."""
    return Weigher(steps, engine).loss_weight(batch, engine.weighting.learned, may_run=False)


def part_weight(steps: Steps, engine: Engine, part: object) -> float | None:
    """Return the loss weight of a part of a training batch that is split to save memory."""
    return Weigher(steps, engine).loss_weight(part, engine.weighting.learned, may_run=True)
