"""Which steps are checked: those at growing intervals, and the one after a jump in the loss or the gradient norm."""

import math
from dataclasses import dataclass, field

from prectrain.parallel.world import World

_FIRST = (1, 4, 32, 64, 128, 256, 512, 1024)
_LONGEST_INTERVAL = 2048
_SPARE, _STEPS_PER_SPARE = 3, 700  # the checks that jumps may bring forward at once, and how fast they come back
_VOTE_EVERY = 8  # steps, after which the ranks tell each other of their jumps


@dataclass
class Jumps:
    """Follows a series, and finds two values in a row that lie far from the recent ones.

    One is not enough: the check runs on a later batch, and so sees only a fault that lasts.
    """

    mean: float = 0.0
    deviation: float = 0.0
    count: int = 0
    was_far: bool = False

    def see(self, value: float, least: float, both_ways: bool = False) -> bool:
        """Return whether `value` completes a jump, which is by `least` or more."""
        gap = value - self.mean
        is_far = self.count >= 4 and (abs(gap) if both_ways else gap) > max(4 * self.deviation, least)
        jumped, self.was_far = is_far and self.was_far, is_far and not self.was_far
        if jumped or not self.count:
            self.mean = value
        elif not is_far:
            self.mean += 0.3 * gap
            self.deviation += max(0.1, 1 / self.count) * (abs(gap) - self.deviation)
        self.count += 1
        return jumped


@dataclass
class Schedule:
    """It follows from the run's own numbers, so a resumed run checks the same steps.

    Attributes:
        step: how many steps have been taken.
        training, evaluation: whether the next step of that kind is checked.
        jumped: whether a jump waits for its check.
    """

    step: int = 0
    training: bool = True
    evaluation: bool = True
    jumped: bool = False
    spare: float = _SPARE
    loss: Jumps = field(default_factory=Jumps)
    norm: Jumps = field(default_factory=Jumps)

    def observe(self, loss: float | None, norm: float | None) -> None:
        if loss is not None and math.isfinite(loss):
            self.jumped |= self.loss.see(loss, least=0.1 * abs(self.loss.mean))
        if norm is not None and math.isfinite(norm):
            self.jumped |= self.norm.see(math.log(norm + 1e-30), least=math.log(2), both_ways=True)

    def after_step(self, step: int, world: World) -> None:
        self.step = step
        self.training |= step + 1 in _FIRST or (step + 1) % _LONGEST_INTERVAL == 0
        self.spare = min(self.spare + 1 / _STEPS_PER_SPARE, _SPARE)
        if world.size > 1:  # the hosts talk to each other, and none waits for its device
            jumped = step % _VOTE_EVERY == 0 and any(flag for (flag,) in world.exchange([self.jumped]))
        else:
            jumped = self.jumped
        if jumped and self.spare >= 1:
            self.spare -= not self.training
            self.training, self.jumped = True, False
