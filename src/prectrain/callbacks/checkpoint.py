"""Saving checkpoints during a run."""

import inspect
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prectrain.base.errors import PrectrainError, notice, require, whole_number
from prectrain.base.files import move_aside
from prectrain.callbacks.monitor import Monitor
from prectrain.checkpoint.folders import remove_shard_folders, shard_folders
from prectrain.parallel.world import join_job
from prectrain.run.callback import Change, Stage
from prectrain.trainer import Trainer


class Checkpoint(Monitor):
    """Writes into `folder`, after moving aside any checkpoints of another run.

    - last.pt: after each epoch, every `every` steps, at the end, and when a signal stops the run.
    - best.pt: whenever `monitor` improves. None turns it off.
    - step-N.pt: every `every` steps. With `keep`, only the newest so many stay.

    With `trainable_only`, the files leave out frozen weights.

    Under fsdp each rank writes its own shards, into a folder beside the file. By default best.pt, which is the
    one to take away, is gathered into one file. `sharded` says it for all.
    """

    _runs_at = Stage.SAVE

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: int | None = None,
        monitor: str | None = "val/loss",
        mode: str = "auto",
        *,
        keep: int | None = None,
        trainable_only: bool = False,
        sharded: bool | None = None,
    ) -> None:
        super().__init__(monitor or "val/loss", mode)
        require(isinstance(trainable_only, bool), "trainable_only", trainable_only, "true or false")
        require(sharded in (None, True, False), "sharded", sharded, "true, false or None")
        self.sharded = sharded
        self.folder, self._keeps_best = Path(folder).expanduser(), monitor is not None
        self.every = None if every is None else whole_number("every", every)
        self.keep = None if keep is None else whole_number("keep", keep)
        # Passed only if set, since a subclass's `save` may not take it.
        self._options = {"trainable_only": True} if trainable_only else {}
        self._owns_folder = self._ended = False

    @property
    def last(self) -> Path:
        return self.folder / "last.pt"

    def follows_a_value(self) -> bool:
        return self._keeps_best

    def saved(self) -> list[Path]:
        """Return the checkpoints in the folder: last.pt, and then the others from the newest back."""
        paths = [path for path in self.folder.glob("*.pt") if re.fullmatch(r"last|best|step-\d+", path.stem)]
        return sorted(
            paths, key=lambda path: (path == self.last, path.stat().st_mtime_ns, _step_of(path)), reverse=True
        )

    def on_fit_start(self, trainer: Trainer) -> None:
        self._owns_folder &= trainer.global_step >= self._step
        super().on_fit_start(trainer)
        world = join_job(trainer.device)
        self.folder = world.broadcast(self.folder)
        world.on_main(self._claim_folder)
        self._owns_folder, self._ended = True, False

    def _claim_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
            if not self._owns_folder and (earlier := self.saved()):
                notice(
                    f"{self.folder} held another run's checkpoints, which were moved to {_move_aside(earlier)}. "
                    "To continue a run instead, use resume=auto."
                )
        except OSError as error:
            raise PrectrainError(
                f"Checkpoints cannot be written to {self.folder}: {error}. Choose another folder."
            ) from None

    def on_run_changed(self, trainer: Trainer, change: Change) -> None:
        had_best = self.best is not None
        super().on_run_changed(trainer, change)
        if had_best and self.best is None and trainer.is_main and (best := self.folder / "best.pt").exists():
            notice(f"scores are no longer comparable with that of {best}, so it was moved to {_move_aside([best])}.")

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self.every and trainer.global_step % self.every == 0:
            self._save(trainer, self.folder / f"step-{trainer.global_step}.pt")
            self._save(trainer, self.last)
            if self.keep and trainer.is_main:
                # By age, not by step: after a rollback, the files of later steps are the stale ones.
                for path in [path for path in self.saved() if _step_of(path)][self.keep :]:
                    path.unlink()
                    remove_shard_folders(path)

    def observe(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        # A custom eval_step need not report a loss, and that should not break the default.
        by_default = self.monitor == "val/loss" and self.monitor not in logs
        if self._keeps_best and not by_default and self.improved(logs):
            self._save(trainer, self.folder / "best.pt")

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        super().on_epoch_end(trainer, logs)
        self._save(trainer, self.last)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        super().on_exception(trainer, error)
        if getattr(error, "resumable", False):
            if not self._ended:
                self._save(trainer, self.last)
            if trainer.is_main:
                notice(f"stopped after step {trainer.global_step}, which is saved in {self.last}.")

    def on_fit_end(self, trainer: Trainer) -> None:
        super().on_fit_end(trainer)
        self._save(trainer, self.last)
        self._ended = True

    def _save(self, trainer: Trainer, path: Path) -> None:
        options = dict(self._options)
        # A subclass that overrides `save`, as to upload the file, expects one file.
        if "sharded" in inspect.signature(trainer.save).parameters:
            options["sharded"] = path.stem != "best" if self.sharded is None else self.sharded
        trainer.save(path, **options)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._owns_folder = True


def _move_aside(paths: list[Path]) -> Path:
    return move_aside([*paths, *(folder for path in paths for folder in shard_folders(path))])


def _step_of(path: Path) -> int:
    return int(path.stem.partition("-")[2] or 0)
