"""Stepping a scheduler before the device has said whether the update was applied."""

import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from prectrain.optim.undo import Snapshot


class SteppedAhead:
    """A scheduler with steps that may yet be taken back.

    Attributes:
        options: the groups' options after the last update known to be applied, and after each step since.
    """

    def __init__(self, scheduler: Any, step: Callable[[], None], groups: list[dict[str, Any]]) -> None:
        self.scheduler, self._step, self.groups = scheduler, step, groups
        self.options = deque([self._options()])
        self._mark()

    def _mark(self) -> None:
        self._start, self._confirmed = Snapshot([self.scheduler, self.groups], LRScheduler), 0

    def _options(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key != "params" and not isinstance(value, Tensor)}
            for group in self.groups
        ]

    @property
    def pending(self) -> int:
        return len(self.options) - 1

    @property
    def edited(self) -> bool:
        """Whether something other than the scheduler has changed an option since its last step."""
        return self._options() != self.options[-1]

    def step(self) -> None:
        self._step()
        self.options.append(self._options())

    def confirm(self) -> None:
        self.options.popleft()
        self._confirmed += 1

    def take_back(self, steps: int) -> None:
        """No scheduler can step backwards, so this starts again from a snapshot."""
        groups = list(self.groups)
        edits = [
            {key: value for key, value in now.items() if key not in left or left[key] != value}
            for now, left in zip(self._options(), self.options[-1], strict=False)
        ]
        for _ in range(steps):
            self.options.pop()
        self._start.restore()
        for _ in range(self._confirmed):
            quietly(self._step)
        self._mark()
        for _ in range(self.pending):
            quietly(self._step)
        self.groups[:] = groups
        for group, changes in zip(groups, edits, strict=False):
            group.update(changes)


def quietly(step: Callable[[], None]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*before `optimizer.step")
        step()
