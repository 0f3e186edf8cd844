"""What became of each update, which the host learns at once on a CPU, and later elsewhere."""

import math
from collections import Counter, deque
from typing import NamedTuple

import torch
from torch import Tensor

from prectrain.optim.scale import DeviceStepState, StepState
from prectrain.optim.schedules import Schedules
from prectrain.optim.undo import Snapshot
from prectrain.step.readback import Readback

_MOST_PENDING = 500  # updates. An optimizer's `RateTable` has room for the hyperparameters of as many.


class PendingUpdate(NamedTuple):
    """An update that the host has treated as applied, and that the device may have masked."""

    name: str
    params: list[Tensor]
    norms: Tensor
    snapshot: Snapshot | None


class Outcomes:
    """Keeps the host's side of a run true to what the device did.

    Attributes:
        late: whether the host may learn of an outcome steps later.
        stepped: the optimizers that had gradients, since this was last cleared. The rest is as of the last update read.
        overflowed: the parameters whose gradients were not finite, since this was last cleared.
        grad_norms: by optimizer, the norm of its true gradients before clipping, since this was last cleared.
        failed: whether the device has masked an update that must stop the run, and so all others until `reset`.
    """

    def __init__(self, schedules: Schedules, state: StepState, device: torch.device) -> None:
        self.schedules, self.state, self.readback = schedules, state, Readback(device)
        self.late = isinstance(state, DeviceStepState)
        self.stepped: set[str] = set()
        self.overflowed: list[Tensor] = []
        self.grad_norms: dict[str, float] = {}
        self.failed = False
        self._pending: deque[PendingUpdate] = deque()
        self._finite = True  # so far in this call of `step`

    def defer(self, update: PendingUpdate, norm: Tensor) -> None:
        self._pending.append(update)
        self.readback.add(norm, self._read)
        if len(self._pending) >= _MOST_PENDING:
            self.readback.wait()

    def record(self, name: str, norm: float, overflowed: list[Tensor]) -> None:
        self.grad_norms[name] = norm
        if overflowed:
            self.overflowed += overflowed
            self._finite, self.failed = False, self.late and not self.state.scaling

    def end_step(self) -> None:
        self.readback.add(None, self._update_scale)

    def _update_scale(self, _: None) -> None:
        self.state.scale.update(self._finite)
        self._finite = True

    def _read(self, norm: float) -> None:
        if self.failed:
            return
        name, params, norms, _ = self._pending[0]
        if math.isfinite(norm):
            self._pending.popleft()
            self.schedules.confirm(name)
            self.record(name, norm, [])
            return
        spoilt = [param for param, each in zip(params, norms.tolist(), strict=True) if not math.isfinite(each)]
        self.record(name, norm, spoilt or params)
        masked = [self._pending.popleft() for _ in range(len(self._pending) if self.failed else 1)]
        for each, count in Counter(update.name for update in masked).items():
            self.schedules.take_back(each, count)
        for update in reversed(masked):
            self.schedules.updates[update.name].take_back(update.snapshot)

    def reset(self) -> None:
        self.readback.wait()
        self.overflowed, self.grad_norms, self.failed = [], {}, False
        self._finite = True
        self.state.reset()
