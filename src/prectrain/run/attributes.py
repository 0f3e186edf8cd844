"""Attributes of the Trainer whose values live in its Engine or its RunState."""

from typing import Any


class _Delegated:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _check(self, trainer: object) -> None:
        if "_engine" not in vars(trainer):
            raise AttributeError(f"{self.name} belongs to the Trainer. Set it after super().__init__(), or rename it")


class Progress(_Delegated):
    """An attribute of the run's state."""

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        return self if trainer is None else getattr(trainer._run, self.name)

    def __set__(self, trainer: Any, value: object) -> None:
        self._check(trainer)
        setattr(trainer._run, self.name, value)


class Setting(_Delegated):
    """One of the engine's settings. Assigning it checks the value, and rebuilds what depends on it."""

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        return self if trainer is None else getattr(trainer._engine.settings, self.name)

    def __set__(self, trainer: Any, value: object) -> None:
        self._check(trainer)
        trainer._engine.change(**{self.name: value})
