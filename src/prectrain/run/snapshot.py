"""The state of a whole run, put together from its owners', and its way to and from a checkpoint file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.tensors import copied, is_finite
from prectrain.base.types import StateDict
from prectrain.checkpoint import file, storage
from prectrain.checkpoint.matching import base_checksums, matched
from prectrain.precision.policy import PrecisionPolicy
from prectrain.run.callback import Callback, Stage, by_key
from prectrain.run.state import RunState, Steps
from prectrain.step.engine import Engine


def take(engine: Engine, run: RunState, callbacks: Iterable[Callback], trainable_only: bool = False) -> dict[str, Any]:
    """Return the state, which shares memory with the run: write it, or keep `copied(state)`."""
    state = engine.state_dict(trainable_only)
    return {
        **state,
        "left_out_checksums": base_checksums(engine.weights, state["left_out"]),
        "callbacks": {key: callback.state_dict() for key, callback in by_key(callbacks).items()},
        "running_values": run.running_values.state_dict(engine),
        **run.state_dict(engine.world, engine.device),
    }


def restore(state: StateDict, engine: Engine, run: RunState, callbacks: Iterable[Callback]) -> None:
    if not run.global_step:
        run.running_values.remember_initial(engine)
    engine.load_state_dict(state)
    if "running_values" in state:
        run.running_values.load_state_dict(state["running_values"], engine)
    run.load_state_dict(state, engine.world)
    for key, callback in by_key(callbacks).items():
        if key in state["callbacks"]:
            callback.load_state_dict(copied(state["callbacks"][key]))


def save(
    path: str | os.PathLike[str],
    engine: Engine,
    run: RunState,
    callbacks: Iterable[Callback],
    trainable_only: bool,
    sharded: bool | None = None,
) -> None:
    path, world = Path(path).expanduser(), engine.world
    if path.suffix == ".safetensors":
        raise PrectrainError(f"{path} would not be a safetensors file. Name it .pt, or use prectrain.export.")
    with world.together("save"), engine.optimizer_modes.evaluating():
        state = take(engine, run, callbacks, trainable_only)
        if name := next(filter(None, world.gather(_not_finite(engine))), None):
            raise PrectrainError(
                f"{name!r} is not finite, so nothing was written to {path}, and any checkpoint there is intact."
            )
        state["history"] = run.row_pickler.pickled(run.history)
        storage.write(state, path, engine.strategy, sharded)
    for saver in _savers(callbacks):
        saver.saved_to(path)


def _not_finite(engine: Engine) -> str | None:
    params = engine.weights.params
    for name, value in (engine.weights.entries() | params).items():
        is_plain = isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.element_size() > 1
        # A buffer may hold -inf on purpose, as a mask does.
        if is_plain and not is_finite(value) and (name in params or value.isnan().any()):
            return name
    return None


def load(
    path: str | os.PathLike[str], engine: Engine, run: RunState, callbacks: Iterable[Callback], strict: bool = True
) -> None:
    state = matched(storage.read(Path(path).expanduser(), engine.strategy), engine.weights, path, strict)
    policy = engine.auditor.policy_for(state)
    if "policy" not in state:
        engine.weights.load_state_dict(state)
        warn(f"only weights were loaded from {path}, and they now follow {policy.name}. Nothing else was restored.")
        return
    if strict and "running_values" in state:
        run.running_values.check(state["running_values"], engine, path)
    was = PrecisionPolicy(**state["policy"])
    is_same = (was.name, was.layers, was.update) == (policy.name, policy.layers, policy.update)
    if not is_same or state["device"] != engine.device.type:
        warn(
            f"{path} was saved under {was.name} on {state['device']}, and is loaded under {policy!r} on "
            f"{engine.device.type}, at the best precision that it holds."
        )
    if len(state["ranks"]) != engine.world.size and engine.updates:
        warn(f"the checkpoint is from {len(state['ranks'])} ranks, and continues on {engine.world.size}.")
    if "EMA#0" in state["callbacks"].keys() - by_key(callbacks).keys() and not state.get("training_weights"):
        warn(f"{path} was validated with averaged weights, but the raw ones were loaded. best.pt holds the average.")
    restore(state, engine, run, callbacks)
    for saver in _savers(callbacks):
        saver.loaded_from(Path(path).expanduser())


def _savers(callbacks: Iterable[Callback]) -> list[Any]:
    return [callback for callback in callbacks if callback._runs_at == Stage.SAVE]


def resume_from(trainer: Steps, resume: object, engine: Engine) -> bool:
    """Load a checkpoint by its path, or for "auto" the newest that is whole. Return whether there was one."""
    if not isinstance(resume, str | os.PathLike):
        raise PrectrainError(f"resume must be a checkpoint's path or 'auto', but is {resume!r}.")
    if resume != "auto":
        trainer.load(resume)
        return True
    if not (savers := _savers(trainer.callbacks)):
        raise PrectrainError("resume='auto' needs a Checkpoint(folder) callback to say where to look.")
    paths = engine.world.broadcast(savers[0].saved())
    for path in paths:
        try:
            trainer.load(path)
        except file.UnreadableFile:
            if path == paths[-1]:
                raise
            warn(f"{path} is damaged, so an earlier checkpoint is tried.")
        else:
            return True
    return False
