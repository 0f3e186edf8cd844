"""Checkpoint files: written whole or not at all, and read without running any code."""

import io
import pickle
import shutil
import sys
import uuid
import zipfile
from collections.abc import Callable, Mapping
from glob import escape
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.serialization import DEFAULT_PROTOCOL

from prectrain.base.errors import PrectrainError
from prectrain.base.files import atomic_write, remove_partial_files
from prectrain.base.tensors import Deferred, map_tensors
from prectrain.base.torch_internals import open_zip_writer, save_records
from prectrain.base.types import StateDict
from prectrain.checkpoint.migrations import VERSION, migrated

FORMAT = "prectrain"
INSIDE = "checkpoint.pt"  # the file of a checkpoint that is a folder of its own
_BLOCK = 256  # rows


class UnreadableFile(PrectrainError):
    """A file that cannot be read, in whose place an earlier checkpoint will do."""


# Writing.


class Pickled(NamedTuple):
    """A top-level value of a checkpoint that is already pickled, and that no Python code has to walk."""

    opcodes: bytes

    @classmethod
    def of(cls, value: object) -> "Pickled":
        buffer = io.BytesIO()
        _BuiltinPickler(buffer, DEFAULT_PROTOCOL).dump(value)
        return cls(buffer.getvalue()[2:-1])  # without PROTO and STOP


class _BuiltinPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        raise pickle.PicklingError(type(value).__name__)


class RowPickler:
    """Pickles the history, which grows with the run, in blocks. One that is as it was is not pickled again."""

    def __init__(self) -> None:
        self._blocks: dict[int, tuple[list[dict[str, float]], bytes]] = {}  # by first row: a copy, and its opcodes

    def pickled(self, rows: list[dict[str, float]]) -> object:
        """Return `rows` as they are if they hold anything but Python's own types."""
        try:
            blocks = [self._block(start, rows[start : start + _BLOCK]) for start in range(0, len(rows), _BLOCK)]
        except (pickle.PicklingError, TypeError):
            return rows
        return Pickled(b"".join([pickle.EMPTY_LIST, *blocks]))

    def _block(self, start: int, rows: list[dict[str, float]]) -> bytes:
        if start not in self._blocks or self._blocks[start][0] != rows:
            copies = [{sys.intern(key): value for key, value in row.items()} for row in rows]  # each key stands once
            items = Pickled.of(copies).opcodes.removeprefix(pickle.EMPTY_LIST)  # which append to the list before them
            self._blocks[start] = copies, items
        return self._blocks[start][1]


def write(state: StateDict, path: Path) -> None:
    try:
        remove_partial_files(path)
        with atomic_write(path) as file:
            _stream({"format": FORMAT, "version": VERSION, **state}, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise PrectrainError(
            f"{path} was not written, as it could not be loaded safely: a state_dict holds {error}. Those of "
            "callbacks, schedulers and loaders may hold only tensors, numbers, strings, lists and dicts."
        ) from error
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise not_written(path, cause) from error
    remove_shard_folders(path, but=state.get("shards", {}).get("folder"))


def _stream(state: StateDict, file: BinaryIO) -> None:
    """`torch.save` that holds one tensor at a time, and writes each as a CPU tensor.

    Upcast weights and copies from the device are pickled as placeholders, whose memory is never touched, and are
    made when their bytes are due.
    """
    placeholders: dict[int, Tensor] = {}  # by the id of what they stand for, which may have several names
    makers: dict[int, Callable[[], Tensor]] = {}  # by a placeholder's address
    ready = {key: value for key, value in state.items() if isinstance(value, Pickled)}

    def stand_in(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, Deferred | Tensor) or (isinstance(value, Tensor) and value.is_cpu):
            return value
        if isinstance(value, Tensor) and (value.layout != torch.strided or type(value) is not Tensor):
            return value.cpu()
        if id(value) not in placeholders:
            placeholder = placeholders[id(value)] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            makers[placeholder.data_ptr()] = value.make if isinstance(value, Deferred) else value.detach
        return placeholders[id(value)]

    class Writer:
        def write_record(self, name: str, data: Any, size: int) -> None:
            if name == "data.pkl":
                _check_safe(data)
                # They come last, so that their memo indices may be any that the rest has used.
                items = [Pickled.of(key).opcodes + value.opcodes + pickle.SETITEM for key, value in ready.items()]
                data = b"".join([data.removesuffix(pickle.STOP), *items, pickle.STOP])
                size = len(data)
            elif isinstance(data, torch.UntypedStorage) and size and data.data_ptr() in makers:
                data = makers[data.data_ptr()]().cpu().resolve_conj().contiguous().untyped_storage()
            archive.write_record(name, data, size)

    rest = {key: value for key, value in state.items() if key not in ready}
    with open_zip_writer(file) as archive:
        save_records(map_tensors(stand_in, rest, stand_in), Writer(), pickle, DEFAULT_PROTOCOL, False)


def _check_safe(pickled: bytes) -> None:
    """Raise if `torch.load(weights_only=True)` would refuse this pickle."""
    buffer = io.BytesIO()
    with open_zip_writer(buffer) as archive:
        archive.write_record("data.pkl", pickled, len(pickled))
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise pickle.PicklingError(", ".join(unsafe))


def not_written(path: Path, cause: BaseException) -> PrectrainError:
    return PrectrainError(
        f"Could not write the checkpoint {path}: {cause}. Any earlier checkpoint there is intact. "
        "Free some disk space, or choose another folder."
    )


# Reading.


def file_of(path: Path) -> Path:
    """Return the file of a checkpoint that may be a folder."""
    return path / INSIDE if (path / INSIDE).is_file() else path


def read(path: Path, verify: bool = True) -> dict[str, Any]:
    """Return a checkpoint's contents. A file of bare weights comes back as {"model": weights}.

    Tensors are mapped from the file. Unless `verify`, their checksums are not tested, so they are not read.
    """
    if not path.is_file():
        inside = " Name a file in it, such as last.pt." if path.is_dir() else " Check the path."
        raise PrectrainError(f"There is no checkpoint file at {path}.{inside}")
    state = _safetensors(path) if path.suffix == ".safetensors" else _unpickled(path, verify)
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
    return isinstance(key, str) and (isinstance(value, Tensor) or key.endswith("_extra_state"))


def _unpickled(path: Path, verify: bool) -> Any:
    with open(path, "rb") as file:
        start = file.read(4)
    is_zip = b"PK\x03\x04".startswith(start)
    if is_zip and not zipfile.is_zipfile(path):
        raise damaged(path)
    try:
        if is_zip and verify:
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


def _safetensors(path: Path) -> dict[str, Tensor]:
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


# A sharded checkpoint's tensors are in a folder beside its file, which is named after it.


def new_shard_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.shards-{uuid.uuid4().hex[:8]}")


def shard_folders(path: Path) -> list[Path]:
    """Those of the checkpoint at `path`: its own, and any that a killed writer has left."""
    return list(path.parent.glob(f"{escape(path.name)}.shards-{'[0-9a-f]' * 8}"))


def remove_shard_folders(path: Path, but: str | None = None) -> None:
    for folder in shard_folders(path):
        if folder.name != but:
            shutil.rmtree(folder, ignore_errors=True)
