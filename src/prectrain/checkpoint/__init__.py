"""Checkpoint files and their format."""

from prectrain.checkpoint.file import INSIDE, UnreadableFile, shard_folders
from prectrain.checkpoint.storage import check

__all__ = ["INSIDE", "UnreadableFile", "check", "shard_folders"]
