"""Following one value of the history, for callbacks that care when it improves."""

from collections.abc import Mapping
from typing import Any

from prectrain.base.errors import PrectrainError, did_you_mean, one_of
from prectrain.run.callback import Callback

_LOWER_IS_BETTER = ("loss", "err", "perplexity", "ppl", "mse", "mae", "nll", "bits", "wer", "cer")
_HIGHER_IS_BETTER = (
    "acc",
    "auc",
    "f1",
    "iou",
    "dice",
    "precision",
    "recall",
    "map",
    "score",
    "top",
    "bleu",
    "r2",
)


class Monitor(Callback):
    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        self.monitor, self.min_delta = monitor, min_delta
        self.mode = one_of("mode", mode, ("auto", "min", "max"))
        self.best: float | None = None
        if self.mode == "auto":
            name = monitor.lower()
            if not any(word in name for word in _LOWER_IS_BETTER + _HIGHER_IS_BETTER):
                raise PrectrainError(
                    f"Is a lower or a higher {monitor!r} better? Pass mode='min' or mode='max'."
                )
            self.mode = "min" if any(word in name for word in _LOWER_IS_BETTER) else "max"

    def improved(self, logs: Mapping[str, float]) -> bool:
        if self.monitor not in logs:
            hint = did_you_mean(self.monitor, logs)
            raise PrectrainError(
                f"{type(self).__name__} monitors {self.monitor!r}, which is not logged.{hint} "
                f"Set monitor= to one of {', '.join(logs)}."
            )
        value, sign = logs[self.monitor], 1 if self.mode == "min" else -1
        best = float("inf") if self.best is None else sign * self.best - self.min_delta
        if not sign * value < best:  # NaN never improves
            return False
        self.best = value
        return True

    def on_validation_end(self, trainer: Any, logs: Mapping[str, float]) -> None:
        if not self.monitor.startswith("train/"):
            self.observe(trainer, logs)

    def on_epoch_end(self, trainer: Any, logs: Mapping[str, float]) -> None:
        if self.monitor.startswith("train/"):
            self.observe(trainer, logs)

    def observe(self, trainer: Any, logs: Mapping[str, float]) -> None:
        """Called with each row that should hold the monitored value."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"] if state["monitor"] == self.monitor else None
