"""Ending a run that no longer improves."""

from collections.abc import Mapping
from typing import Any

from prectrain.base.errors import whole_number
from prectrain.callbacks.monitor import Monitor
from prectrain.trainer import Trainer


class EarlyStopping(Monitor):
    """Stops after `patience` validations in a row that do not improve `monitor` by more than `min_delta`."""

    def __init__(
        self, monitor: str = "val/loss", patience: int = 3, min_delta: float = 0.0, mode: str = "auto"
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = whole_number("patience", patience, 0)
        self.waited = 0
        self._closing = False

    def forget(self) -> None:
        super().forget()
        self.waited = 0

    def on_fit_start(self, trainer: Trainer) -> None:
        super().on_fit_start(trainer)
        self._stop_if_out_of_patience(trainer)  # a run that had stopped stays stopped when it is resumed

    def on_validation_start(self, trainer: Trainer) -> None:
        self._closing = trainer.should_stop and not self.monitor.startswith("train/")

    def observe(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if not self._closing:  # a run's closing validation is not part of the schedule
            self.waited = 0 if self.improved(logs) else self.waited + 1
            self._stop_if_out_of_patience(trainer)

    def _stop_if_out_of_patience(self, trainer: Trainer) -> None:
        if self.waited >= max(self.patience, 1):
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.waited = state["waited"]
