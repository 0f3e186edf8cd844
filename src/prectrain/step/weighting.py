"""What a batch's loss counts for, so that accumulation and averages equal one large batch.

A stock loss is a mean over its targets, which need not be the examples: some are ignored, classes may have weights,
and sequences differ in length. Or it is a sum.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prectrain.step.denominators import IGNORED, CountRules
from prectrain.step.layout import LABELS, Layout
from prectrain.step.objective import is_stock_loss

_FEW = 1024  # labels, which Python counts in less time than NumPy takes to start
_BY_CLASS = ("CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss")
_BY_ELEMENT = (
    *("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss", "BCELoss", "BCEWithLogitsLoss", "PoissonNLLLoss"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)


class Weighting:
    """Reads the options of `loss_fn` at each use, as the user may change them.

    Attributes:
        is_known: whether the loss is one whose denominator `terms` can tell.
        learned: how to count for any other loss in training.
    """

    def __init__(self, model: nn.Module, loss_fn: Any, layout: Layout) -> None:
        self.layout, self.loss_fn = layout, loss_fn
        self._options: Mapping[str, Any] = {}
        self._name = ""
        if loss_fn is not None and is_stock_loss(loss_fn):
            function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
            is_module = isinstance(loss_fn, nn.Module)
            self._options = vars(loss_fn) if is_module else getattr(loss_fn, "keywords", {})
            kinds = (
                [kind.__name__ for kind in type(loss_fn).__mro__] if is_module else [getattr(function, "__name__", "")]
            )
            self._name = next((name for name in kinds if name in _BY_CLASS + _BY_ELEMENT), "")
        config = getattr(model, "config", None) if loss_fn is None else None
        self._is_hugging_face = hasattr(config, "model_type")
        generates = self._is_hugging_face and getattr(model, "can_generate", bool)()
        self._skips_first = generates and not getattr(config, "is_encoder_decoder", False)  # nothing predicts it
        self._class_weights: tuple[Tensor, int, Any] | None = None
        self.is_known = self._is_hugging_face or (loss_fn is not None and is_stock_loss(loss_fn))
        self.learned = CountRules()

    @property
    def is_sum(self) -> bool:
        return self._options.get("reduction") == "sum"

    def terms(self, batch: Any, may_wait: bool) -> float | None:
        """Return what the loss of `batch` is a mean over, or None if that is its examples or is not known."""
        if self._is_hugging_face and isinstance(batch, Mapping) and isinstance(labels := batch.get(LABELS), Tensor):
            return self._count(labels[..., 1:] if self._skips_first else labels, IGNORED, None, may_wait)
        targets = self.layout.targets(batch, placed=False) if self._name else ()
        if len(targets) != 1 or not isinstance(target := targets[0], Tensor):
            return None
        if self._name in _BY_ELEMENT:
            return target.numel()
        weights = (
            self.loss_fn._buffers["weight"] if isinstance(self.loss_fn, nn.Module) else self._options.get("weight")
        )
        return self._count(target, self._options.get("ignore_index", IGNORED), weights, may_wait)

    def _count(self, labels: Tensor, ignored: int, weights: Tensor | None, may_wait: bool) -> float | None:
        if labels.is_floating_point():
            if labels.ndim > 1:  # soft labels, none of which is ignored
                return labels.numel() // max(labels.shape[1], 1)
            labels = labels.detach().long()
        if not labels.is_cpu:
            if not may_wait:
                return None
            labels = labels.cpu()
        if weights is None and labels.ndim == 1 and labels.shape[0] <= _FEW:
            listed = labels.tolist()
            return len(listed) - listed.count(ignored)
        values = labels.numpy()  # a third of torch's time on a small batch
        if weights is None:
            return int(np.count_nonzero(values != ignored))
        return float(self._on_host(weights).take(values[values != ignored].astype(np.int64), mode="clip").sum())

    def _on_host(self, weights: Tensor) -> Any:
        if (
            self._class_weights is None
            or self._class_weights[0] is not weights
            or self._class_weights[1] != weights._version
        ):
            self._class_weights = (weights, weights._version, weights.detach().to("cpu").to(torch.float64).numpy())
        return self._class_weights[2]
