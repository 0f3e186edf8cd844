"""Explaining an evaluation's NaN, on any device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prectrain.audit.alerts import NOT_AGAIN
from prectrain.base.errors import PrectrainError
from prectrain.parallel.world import World
from prectrain.step.engine import Engine

_UNREAD = 16  # losses that may wait on the device, each with its batch, before the host reads them all at once


class LossWatch:
    """Finds the first batch of an evaluation whose loss is not finite. `replay` runs a batch again."""

    def __init__(self, engine: Engine, replay: Callable[[Any], Any]) -> None:
        self.engine, self.replay = engine, replay
        self._unread: list[tuple[Tensor | float, Any]] = []
        self._bad: list[Any] = []
        self._last: list[Any] = []

    def see(self, batch: Any, loss: Tensor | float | None) -> None:
        self._last = [batch]
        if loss is not None and not self._bad:
            self._unread.append((loss, batch))
            if len(self._unread) == _UNREAD or isinstance(loss, float):
                self._read()

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        tensors = [loss.float() for loss, _ in unread if isinstance(loss, Tensor)]
        read = iter(torch.stack(tensors).tolist() if tensors else ())
        losses = [next(read) if isinstance(loss, Tensor) else loss for loss, _ in unread]
        self._bad += [batch for loss, (_, batch) in zip(losses, unread, strict=True) if not math.isfinite(loss)][:1]

    def finish(self) -> None:
        """Call this on every rank."""
        self._read()
        if any(found for (found,) in self.engine.world.exchange([bool(self._bad)])):
            explain(self.engine, self.replay, self._bad or self._last, "loss on the data to evaluate")


def explain(engine: Engine, replay: Callable[[Any], Any], batches: list[Any], what: str, alone: bool = False) -> None:
    """What fp16 has made non-finite is an error. Any other NaN is the model's own, and gets a notice.

    Unless `alone`, every rank calls this.
    """
    alerts = engine.guard.alerts
    again = None if alone and engine.strategy.shards else lambda: [replay(batch) for batch in batches]
    found = alerts.find(engine.auditor.schedule.step, batches, again, World() if alone else engine.world)
    if found and found.is_precision and torch.float16 in engine.plan.halves:
        raise PrectrainError(f"The model's output is not finite. {found.text}")
    cause = found.text if found else NOT_AGAIN
    alerts.once(f"the {what} is not finite", cause)
