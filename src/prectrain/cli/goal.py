"""The metric that a sweep optimises, and which way is better."""

import math
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from prectrain import Callback, Trainer
from prectrain.base.errors import PrectrainError, did_you_mean, one_of
from prectrain.callbacks.monitor import direction

# Where the Optuna, Nevergrad and Ax sweepers are told to maximise.
_MAXIMISING = {"direction": "maximize", "optim.maximize": True, "ax_config.experiment.minimize": False}


class Goal(Callback):
    """`sweep.metric` and `sweep.mode`. As a callback, it ends a run at the first row that lacks the metric."""

    def __init__(self, hydra: Any, metric: str | None = None, mode: str = "auto") -> None:
        self.metric = None if metric is None else str(metric)
        self.mode = one_of("sweep.mode", mode, ("auto", "min", "max"))
        found = {key: OmegaConf.select(hydra, f"sweeper.{key}") for key in _MAXIMISING}
        is_maximising = any(getattr(found[key], "name", found[key]) == _MAXIMISING[key] for key in found)
        self._sweepers_mode = "max" if is_maximising else "min"

    def choose_mode(self, metrics: Mapping[str, Any]) -> None:
        if self.metric and self.mode == "auto":
            if not (mode := direction(self.metric, metrics)) and self._sweepers_mode == "min":
                raise PrectrainError(
                    f"Is a lower or a higher {self.metric} better? Add sweep.mode=min or sweep.mode=max."
                )
            self.mode = mode or "max"

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self.metric and not self.metric.startswith("train/"):
            self._find(logs)

    def result(self, row: Mapping[str, float]) -> float | None:
        """Return what the sweeper gets: the metric, negated if the sweeper would seek its worst value."""
        if not self.metric or not row:
            return row.get("val/loss")
        value = self._find(row)
        if math.isnan(value):  # a run that diverged is a bad trial, and should not end the search
            value = math.inf if self.mode == "min" else -math.inf
        return value if self.mode == self._sweepers_mode else -value

    def _find(self, row: Mapping[str, float]) -> float:
        if self.metric not in row:
            raise PrectrainError(
                f"sweep.metric is {self.metric!r}, which is not logged.{did_you_mean(self.metric, row)} "
                f"Choose from {', '.join(row)}."
            )
        return row[str(self.metric)]
