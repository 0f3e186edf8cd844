"""What a run needs of the Trainer: the public names that subclasses override."""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from prectrain.base.errors import PrectrainError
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
    def __init__(self, steps: Steps, engine: Engine) -> None:
        self.steps, self.engine = steps, engine
        self._knows_loss = is_default(steps, "batch_weight") and is_default(steps, "compute_loss")

    def weigh(self, batch: Any) -> Weight:
        engine, examples = self.engine, float(self.steps.batch_weight(batch))
        if not 0 <= examples < math.inf:
            raise PrectrainError(f"batch_weight must return a finite number of at least 0, but returned {examples}.")
        if not self._knows_loss:
            return Weight(examples, examples)
        if engine.weighting.is_sum:
            return Weight(examples, examples, True)
        # Labels that are on the device already are not waited for where only a training log would gain by it.
        may_wait = engine.settings.accumulate > 1 or engine.world.size > 1 or not torch.is_grad_enabled()
        terms = engine.weighting.terms(batch, may_wait)
        return Weight(examples, examples if terms is None else float(terms))


def own_loop_weight(steps: Steps, engine: Engine, batch: Any) -> float | None:
    weight = Weigher(steps, engine).weigh(batch)
    return None if weight.is_sum else weight.loss
