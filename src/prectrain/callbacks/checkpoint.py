"""Saving checkpoints during a run."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from prectrain.base.errors import PrectrainError, require, warn, whole_number
from prectrain.base.files import move_aside
from prectrain.base.types import StateDict
from prectrain.callbacks.monitor import Monitor
from prectrain.checkpoint import file
from prectrain.run.callback import Callback, Change, Stage
from prectrain.trainer import Trainer, engine_of

_Stamp = tuple[int, int, int]


class Checkpoint(Monitor):
    """Writes into `folder`:

    - last.pt: after each epoch, every `every` steps, at the end, and when a signal stops the run.
    - best.pt: whenever `monitor` improves. None turns it off.
    - step-N.pt: every `every` steps. With `keep`, only the newest so many stay.

    A run replaces only its own past. Another run's checkpoints move to previous-N/, and so do those that are ahead
    of the step that it resumes from. Its best.pt stays until a score beats that file's.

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
        self.trainable_only, self.sharded = trainable_only, sharded
        self.folder, self._keeps_best = Path(folder).expanduser(), monitor is not None
        self.every = None if every is None else whole_number("every", every)
        self.keep = None if keep is None else whole_number("keep", keep)
        self._source: _Stamp | None = None  # of the checkpoint that the run last loaded, or of its own last.pt
        self._ended = False

    @property
    def last(self) -> Path:
        return self.folder / "last.pt"

    @property
    def _best_file(self) -> Path:
        return self.folder / "best.pt"

    def follows_a_value(self) -> bool:
        return self._keeps_best

    def saved(self) -> list[Path]:
        """Return the checkpoints in the folder: last.pt, and then the others from the newest back."""
        paths = [path for path in self.folder.glob("*.pt") if re.fullmatch(r"last|best|step-\d+", path.stem)]
        return sorted(
            paths, key=lambda path: (path == self.last, path.stat().st_mtime_ns, _step_of(path)), reverse=True
        )

    def loaded_from(self, path: Path) -> None:
        self._source = _stamp(path)

    def saved_to(self, path: Path) -> None:
        if path.absolute() == self.last.absolute():
            self._source = _stamp(path)

    def on_fit_start(self, trainer: Trainer) -> None:
        if trainer.global_step < self._step:  # this callback has served another Trainer
            self._source = None
        super().on_fit_start(trainer)
        others = [each for each in trainer.callbacks if isinstance(each, Checkpoint) and each._keeps_best]
        monitors = {each.monitor for each in others if each.folder.resolve() == self.folder.resolve()}
        if len(monitors) > 1:
            raise PrectrainError(
                f"The Checkpoint callbacks for {' and '.join(sorted(monitors))} would replace each other's "
                f"{self._best_file}. Give each a folder of its own."
            )
        world = engine_of(trainer).world
        self.folder = world.broadcast(self.folder)
        world.on_main(lambda: self._claim_folder(trainer.global_step))
        self.best, self._ended = world.broadcast(self.best), False

    def _claim_folder(self, step: int) -> None:
        """Move aside what this run would replace, and did not write on its way to `step`."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
            source = self._source_in_folder()
            if source:
                others = [path for path in self.saved() if _step_of(path) > step or path == self.last != source]
                why = f"the run goes on from step {step}, and {self.folder} held later checkpoints"
            else:
                others = [path for path in self.saved() if path != self._best_file]
                why = f"without resume=auto this is a new run, and {self.folder} held another run's checkpoints"
            if self._best_file.exists() and not self._keep_best_file(in_place=bool(source)):
                others.append(self._best_file)
            _move_aside(others, why)
        except OSError as error:
            raise PrectrainError(
                f"Checkpoints cannot be written to {self.folder}: {error}. Choose another folder."
            ) from None

    def _source_in_folder(self) -> Path | None:
        """Return the file of this folder that the run goes on from, unless another run has replaced it since."""
        return next((path for path in self.saved() if self._source and _stamp(path) == self._source), None)

    def _keep_best_file(self, in_place: bool) -> bool:
        """Return whether best.pt is this run's. If so, its score is the one to beat."""
        if not self._keeps_best:
            return in_place
        if not in_place and self.best is None:
            return False
        try:
            states = file.read(self._best_file, verify=False).get("callbacks", {})
        except file.UnreadableFile:
            return False
        own = [state for key, state in states.items() if key.startswith(f"{type(self).__name__}#")]
        score = next((state["best"] for state in own if state["monitor"] == self.monitor), None)
        if score is None or not (in_place or score == self.best):
            return False
        self.best = score
        return True

    def on_run_changed(self, trainer: Trainer, change: Change) -> None:
        had_best, world = self.best is not None, engine_of(trainer).world
        super().on_run_changed(trainer, change)
        if change == "rollback":
            if trainer.is_main and self._best_file.exists():
                self._keep_best_file(in_place=True)
            self.best = world.broadcast(self.best)
        elif had_best and self.best is None and trainer.is_main:
            _move_aside([self._best_file], f"scores are no longer comparable with that of {self._best_file}")

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self.every and trainer.global_step % self.every == 0:
            self._save(trainer, self.folder / f"step-{trainer.global_step}.pt")
            self._save(trainer, self.last)
            if self.keep and trainer.is_main:
                # By age, not by step: after a rollback, the files of later steps are the stale ones.
                for path in [path for path in self.saved() if _step_of(path)][self.keep :]:
                    path.unlink()
                    file.remove_shard_folders(path)

    def observe(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        # A custom eval_step need not report a loss, and that should not break the default.
        by_default = self.monitor == "val/loss" and self.monitor not in logs
        if self._keeps_best and not by_default and self.improved(logs):
            self._save(trainer, self._best_file)

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        super().on_epoch_end(trainer, logs)
        self._save(trainer, self.last)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        super().on_exception(trainer, error)
        if getattr(error, "resumable", False):
            if not self._ended:
                self._save(trainer, self.last)
            if trainer.is_main:
                warn(f"stopped after step {trainer.global_step}, which is saved in {self.last}.")

    def on_fit_end(self, trainer: Trainer) -> None:
        super().on_fit_end(trainer)
        self._save(trainer, self.last)
        self._ended = True

    def _save(self, trainer: Trainer, path: Path) -> None:
        # Only options that matter are passed, so that a subclass's `save(path)` need not know the others.
        options = {"trainable_only": True} if self.trainable_only else {}
        if engine_of(trainer).strategy.shards and (path != self._best_file if self.sharded is None else self.sharded):
            options["sharded"] = True
        trainer.save(path, **options)
        self.saved_to(path)


class Metadata(Callback):
    """Keeps facts about a run, such as its class names, in each of its checkpoints.

    Loading a checkpoint adds its facts to `values`. Those that are there already stand.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.values = dict(values or {})

    @staticmethod
    def read(path: str | os.PathLike[str]) -> dict[str, Any]:
        """Return the facts in a checkpoint, without reading its tensors."""
        state = file.read(file.file_of(Path(path).expanduser()), verify=False)
        return state.get("callbacks", {}).get("Metadata#0", {})

    def state_dict(self) -> StateDict:
        return dict(self.values)

    def load_state_dict(self, state: StateDict) -> None:
        self.values = state | self.values


def _stamp(path: Path) -> _Stamp | None:
    """Return what identifies a file under any name, and changes when it is replaced."""
    if not path.exists():
        return None
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_mtime_ns


def _move_aside(paths: Iterable[Path], why: str) -> None:
    move_aside([each for path in paths for each in (path, *file.shard_folders(path))], why)


def _step_of(path: Path) -> int:
    return int(path.stem.partition("-")[2] or 0)
