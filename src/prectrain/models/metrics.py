"""Metrics for the recipes."""

from collections.abc import Callable, Mapping

import torch

_IGNORED = -100  # the label that torch's and Hugging Face's losses leave out

Metric = Callable[..., object]


def decisions(logits: torch.Tensor) -> torch.Tensor:
    """The class that logits pick: the largest along the last axis, or the sign of a single logit."""
    if logits.ndim < 2 or logits.shape[-1] == 1:
        return (logits > 0).long()
    return logits.argmax(-1)


def accuracy(logits: torch.Tensor, target: torch.Tensor, *_: object) -> torch.Tensor:
    """The share of right decisions, against class indices, or one-hot or soft labels. Labels of -100 are left out."""
    labels = _labels(logits, target)
    if logits.ndim > 2 and labels.shape != logits.shape[:-1]:  # (N, classes, ...), as cross_entropy takes
        logits = logits.movedim(1, -1)
    right = (decisions(logits).flatten() == labels.flatten()).sum()
    return right / (labels != _IGNORED).sum().clamp(min=1)


def _labels(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    is_soft = target.shape == logits.shape and target.ndim > 1 and target.shape[-1] > 1
    return target.float().argmax(-1) if is_soft else target


def _count_labels(logits: torch.Tensor, target: torch.Tensor, *_: object) -> torch.Tensor:
    return (_labels(logits, target) != _IGNORED).sum()


accuracy.weight = _count_labels  # type: ignore[attr-defined]  # what a batch counts for in a whole set's value


def multi_label_accuracy(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The share of examples whose classes are all right."""
    return ((logits > 0) == (target > 0.5)).all(-1).float().mean()


def multi_label_f1(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The mean over examples of the F1 score of their classes. Rightly choosing none scores 1."""
    chosen, true = logits > 0, target > 0.5
    sizes = chosen.sum(-1) + true.sum(-1)
    return torch.where(sizes > 0, 2 * (chosen & true).sum(-1) / sizes.clamp(min=1), 1.0).mean()


def mean_absolute_error(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (output.float() - target.float().view_as(output)).abs().mean()


_IN_PLACE_OF_ACCURACY: dict[str | None, dict[str, Metric]] = {
    "multi_label": {"accuracy": multi_label_accuracy, "f1": multi_label_f1},
    "regression": {"mae": mean_absolute_error},
}


def for_problem(metrics: Mapping[str, Metric], problem: str | None) -> dict[str, Metric]:
    """Replace `accuracy`, which is for one class an example, with the metrics that suit the data's `problem`."""
    others = {name: metric for name, metric in metrics.items() if metric is not accuracy}
    if problem not in _IN_PLACE_OF_ACCURACY or len(others) == len(metrics):
        return dict(metrics)
    return _IN_PLACE_OF_ACCURACY[problem] | others
