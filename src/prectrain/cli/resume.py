"""Where a training job starts: afresh, from a named checkpoint, or with `resume=auto` from its own."""

import glob
import re
import shutil
from pathlib import Path

from prectrain import Trainer
from prectrain.base.errors import PrectrainError, warn
from prectrain.base.files import atomic_write
from prectrain.callbacks import Checkpoint, JsonLines, TensorBoard
from prectrain.callbacks.checkpoint import Metadata
from prectrain.checkpoint import shard_folders
from prectrain.cli.assemble import check_classes
from prectrain.cli.folders import MARK, newest_whole, read_mark
from prectrain.cli.job import Job


def sibling_pattern(template: str, launched_from: Path) -> str:
    """Return a glob for the run folders that Hydra makes from `template`, such as outputs/${now:%H}."""
    while "${" in template and (plain := re.sub(r"\$\{[^{}]*\}", "\0", template)) != template:
        template = plain
    return re.sub("\0+", "*", glob.escape(str(launched_from / template)))


def starting_point(job: Job, trainer: Trainer) -> str | None:
    """Make the checkpoint folder and the logs this job's own, and return the checkpoint to resume from."""
    folder = next((each.folder.absolute() for each in trainer.callbacks if isinstance(each, Checkpoint)), None)
    start = _own_checkpoint(job, folder) or job.checkpoint
    if start:
        check_classes(job.data, Metadata.read(start).get("classes"))
    is_in_place = bool(start and folder and start.parent.resolve() == folder.resolve())
    if folder:
        if not is_in_place:
            _move_checkpoints_aside(job, folder)
        with atomic_write(folder / MARK) as file:
            file.write(job.identity.encode())
        if start and not is_in_place and read_mark(start.parent) == job.identity:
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
    own = [each for each in {*folders, *[folder] * is_requeued} if read_mark(each) == job.identity]
    return newest_whole(sorted(own, key=lambda each: each != folder))


def _move_checkpoints_aside(job: Job, folder: Path) -> None:
    """Only the checkpoints move, with their mark: the folder may hold other things, or be the run folder."""
    if checkpoints := list(folder.glob("*.pt")):
        whose = "an earlier run" if read_mark(folder) == job.identity else "other settings"
        aside = job.earlier.new_name(folder)
        aside.mkdir()
        for path in [*folder.glob(MARK), *checkpoints, *folder.glob("*.shards-*")]:
            path.rename(aside / path.name)
        warn(f"The checkpoints in {folder} are from {whose}, so they were moved to {aside}.")


def _copy_best(source: Path, folder: Path) -> None:
    """A run that continues in another folder may never beat its best checkpoint."""
    if (source / "best.pt").is_file():
        for shards in shard_folders(source / "best.pt"):
            shutil.copytree(shards, folder / shards.name, dirs_exist_ok=True)
        with (source / "best.pt").open("rb") as original, atomic_write(folder / "best.pt") as copy:
            shutil.copyfileobj(original, copy)
        shutil.copystat(source / "best.pt", folder / "best.pt")  # or it would pass for the newest checkpoint
