"""The loss scale, which keeps small gradients inside fp16's range.

torch's GradScaler refuses fp16 gradients, mishandles bf16 ones off the CPU, and drops each batch that overflows.
"""

import math
from bisect import bisect_left
from collections.abc import Callable

from prectrain.base.types import StateDict

START = 2.0**16
# Below 1, because a loss that is a sum can have gradients beyond fp16 without any scale.
FLOOR, CEILING = 2.0**-8, 2.0**32
GROWTH_INTERVAL = 2000


class LossScaler:
    """A power of two that doubles after a run of finite steps. It is 1 unless `enabled`.

    Attributes:
        skipped: the number of steps that were not finite however they were taken, as far as the host knows.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.value, self.good_steps = enabled, START if enabled else 1.0, 0
        self.skipped = 0

    def enable(self, enabled: bool) -> None:
        if enabled != self.enabled:
            self.enabled = enabled
            self.set(START if enabled else 1.0)

    @property
    def is_untested(self) -> bool:
        """Whether no step has been finite at this scale yet, so that an overflow is to be expected."""
        return self.enabled and not self.good_steps

    def set(self, value: float) -> None:
        self.value, self.good_steps = max(value, FLOOR), 0

    def count_step(self) -> None:
        self.good_steps += self.enabled
        if self.good_steps >= GROWTH_INTERVAL:
            self.set(min(2 * self.value, CEILING))

    def state_dict(self) -> dict[str, float] | None:
        return {"value": self.value, "good_steps": self.good_steps} if self.enabled else None

    def load_state_dict(self, state: StateDict | None) -> None:
        if self.enabled:
            self.value, self.good_steps = (state["value"], state["good_steps"]) if state else (START, 0)


def highest_finite(scale: float, is_finite: Callable[[float], bool]) -> float | None:
    """Return a scale below `scale`, which has overflowed, at which gradients are finite. None if there is none."""
    if scale > FLOOR and is_finite(scale / 2):  # as when the scale has just doubled
        return scale / 2
    scales = [scale / 2**halvings for halvings in range(2, int(math.log2(scale / FLOOR)) + 1)]
    first = bisect_left(scales, True, key=is_finite)
    # A step further down leaves room for the next batches.
    return max(scales[first] / 2, FLOOR) if first < len(scales) else None
