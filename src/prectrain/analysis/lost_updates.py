"""The share of an optimizer's updates that is too small for the dtype in which the weights are stored."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prectrain.analysis.twin import Twin
from prectrain.audit.measure import sample
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy
from prectrain.trainer import Trainer

_SAMPLE = 2048  # elements of each weight


class _Move(NamedTuple):
    before: Tensor
    after: Tensor
    stands_for: float  # elements of the weight for each of the sample's


def by_rounding(trainer: Trainer, plan: Plan, batch: Any) -> tuple[dict[str, float], float]:
    """Return by layer, and of all, the share of fp32's updates that plain rounding would lose."""
    counts: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))
    for name, move in _step(trainer, PrecisionPolicy(repair=plan.policy.repair), batch).items():
        if entry := plan.entries.get(name):
            stored, moved = move.before.to(entry.stored), move.after != move.before
            lost = moved & ((stored.float() + (move.after - move.before)).to(entry.stored) == stored)
            counts[entry.layer] += torch.stack([lost.sum(), moved.sum()]) * move.stands_for
    total = sum(counts.values(), torch.zeros(2))
    shares = {layer: float(lost / moved) for layer, (lost, moved) in counts.items() if moved}
    return shares, float(total[0] / total[1].clamp(min=1))


def under(trainer: Trainer, policy: PrecisionPolicy, batch: Any, scale: float) -> float:
    """Return the share of the weights that move in fp32, but not under `policy`."""
    steps = _step(trainer, PrecisionPolicy(repair=policy.repair), batch), _step(trainer, policy, batch, scale)
    exact, ours = (sum(float((m.before != m.after).sum()) * m.stands_for for m in each.values()) for each in steps)
    return max(1 - ours / exact, 0.0)


def _step(trainer: Trainer, policy: PrecisionPolicy, batch: Any, scale: float = 1.0) -> dict[str, _Move]:
    """Take a real step on a copy."""
    twin = Twin(trainer, policy)
    twin.scale = scale
    if any(map(torch.nn.parameter.is_lazy, twin.params.values())):
        twin.replay(batch)
    first_names = {param: name for name, param in reversed(twin.params.items())}
    sizes = {name: p.numel() for p, name in first_names.items() if p.is_floating_point() and p.numel()}

    def samples() -> dict[str, Tensor]:
        return {name: sample(value, _SAMPLE).cpu() for name, value in twin.weights().items() if name in sizes}

    before = samples()
    twin.replay(batch, step=True)
    return {name: _Move(before[name], after, sizes[name] / len(after)) for name, after in samples().items()}
