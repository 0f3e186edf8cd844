"""The default reading of a model's output and of a loss, and what a batch's loss counts for."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.tensors import describe, upcast_half
from prectrain.base.torch_internals import own_tensors, version_of
from prectrain.base.types import Batch, Options, Output
from prectrain.step.batch import LABELS, BatchSpec
from prectrain.step.denominators import IGNORED, CountRules, Denominators

_FEW = 1024  # labels, which Python counts in less time than NumPy takes to start
_BY_CLASS = ("CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss")
_BY_ELEMENT = (
    *("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss", "BCELoss", "BCEWithLogitsLoss", "PoissonNLLLoss"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)


def prediction(output: Output) -> Any:
    """The part of an output that stock losses and metrics take."""
    if isinstance(output, Tensor):
        return output
    if (
        isinstance(output, (tuple, list))
        and output
        and isinstance(output[0], Tensor)
        and not isinstance(output, PackedSequence)
    ):
        return output[0]
    return getattr(output, "logits", output)


def is_stock_loss(loss_fn: object) -> bool:
    if isinstance(loss_fn, partial):
        return is_stock_loss(loss_fn.func)
    is_module = isinstance(loss_fn, nn.Module) and not isinstance(loss_fn, torch.jit.ScriptModule)
    function = type(loss_fn).forward if is_module else loss_fn  # type: ignore[attr-defined]
    return (getattr(function, "__module__", None) or "").startswith("torch.nn.")


def own_loss(output: object) -> Any:
    """The loss in the output of a model that computes its own, or None."""
    if isinstance(output, Mapping):
        scalars = {key: value for key, value in output.items() if _is_scalar(value)}
        return scalars if "loss" in scalars or (scalars and len(scalars) == len(output)) else None
    if isinstance(output, tuple | list) and output:
        return output if all(map(_is_scalar, output)) else own_loss(output[0]) if _is_scalar(output[0]) else None
    output = getattr(output, "loss", output)
    return output if _is_scalar(output) else None


def no_loss(output: object) -> PrectrainError:
    return PrectrainError(
        f"There is no loss_fn at {user_line()}, and the model returned no loss ({describe(output, 'output')}).\n"
        "Pass loss_fn=, give the model its labels in a batch that is a mapping, or override compute_loss. "
        "For a model that returns a loss only in training, override eval_step."
    )


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def loss_terms(loss: object) -> tuple[Tensor, dict[str, Any]]:
    """Return what to optimise, and each term by name with the total under "loss"."""
    if isinstance(loss, Tensor):
        total = loss if loss.dtype is torch.float32 and not loss.ndim else _scalar(loss, "The loss")
        return total, {"loss": total}
    if isinstance(loss, Mapping) and loss:
        terms = {str(key): value for key, value in loss.items()}
    elif isinstance(loss, tuple | list) and loss:
        names = getattr(loss, "_fields", None) or [f"loss_{index}" for index in range(len(loss))]
        terms = dict(zip(names, loss, strict=True))
    else:
        terms = {"loss": loss}
    if "loss" in terms:
        total = _scalar(terms["loss"], "The loss")
        terms = {key: value for key, value in terms.items() if _is_scalar(value) or isinstance(value, int | float)}
    else:
        parts = [v if isinstance(v, int | float) else _scalar(v, f"The loss term {k!r}") for k, v in terms.items()]
        total = _scalar(sum(parts[1:], parts[0]), "The loss")  # type: ignore[operator]
    return total, {**terms, "loss": total}


def _scalar(value: object, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise PrectrainError(
            f"{what} at {user_line()} is a {type(value).__name__}, which has no gradient. "
            "Return a tensor, without .item(), or a tuple or dict of tensors."
        )
    if value.dim() == 0:
        return upcast_half(value)
    if value.numel() != 1:
        raise PrectrainError(
            f"{what} at {user_line()} has shape {tuple(value.shape)}, but must be a scalar. "
            "Take its .mean(), or use reduction='mean'."
        )
    return upcast_half(value).reshape(())


class Weighting:
    """What the loss of a batch counts for, so that accumulation and averages equal one large batch.

    A stock loss is a mean over its targets, which need not be the examples: some are ignored, classes may have
    weights, and sequences differ in length. Or it is a sum. Its options are read at each use.

    Attributes:
        is_known: whether the loss is one whose denominator `terms` can tell.
        learned: how to count for any other loss in training.
        watch: in a loop of the user's own, what has watched the loss that is to go to `backward`.
    """

    def __init__(self, model: nn.Module, loss_fn: Any, spec: BatchSpec) -> None:
        self.spec = spec
        self._options: Options = {}
        self._name = ""
        if loss_fn is not None and is_stock_loss(loss_fn):
            function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
            is_module = isinstance(loss_fn, nn.Module)
            self._options = vars(loss_fn) if is_module else getattr(loss_fn, "keywords", {})
            kinds = (
                [kind.__name__ for kind in type(loss_fn).__mro__] if is_module else [getattr(function, "__name__", "")]
            )
            self._name = next((name for name in kinds if name in _BY_CLASS + _BY_ELEMENT), "")
        self._buffers = own_tensors(loss_fn)[1] if isinstance(loss_fn, nn.Module) else self._options  # with "weight"
        config = getattr(model, "config", None) if loss_fn is None else None
        self._is_hugging_face = hasattr(config, "model_type")
        generates = self._is_hugging_face and getattr(model, "can_generate", bool)()
        self._skips_first = generates and not getattr(config, "is_encoder_decoder", False)  # nothing predicts it
        self._class_weights: tuple[Tensor, int, np.ndarray] | None = None
        self.is_known = self._is_hugging_face or (loss_fn is not None and is_stock_loss(loss_fn))
        self.learned = CountRules()
        self.watch: Denominators | None = None

    def terms(self, batch: Batch, examples: float, may_wait: bool) -> float | None:
        """Return what the loss of `batch` is a mean over: its `examples`, unless more is known. None for a sum."""
        options = self._options
        if options.get("reduction") == "sum":
            return None
        if not self._name:
            labels = batch.get(LABELS) if self._is_hugging_face and isinstance(batch, Mapping) else None
            if not isinstance(labels, Tensor) or not (labels.is_cpu or may_wait):
                return examples
            return self._count(labels[..., 1:] if self._skips_first else labels, IGNORED, None)
        targets = self.spec.targets(batch, placed=False)
        if len(targets) != 1 or not isinstance(target := targets[0], Tensor):
            return examples
        if self._name not in _BY_CLASS:
            return target.numel()
        shape, ignored, weights = target.shape, options.get("ignore_index", IGNORED), self._buffers.get("weight")
        if len(shape) > 1 and target.is_floating_point():  # soft labels, none of which is ignored
            return target.numel() // max(shape[1], 1)
        if not (may_wait or target.is_cpu):
            return examples
        if weights is None and len(shape) == 1 and shape[0] <= _FEW:
            return shape[0] - target.tolist().count(ignored)
        return self._count(target, ignored, weights)

    def _count(self, labels: Tensor, ignored: int, weights: Tensor | None) -> float:
        values = labels.detach().cpu().long().numpy()  # a third of torch's time on a small batch
        if weights is None:
            return int(np.count_nonzero(values != ignored))
        return float(self._on_host(weights).take(values[values != ignored], mode="clip").sum())

    def _on_host(self, weights: Tensor) -> np.ndarray:
        if (
            self._class_weights is None
            or self._class_weights[0] is not weights
            or self._class_weights[1] != version_of(weights)
        ):
            self._class_weights = (weights, version_of(weights), weights.detach().to("cpu").to(torch.float64).numpy())
        return self._class_weights[2]
