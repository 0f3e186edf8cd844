"""Calling the callbacks of one `fit`."""

from collections.abc import Callable, Container, Iterable
from functools import partial

from prectrain.parallel.world import World
from prectrain.run.callback import Callback, Stage, checked_callbacks, in_order
from prectrain.run.signals import Interrupts
from prectrain.run.state import RunState, Steps


class RolledBack(BaseException):
    """A callback has loaded a checkpoint, so what the loop was doing is void."""

    resumable = True  # every rank raises this, so none gives up on the others


class _Listeners(dict[str, list[Callback]]):
    """By hook, the callbacks that override it, in the order in which they run."""

    def __init__(self, callbacks: list[Callback]) -> None:
        self.callbacks = callbacks

    def __missing__(self, hook: str) -> list[Callback]:
        return self.setdefault(hook, in_order(self.callbacks, hook))


class Hooks:
    """Calls the hooks of the Trainer's callbacks.

    Attributes:
        failed_between_steps: whether user code has raised on this rank at a point where the run can be saved.
    """

    def __init__(self, trainer: Steps, state: RunState, interrupts: Interrupts, world: World) -> None:
        self.trainer, self.state, self.interrupts, self.world = trainer, state, interrupts, world
        self.failed_between_steps = False
        self.listeners = _Listeners(checked_callbacks(trainer.callbacks))

    def refresh(self) -> None:
        """Follow a change to `trainer.callbacks` in mid-run."""
        before = self.listeners.callbacks
        if before != self.trainer.callbacks and before != list(self.trainer.callbacks):
            known, self.listeners = set(map(id, before)), _Listeners(checked_callbacks(self.trainer.callbacks))
            for callback in self.listeners["on_fit_start"]:
                if id(callback) not in known:
                    callback.on_fit_start(self.trainer)

    def notify(self, hook: str, *args: object) -> None:
        """Call a hook outside the steps, where nothing follows that a load or an exit could upset."""
        for callback in self.listeners[hook]:
            getattr(callback, hook)(self.trainer, *args)

    def emit(self, hook: str, *args: object, stages: Container[Stage] = tuple(Stage)) -> None:
        """Call a hook in or between steps."""
        listeners = [callback for callback in self.listeners[hook] if callback._runs_at in stages]
        for callback in listeners:
            try:
                self._call(callback, hook, *args)
            except Exception:
                if hook == "on_step_end":  # the step stands, so the others must see it before it is saved
                    later = [each for each in listeners[listeners.index(callback) + 1 :] if each._runs_at != Stage.SAVE]
                    _call_all(partial(self._call, each, hook, *args) for each in later)
                raise

    def _call(self, callback: Callback, hook: str, *args: object) -> None:
        """A callback that exits stops the run as a signal does, once all have run."""
        loads = self.state.loads
        try:
            getattr(callback, hook)(self.trainer, *args)
        except (KeyboardInterrupt, SystemExit) as error:
            self.interrupts.put_off(error)
        except Exception:
            self.failed_between_steps |= hook != "on_before_step" and callback._runs_at != Stage.SAVE
            raise
        if self.state.loads != loads and hook != "on_fit_end":
            raise RolledBack

    def finish(self, hook: str, *args: object) -> None:
        """Call the hook for the end of a validation, an epoch or the run. An error waits until all callbacks have run.

        Every rank learns of the error before any begins to save.
        """
        listeners = self.listeners[hook]
        savers = [callback for callback in listeners if callback._runs_at == Stage.SAVE]
        try:
            if others := [callback for callback in listeners if callback not in savers]:
                with self.world.together(hook):
                    _call_all(partial(self._call, callback, hook, *args) for callback in others)
        except Exception:
            if self.failed_on_any_rank():
                _call_all(partial(self._call, callback, hook, *args) for callback in savers)
            raise
        for callback in savers:
            self._call(callback, hook, *args)

    def failed_on_any_rank(self) -> bool:
        """Call this on every rank, while all are handling the same error."""
        if self.world.size > 1 and self.world.link.broken:
            return False
        return self.world.any(self.failed_between_steps)

    def report(self, error: BaseException, savers_only: bool = False) -> None:
        """Call `on_exception` on all callbacks, even if one of them raises."""
        listeners = [each for each in self.listeners["on_exception"] if each._runs_at == Stage.SAVE or not savers_only]
        _call_all(partial(callback.on_exception, self.trainer, error) for callback in listeners)


def _call_all(calls: Iterable[Callable[[], object]]) -> None:
    """Make every call, and then raise the first error."""
    errors = []
    for call in calls:
        try:
            call()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
