"""Saving checkpoints during a run."""

import os
from collections.abc import Mapping
from pathlib import Path

from prectrain.base.errors import notice, whole_number
from prectrain.callbacks.monitor import Monitor
from prectrain.trainer import Trainer


class Checkpoint(Monitor):
    """Writes into `folder`.

    - last.pt: after each epoch, every `every` steps, at the end, and on Ctrl-C or SIGTERM.
    - best.pt: whenever `monitor` improves. None turns it off.
    - step-N.pt: every `every` steps.
    """

    _saves_others = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: int | None = None,
        monitor: str | None = "val/loss",
        mode: str = "auto",
    ) -> None:
        super().__init__(monitor or "val/loss", mode)
        self.folder, self._keeps_best = Path(folder), monitor is not None
        self.every = None if every is None else whole_number("every", every)

    @property
    def last(self) -> Path:
        return self.folder / "last.pt"

    def on_fit_start(self, trainer: Trainer) -> None:
        self.folder = trainer._engine.world.broadcast(self.folder)

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self.every and trainer.global_step % self.every == 0:
            trainer.save(self.folder / f"step-{trainer.global_step}.pt")
            trainer.save(self.last)

    def observe(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        # A custom eval_step need not report a loss, and that should not break the default.
        by_default = self.monitor == "val/loss" and self.monitor not in logs
        if self._keeps_best and not by_default and self.improved(logs):
            trainer.save(self.folder / "best.pt")

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        super().on_epoch_end(trainer, logs)
        trainer.save(self.last)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit) and trainer._progress.between_steps:
            trainer.save(self.last)
            if trainer.is_main:
                notice(f"stopped after step {trainer.global_step}, which is saved in {self.last}.")

    def on_fit_end(self, trainer: Trainer) -> None:
        trainer.save(self.last)
