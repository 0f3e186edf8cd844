"""The base class of callbacks."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prectrain.trainer import Trainer


class Callback:
    """Override the hooks that you need. They run on every rank; write files only if `trainer.is_main`."""

    _saves_others = False  # such a callback runs after the rest, so that their state is up to date

    def on_fit_start(self, trainer: "Trainer") -> None:
        """Called after a checkpoint, if any, has been loaded."""

    def on_step_end(self, trainer: "Trainer", logs: Mapping[str, float]) -> None:
        """`logs` are this rank's. On a GPU, looking up a value waits for the device."""

    def on_validation_start(self, trainer: "Trainer") -> None:
        """Called before each validation inside `fit`."""

    def on_validation_end(self, trainer: "Trainer", logs: Mapping[str, float]) -> None:
        """`logs` is the new row of the history."""

    def on_epoch_end(self, trainer: "Trainer", logs: Mapping[str, float]) -> None:
        """`logs` is the epoch's last row of the history. `trainer.epoch` already counts the epoch."""

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        """Called instead of `on_fit_end` when `fit` is about to raise, also for Ctrl-C and SIGTERM."""

    def on_fit_end(self, trainer: "Trainer") -> None:
        """Called when `fit` is about to return."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint should keep: tensors, numbers, strings, and containers of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
