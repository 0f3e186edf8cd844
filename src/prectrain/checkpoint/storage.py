"""Writing and reading a checkpoint of either kind. Importing torch's sharded ones takes a second, so it is put off."""

from pathlib import Path
from typing import Any

from prectrain.base.types import StateDict
from prectrain.checkpoint import file
from prectrain.parallel.strategy import Strategy
from prectrain.parallel.world import World


def write(state: StateDict, path: Path, strategy: Strategy, in_shards: bool | None) -> None:
    """Without `in_shards`, the name decides: one with a suffix is a single file, and one without a folder."""
    world = strategy.world
    if not strategy.shards:
        world.on_main(lambda: file.write(state, path))
        return
    from prectrain.checkpoint import shards

    path, is_folder = world.broadcast((path, path.is_dir() or not (path.suffix or path.exists())))
    if in_shards or (in_shards is None and is_folder):
        shards.write(state, path / file.INSIDE if is_folder else path, world)
    else:
        shards.write_gathered(state, path, world)


def read(path: Path, strategy: Strategy) -> dict[str, Any]:
    """Every rank calls this, and all raise if one cannot read it. Under fsdp, shards come back as DTensors."""
    path = file.file_of(path)
    with strategy.world.together("reading a checkpoint"):
        state = file.read(path)
    found = {"the step": state.get("global_step"), "being sharded": "shards" in state}
    strategy.world.agree(f"what {path} holds", found)
    if "shards" not in state:
        return state
    from prectrain.checkpoint import shards

    return shards.filled(state, path, strategy.world, as_shards=bool(strategy.shards))


def check(path: Path) -> None:
    """In one process, raise `UnreadableFile` unless the checkpoint is whole."""
    path = file.file_of(path)
    if "shards" in (state := file.read(path)):
        from prectrain.checkpoint import shards

        shards.check(state, path, World())
