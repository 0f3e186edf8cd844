"""The loss scale, and the count of skipped steps.

torch's GradScaler refuses fp16 gradients, and mishandles bf16 ones off the CPU.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

# Below 1, because a loss that is a sum can have gradients beyond fp16 without any scale.
FLOOR, CEILING = 2.0**-8, 2.0**32
GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """Halves on an overflow and doubles after a run of good steps, on GradScaler's default schedule."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, finite: bool) -> None:
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, FLOOR)
        elif self.good_steps == GROWTH_INTERVAL:
            self.value, self.good_steps = min(self.value * 2, CEILING), 0


class NoScale(LossScale):
    """The scale of a plan without fp16 gradients."""

    def __init__(self) -> None:
        super().__init__(1.0)

    def update(self, finite: bool) -> None:
        pass


class StepState:
    """What one update passes on to the next, besides the weights and the optimizers' state."""

    def __init__(self, scaling: bool) -> None:
        self.scale = LossScale() if scaling else NoScale()
        self.skipped = 0

    @property
    def scaling(self) -> bool:
        return not isinstance(self.scale, NoScale)

    def set_scaling(self, scaling: bool) -> None:
        if scaling != self.scaling:
            self.scale = LossScale() if scaling else NoScale()

    def logs(self) -> dict[str, float]:
        return {"loss_scale": self.scale.value, "skipped_steps": self.skipped} if self.scaling else {}

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": asdict(self.scale) if self.scaling else None, "skipped_steps": self.skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped = state["skipped_steps"]
        if self.scaling:
            self.scale = LossScale(**state["loss_scale"] or {})
