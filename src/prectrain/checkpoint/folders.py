"""Moved to `prectrain.checkpoint`."""

from prectrain.checkpoint.file import INSIDE, shard_folders

__all__ = ["INSIDE", "shard_folders"]
