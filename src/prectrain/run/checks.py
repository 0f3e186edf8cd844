"""Refusing a Trainer's arguments before the model is touched."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from prectrain.base.errors import PrectrainError
from prectrain.run.callback import Callback
from prectrain.run.evaluation import is_metric_object

if TYPE_CHECKING:
    from prectrain.trainer import Trainer


def by_name(name: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    _require(given is None or isinstance(given, Mapping), name, given, "a dict by name")
    return dict(given or {})


def check(trainer: "Trainer", compile: object) -> None:
    loss_fn, clip = trainer.loss_fn, trainer.clip_norm
    _require(isinstance(trainer.model, nn.Module), "model", trainer.model, "an nn.Module")
    is_loss = loss_fn is None or (callable(loss_fn) and not isinstance(loss_fn, type))
    _require(is_loss, "loss_fn", loss_fn, "a function or a module, such as nn.CrossEntropyLoss()")
    _require(
        clip is None or (isinstance(clip, int | float) and clip > 0), "clip_norm", clip, "above 0, or None"
    )
    _require(
        isinstance(compile, bool | Mapping), "compile", compile, "true, false or options for torch.compile"
    )
    for callback in trainer.callbacks:
        _require(isinstance(callback, Callback), "Each callback", callback, "a prectrain.Callback object")
    for name, module in trainer.frozen.items():
        _require(isinstance(module, nn.Module), f"frozen[{name!r}]", module, "an nn.Module")
    for name, metric in trainer.metrics.items():
        is_metric = callable(metric) or is_metric_object(metric)
        _require(is_metric, f"metrics[{name!r}]", metric, "a function, or have update, compute and reset")


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        shown = f"the class {value.__name__} itself" if isinstance(value, type) else repr(value)
        raise PrectrainError(f"{name} must be {wanted}, but is {shown}.")
