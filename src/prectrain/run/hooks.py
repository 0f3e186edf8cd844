"""Calling the callbacks of one `fit`."""

from collections.abc import Container
from typing import Any

from prectrain.run.callback import Callback, Stage, checked_callbacks, in_order
from prectrain.run.signals import Interrupts
from prectrain.run.state import RunState
from prectrain.run.steps import Steps


class RolledBack(Exception):
    """A callback has loaded a checkpoint, so what the loop was doing is void."""


class Hooks:
    def __init__(self, trainer: Steps, state: RunState, interrupts: Interrupts) -> None:
        self.trainer, self.state, self.interrupts = trainer, state, interrupts
        self._callbacks = checked_callbacks(trainer.callbacks)
        self._listeners: dict[str, list[Callback]] = {}

    def listeners(self, hook: str) -> list[Callback]:
        if hook not in self._listeners:
            self._listeners[hook] = in_order(self._callbacks, hook)
        return self._listeners[hook]

    def refresh(self) -> None:
        """Follow a change to `trainer.callbacks` in mid-run."""
        if self._callbacks != self.trainer.callbacks and self._callbacks != list(self.trainer.callbacks):
            known = set(map(id, self._callbacks))
            self._callbacks, self._listeners = checked_callbacks(self.trainer.callbacks), {}
            for callback in self.listeners("on_fit_start"):
                if id(callback) not in known:
                    callback.on_fit_start(self.trainer)

    def tell(self, hook: str, *args: Any, stages: Container[Stage] = tuple(Stage)) -> None:
        """Call a hook outside the steps, where nothing follows that a load or an exit could upset."""
        for callback in self.listeners(hook):
            if callback._runs_at in stages:
                getattr(callback, hook)(self.trainer, *args)

    def emit(self, hook: str, *args: Any, stages: Container[Stage] = tuple(Stage)) -> None:
        """Call a hook between steps. A callback that exits stops the run as a signal does, once all have run."""
        loads = self.state.loads
        for callback in self.listeners(hook):
            if callback._runs_at not in stages:
                continue
            try:
                getattr(callback, hook)(self.trainer, *args)
            except (KeyboardInterrupt, SystemExit) as error:
                self.interrupts.put_off(error)
            if self.state.loads != loads:
                raise RolledBack
