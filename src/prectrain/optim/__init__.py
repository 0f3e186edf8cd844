"""From gradients to new weights: updates, loss scaling and schedules."""

from prectrain.optim.warmup import warm_up

__all__ = ["warm_up"]
