"""Where a training job starts: afresh, from a named checkpoint, or with `resume=auto` from its own.

Each checkpoint folder is marked with a digest of the settings that shape the weights.
"""

import glob
import hashlib
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prectrain import PrecisionPolicy, Trainer
from prectrain.base.errors import PrectrainError, notice
from prectrain.base.files import atomic_write
from prectrain.callbacks import Checkpoint, JsonLines, TensorBoard
from prectrain.checkpoint.file import UnreadableFile
from prectrain.checkpoint.folders import shard_folders
from prectrain.checkpoint.storage import check
from prectrain.cli.job import Job

_MARK = "settings.sha256"
_FREE_TO_CHANGE = re.compile(
    r"(task|device|epochs|max_steps|val_every|resume|(callbacks|sweep|predict|diagnose|tune)\..*"
    r"|trainer\.(compile|cuda_graph|strategy)|precision\.audit)$"
)
# Digests in existing run folders cover these keys of the policy. Any other counts only once it is changed.
_FIRST_POLICY_KEYS = ("name", "layers", "update", "repair", "emulate", "fp32_ops", "tf32")


def identity(flat_settings: Mapping[str, Any], swept: Sequence[str]) -> str:
    """`swept` are the arguments that set this job apart from the others of its sweep. They always count."""
    later = PrecisionPolicy().to_dict().items()
    unchanged = [(f"precision.{key}", value) for key, value in later if key not in _FIRST_POLICY_KEYS]
    shaping = {
        key: value
        for key, value in flat_settings.items()
        if not _FREE_TO_CHANGE.match(key) and (key, value) not in unchanged
    }
    apart = sorted(each.lstrip("+") for each in swept if _FREE_TO_CHANGE.match(_key(each)) or _key(each) == "callbacks")
    return hashlib.sha256(json.dumps([shaping, apart], sort_keys=True, default=str).encode()).hexdigest()


def _key(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def sibling_pattern(template: str, launched_from: Path) -> str:
    """Return a glob for the run folders that Hydra makes from `template`, such as outputs/${now:%H}."""
    while "${" in template and (plain := re.sub(r"\$\{[^{}]*\}", "\0", template)) != template:
        template = plain
    return re.sub("\0+", "*", glob.escape(str(launched_from / template)))


def starting_point(job: Job, trainer: Trainer) -> str | None:
    """Make the checkpoint folder and the logs this job's own, and return the checkpoint to resume from."""
    folder = next((each.folder.absolute() for each in trainer.callbacks if isinstance(each, Checkpoint)), None)
    start = _own_checkpoint(job, folder) or _named_checkpoint(job)
    is_in_place = bool(start and folder and start.parent.resolve() == folder.resolve())
    if folder:
        if not is_in_place:
            _move_checkpoints_aside(job, folder)
        with atomic_write(folder / _MARK) as file:
            file.write(job.identity.encode())
        if start and not is_in_place and job.settings["resume"] == "auto":
            _copy_best(start.parent, folder)
    if not is_in_place:
        logs = [each.path for each in trainer.callbacks if isinstance(each, JsonLines)]
        logs += [Path(each.folder) for each in trainer.callbacks if isinstance(each, TensorBoard)]
        # A log outside the run folder is one that several runs were meant to share.
        inside = [log for log in map(Path.absolute, logs) if job.folder in log.parents]
        job.earlier.move_aside(log for log in inside if not (folder and folder.is_relative_to(log)))
    if job.queue_id:  # from here on, what the folder holds is this job's
        job.summary["queue_id"] = job.queue_id
        job.write_summary()
    return str(start) if start else None


def _named_checkpoint(job: Job) -> Path | None:
    if (wanted := job.settings["resume"]) in (None, "auto"):
        return None
    if not Path(wanted).exists():
        raise PrectrainError(f"There is no checkpoint {wanted}. Runs write theirs to checkpoints/last.pt.")
    return Path(wanted)


def _own_checkpoint(job: Job, folder: Path | None) -> Path | None:
    """Return the newest whole checkpoint marked as this job's, if the job is to continue one."""
    is_auto, is_requeued = job.settings["resume"] == "auto", "queue_id" in job.summary
    if folder is None:
        if is_auto:
            raise PrectrainError("resume=auto needs the checkpoint callback. Keep it, or name a checkpoint.")
        return None
    patterns = [glob.escape(str(folder))] if is_auto else []
    if is_auto and folder.is_relative_to(job.folder):
        patterns.append(f"{job.siblings}/{glob.escape(str(folder.relative_to(job.folder)))}")
    folders = {Path(path) for pattern in patterns for path in glob.glob(pattern + "*")}
    own = [each for each in {*folders, *[folder] * is_requeued} if _read_mark(each) == job.identity]
    return _newest_whole(sorted(own, key=lambda each: each != folder))


def _newest_whole(folders: Sequence[Path]) -> Path | None:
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
            notice(f"{path} is damaged, so an earlier checkpoint is tried.")
        else:
            return path
    return None


def _move_checkpoints_aside(job: Job, folder: Path) -> None:
    """Only the checkpoints move, with their mark: the folder may hold other things, or be the run folder."""
    if checkpoints := list(folder.glob("*.pt")):
        whose = "an earlier run" if _read_mark(folder) == job.identity else "other settings"
        aside = job.earlier.new_name(folder)
        aside.mkdir()
        for path in [*folder.glob(_MARK), *checkpoints, *folder.glob("*.shards-*")]:
            path.rename(aside / path.name)
        notice(f"The checkpoints in {folder} are from {whose}, so they were moved to {aside}.")


def _copy_best(source: Path, folder: Path) -> None:
    """A run that continues in another folder may never beat its best checkpoint."""
    if (source / "best.pt").is_file():
        for shards in shard_folders(source / "best.pt"):
            shutil.copytree(shards, folder / shards.name, dirs_exist_ok=True)
        with (source / "best.pt").open("rb") as original, atomic_write(folder / "best.pt") as copy:
            shutil.copyfileobj(original, copy)
        shutil.copystat(source / "best.pt", folder / "best.pt")  # or it would pass for the newest checkpoint


def _read_mark(folder: Path) -> str | None:
    return (folder / _MARK).read_text() if (folder / _MARK).is_file() else None
