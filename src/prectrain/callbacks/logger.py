"""Loggers, and what they all do alike: choosing the rows, writing each once, and never costing the run."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

from prectrain.base.errors import warn, whole_number
from prectrain.base.files import move_aside
from prectrain.base.types import StateDict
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

    def load_state_dict(self, state: StateDict) -> None:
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
                warn(
                    f"{type(self).__name__} could not write to {self._destination}: {error}. Training goes on, and "
                    "the history is still in its checkpoints."
                )


class JsonLines(Logger):
    """Appends one JSON object a line to `path`: every history row, and a step's values every `every` steps.

    The key `event` is "history" or "step". JSON has no NaN or infinity, so those are written as null.
    """

    def __init__(self, path: str | os.PathLike[str], every: int = 50) -> None:
        self.path = Path(path).expanduser()
        super().__init__(every, self.path)

    def on_run_changed(self, trainer: Trainer, change: Change) -> None:
        super().on_run_changed(trainer, change)
        if change == "restart" and trainer.is_main and self.path.is_file() and self.path.stat().st_size:
            with self._sparing_the_run():
                move_aside([self.path], "the run starts afresh, but had an earlier log")

    def _open(self, trainer: Trainer, resumed: bool) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lines, ahead = self.path.read_bytes().splitlines(keepends=True) if self.path.is_file() else [], []
        while lines and resumed and _is_ahead(lines[-1], trainer):
            ahead.append(lines.pop())
        is_own = not trainer.history or any(_holds(line, trainer.history[0]) for line in lines)
        # A crash or a stop leaves at most one row ahead, which is written again.
        if ahead and not (is_own and sum(b'"history"' in line for line in ahead) < 2):
            move_aside([self.path], f"the run goes on from step {trainer.global_step}, and there was a longer log")
            lines = lines if is_own else []
            self.path.write_bytes(b"".join(lines))
        with self.path.open("ab") as file:
            file.truncate(sum(map(len, lines)))
            if lines and not lines[-1].endswith(b"\n"):
                file.write(b"\n")

    def _write(self, event: str, values: dict[str, float], step: int) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        line = json.dumps({"event": event, **finite, "step": step}) + "\n"
        with self.path.open("ab", buffering=0) as file:
            if (written := file.write(line.encode()) or 0) < len(line):
                file.truncate(file.tell() - written)
                raise OSError("there is no room for a whole line")


def _holds(line: bytes, row: Mapping[str, float]) -> bool:
    """Whether `line` logs this row of the history, which a callback may have added to since."""
    try:
        logged = json.loads(line)
        return logged.pop("event") == "history" and all(row[key] == logged[key] for key in logged if logged[key])
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def _is_ahead(line: bytes, trainer: Trainer) -> bool:
    """Whether `line` was logged after the point that the trainer is at, or was cut short when the process died."""
    try:
        row = json.loads(line)
        if row["step"] != trainer.global_step or row["event"] != "history":
            return bool(row["step"] > trainer.global_step)
    except (ValueError, KeyError, TypeError):
        return not line.endswith(b"\n")
    last = trainer.history[-1] if trainer.history else {}
    return last.get("step") != row["step"] or not row.keys() <= {"event", *last}


class TensorBoard(Logger):
    """Writes event files into `folder`: every history row, and a step's values every `every` steps.

    A step's `train/loss` is tagged `step/loss`, to keep it apart from the history's mean.
    """

    def __init__(self, folder: str | os.PathLike[str], every: int = 50) -> None:
        self.folder = os.path.expanduser(folder)
        super().__init__(every, self.folder)
        self._writer: Any = None
        self._written: dict[str, int] = {}

    def _open(self, trainer: Trainer, resumed: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow, so not on `import prectrain`

        # Hides what an interrupted run logged after the checkpoint that this one starts from.
        purge_step = trainer.global_step + 1 if resumed else None
        self._writer, self._written = SummaryWriter(self.folder, purge_step=purge_step), {}

    def _write(self, event: str, values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            tag = key.replace("train/", "step/", 1) if event == "step" else key
            if tag != "step" and self._written.get(tag) != step:
                self._writer.add_scalar(tag, value, step)
                self._written[tag] = step

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        writer.close()
