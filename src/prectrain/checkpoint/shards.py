"""Checkpoints of which each rank writes and reads its own shards, through torch.distributed.checkpoint.

The shards go into a new folder. Then rank 0 writes an ordinary checkpoint file with the rest of the state, and with
the folder's name and checksums in place of the sharded tensors. Replacing that file is what makes a save atomic.
"""

import pickle
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, empty

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.tensors import Deferred, map_tensors, named_tensors
from prectrain.base.types import StateDict
from prectrain.checkpoint import file
from prectrain.parallel.world import World

_ELSEWHERE = "prectrain: in the shards as "  # with a key, in place of a tensor


def write(state: StateDict, path: Path, world: World) -> None:
    """Write `state`, in which shards are DTensors. Every rank calls this."""
    folder: Path = world.broadcast(file.new_shard_folder(path))
    written = False
    try:
        with _refusing_os_errors(path):
            if world.is_main:
                folder.mkdir(parents=True)
            world.exchange(())
            if not all(world.gather(folder.is_dir())):
                if world.is_main:
                    warn(f"not every rank sees {path.parent}, so the shards are gathered into one file.")
                write_gathered(state, path, world)
                return
            tensors, keys = _agreed_shards(state, world)
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), process_group=world.link.host)
            names = world.broadcast(sorted(each.name for each in folder.iterdir()))
            own = {name: _checksum(folder / name) for name in names[world.rank :: world.size]}
        checksums = {name: checksum for each in world.gather(own) for name, checksum in each.items()}
        rest = _replaced(state, keys, lambda key: _ELSEWHERE + key)
        with world.together("writing a checkpoint"):
            if world.is_main:
                file.write(rest | {"shards": {"folder": folder.name, "files": checksums}}, path)
                written = True
    except PrectrainError:
        if world.is_main and not written:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def write_gathered(state: StateDict, path: Path, world: World) -> None:
    """Write `state` as one file. Rank 0 asks the others for one tensor at a time, as it comes to be written."""
    tensors, keys = _agreed_shards(state, world)

    def gather(key: str | None) -> Any:
        key = world.broadcast(key)
        return key and tensors[key].full_tensor()

    def write_file() -> None:
        deferred = {key: Deferred(partial(gather, key), each.shape, each.dtype) for key, each in tensors.items()}
        file.write(_replaced(state, keys, deferred.__getitem__), path)
        gather(None)

    with world.together("gathering a checkpoint"):
        if world.is_main:
            write_file()
        else:
            while gather(None) is not None:
                pass


def _agreed_shards(state: StateDict, world: World) -> tuple[dict[str, DTensor], dict[int, str]]:
    """Return the DTensors in rank 0's `state` by key, and their keys by id.

    A rank whose shard is empty has had nothing to update, and may hold it in another dtype or have no state for it.
    """
    own: dict[str, Any] = {name: each for name, each in named_tensors(state, "") if isinstance(each, DTensor)}
    keys = {id(each): name for name, each in reversed(own.items())}  # a tied weight is stored once
    listed = world.broadcast({name: (own[name].shape, own[name].dtype) for name in sorted(keys.values())})
    mesh, tensors = next((each.device_mesh for each in own.values()), None), {}
    for name, (shape, dtype) in listed.items():
        if name in own and own[name].dtype == dtype:
            tensors[name] = own[name]
        elif world.rank * -(-shape[0] // world.size) >= shape[0]:
            mesh = mesh or DeviceMesh.from_group(world.link.host, "cpu")
            tensors[name] = empty(shape, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])
        else:
            raise PrectrainError(f"Rank 0 has a shard of {name} in {dtype} to save, but rank {world.rank} has not.")
    return tensors, keys


def _replaced(state: StateDict, keys: Mapping[int, str], stand_in: Callable[[str], Any]) -> dict[str, Any]:
    return map_tensors(lambda tensor: stand_in(keys[id(tensor)]) if id(tensor) in keys else tensor, state)


@contextmanager
def _refusing_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, dcp.CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        raise file.not_written(path, cause) from error


def filled(state: StateDict, path: Path, world: World, as_shards: bool) -> dict[str, Any]:
    """Return the contents of the file at `path` with its tensors from the shards: whole, or this rank's parts."""
    folder = check(state, path, world)
    reader = _Reader(folder)
    mesh = DeviceMesh.from_group(world.link.host, "cpu") if as_shards else None
    tensors: dict[str, Tensor] = {}
    for key, saved in reader.read_metadata().state_dict_metadata.items():
        shape, dtype = saved.size, saved.properties.dtype
        if mesh:
            tensors[key] = empty(shape, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])
        else:
            tensors[key] = torch.empty(shape, dtype=dtype, device="cpu")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=reader, no_dist=True)  # no rank needs anything from another

    def put_back(leaf: Any) -> Any:
        is_stand_in = isinstance(leaf, str) and leaf.startswith(_ELSEWHERE)
        return tensors[leaf.removeprefix(_ELSEWHERE)] if is_stand_in else leaf

    return map_tensors(lambda tensor: tensor, state, put_back)


def check(state: StateDict, path: Path, world: World) -> Path:
    """Return the folder of a checkpoint's shards, if they are whole. Each rank reads a share of them."""
    folder, files = path.resolve().with_name(state["shards"]["folder"]), state["shards"]["files"]
    with world.together("checking a checkpoint"):
        if not folder.is_dir():
            raise file.UnreadableFile(
                f"{path} is a sharded checkpoint, and its folder {folder.name} is not beside it. Copy the two together."
            )
        for name in sorted(files)[world.rank :: world.size]:
            if not (folder / name).is_file() or _checksum(folder / name) != files[name]:
                raise file.damaged(folder / name)
    return folder


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as opened:
        while block := opened.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


class _Reader(dcp.FileSystemReader):
    """torch's own unpickles the index of the shards as it is, which would run any code in it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with open(Path(self.path, ".metadata"), "rb") as opened:
            return _IndexUnpickler(opened).load()


class _IndexUnpickler(pickle.Unpickler):
    _RECORDS = ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING")
    _ALLOWED = frozenset(
        {
            *(("torch.distributed.checkpoint.metadata", name) for name in _RECORDS),
            ("torch.distributed.checkpoint.metadata", "TensorStorageMetadata"),
            ("torch.distributed.checkpoint.metadata", "ChunkStorageMetadata"),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("torch.serialization", "_get_layout"),
            ("torch", "Size"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # the folder as it was named then, on whatever system
            return lambda *parts: None
        if (module, name) in self._ALLOWED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise file.UnreadableFile(f"The index of a checkpoint's shards holds {module}.{name}, so it was not read.")
