"""`resume=auto`: which earlier run folder holds this job's own checkpoint.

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

from prectrain.base.errors import notice
from prectrain.base.files import atomic_write

_MARK = "settings.sha256"
_FREE_TO_CHANGE = re.compile(
    r"(task|device|epochs|max_steps|val_every|resume|(callbacks|diagnose|tune)\..*|trainer\.(compile|strategy))$"
)


def identity(flat_settings: Mapping[str, Any], swept: Sequence[str]) -> str:
    """`swept` are the arguments that set this job apart from the others of its sweep. They always count."""
    shaping = {key: value for key, value in flat_settings.items() if not _FREE_TO_CHANGE.match(key)}
    apart = sorted(
        each.lstrip("+") for each in swept if _FREE_TO_CHANGE.match(_key(each)) or _key(each) == "callbacks"
    )
    return hashlib.sha256(json.dumps([shaping, apart], sort_keys=True, default=str).encode()).hexdigest()


def _key(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def sibling_pattern(template: str, launched_from: Path) -> str:
    """Return a glob for the run folders that Hydra makes from `template`, such as outputs/${now:%H}."""
    while "${" in template and (plain := re.sub(r"\$\{[^{}]*\}", "\0", template)) != template:
        template = plain
    return re.sub("\0+", "*", glob.escape(str(launched_from / template)))


def find(folder: Path, run_folder: Path, siblings: str, digest: str) -> Path | None:
    """Return the newest checkpoint folder marked `digest`, in this run's folder or its `siblings`."""
    patterns = [glob.escape(str(folder))]
    if folder.is_relative_to(run_folder):
        patterns.append(f"{siblings}/{glob.escape(str(folder.relative_to(run_folder)))}")
    candidates = {Path(path) for pattern in patterns for path in glob.glob(pattern + "*")}
    own = [path for path in candidates if _read_mark(path) == digest and (path / "last.pt").exists()]
    return max(own, key=lambda path: ((path / "last.pt").stat().st_mtime_ns, path == folder), default=None)


def claim(folder: Path, digest: str, source: Path | None) -> None:
    """Make `folder` this job's, with the best checkpoint of `source`, which it may never beat."""
    if _read_mark(folder) != digest and any(folder.glob("*.pt")):
        names = (folder.with_name(f"{folder.name}-{count}") for count in range(1, 10**6))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for path in [*folder.glob(_MARK), *folder.glob("*.pt")]:
            path.rename(aside / path.name)
        notice(f"The checkpoints in {folder} are from other settings, so they were moved to {aside}.")
    mark(folder, digest)
    if source and source != folder and (source / "best.pt").is_file():
        with (source / "best.pt").open("rb") as original, atomic_write(folder / "best.pt") as copy:
            shutil.copyfileobj(original, copy)


def mark(folder: Path, digest: str) -> None:
    with atomic_write(folder / _MARK) as file:
        file.write(digest.encode())


def _read_mark(folder: Path) -> str | None:
    return (folder / _MARK).read_text() if (folder / _MARK).is_file() else None
