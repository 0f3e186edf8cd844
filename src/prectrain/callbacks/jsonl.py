"""A metrics log in JSON Lines."""

import json
import math
import os
from pathlib import Path

from prectrain.base.files import move_aside
from prectrain.callbacks.logger import Logger
from prectrain.run.callback import Change
from prectrain.trainer import Trainer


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
        with self.path.open("a+b") as file:
            file.seek(0)
            lines = file.readlines() if self.path.is_file() else []
            while lines and resumed and _is_ahead(lines[-1], trainer):
                lines.pop()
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
