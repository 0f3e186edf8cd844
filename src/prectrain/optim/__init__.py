"""From gradients to new weights: updates, loss scaling and schedules."""
