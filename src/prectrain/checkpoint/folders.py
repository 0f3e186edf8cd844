"""The folders that hold a sharded checkpoint's tensors, beside its file and named after it."""

import shutil
import uuid
from glob import escape
from pathlib import Path

INSIDE = "checkpoint.pt"  # the file of a checkpoint that is a folder of its own


def new_shard_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.shards-{uuid.uuid4().hex[:8]}")


def shard_folders(path: Path) -> list[Path]:
    """Those of the checkpoint at `path`: its own, and any that a killed writer has left."""
    return list(path.parent.glob(f"{escape(path.name)}.shards-{'[0-9a-f]' * 8}"))


def remove_shard_folders(path: Path, but: str | None = None) -> None:
    for folder in shard_folders(path):
        if folder.name != but:
            shutil.rmtree(folder, ignore_errors=True)
