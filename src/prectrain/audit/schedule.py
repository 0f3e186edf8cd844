"""Which passes are audited. That follows from the run's counters alone, so a resumed run audits the same ones."""

from dataclasses import dataclass

_MILESTONES = frozenset(4**n for n in range(7))
_LONGEST_INTERVAL = 4**7


def is_milestone(count: int) -> bool:
    """1, 4, 16, ... 16384, and its multiples."""
    return count in _MILESTONES or count % _LONGEST_INTERVAL == 0


@dataclass
class Schedule:
    """The first step, the first evaluation, and steps at growing intervals.

    Attributes:
        step, skipped: how many steps have been taken, and how many of those are known to have been skipped.
        training, evaluation: whether the next pass of that kind is audited.
    """

    step: int = 0
    training: bool = True
    evaluation: bool = True
    skipped: int = 0

    def after_step(self, step: int) -> None:
        self.step = step
        self.training |= is_milestone(step + 1)

    def after_skip(self) -> None:
        """Most skipped steps are the loss scale's routine, so these audits too come at growing intervals."""
        self.skipped += 1
        self.training |= is_milestone(self.skipped)
