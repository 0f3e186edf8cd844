"""A linear warm-up in front of any schedule, and how a scheduler asks for the length of the run."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from prectrain.base.errors import PrectrainError, one_of

TOTAL_KEYWORDS = ("total_steps", "T_max", "num_training_steps")


def _linear(optimizer: Optimizer, total_steps: int) -> lr_scheduler.LRScheduler:
    return lr_scheduler.PolynomialLR(optimizer, total_steps)


_DECAYS: dict[str, Any] = {"constant": None, "cosine": lr_scheduler.CosineAnnealingLR, "linear": _linear}


def warm_up(
    optimizer: Optimizer,
    steps: float = 0.05,
    then: str | Callable[..., Any] = "constant",
    total_steps: int | None = None,
) -> lr_scheduler.LRScheduler:
    """Return a scheduler that raises the learning rate linearly to the optimizer's, and then hands over.

    Give the Trainer `scheduler=partial(warm_up, steps=100, then="cosine")`.

    Args:
        optimizer: whose rates are scheduled.
        steps: the length of the warm-up: a number of scheduler steps, or below 1 a share of the run.
        then: "constant", "cosine" or "linear", or a scheduler factory, which spans the rest of the run.
        total_steps: the length of the run, which the Trainer fills in where it is needed.
    """
    factory = _checked(steps, then)
    if total_steps is None and _needs_total(steps, factory):
        raise PrectrainError("This warm-up depends on the length of the run. Give warm_up total_steps= too.")
    length = max(round(steps * (total_steps or 0) if steps < 1 else steps), 1)
    rise = lr_scheduler.LinearLR(optimizer, 1 / length, total_iters=max(length - 1, 1))
    if factory is None:
        return rise
    keyword = total_keyword(factory)
    rest = factory(optimizer, **({keyword: max((total_steps or 0) - length, 1)} if keyword else {}))
    if isinstance(rest, lr_scheduler.ReduceLROnPlateau):
        raise PrectrainError("ReduceLROnPlateau cannot follow a warm-up, as it steps only after validations.")
    return lr_scheduler.SequentialLR(optimizer, [rise, rest], [length])


def _checked(steps: Any, then: Any) -> Any:
    if isinstance(steps, bool) or not isinstance(steps, int | float) or steps < 0 or (steps >= 1 and steps % 1):
        raise PrectrainError(
            f"A warm-up's steps must be a whole number, or a share of the run below 1, but is {steps!r}."
        )
    return then if callable(then) else _DECAYS[one_of("schedule after the warm-up", then, _DECAYS)]


def _needs_total(steps: float, factory: Any) -> bool:
    return 0 < steps < 1 or total_keyword(factory) is not None


def total_keyword(factory: Any) -> str | None:
    """Return the name under which `factory` still wants the length of the run."""
    parameters = inspect.signature(factory).parameters if callable(factory) else {}
    unset = {name for name, spec in parameters.items() if spec.default in (None, inspect.Parameter.empty)}
    if "steps_per_epoch" in parameters and "steps_per_epoch" not in unset:  # OneCycleLR's other way to say it
        return None
    if (factory.func if isinstance(factory, partial) else factory) is warm_up:
        steps = parameters["steps"].default
        if not _needs_total(steps, _checked(steps, parameters["then"].default)):
            return None
    return next((name for name in TOTAL_KEYWORDS if name in unset), None)
