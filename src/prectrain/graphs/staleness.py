"""When a recording has to be compared with an eager pass again."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from prectrain.graphs.watch import Watch, containers_of
from prectrain.optim.weights import Weights
from prectrain.passes.context import Scope

FIRST_INTERVAL, LONGEST_INTERVAL = (50, 1000)  # replays between comparisons, each of which costs a few eager steps
_MOST_FALSE_ALARMS = 3  # in consecutive passes, as from a counter that a callback keeps on the Trainer


class Staleness:
    """A comparison is due at each epoch's start, at intervals, and at once if anything in sight has changed.

    Attributes:
        cause: what has changed in the parameters since the last comparison, if anything has.
        doubts: how often there has been a reason to expect a change.
        unchecked: how many replays a change may have gone unnoticed for, if only an interval made one due.
    """

    def __init__(self, scope: Scope, weights: Weights) -> None:
        self.scope, self.weights = scope, weights
        self.cause: str | None = None
        self.unchecked = self.doubts = 0
        self.reads_epoch = False
        self._due: set[bool] = set()  # whether for the last micro-batch of a window, or for the others
        self._watch: Watch | None = None
        self._tensors: list[Tensor] = []
        self._fingerprint: tuple[Any, ...] | None = None
        self._alarms: Counter[str] = Counter()
        self._ignored: set[str] = set()
        self._replays = self._passes_in_epoch = 0
        self._interval = FIRST_INTERVAL

    def look(self, method: Any) -> None:
        """Look for changes before a pass."""
        if change := self._watch and self._watch.change():
            self._alarms[change.container] += 1
            if self._alarms[change.container] >= _MOST_FALSE_ALARMS:
                self._ignored.add(change.container)
            self.doubt()
        if change or self._watch is None:
            self._watch = Watch(containers_of(method, self.scope.plan.roots), self._ignored)
            tensors = (*self.weights.params.values(), *self.weights.buffers())
            self._tensors = [each for each in tensors if each.layout == torch.strided and not is_lazy(each)]
        params = self.weights.params
        trained = [param.requires_grad for param in params.values()]
        # Storages, since asking for an address would pass for a write to a frozen weight.
        storages = [tensor.untyped_storage() for tensor in self._tensors]
        fingerprint = (trained, storages, self.scope.revision)
        before, self._fingerprint = self._fingerprint, fingerprint
        if before and before != fingerprint:
            for name, was, now in zip(params, before[0], trained, strict=True):
                if was != now:
                    self.cause = f"{name!r} was {'unfrozen' if now else 'frozen'}"
            self._alarms["weights"] += 1
            # An optimizer that replaces its weights at every step must end as a step that keeps changing.
            self.doubt(expected=self._alarms["weights"] < _MOST_FALSE_ALARMS)

    def count_pass(self) -> None:
        self._passes_in_epoch += 1

    def doubt(self, expected: bool = True) -> None:
        self._due, self.unchecked = {False, True}, 0
        self.doubts += expected

    def start_epoch(self) -> None:
        if self._passes_in_epoch != 1 or self.reads_epoch:  # or full-batch training would never be replayed
            self.doubt()
        self._passes_in_epoch = 0

    def start(self) -> None:
        """The first graph has just been recorded."""
        self._due, self.cause, self._replays, self._interval = set(), None, 0, FIRST_INTERVAL

    def is_due(self, last: bool) -> bool:
        return last in self._due

    def confirm(self, last: bool) -> None:
        self._due.discard(last)
        self.cause, self._replays = None, 0

    def count_replay(self) -> None:
        self._replays += 1
        if self._alarms:
            self._alarms.clear()
        if self._replays >= self._interval:
            self._due, self.unchecked = {False, True}, self._replays
            self._interval = min(2 * self._interval, LONGEST_INTERVAL)
