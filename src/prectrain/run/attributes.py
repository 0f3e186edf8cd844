"""Attributes of the Trainer whose values live in its Engine or its RunState."""

from collections.abc import Callable
from typing import Any


class Delegated:
    """Reads and writes the attribute of the same name on `part`, which is an attribute of the Trainer.

    A subclass may assign it before `Trainer.__init__` has made that part, and then reads back what it assigned.
    """

    def __init__(self, part: str) -> None:
        self.part = part

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        if trainer is None:
            return self
        own = vars(trainer)
        if self.part in own:
            return self._read(own[self.part])
        if self.name not in own:
            raise AttributeError(f"{self.name} is set by Trainer.__init__, which has not run yet")
        return own[self.name]

    def __set__(self, trainer: Any, value: Any) -> None:
        own = vars(trainer)
        if self.part in own:
            self._write(own[self.part], value)
        else:
            own[self.name] = value

    def _read(self, part: Any) -> Any:
        return getattr(part, self.name)

    def _write(self, part: Any, value: Any) -> None:
        setattr(part, self.name, value)


class RunCounter(Delegated):
    """A count of the run's progress. A step that reads one may not be replayed, so the runner is told."""

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        if engine := getattr(trainer, "_engine", None):
            engine.runner.note_read(self.name)
        return super().__get__(trainer, owner)


class Setting(Delegated):
    """One of an Engine's settings. Assigning it checks the value, and rebuilds what depends on it."""

    def _read(self, part: Any) -> Any:
        return getattr(part.settings, self.name)

    def _write(self, part: Any, value: Any) -> None:
        part.change(**{self.name: value})


class Computed:
    """A property that gives way to an attribute of the same name, which a subclass may have for its own use."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        return self if trainer is None else self.compute(trainer)
