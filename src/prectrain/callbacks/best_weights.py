"""Keeping the best weights in memory."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from prectrain.base.tensors import map_tensors
from prectrain.callbacks.monitor import Monitor
from prectrain.checkpoint import format as checkpoint
from prectrain.trainer import Trainer


class BestWeights(Monitor):
    """Copies the model's state_dict into `weights` when `monitor` improves. With `restore`, `fit` ends on it."""

    def __init__(self, monitor: str = "val/loss", mode: str = "auto", restore: bool = True) -> None:
        super().__init__(monitor, mode)
        self.restore = restore
        self.weights: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}  # what `restore` replaced, from which a longer run goes on

    def on_fit_start(self, trainer: Trainer) -> None:
        if self._latest:
            checkpoint.load_weights(trainer._engine, "", self._latest)
            self._latest = {}

    def observe(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self.improved(logs):
            self.weights = _copy(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        if self.restore and self.weights:
            self._latest = _copy(trainer)
            checkpoint.load_weights(trainer._engine, "", self.weights)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"weights": self.weights, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.weights, self._latest = state["weights"], state["latest"]


def _copy(trainer: Trainer) -> dict[str, Any]:
    """A state_dict shares memory with the model, and would go on changing with it."""
    return map_tensors(Tensor.clone, checkpoint.module_state(trainer._engine))
