"""What a checkpoint holds, and how a Trainer takes it back. docs/checkpoints.md describes the format."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError, notice
from prectrain.base.randomness import random_state, set_random_state
from prectrain.base.tensors import map_tensors
from prectrain.checkpoint import file as storage
from prectrain.optim.scale import LossScale
from prectrain.precision.plan import join
from prectrain.repair.tracing import is_finite
from prectrain.run.averages import Averages
from prectrain.run.callback import Callback
from prectrain.run.feed import Position
from prectrain.run.loop import Progress
from prectrain.step.engine import LOSS, Engine

if TYPE_CHECKING:
    from prectrain.trainer import Trainer

_SECTIONS = {"": "model", LOSS: "loss_fn"}
_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # these go with the machine, not with the run


def save(trainer: "Trainer", path: str | os.PathLike[str]) -> None:
    engine, progress, scale = trainer._engine, trainer._progress, trainer._gradients.scale
    if Path(path).suffix == ".safetensors":
        raise PrectrainError(f"{path} would not be a safetensors file. Name it .pt, or use prectrain.export.")
    trainer._watch.settle()
    position = asdict(progress.position)
    if progress.feed and progress.position.generators is None:
        position |= progress.feed.snapshot()
    own = {
        "random": progress.random or random_state(trainer.device),
        "position": position,
        "val_generators": progress.val_generators,
    }
    state: dict[str, Any] = {
        "policy": trainer.policy.to_dict(),
        "device": trainer.device.type,
        **{_SECTIONS[prefix]: module_state(engine, prefix) for prefix in engine.trained},
        "optimizers": {name: _optimizer_state(engine, name) for name in engine.optimizers},
        "schedulers": trainer._gradients.schedules.state_dict(),
        "loss_scale": scale and asdict(scale),
        "callbacks": {key: callback.state_dict() for key, callback in _keyed(trainer.callbacks).items()},
        "epoch": trainer.epoch,
        "global_step": trainer.global_step,
        "examples_seen": trainer.examples_seen,
        "skipped_steps": trainer.skipped_steps,
        "history": trainer.history,
        "averages": engine.world.gather(progress.averages.state_dict()),
        "validated_at": progress.validated_at,
        "provisional": progress.provisional,
        "ranks": engine.world.gather(own),
    }
    for name, value in state["model"].items():
        # A buffer may hold -inf on purpose, as a mask does.
        if (
            isinstance(value, Tensor)
            and not is_finite(value)
            and (name in engine.params or value.isnan().any())
        ):
            raise PrectrainError(
                f"{name!r} is not finite, so nothing was written to {path}, and any checkpoint there is intact."
            )
    problem = None
    if engine.world.is_main:
        try:
            storage.write(state, Path(path))
        except PrectrainError as error:
            if engine.world.size == 1:
                raise
            problem = str(error)
    if problem := engine.world.broadcast(problem):  # also keeps other ranks from reading too early
        raise PrectrainError(problem)


def module_state(engine: Engine, prefix: str = "") -> dict[str, Any]:
    """Return a module's state_dict on the CPU, with each weight at the best precision that is held of it."""
    state, precise = engine.trained[prefix].state_dict(), engine.precise()
    whole: dict[Tensor, Tensor] = {}  # tied weights are stored once
    for key, value in state.items():
        if (param := engine.params.get(join(prefix, key))) is not None:
            if join(prefix, key) not in precise:
                raise PrectrainError(f"{key!r} is lazy and has no shape yet. Run one batch before saving.")
            if param not in whole:
                whole[param] = engine.whole(precise[join(prefix, key)], param)
            state[key] = whole[param]
        else:
            state[key] = map_tensors(Tensor.cpu, value)
    return state


def _optimizer_state(engine: Engine, name: str) -> dict[str, Any]:
    optimizer, updater = engine.optimizers[name], engine.updaters[name]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = dict(optimizer.state_dict())
    if "state" in state:
        state["state"] = {
            key: map_tensors(lambda tensor, key=key: engine.whole(tensor, params[key]), each)  # type: ignore[misc]
            if isinstance(key, int) and key < len(params)
            else each
            for key, each in sorted(state["state"].items(), key=lambda item: str(item[0]))
        }
    return {
        "class": type(optimizer).__name__,
        "state_dict": state,
        "steps": updater.steps,
        "seed": updater.seed,
    }


def _keyed(callbacks: list[Callback]) -> dict[str, Callback]:
    """Key by class and count, so that adding or reordering other callbacks does not mix up their state."""
    counts: Counter[str] = Counter()
    keyed = {}
    for callback in callbacks:
        name = type(callback).__name__
        keyed[f"{name}#{counts[name]}"] = callback
        counts[name] += 1
    return keyed


def find(trainer: "Trainer", resume: str | os.PathLike[str]) -> Path | None:
    """Return the checkpoint that `resume` means, or None if it is "auto" and there is none yet."""
    if not isinstance(resume, str | os.PathLike):
        raise PrectrainError(f"resume must be a checkpoint's path or 'auto', but is {resume!r}.")
    if resume != "auto":
        return Path(resume)
    paths = [getattr(callback, "last") for callback in trainer.callbacks if callback._saves_others]  # noqa: B009
    if not paths:
        raise PrectrainError("resume='auto' needs a Checkpoint(folder) callback to say where to look.")
    return paths[0] if trainer._engine.world.broadcast(paths[0].exists()) else None


def load(trainer: "Trainer", path: str | os.PathLike[str]) -> None:
    engine = trainer._engine
    state = storage.read(Path(path))
    sections = {
        prefix: state[key] for prefix, key in _SECTIONS.items() if key in state and prefix in engine.trained
    }
    sections[""] = _checked(engine, "", sections[""], path)
    if LOSS in sections and set(sections[LOSS]) != set(engine.trained[LOSS].state_dict()):
        notice(f"{path} was saved with another loss, whose state is not used.")
        del sections[LOSS]
    elif LOSS in sections:
        _checked(engine, LOSS, sections[LOSS], path)
    for prefix, weights in sections.items():
        load_weights(engine, prefix, weights)
    if "policy" not in state:
        notice(
            f"{path} holds only weights, which now follow {trainer.policy.name}. Nothing else was restored."
        )
        return
    was, now = (state["policy"], state["device"]), (trainer.policy.to_dict(), trainer.device.type)
    if any(was[0][key] != now[0][key] for key in ("name", "layers", "update")) or was[1] != now[1]:
        notice(
            f"{path} was saved under {was[0]['name']} on {was[1]}, and is loaded under {trainer.policy!r} on "
            f"{now[1]}, at the best precision that it holds."
        )
    for name in engine.optimizers:
        _load_optimizer(engine, name, state["optimizers"].get(name))
    trainer._gradients.discard()
    trainer._gradients.schedules.load_state_dict(state["schedulers"])
    if torch.float16 in trainer.plan._halves and state["loss_scale"]:
        trainer.plan.loss_scaling = True
        trainer._gradients.scale = LossScale(**state["loss_scale"])
    for key, callback in _keyed(trainer.callbacks).items():
        if key in state["callbacks"]:
            callback.load_state_dict(map_tensors(Tensor.clone, state["callbacks"][key]))
    if "EMA#0" in state["callbacks"].keys() - _keyed(trainer.callbacks).keys():
        notice(
            f"{path} was validated with averaged weights, but the raw ones were loaded. See EMA in the manual."
        )
    _load_progress(trainer, state)


def _checked(engine: Engine, prefix: str, weights: Mapping[str, Any], path: object) -> Mapping[str, Any]:
    """Refuse another model's weights before any of this one's is changed."""
    own = engine.trained[prefix].state_dict(keep_vars=True)
    for wrapper in ("module.", "_orig_mod."):  # left by DistributedDataParallel and torch.compile
        if weights and all(key.startswith(wrapper) for key in weights) and not set(weights) & set(own):
            weights = {key.removeprefix(wrapper): value for key, value in weights.items()}
    present = {id(own[key]) for key in weights if key in own}  # safetensors keeps one name of a tied weight
    problems = [f"it lacks {key!r}" for key in own if key not in weights and id(own[key]) not in present]
    problems += [f"the model has no {key!r}" for key in weights if key not in own]
    problems += [
        f"{key!r} is {tuple(weights[key].shape)} there and {tuple(value.shape)} here"
        for key, value in own.items()
        if isinstance(weights.get(key), Tensor) and not torch.nn.parameter.is_lazy(value)
        if weights[key].shape != value.shape
    ]
    if problems:
        more = f", and {len(problems) - 3} more differences" if len(problems) > 3 else ""
        raise PrectrainError(
            f"{path} is for another model: {'; '.join(problems[:3])}{more}. "
            "Build the model as it was when the file was saved. Nothing was loaded."
        )
    return weights


def load_weights(engine: Engine, prefix: str, weights: Mapping[str, Any]) -> None:
    sharded = engine.sharding.locals if engine.sharding and not prefix else {}
    whole = {key: value for key, value in weights.items() if key not in sharded} if sharded else weights
    engine.trained[prefix].load_state_dict(whole, strict=False)
    engine.assign(
        {join(prefix, key): value for key, value in weights.items() if join(prefix, key) in engine.params}
    )


def _load_optimizer(engine: Engine, name: str, saved: Mapping[str, Any] | None) -> None:
    optimizer = engine.optimizers[name]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    groups = saved["state_dict"].get("param_groups") if saved else None
    fits = groups is None or [len(group["params"]) for group in groups] == sizes
    if not saved or saved["class"] != type(optimizer).__name__ or not fits:
        was = f"is for {saved['class']}, or for other parameter groups" if saved else "is missing"
        notice(f"the checkpoint's optimizer state {was}, so {type(optimizer).__name__} starts afresh.")
        return
    kept = [{key: group[key] for key in _KERNEL_CHOICES if key in group} for group in optimizer.param_groups]
    state = saved["state_dict"]
    optimizer.load_state_dict(map_tensors(Tensor.clone, {**state, "state": {}} if engine.sharding else state))
    places = [(param, group) for group in optimizer.param_groups for param in group["params"]]
    for group, choices in zip(optimizer.param_groups, kept, strict=True):
        group.update(choices)
    # load_state_dict has cast the state to each weight's dtype, which would round a master's fp32 state.
    for index, (param, group) in enumerate(places):
        if index in state.get("state", ()):
            optimizer.state[param] = engine.placed_state(state["state"][index], param, group)
    engine.updaters[name].steps, engine.updaters[name].seed = saved["steps"], saved["seed"]


def _load_progress(trainer: "Trainer", state: Mapping[str, Any]) -> None:
    world, ranks = trainer._engine.world, state["ranks"]
    trainer.epoch, trainer.global_step = state["epoch"], state["global_step"]
    trainer.examples_seen, trainer._watch.skipped = state["examples_seen"], state["skipped_steps"]
    trainer.history = [dict(row) for row in state["history"]]
    own = map_tensors(Tensor.clone, ranks[world.rank % len(ranks)])
    position = Position(**own["position"])
    position.generators = position.generators or []
    if len(ranks) != world.size:
        if trainer.optimizers:
            notice(f"the checkpoint is from {len(ranks)} ranks, and continues on {world.size}.")
        position.taken, position.draws = position.taken * len(ranks) // world.size, {}
    averages = Averages()
    for sums in state["averages"][world.rank :: world.size]:
        averages.merge(Averages(sums))
    trainer._progress = Progress(
        position, averages, state["validated_at"], state["provisional"], own["random"], own["val_generators"]
    )


def restore_randomness(trainer: "Trainer") -> None:
    """Take up a loaded run's random numbers. Loading alone leaves the user's generators as they are."""
    if state := trainer._progress.random:
        set_random_state(state, trainer.device)
        trainer._progress.random = None
