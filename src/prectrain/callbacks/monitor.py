"""Callbacks that follow one value of the history: early stopping, the best weights, and the base of Checkpoint."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, did_you_mean, one_of, whole_number
from prectrain.base.tensors import map_tensors, whole
from prectrain.base.types import StateDict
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

    def load_state_dict(self, state: StateDict) -> None:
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
        if not self.monitor.startswith(("val/", "train/", *_COUNTERS)):  # now, and not after an epoch
            self._raise_unlogged(["val/loss", "train/loss", *(f"val/{name}" for name in trainer.metrics)])
        self.mode = self.direction(trainer)

    def on_run_changed(self, trainer: Trainer, change: Change) -> None:
        if change == "weights" or (change == "validation" and not self.monitor.startswith("train/")):
            self.forget()

    def _raise_unlogged(self, logged: Collection[str]) -> NoReturn:
        hint = did_you_mean(self.monitor, logged)
        raise PrectrainError(
            f"{type(self).__name__} monitors {self.monitor!r}, which is not logged.{hint} "
            f"Set monitor= to one of {', '.join(logged)}."
        )

    def improved(self, logs: Mapping[str, float]) -> bool:
        if self.monitor not in logs:
            self._raise_unlogged(logs)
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

    def state_dict(self) -> StateDict:
        return {"monitor": self.monitor, "best": self.best}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.best = state["best"] if state["monitor"] == self.monitor else None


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

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"waited": self.waited}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.waited = state["waited"]


class BestWeights(Monitor):
    """Copies the model's state when `monitor` improves, but for frozen weights. With `restore`, `fit` ends on it.

    A later `fit` goes on from the latest weights, unless the model has been changed in between.
    """

    def __init__(self, monitor: str = "val/loss", mode: str = "auto", restore: bool = True) -> None:
        super().__init__(monitor, mode)
        self.restore = restore
        self._copies: dict[str, Any] = {}
        self._frozen: dict[str, Tensor] = {}  # the model's own parameters
        self._compared = False  # whether this fit has had a score
        self._first_step = 0

    @property
    def weights(self) -> dict[str, Any]:
        """The best state_dict. Its frozen weights are the model's own tensors."""
        return {name: whole(param.detach()) for name, param in self._frozen.items()} | self._copies

    def forget(self) -> None:
        super().forget()
        self._copies, self._frozen = {}, {}

    def on_fit_start(self, trainer: Trainer) -> None:
        super().on_fit_start(trainer)
        self._compared, self._first_step = False, trainer.global_step
        self._find_frozen(trainer.model)

    def on_before_step(self, trainer: Trainer) -> None:
        for name in [name for name, param in self._frozen.items() if param.requires_grad]:
            self._copies[name] = _copy(self._frozen.pop(name))  # it was unfrozen, and is about to change

    def observe(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._compared = True
        if self.improved(logs):
            self._copies = {}
            changing = trainer.weights(trainable_only=True)
            for name, value in trainer.model.state_dict(keep_vars=True).items():
                if name in changing or not isinstance(value, nn.Parameter):
                    self._copies[name] = map_tensors(_copy, changing.pop(name, value))
            self._find_frozen(trainer.model)

    def _find_frozen(self, model: nn.Module) -> None:
        params = model.named_parameters(remove_duplicate=False) if self._copies else ()
        self._frozen = {name: param for name, param in params if name not in self._copies}

    def on_fit_end(self, trainer: Trainer) -> None:
        super().on_fit_end(trainer)
        # Weights that were trained and never scored are not given up for an earlier fit's.
        if self.restore and self._copies and (self._compared or trainer.global_step == self._first_step):
            trainer.swap_weights(self._copies)

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"weights": self._copies}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._copies = state["weights"]


def _copy(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).to("cpu", copy=True)
