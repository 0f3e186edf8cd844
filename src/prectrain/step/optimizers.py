"""From the `optimizer` argument to an `Update` for each optimizer, bound to the placed weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.optim.chunked import ELEMENTWISE, TENSORWISE, ChunkedUpdate
from prectrain.optim.fused import FusedUpdate, has_triton
from prectrain.optim.rates import KINDS
from prectrain.optim.update import Update, options_of
from prectrain.optim.weights import LOSS, Weights
from prectrain.optim.whole import WholeUpdate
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
    weights.optimizers = list(optimizers.values())
    seed = weights.strategy.world.broadcast(torch.initial_seed())
    updates = {name: _update_for(built, plan)(built, weights, seed, plan) for name, built in optimizers.items()}
    for update in updates.values():
        update.rebind(replaced)
        _check(update, weights)
    adopt_loss_parameters(updates, weights)
    return updates


def _update_for(optimizer: Optimizer, plan: Plan) -> type[Update]:
    if type(optimizer) in KINDS and has_triton(plan.device):
        return FusedUpdate
    return ChunkedUpdate if type(optimizer) in ELEMENTWISE + TENSORWISE else WholeUpdate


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


def adopt_loss_parameters(updates: Mapping[str, Update], weights: Weights) -> None:
    """Give the first optimizer those of a loss module's parameters that none holds."""
    own = [param for name, param in weights.params.items() if name.startswith(LOSS + ".") and param.requires_grad]
    held = {param for update in updates.values() for param in update.params}
    if updates and (missing := [param for param in dict.fromkeys(own) if param not in held]):
        update = next(iter(updates.values()))
        if "initial_lr" in update.optimizer.param_groups[0]:  # a scheduler has counted the groups already
            update.optimizer.param_groups[0]["params"] += missing
        else:
            update.optimizer.add_param_group({"params": missing})
            update.configured.append(options_of(update.optimizer.param_groups[-1]))
