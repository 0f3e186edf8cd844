"""What a run needs of the Trainer: the public names that subclasses override."""

import math
from typing import Any, Protocol

from torch import nn

from prectrain.base.errors import PrectrainError


class Steps(Protocol):
    model: nn.Module
    callbacks: list[Any]
    metrics: dict[str, Any]

    def to_device(self, batch: Any) -> Any: ...
    def batch_weight(self, batch: Any) -> float: ...
    def forward(self, batch: Any) -> Any: ...
    def train_step(self, batch: Any) -> Any: ...
    def eval_step(self, batch: Any) -> Any: ...
    def load(self, path: Any) -> None: ...


def weigh(steps: Steps, batch: Any) -> float:
    weight = float(steps.batch_weight(batch))
    if not 0 <= weight < math.inf:
        raise PrectrainError(
            f"batch_weight must return a finite number of at least 0, but returned {weight}."
        )
    return weight
