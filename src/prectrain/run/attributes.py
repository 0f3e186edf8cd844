"""Attributes of the Trainer whose values live in its Engine or its RunState."""

from typing import Any


class _Named:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _part(self, trainer: object, part: str) -> Any:
        if part not in vars(trainer):
            raise AttributeError(
                f"{self.name} belongs to the Trainer. Use it after super().__init__(), or rename yours"
            )
        return vars(trainer)[part]


class Progress(_Named):
    """An attribute of the run's state."""

    def __get__(self, trainer: object, owner: type | None = None) -> Any:
        return self if trainer is None else getattr(self._part(trainer, "_run"), self.name)

    def __set__(self, trainer: object, value: object) -> None:
        setattr(self._part(trainer, "_run"), self.name, value)


class Setting(_Named):
    """One of the engine's settings. Assigning it checks the value, and rebuilds what depends on it."""

    def __get__(self, trainer: object, owner: type | None = None) -> Any:
        return self if trainer is None else getattr(self._part(trainer, "_engine").settings, self.name)

    def __set__(self, trainer: object, value: object) -> None:
        self._part(trainer, "_engine").change(**{self.name: value})
