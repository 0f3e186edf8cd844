"""Following one value of the history, for callbacks that care when it improves."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from torch import nn

from prectrain.base.errors import PrectrainError, did_you_mean, one_of
from prectrain.run.callback import Callback, Change, Stage
from prectrain.trainer import Trainer

_WORDS = {  # in this order, so that "top1_error" and "brier_score" are minimised
    "min": """loss losses logloss err error errors perplexity ppl mse rmse nmse nrmse msle rmsle mae mape smape
        wmape nll bits bpc bpb bpd wer cer eer ece brier fid kid lpips kl divergence distance""",
    "max": """acc accuracy auc auroc auprc aucpr rocauc prauc f1 fscore fbeta iou miou jaccard dice precision
        recall ap map score top topk bleu sacrebleu bertscore rouge meteor r2 mcc kappa psnr ssim ndcg mrr
        pearson spearman reward""",
}
_COUNTERS = ("epoch", "step", "lr", "loss_scale", "skipped_steps", "grad_norm")
_WORD_PATTERNS = (r"[A-Za-z]+", r"[A-Za-z]+\d+", r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # top5, f1, valLoss


def direction(name: str, metrics: Mapping[str, Any] | None = None) -> str | None:
    """Return "min" or "max" for a logged value: from its metric's `higher_is_better`, or from its name's words."""
    for key, metric in _flattened(metrics or {}):
        if f"/{key}/" in f"/{name}/" and (higher := getattr(metric, "higher_is_better", None)) is not None:
            return "max" if higher else "min"
    for part in reversed(name.split("/")):
        words = {word.lower() for pattern in _WORD_PATTERNS for word in re.findall(pattern, part)}
        for mode, known in _WORDS.items():
            if not words.isdisjoint(known.split()):
                return mode
    return None


def _flattened(metrics: Any) -> Iterator[tuple[str, Any]]:
    for name, metric in metrics.items():
        yield from _flattened(metric) if isinstance(metric, nn.ModuleDict) else [(name, metric)]


class Remembering(Callback):
    """A callback whose memory is of one run and its weights, and which forgets it when they are others."""

    def __init__(self) -> None:
        self._step = 0  # the latest that it has seen

    def forget(self) -> None:
        raise NotImplementedError

    def on_fit_start(self, trainer: Trainer) -> None:
        if trainer.global_step < self._step:  # it has served another Trainer
            self.forget()
        self._step = trainer.global_step

    def on_run_changed(self, trainer: Trainer, change: Change) -> None:
        if change == "weights":
            self.forget()

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self._step = trainer.global_step

    def on_fit_end(self, trainer: Trainer) -> None:
        self._step = trainer.global_step

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = 0


class Monitor(Remembering):
    _runs_at = Stage.MONITOR

    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        super().__init__()
        self.monitor, self.min_delta = monitor, min_delta
        self.mode = one_of("mode", mode, ("auto", "min", "max"))
        self._is_auto = self.mode == "auto"
        if self._is_auto:
            self.mode = direction(monitor) or "auto"
        self.best: float | None = None

    def follows_a_value(self) -> bool:
        return True

    def direction(self, trainer: Trainer) -> str:
        """Return "min" or "max"."""
        if (mode := direction(self.monitor, trainer.metrics) if self._is_auto else self.mode) is None:
            raise PrectrainError(f"Is a lower or a higher {self.monitor!r} better? Pass mode='min' or mode='max'.")
        return mode

    def forget(self) -> None:
        self.best = None

    def on_fit_start(self, trainer: Trainer) -> None:
        super().on_fit_start(trainer)
        if not self.monitor.startswith(("val/", "train/", *_COUNTERS)):  # said now, and not after an epoch
            self._refuse(["val/loss", "train/loss", *(f"val/{name}" for name in trainer.metrics)])
        self.mode = self.direction(trainer)

    def on_run_changed(self, trainer: Trainer, change: Change) -> None:
        if change == "weights" or (change == "validation" and not self.monitor.startswith("train/")):
            self.forget()

    def _refuse(self, logged: Collection[str]) -> NoReturn:
        hint = did_you_mean(self.monitor, logged)
        raise PrectrainError(
            f"{type(self).__name__} monitors {self.monitor!r}, which is not logged.{hint} "
            f"Set monitor= to one of {', '.join(logged)}."
        )

    def improved(self, logs: Mapping[str, float]) -> bool:
        if self.monitor not in logs:
            self._refuse(logs)
        value, sign = logs[self.monitor], 1 if self.mode == "min" else -1
        best = float("inf") if self.best is None else sign * self.best - self.min_delta
        if not sign * value < best:  # NaN never improves
            return False
        self.best = value
        return True

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if not self.monitor.startswith("train/"):
            self.observe(trainer, logs)

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self.monitor.startswith("train/"):
            self.observe(trainer, logs)

    def observe(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        """Called with each row that should hold the monitored value."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.best = state["best"] if state["monitor"] == self.monitor else None
