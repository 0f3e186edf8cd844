"""Writing files so that nothing is lost: a crash leaves the old contents or the new, and another run's are kept."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from glob import escape
from itertools import count
from pathlib import Path
from typing import BinaryIO

from prectrain.base.errors import warn


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the name `path` only once the block has ended and it is on disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(path: Path) -> None:
    """Delete what killed writers of `path` left behind. Only for a path with one writer at a time."""
    for leftover in path.parent.glob(f".{escape(path.name)}.*.partial"):
        with suppress(OSError):
            leftover.unlink()


def move_aside(paths: Iterable[Path], why: str) -> Path | None:
    """Move those of `paths` that exist into a new subfolder, previous-N, of their folder. Warn once, and return it.

    This is how a run takes over a folder: what it did not write itself is moved, and never replaced.
    """
    if not (found := [path for path in paths if path.exists()]):
        return None
    aside = next(path for n in count(1) if not (path := found[0].parent / f"previous-{n}").exists())
    aside.mkdir()
    for path in found:
        path.rename(aside / path.name)
    warn(f"{why}, which {'were' if len(found) > 1 else 'was'} moved to {aside}.")
    return aside
