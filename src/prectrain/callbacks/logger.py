"""What every logger does alike: choosing the rows, writing each once, and never costing the run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

from prectrain.base.errors import notice, whole_number
from prectrain.run.callback import Callback, Change
from prectrain.trainer import Trainer


class Logger(Callback):
    """On rank 0, writes every history row, and a step's values every `every` steps."""

    failures: ClassVar[tuple[type[Exception], ...]] = (OSError,)  # what a write that fails raises

    def __init__(self, every: int, destination: object) -> None:
        self.every = whole_number(f"{type(self).__name__}'s every", every)
        self._destination = destination
        self._row: Mapping[str, float] | None = None
        self._is_open = self._loaded = self._warned = False

    def _open(self, trainer: Trainer, resumed: bool) -> None:
        """Get ready to write. If `resumed`, an interrupted run may have logged past the trainer's step."""
        raise NotImplementedError

    def _write(self, event: Literal["step", "history"], values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        pass

    def on_fit_start(self, trainer: Trainer) -> None:
        resumed, self._loaded = self._loaded or trainer.global_step > 0, False
        self._row = dict(trainer.history[-1]) if trainer.history else None
        if trainer.is_main:
            with self._sparing_the_run():
                self._open(trainer, resumed)
                self._is_open = True

    def on_run_changed(self, trainer: Trainer, change: Change) -> None:
        if change == "rollback":
            self._finish()
            self.on_fit_start(trainer)

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if trainer.global_step % self.every == 0:  # reading the logs waits for the device
            self._log("step", logs, trainer.global_step)
        self._row = None

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._log("history", logs, trainer.global_step)
        self._row = dict(logs)

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self._row is None or self._row["step"] != logs["step"]:  # an epoch that ends in a validation has one row
            self._log("history", logs, trainer.global_step)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self._finish()

    def on_fit_end(self, trainer: Trainer) -> None:
        self._finish()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = True

    def _log(self, event: Literal["step", "history"], logs: Mapping[str, float], step: int) -> None:
        if self._is_open:
            values = {key: float(value) for key, value in logs.items()}
            with self._sparing_the_run():
                self._write(event, values, step)

    def _finish(self) -> None:
        if self._is_open:
            self._is_open = False
            with self._sparing_the_run():
                self._close()

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except self.failures as error:
            if not self._warned:
                self._warned = True
                notice(
                    f"{type(self).__name__} could not write to {self._destination}: {error}. Training goes on, and "
                    "the history is still in its checkpoints."
                )
