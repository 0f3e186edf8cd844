"""Putting off Ctrl-C, SIGTERM and SIGUSR2 until the run is at a point from which it can be resumed."""

import signal
import threading
from types import FrameType
from typing import Any

from prectrain.base.torch_internals import watch_loader_workers

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class Interrupts:
    """Inside the block, signals are only noted. A second Ctrl-C raises at once.

    After the block, a handler that was there before, such as submitit's, gets the signal that it was meant for.

    Attributes:
        number: the first signal, or 0.
    """

    def __init__(self) -> None:
        self.number = 0
        self._received: list[int] = []
        self._error: BaseException | None = None
        self._forced = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        for number in dict.fromkeys(self._received):
            if callable(handler := self._previous[number]) and handler is not signal.default_int_handler:
                handler(number, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            self._forced = True
            raise KeyboardInterrupt
        self._received.append(number)
        self.number = self.number or number
        if hasattr(signal, "SIGCHLD") and signal.SIGCHLD not in self._previous:
            # A scheduler signals loader workers too, and torch's handler would raise mid-step at their death.
            watch_loader_workers()  # or else torch's first loader with workers could still install it
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def put_off(self, error: BaseException) -> None:
        """Take an exception from a callback or a loader for a signal, or for its effect on the loader's workers.

        Any other is raised again.
        """
        is_exit = isinstance(error, KeyboardInterrupt | SystemExit)
        if self._forced or not (is_exit or self.number):
            raise error
        if not self.number:
            self._error = error
            self.number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM

    def exception(self, number: int, resumable: bool = True) -> BaseException:
        """Return what `fit` raises for a signal. `resumable` tells callbacks that they may save the run."""
        error: Any = self._error or (KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number))
        error.resumable = resumable
        return error
