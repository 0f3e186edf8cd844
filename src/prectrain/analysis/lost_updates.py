"""The share of an optimizer's updates that is too small for the dtype in which the weights are stored."""

import copy
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.audit.readings import in_fp32
from prectrain.passes.outcome import Step
from prectrain.precision.policy import HALF
from prectrain.step.engine import Engine


def lost_updates(engine: Engine, step: Step) -> tuple[dict[str, float], float]:
    """Return by layer, and of all, the share of fp32's first updates that plain rounding would lose."""
    plan, weights = engine.plan, engine.weights
    if not any(entry.stored in HALF for entry in plan.entries.values()):
        return {entry.layer: 0.0 for entry in plan.entries.values()}, 0.0
    grads = engine.trial(step, in_fp32(plan)).grads
    held = (param for each in weights.optimizers for group in each.param_groups for param in group["params"])
    copies = {param: nn.Parameter(weights.precise(param).to(torch.float32, copy=True)) for param in held}
    trained = {name: weights.params[name] for name in grads if name in plan.entries and weights.params[name] in copies}
    for name, param in trained.items():
        copies[param].grad = grads.pop(name)
    for optimizer in weights.optimizers:
        _step_copy(optimizer, copies)
    counts: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))
    for name, param in trained.items():
        change, stored = copies[param].detach() - weights.precise(param), param.detach()
        lost = (change != 0) & ((stored + change).to(stored.dtype) == stored)
        counts[plan.entries[name].layer] += torch.stack([lost.sum(), change.count_nonzero()]).cpu()
    total = sum(counts.values(), torch.zeros(2))
    shares = {layer: float(lost / moved) for layer, (lost, moved) in counts.items() if moved}
    return shares, float(total[0] / total[1].clamp(min=1))


def _step_copy(optimizer: Optimizer, copies: Mapping[Tensor, nn.Parameter]) -> None:
    """Step the copies with a copy of `optimizer`, which has its options, and neither its state nor its hooks."""
    replaced: dict[int, object] = {id(param): each for param, each in copies.items()}
    replaced[id(optimizer.state)] = defaultdict(dict)
    replaced |= {id(value): type(value)() for key, value in vars(optimizer).items() if key.endswith("_hooks")}
    twin = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy({key: value for key, value in vars(optimizer).items() if key != "step"}, replaced))
    if callable(train := getattr(twin, "train", None)):  # a schedule-free optimizer has modes
        train()
    twin.step(lambda: 0.0)  # some optimizers insist on a closure
