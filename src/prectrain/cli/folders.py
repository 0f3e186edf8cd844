"""What earlier runs left in a run folder: keeping it, and finding the checkpoint and config that `resume=` means."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from prectrain.base.errors import PrectrainError, warn
from prectrain.callbacks import Checkpoint
from prectrain.checkpoint import INSIDE, UnreadableFile, check
from prectrain.cli.catalog import read_yaml
from prectrain.cli.config import Settings, identity, resolved

MARK = "settings.sha256"  # in each checkpoint folder: the `identity` of the settings that trained it
_MOST_LEVELS = 3  # from a checkpoint up to its run folder
_PATH_KEYS = ("path", "root", "val", "predict", "name", "tokenizer")


class EarlierRun:
    """Renames what a job would overwrite. One run's files get one number: summary-1.json, checkpoints-1."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        taken = {path.stem.rpartition("-")[2] for path in folder.glob("*-*")}
        self._number = next(number for number in count(1) if str(number) not in taken)
        self.summary = _read_summary(folder / "summary.json")

    def new_name(self, path: Path) -> Path:
        stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
        names = (path.with_name(f"{stem}-{number}{suffix}") for number in count(self._number))
        return next(name for name in names if not name.exists())

    def move_aside(self, paths: Iterable[Path]) -> None:
        found = [path for path in dict.fromkeys(paths) if path.is_file() or (path.is_dir() and any(path.iterdir()))]
        if moved := [path.rename(self.new_name(path)).name for path in found]:
            warn(f"an earlier run used {self.folder}. Its files are kept as {', '.join(moved)}.")


@dataclass(frozen=True)
class TrainingRun:
    """The records of the run that trained a checkpoint."""

    file: Path  # its config.yaml
    config: Settings
    summary: dict[str, Any]

    def recipe(self) -> Settings:
        """Return the settings that repeat this run, wherever its folder and the working folder now are."""
        recipe = _with_references(self.config, self.summary.get("settings") or {})
        if launched_from := self.summary.get("launched_from"):
            recipe |= {key: _anchored(recipe[key], key, launched_from) for key in ("model", "data")}
        return {key: value for key, value in recipe.items() if key not in ("resume", "sweep")}

    def checkpoint_folder(self) -> Path | None:
        folder = ((self.recipe().get("callbacks") or {}).get("checkpoint") or {}).get("folder")
        if not isinstance(folder, str):
            return None
        return Path(resolved(folder.replace("${hydra:runtime.output_dir}", "\0")).replace("\0", str(self.file.parent)))


def training_run(path: Path) -> TrainingRun | None:
    """Return the run whose folder `path` is, or lies in.

    A folder that several jobs have used holds a config for each. The one that counts trained these checkpoints.
    """
    path = path.absolute()
    mark = read_mark(path.parent) or read_mark(path) or read_mark(path / "checkpoints")

    def likelihood(run: TrainingRun) -> tuple[bool, bool, str]:
        digest = run.summary.get("identity") or identity(run.summary.get("settings") or {})
        return digest == mark, "history" in run.summary, str(run.summary.get("started"))

    for folder in [path, *path.parents[:_MOST_LEVELS]]:
        if runs := list(_training_runs(folder)):
            return max(runs, key=likelihood)
    return None


def _training_runs(folder: Path) -> Iterator[TrainingRun]:
    for file in sorted(folder.glob("config*.yaml"), reverse=True):
        if not (match := re.fullmatch(r"config(-\d+)?", file.stem)):
            continue
        summary = folder / f"summary{match[1] or ''}.json"
        try:
            config = read_yaml(file).settings
        except PrectrainError as error:
            if summary.exists():
                raise PrectrainError(f"{file}: {error}") from None
            continue  # another program's
        if str(config.get("task")).lower() == "train" and {"model", "data", "precision"} <= config.keys():
            yield TrainingRun(file, config, _read_summary(summary))


def _read_summary(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _with_references(config: Settings, written: Settings, prefix: str = "") -> Settings:
    """Release 0.1.0 resolved `${...}` in config.yaml, to the run's folder too. Its summary has them as written."""
    restored: Settings = {}
    for key, value in config.items():
        original = written.get(f"{prefix}{key}")
        if isinstance(value, dict):
            restored[key] = _with_references(value, written, f"{prefix}{key}.")
        else:
            was_resolved = "${hydra:" in str(original) and "${" not in str(value) and value is not None
            restored[key] = original if was_resolved else value
    return restored


def _anchored(value: object, key: str, launched_from: str) -> object:
    """Make a relative path absolute, if it leads nowhere from here and does from where the run was started."""
    if isinstance(value, dict):
        return {name: _anchored(part, key if key == "val" else name, launched_from) for name, part in value.items()}
    if isinstance(value, str) and (key in _PATH_KEYS or re.search(r"[./\\]", value)):
        with suppress(OSError, ValueError, PrectrainError):
            if not Path(value).exists() and Path(resolved(launched_from), value).exists():
                return str(Path(launched_from, value))
    return value


def checkpoint_at(path: Path, to_train: bool) -> Path:
    """Return `path`, or of a run's checkpoints the newest to train on, and the best for anything else."""
    if not path.exists():
        raise PrectrainError(f"There is no checkpoint or run folder {path}. Check resume.")
    if not path.is_dir() or (path / INSIDE).is_file():
        return path
    run = training_run(path)
    configured = run.checkpoint_folder() if run and run.file.parent == path.absolute() else None
    for folder in filter(None, (path, path / "checkpoints", configured)):
        if not to_train and (folder / "best.pt").exists():
            return folder / "best.pt"
        if newest := newest_whole([folder]):
            return newest
    inside = sorted(mark.parents[1] for mark in path.glob(f"*/*/{MARK}"))
    advice = f"Name one of the runs in it, such as {inside[0]}." if inside else "Name a training run's folder."
    raise PrectrainError(f"{path} holds no checkpoint. {advice}")


def newest_whole(folders: Sequence[Path]) -> Path | None:
    written: dict[Path, int] = {}
    for folder in folders:
        times = {path: path.stat().st_mtime_ns for path in Checkpoint(folder).saved()}
        # last.pt is its folder's newest, even if copying the folder has changed the times.
        written |= {path: max(times.values()) if path.stem == "last" else times[path] for path in times}
    paths = sorted(written, key=lambda path: -written[path])
    for path in paths:
        try:
            check(path)
        except UnreadableFile:
            if path == paths[-1]:  # starting afresh would hide that a run's work is lost
                raise
            warn(f"{path} is damaged, so an earlier checkpoint is tried.")
        else:
            return path
    return None


def read_mark(folder: Path) -> str | None:
    return (folder / MARK).read_text() if (folder / MARK).is_file() else None
