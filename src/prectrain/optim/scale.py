"""Dynamic loss scaling. torch's GradScaler refuses fp16 gradients, and mishandles bf16 ones off the CPU."""

from dataclasses import dataclass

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
