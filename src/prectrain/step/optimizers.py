"""From the `optimizer` argument to an `Update` for each optimizer, bound to the placed weights."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.optim.general import ELEMENTWISE
from prectrain.optim.update import Update, options_of
from prectrain.optim.weights import Weights
from prectrain.precision.plan import Plan
from prectrain.step.groups import Groups, names_by_parameter

SOLE = "model"  # the name of an optimizer that was given alone


def optimizers_by_name(optimizer: Any, trained: Mapping[str, nn.Module]) -> dict[str, Any]:
    if optimizer is None:
        return {}
    given = dict(optimizer) if isinstance(optimizer, Mapping) else {SOLE: optimizer}
    known = [name for prefix, module in trained.items() for name, _ in module.named_modules(prefix=prefix) if name]
    for name, spec in given.items():
        if not isinstance(spec, Optimizer) and not callable(spec):
            raise PrectrainError(
                f"optimizer must be a torch optimizer, a factory such as partial(torch.optim.Adam, lr=1e-3), or "
                f"a dict of those by submodule name, but is {spec!r}."
            )
        if isinstance(optimizer, Mapping) and not isinstance(spec, Optimizer) and name not in known:
            raise PrectrainError(f"optimizer names {name!r}, which is no submodule.{did_you_mean(name, known)}")
    return given


def make_updates(
    optimizer: Any, weights: Weights, old_names: Mapping[Tensor, str], groups: Groups, plan: Plan
) -> dict[str, Update]:
    """`old_names` are the parameters as they were before they were placed, which a built optimizer holds."""
    replaced = {param: weights.params[name] for param, name in old_names.items()}
    # A factory may ignore its argument, and make groups from the sharded model.
    replaced |= {param: local for local, param in weights.strategy.global_of.items()}
    optimizers = {
        name: spec if isinstance(spec, Optimizer) else _built(spec, name, isinstance(optimizer, Mapping), weights)
        for name, spec in optimizers_by_name(optimizer, weights.modules).items()
    }
    names = names_by_parameter(weights.params)
    names |= {old: names[new] for old, new in replaced.items()}
    for built in optimizers.values():
        groups.split(built, names)
    seed = weights.strategy.world.broadcast(torch.initial_seed())
    updates = {name: Update(built, weights, seed) for name, built in optimizers.items()}
    for update in updates.values():
        update.rebind(replaced)
        _check(update, weights)
    _adopt_parameters(list(updates.values()), weights)
    for update in updates.values():
        update.follow(plan)
    weights.optimizers = list(optimizers.values())
    return updates


def _built(factory: Any, name: str, keyed: bool, weights: Weights) -> Optimizer:
    params = [param for path, param in weights.params.items() if not keyed or path.startswith(name + ".")]
    if not params:
        raise PrectrainError(f"The optimizer has nothing to train: {name} has no parameters.")
    built = factory(list(dict.fromkeys(params)))
    if not isinstance(built, Optimizer):
        raise PrectrainError(f"The optimizer factory returned a {type(built).__name__}, not an optimizer.")
    return built


def _check(update: Update, weights: Weights) -> None:
    optimizer = update.optimizer
    kind = type(optimizer).__name__
    if weights.strategy.shards and type(optimizer) not in ELEMENTWISE:
        raise PrectrainError(f"{kind} may need whole tensors, and fsdp gives it shards. Use strategy=ddp.")
    if not set(update.params) & set(weights.params.values()):
        raise PrectrainError(
            f"The {kind} holds none of the model's parameters, so nothing would train. Build it on this "
            f"model, or pass a factory: partial({kind}, lr=...)."
        )


def follow(updates: Mapping[str, Update], weights: Weights, plan: Plan) -> None:
    """Bring the optimizers in line with weights that `Weights.converting` has changed. Call it on every rank."""
    moved, weights.moved = weights.moved, {}
    for update in updates.values():
        update.rebind(moved)
    _adopt_parameters(list(updates.values()), weights)
    for update in updates.values():
        update.follow(plan)


def _adopt_parameters(updates: list[Update], weights: Weights) -> None:
    """Give the optimizers the parameters that they were not built for: a loss's, and those that came later."""
    held = {param: group for update in updates for group in update.optimizer.param_groups for param in group["params"]}
    added, weights.added = weights.added, {}
    names, outside = names_by_parameter(weights.params), []
    inside = set(weights.modules[""].parameters())
    for param, predecessor in added.items():
        if param in held or not updates:
            continue
        if predecessor is not None and predecessor in held and predecessor not in names:
            # It takes that one's place, without its state.
            members = held.pop(predecessor)["params"]
            members[:] = [param if each is predecessor else each for each in members]
            for update in updates:
                update.optimizer.state.pop(predecessor, None)
        elif param in inside:
            nearest = max(held, key=lambda other: _likeness(names[param][0], names.get(other, [""])[0]))
            _append(held[nearest], param, names[param][0])
        elif param.requires_grad:
            outside.append(param)
    if outside and "initial_lr" in (first := updates[0].optimizer.param_groups[0]):  # a scheduler has counted groups
        for param in outside:
            _append(first, param, names[param][0])
    elif outside:
        optimizer = updates[0].optimizer
        optimizer.add_param_group(
            {"params": [(names[p][0], p) for p in outside] if "param_names" in first else outside}
        )
        updates[0].configured.append(options_of(optimizer.param_groups[-1]))


def _likeness(name: str, other: str) -> tuple[int, bool]:
    """A new parameter joins the group of its nearest relative, and among those of its like: a bias joins a bias."""
    parts, others = name.split("."), other.split(".")
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(parts, others, strict=False))
    return len(list(shared)), parts[-1] == others[-1]


def _append(group: dict[str, Any], param: Tensor, name: str) -> None:
    group["params"].append(param)
    if "param_names" in group:
        group["param_names"].append(name)
