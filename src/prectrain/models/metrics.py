"""Metrics for the recipes."""

import torch


def decisions(logits: torch.Tensor) -> torch.Tensor:
    """The class that logits pick: the largest along the last axis, or the sign of a single logit."""
    if logits.ndim < 2 or logits.shape[-1] == 1:
        return (logits > 0).long()
    return logits.argmax(-1)


def accuracy(logits: torch.Tensor, target: torch.Tensor, *_: object) -> torch.Tensor:
    """The share of right decisions, against class indices, or one-hot or soft labels."""
    if target.shape == logits.shape and target.ndim > 1 and target.shape[-1] > 1:
        target = target.float().argmax(-1)
    elif logits.ndim > 2 and target.shape != logits.shape[:-1]:  # (N, classes, ...), as cross_entropy takes
        logits = logits.movedim(1, -1)
    return (decisions(logits).flatten() == target.flatten()).float().mean()
