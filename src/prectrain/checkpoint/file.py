"""Checkpoint files: written whole or not at all, and read without running any code."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prectrain.base.errors import PrectrainError
from prectrain.base.files import atomic_write, remove_partial_files
from prectrain.base.tensors import map_tensors
from prectrain.checkpoint.folders import remove_shard_folders
from prectrain.checkpoint.migrations import VERSION, migrated
from prectrain.checkpoint.streaming import save

FORMAT = "prectrain"


class UnreadableFile(PrectrainError):
    """A file that cannot be read, in whose place an earlier checkpoint will do."""


def write(state: dict[str, Any], path: Path) -> None:
    plain = map_tensors(lambda tensor: tensor, state, _plain)
    try:
        remove_partial_files(path)
        with atomic_write(path) as file:
            save({"format": FORMAT, "version": VERSION, **plain}, file)
            file.flush()
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise pickle.PicklingError(", ".join(unsafe))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise PrectrainError(
            f"{path} was not written, as it could not be loaded safely: a state_dict holds {error}. Those of "
            "callbacks, schedulers and loaders may hold only tensors, numbers, strings, lists and dicts."
        ) from error
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise not_written(path, cause) from error
    remove_shard_folders(path, but=state.get("shards", {}).get("folder"))


def not_written(path: Path, cause: BaseException) -> PrectrainError:
    return PrectrainError(
        f"Could not write the checkpoint {path}: {cause}. Any earlier checkpoint there is intact. "
        "Free some disk space, or choose another folder."
    )


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def read(path: Path) -> dict[str, Any]:
    """Return a checkpoint's contents. A file of bare weights comes back as {"model": weights}."""
    if not path.is_file():
        inside = " Name a file in it, such as last.pt." if path.is_dir() else " Check the path."
        raise PrectrainError(f"There is no checkpoint file at {path}.{inside}")
    state = _safetensors(path) if path.suffix == ".safetensors" else _unpickled(path)
    if isinstance(state, Mapping) and state.get("format") == FORMAT:
        if state["version"] > VERSION:
            raise PrectrainError(
                f"{path} is from a newer prectrain: it has format version {state['version']}, and this release "
                f"reads up to {VERSION}. Upgrade prectrain."
            )
        return migrated(dict(state), path)
    if isinstance(state, Mapping) and state and all(_is_weight(key, value) for key, value in state.items()):
        return {"model": state}
    found = f"the keys {', '.join(map(str, list(state)[:6]))}" if isinstance(state, Mapping) else type(state).__name__
    raise _foreign(path, f"it holds {found}")


def _is_weight(key: object, value: object) -> bool:
    return isinstance(key, str) and (isinstance(value, torch.Tensor) or key.endswith("_extra_state"))


def _unpickled(path: Path) -> Any:
    with open(path, "rb") as file:
        start = file.read(4)
    is_zip = b"PK\x03\x04".startswith(start)
    if is_zip and not zipfile.is_zipfile(path):
        raise damaged(path)
    try:
        if is_zip:
            with zipfile.ZipFile(path) as archive:
                # torch does not verify the checksums that it writes, unless it was told to write none.
                if all(item.CRC or not item.file_size for item in archive.infolist()) and archive.testzip():
                    raise damaged(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except PrectrainError:
        raise
    except zipfile.BadZipFile as error:
        raise damaged(path) from error
    except Exception as error:  # what the unpickler raises on arbitrary bytes has no common type
        raise _foreign(path, "torch cannot read it without running code from it, if at all") from error


def _safetensors(path: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise damaged(path) from error


def damaged(path: Path) -> PrectrainError:
    return UnreadableFile(f"{path} is truncated or damaged. Copy it again, or use an earlier checkpoint.")


def _foreign(path: Path, why: str) -> PrectrainError:
    return UnreadableFile(
        f"{path} is not a prectrain checkpoint, nor a plain state_dict: {why}. "
        "For another framework's file, save its weights with torch.save(model.state_dict(), path) and load that."
    )
