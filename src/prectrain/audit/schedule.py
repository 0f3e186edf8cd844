"""Which steps are checked: those at growing intervals, and those at which the loss or the gradient norm jumps."""

import math
from dataclasses import dataclass, field

from prectrain.parallel.world import World

# About doubling. Powers of two would meet the same few batches of a short epoch again and again.
_FIRST = (1, 4, 31, 66, 125, 254, 515, 1024)
_LONGEST_INTERVAL = 2039
_SPARE, _STEPS_PER_SPARE = 4, 800  # the checks that jumps may ask for at once, and how fast they come back
_RESERVED = 2  # of those, for jumps that last
_VOTE_EVERY = 8  # steps, after which the ranks tell each other of their jumps

SPIKE, SHIFT = 1, 2  # one value that is very far from the recent ones, and two in a row that are far


@dataclass
class Jumps:
    """Follows a series by its running mean and mean deviation."""

    mean: float = 0.0
    deviation: float = 0.0
    count: int = 0
    was_far: bool = False

    def see(self, value: float, least: float, both_ways: bool = False) -> int:
        """Return SPIKE, SHIFT or 0. A shift is by `least` or more, and a spike by ten times that."""
        gap = value - self.mean
        distance = (abs(gap) if both_ways else gap) if self.count >= 4 else 0.0
        is_far = distance > max(4 * self.deviation, least)
        has_shifted, self.was_far = is_far and self.was_far, is_far and not self.was_far
        if has_shifted or not self.count:
            self.mean = value
        elif not is_far:
            self.mean += 0.3 * gap
            self.deviation += max(0.1, 1 / self.count) * (abs(gap) - self.deviation)
        self.count += 1
        return SHIFT if has_shifted else SPIKE if distance > max(8 * self.deviation, 10 * least) else 0


@dataclass
class CheckSchedule:
    """It follows from the run's own numbers, so a resumed run checks the same steps.

    Attributes:
        step: how many steps have been taken.
        training, evaluation: whether the next step of that kind is checked.
        jump: the kind of jump that waits for its check, or 0.
    """

    step: int = 0
    training: bool = True
    evaluation: bool = True
    jump: int = 0
    spare: float = _SPARE
    loss: Jumps = field(default_factory=Jumps)
    norm: Jumps = field(default_factory=Jumps)

    def observe(self, loss: float | None, norm: float | None) -> bool:
        """Take in a step's figures. Return whether they ask for a check."""
        jump = 0
        if loss is not None and math.isfinite(loss):
            jump = self.loss.see(loss, least=0.1 * abs(self.loss.mean))
        if norm is not None and math.isfinite(norm):
            jump = max(jump, self.norm.see(math.log(norm + 1e-30), least=0.3, both_ways=True))
        if jump == SPIKE and self.spare < 1 + _RESERVED:
            return False
        self.jump = max(self.jump, jump)
        return bool(jump)

    def after_step(self, step: int, world: World) -> None:
        self.step = step
        self.training |= step + 1 in _FIRST or (step + 1) % _LONGEST_INTERVAL == 0
        self.spare = min(self.spare + 1 / _STEPS_PER_SPARE, _SPARE)
        if world.size > 1 and step % _VOTE_EVERY:
            return
        # Only the hosts talk to each other, so none waits for its device.
        if any(jump for (jump,) in world.exchange([self.jump])) and self.spare >= 1:
            self.training, self.jump, self.spare = True, 0, self.spare - 1
