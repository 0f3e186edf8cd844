"""What an earlier run left in this job's folder. It is renamed, and never overwritten."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from prectrain.base.errors import notice


class EarlierRun:
    """Gives all of one run's files the same number: summary-1.json, metrics-1.jsonl, checkpoints-1."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        taken = {path.stem.rpartition("-")[2] for path in folder.glob("*-*")}
        self._number = next(number for number in count(1) if str(number) not in taken)
        self.summary: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            self.summary = dict(json.loads((folder / "summary.json").read_bytes()))

    def new_name(self, path: Path) -> Path:
        stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
        names = (path.with_name(f"{stem}-{number}{suffix}") for number in count(self._number))
        return next(name for name in names if not name.exists())

    def move_aside(self, paths: Iterable[Path]) -> None:
        found = [path for path in paths if path.is_file() or (path.is_dir() and any(path.iterdir()))]
        if moved := [path.rename(self.new_name(path)).name for path in found]:
            notice(f"an earlier run used {self.folder}. Its records are kept as {', '.join(moved)}.")
