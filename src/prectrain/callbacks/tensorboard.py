"""Scalars for TensorBoard."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from prectrain.base.errors import whole_number
from prectrain.run.callback import Callback

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from prectrain.trainer import Trainer


class TensorBoard(Callback):
    """Writes event files into `folder`: every history row, and a step's values every `every` steps.

    A step's `train/loss` is tagged `step/loss`, to keep it apart from the history's mean.
    """

    def __init__(self, folder: str | os.PathLike[str], every: int = 50) -> None:
        self.folder = os.path.expanduser(folder)
        self.every = whole_number("TensorBoard's every", every)
        self._writer: SummaryWriter | None = None
        self._written: dict[str, int] = {}

    def on_fit_start(self, trainer: Trainer) -> None:
        if trainer.is_main:
            from torch.utils.tensorboard import SummaryWriter  # slow, so not on `import prectrain`

            # Hides what an interrupted run logged after the checkpoint that this one starts from.
            purge_step = trainer.global_step + 1 if trainer.global_step else None
            self._writer = SummaryWriter(self.folder, purge_step=purge_step)

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self._writer and trainer.global_step % self.every == 0:  # reading the logs waits for the device
            self._write({key.replace("train/", "step/", 1): logs[key] for key in logs}, trainer.global_step)

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._write(logs, trainer.global_step)

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._write(logs, trainer.global_step)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self.on_fit_end(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        if self._writer:
            self._writer.close()
        self._writer, self._written = None, {}

    def _write(self, logs: Mapping[str, float], step: int) -> None:
        for tag, value in logs.items():
            if self._writer and tag != "step" and self._written.get(tag) != step:
                self._writer.add_scalar(tag, float(value), step)
                self._written[tag] = step
