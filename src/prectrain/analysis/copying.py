"""Copying a Trainer of any subclass, with its model and its optimizers."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from prectrain.base.errors import PrectrainError
from prectrain.base.tensors import named_tensors, widen
from prectrain.passes.settings import Settings
from prectrain.precision.policy import HALF
from prectrain.run.callback import Callback
from prectrain.run.scoring import Metrics
from prectrain.run.state import RunState
from prectrain.step.engine import Engine
from prectrain.trainer import Trainer, engine_of

Memo = dict[int, Any]


def copy_of(trainer: Trainer) -> tuple[Trainer, Settings]:
    """Return a copy that has no engine yet, and the settings for one.

    Everything is copied with one memo, so that a subclass's references lead to the copy's modules.
    """
    twin, engine = object.__new__(type(trainer)), engine_of(trainer)
    roots = [*engine.plan.roots.values(), *engine.weights.modules.values()]
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
    memo: Memo = {id(trainer): twin}
    # The bundled callbacks hold files and copies of the weights, and no replay calls them.
    memo |= {id(each): each for each in trainer.callbacks if _is_bundled(each)}
    for owner in (trainer, *modules):
        for _, tensor in named_tensors(vars(owner)):
            if not tensor.is_leaf:  # deepcopy refuses these, and weight_norm keeps one
                memo[id(tensor)] = tensor.detach().clone()
    _copy_scripted(modules, memo)
    _copy_modules(roots, modules, memo)
    optimizers = copy.deepcopy(engine.optimizers, memo)
    for name, original in engine.optimizers.items():  # an optimizer's copy leaves out a subclass's attributes
        for key in vars(original).keys() - vars(optimizers[name]).keys() - {"step"}:
            vars(optimizers[name])[key] = _copied(vars(original)[key], memo)
    for key, value in vars(trainer).items():
        if not isinstance(value, Engine | RunState | Metrics):
            vars(twin)[key] = _copied(value, memo)
    state = object.__getstate__(trainer)
    for key, value in (state[1] if isinstance(state, tuple) else {}).items():  # those in __slots__
        setattr(twin, key, _copied(value, memo))
    for prefix, root in engine.plan.roots.items():
        for name, param in root.named_parameters(prefix):
            if param.dtype in HALF and not engine.plan.entries[name].why.startswith("frozen"):
                memo[id(param)].data = widen(engine.weights.precise(param)).clone()
    settings = engine.settings
    model, loss_fn, frozen = (_copied(part, memo) for part in (settings.model, settings.loss_fn, settings.frozen))
    changes: dict[str, Any] = {
        "optimizer": optimizers,
        "scheduler": None,
        "accumulate": 1,
        "strategy": "auto",
        "param_groups": None,
    }
    return twin, replace(settings, model=model, loss_fn=loss_fn, frozen=frozen, **changes)


def _is_bundled(callback: Callback) -> bool:
    return type(callback).__module__.startswith("prectrain.")


def _copy_scripted(modules: Iterable[nn.Module], memo: Memo) -> None:
    """TorchScript copies in C++, where the memo is unknown, and its weights come back as results of `clone`."""
    for root in modules:
        if isinstance(root, torch.jit.ScriptModule) and id(root) not in memo:
            with torch.no_grad():
                copied = copy.deepcopy(root)
            for old, new in zip(root.modules(), copied.modules(), strict=True):
                memo[id(old)] = new
                for key, param in old.named_parameters(recurse=False):
                    if id(param) not in memo:
                        memo[id(param)] = nn.Parameter(param.detach().clone(), param.requires_grad)
                    setattr(new, key, memo[id(param)])


def _copy_modules(roots: list[nn.Module], modules: list[nn.Module], memo: Memo) -> None:
    if _copied(roots, memo) is not roots:
        return
    for module in reversed(modules):  # share the attributes that cannot be copied, such as a lock
        for value in vars(module).values() if id(module) not in memo else ():
            is_bound_to_module = isinstance(getattr(value, "__self__", value), nn.Module)
            if not isinstance(value, dict) and not is_bound_to_module and _copied(value, dict(memo)) is value:
                memo[id(value)] = value
    try:
        copy.deepcopy(roots, memo)
    except Exception as error:
        raise PrectrainError(
            f"Replays work on a copy of the model, and copy.deepcopy failed: {error}. "
            "Keep what cannot be copied outside the model, or give its class a __deepcopy__."
        ) from error


def _copied(value: Any, memo: Memo) -> Any:
    """Data sets, and what cannot be copied, such as an open file, are shared."""
    if isinstance(value, Dataset | DataLoader) and not isinstance(value, nn.Module):
        return value
    attempt = dict(memo)
    try:
        value = copy.deepcopy(value, attempt)
    except Exception:
        if type(value) in (list, tuple) and not all(isinstance(item, nn.Module) for item in value):
            return type(value)(_copied(item, memo) for item in value)
        if type(value) is dict:
            return {key: _copied(item, memo) for key, item in value.items()}
        return value
    memo.update(attempt)
    return value
