"""Scalars for TensorBoard."""

import os
from typing import Any

from prectrain.callbacks.logger import Logger
from prectrain.trainer import Trainer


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
