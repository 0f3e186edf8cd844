"""The loss scale, and whether a step may be applied: numbers on a CPU, and tensors on any other device.

torch's GradScaler refuses fp16 gradients, and mishandles bf16 ones off the CPU.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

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
    """What one update passes on to the next, besides the weights and the optimizers' state.

    Attributes:
        scale, skipped: as of the last step whose outcome the host has read.
        applied: whether loss scaling skipped no update in the last step.
    """

    def __init__(self, scaling: bool) -> None:
        self.scaling, self.scale = scaling, LossScale() if scaling else NoScale()
        self.skipped = 0
        self.applied: bool | Tensor = True

    def set_scaling(self, scaling: bool) -> None:
        if scaling != self.scaling:
            self.scaling, self.scale = scaling, LossScale() if scaling else NoScale()
            self.reset()

    def set_scale(self, value: float) -> None:
        if self.scaling:
            self.scale.value = value
            self.reset()

    def reset(self) -> None:
        """Go on from what the host knows, also after a step that has stopped the run."""

    def multiplier(self) -> float | Tensor:
        """The loss scale as of now."""
        return self.scale.value

    def seed(self, loss: Tensor, share: float) -> Tensor:
        """Return the gradient of the loss that a backward pass starts from."""
        scale = self.multiplier()
        if isinstance(scale, Tensor):
            return torch.full_like(loss, share).mul_(scale.to(loss.device))
        return torch.full_like(loss, share * scale)

    def admit(self, norm: Tensor) -> Tensor | None:
        """Return a flag for whether gradients of this norm may be applied, or None if the host is to decide."""
        return None

    def rescale(self, finite: bool | Tensor) -> None:
        """Take the scale that `multiplier` gives past a step, where that is not `scale` itself."""

    def logs(self) -> dict[str, float]:
        return {"loss_scale": self.scale.value, "skipped_steps": self.skipped} if self.scaling else {}

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": asdict(self.scale) if self.scaling else None, "skipped_steps": self.skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped = state["skipped_steps"]
        if self.scaling:
            self.scale = LossScale(**state["loss_scale"] or {})
        self.reset()


class DeviceStepState(StepState):
    """Decides on the device, ahead of the host. Its tensors are written in place, so a CUDA graph may read them.

    Without loss scaling, the first non-finite step masks all later ones too. So when the host learns of it, the
    weights are still those that the bad batch met.
    """

    def __init__(self, scaling: bool, device: torch.device) -> None:
        super().__init__(scaling)
        self._scale = torch.ones((), dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self._finite = torch.ones((), dtype=torch.bool, device=device)
        self.reset()

    def reset(self) -> None:
        self._scale.fill_(self.scale.value)
        self._good_steps.fill_(self.scale.good_steps)
        self._finite.fill_(True)

    def multiplier(self) -> float | Tensor:
        return self._scale if self.scaling else 1.0

    def admit(self, norm: Tensor) -> Tensor:
        finite = norm < math.inf  # one kernel, where isfinite takes four
        return finite if self.scaling else self._finite.logical_and_(finite)

    def rescale(self, finite: bool | Tensor) -> None:
        found = (~finite).float() if isinstance(finite, Tensor) else torch.full_like(self._scale, not finite)
        # GradScaler's private kernel: `LossScale.update` in one launch instead of nine.
        torch._amp_update_scale_(self._scale, self._good_steps, found, 2.0, 0.5, GROWTH_INTERVAL)
        self._scale.clamp_(FLOOR, CEILING)


def step_state(scaling: bool, device: torch.device) -> StepState:
    return StepState(scaling) if device.type == "cpu" else DeviceStepState(scaling, device)
