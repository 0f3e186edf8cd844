"""The base class of callbacks, and the order in which they run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, Literal

from prectrain.base.errors import require
from prectrain.base.types import StateDict

Change = Literal["rollback", "restart", "weights", "validation"]


class Stage(IntEnum):
    """Callbacks run by stage, and only within one in the order given, so that the order changes no result."""

    MONITOR = 0  # sees a score before anyone can change the weights that earned it
    USER = 1
    AVERAGE = 2  # sees the weights after everyone has changed them
    SAVE = 3  # sees everyone's state up to date


class Callback:
    """Override the hooks that you need. They run on every rank; write files only if `trainer.is_main`."""

    _runs_at = Stage.USER

    def on_fit_start(self, trainer: Any) -> None:
        """Called after a checkpoint, if any, has been loaded."""

    def on_before_step(self, trainer: Any) -> None:
        """Called before each update, even one that will be skipped, with unscaled and unclipped gradients in `.grad`.

        Changes to them take effect. `trainer.gradients()` gives them in fp32.
        """

    def on_step_end(self, trainer: Any, logs: Mapping[str, float]) -> None:
        """`logs` are this rank's. On a GPU, looking up a value waits for the device."""

    def on_validation_start(self, trainer: Any) -> None:
        """Called before each validation inside `fit`."""

    def on_validation_end(self, trainer: Any, logs: Mapping[str, float]) -> None:
        """`logs` is the new row of the history. Weights that were swapped in for validation are still in place."""

    def on_epoch_end(self, trainer: Any, logs: Mapping[str, float]) -> None:
        """`logs` is the epoch's last row of the history. `trainer.epoch` already counts the epoch."""

    def on_run_changed(self, trainer: Any, change: Change) -> None:
        """Called when what a callback remembers may no longer hold.

        - "rollback": a callback has loaded a checkpoint, from which the run goes on.
        - "restart": `resume="auto"` found no checkpoint, so any earlier attempt is void.
        - "weights": the weights were replaced or edited since the last `fit`.
        - "validation": this validation, whose end is still to come, used other data than the one before.
        """

    def on_exception(self, trainer: Any, error: BaseException) -> None:
        """Called instead of `on_fit_end` when `fit` is about to raise, also for Ctrl-C and SIGTERM."""

    def on_fit_end(self, trainer: Any) -> None:
        """Called when `fit` is about to return."""

    def state_dict(self) -> StateDict:
        """Return what a checkpoint should keep: tensors, numbers, strings, and containers of them."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Take back what `state_dict` returned."""


def checked_callbacks(callbacks: Iterable[Callback] | None) -> list[Callback]:
    given = list(callbacks or ())
    for callback in given:
        require(isinstance(callback, Callback), "Each callback", callback, "a prectrain.Callback object")
    return given


def in_order(callbacks: Iterable[Callback], hook: str) -> list[Callback]:
    """Return those that override `hook`. An average is swapped in first, so that the others see what is validated."""
    sign = -1 if hook == "on_validation_start" else 1
    listening = [
        each for each in callbacks if getattr(getattr(each, hook), "__func__", None) is not getattr(Callback, hook)
    ]
    return sorted(listening, key=lambda callback: sign * callback._runs_at)


def by_key(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Key by class and count, so that adding or reordering other callbacks does not mix up their state."""
    counts: Counter[str] = Counter()
    keyed = {}
    for callback in callbacks:
        name = type(callback).__name__
        keyed[f"{name}#{counts[name]}"] = callback
        counts[name] += 1
    return keyed
