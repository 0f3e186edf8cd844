"""A metrics log in JSON Lines."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from prectrain.base.errors import whole_number
from prectrain.run.callback import Callback

if TYPE_CHECKING:
    from prectrain.trainer import Trainer


class JsonLines(Callback):
    """Appends one JSON object a line to `path`: every history row, and a step's values every `every` steps.

    The key `event` is "history" or "step". JSON has no NaN or infinity, so those are written as null.
    """

    def __init__(self, path: str | os.PathLike[str], every: int = 50) -> None:
        self.path = Path(path).expanduser()
        self.every = whole_number("JsonLines' every", every)
        self._line = ""

    def on_fit_start(self, trainer: Trainer) -> None:
        if not trainer.is_main:
            return
        self._line = ""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            file.seek(0)
            lines = file.readlines()
            # An interrupted run may have logged past the checkpoint that this one starts from.
            while lines and trainer.global_step and _is_after(lines[-1], trainer.global_step):
                lines.pop()
            file.truncate(sum(map(len, lines)))
            if lines and not lines[-1].endswith(b"\n"):
                file.write(b"\n")

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if trainer.global_step % self.every == 0:  # reading the logs waits for the device
            self._write(trainer, "step", logs)

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._write(trainer, "history", logs)

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._write(trainer, "history", logs)

    def _write(self, trainer: Trainer, event: str, logs: Mapping[str, float]) -> None:
        if not trainer.is_main:
            return
        values = {key: float(value) if math.isfinite(value) else None for key, value in logs.items()}
        line = json.dumps({"event": event, **values, "step": trainer.global_step}) + "\n"
        if line != self._line:  # an epoch that ends in a validation has one row for both
            with self.path.open("a", encoding="utf-8") as file:
                file.write(line)
        self._line = line


def _is_after(line: bytes, step: int) -> bool:
    """Whether `line` was logged after `step`, or was cut short when the process died."""
    try:
        return bool(json.loads(line)["step"] > step)
    except (ValueError, KeyError, TypeError):
        return not line.endswith(b"\n")
