"""Weights that stop moving, because their updates are too small for their dtype."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.linalg import vector_norm

from prectrain.audit.findings import UPDATE, Fault, percent
from prectrain.audit.flow import Damage, Value
from prectrain.audit.limits import LIMITS, Limits
from prectrain.audit.measure import sample
from prectrain.audit.sites import Site, user_place
from prectrain.audit.store import Slot, Store, is_plain, unwrapped, whole

_SAMPLE = 4096  # elements
_FP32_NOISE = 1e-6
_STANDING = 0.75  # of a module's weights


@dataclass
class _Watched:
    """Samples of a tensor: `before` the pass, and as its shadow was after the `last` write."""

    tensor: Tensor
    name: str | None
    before: Tensor
    exact: Tensor | None = None
    last: Value | None = None


class Writes:
    """Watches half-precision tensors that outlast the pass and are updated by hand, as a momentum teacher is."""

    def __init__(self, store: Store, frozen: list[tuple[str, Tensor]]) -> None:
        self._store = store
        self._watched: dict[int, _Watched] = {}
        self._trained: set[int] = set()
        for name, tensor in frozen:  # from the start, as `weight.data = ...` is no operation
            self.watch(tensor, name)

    def watch(self, tensor: Tensor, name: str | None) -> None:
        if tensor.dtype in LIMITS and is_plain(tensor) and id(tensor.untyped_storage()) not in self._watched:
            self._watched[id(tensor.untyped_storage())] = _Watched(tensor, name, _sample(tensor))

    def exempt(self, weight: Tensor) -> None:
        """Leave out a weight that gets a gradient. `requires_grad` does not tell: many a teacher has it too."""
        if (plain := unwrapped(weight)) is not None:
            self._trained.add(id(plain.untyped_storage()))

    def see(self, tensor: Tensor, slot: Slot, value: Value) -> None:
        """Sample a shadow at once, as the store may drop it before the pass ends."""
        watched = None if slot.is_new else self._watched.get(id(tensor.untyped_storage()))
        if watched and slot.shadow is not None:
            watched.exact, watched.last = _sample(slot.shadow), value

    def stalls(self, limits: Limits) -> Iterator[Damage]:
        for key, each in self._watched.items():
            if key in self._trained or each.tensor.dtype not in LIMITS:  # a repair may have widened it since
                continue
            slot = self._store.find(each.tensor)
            if slot and slot.is_new and slot.shadow is not None:
                each.exact, each.last = _sample(slot.shadow), slot.value
            if each.exact is None or each.last is None or each.exact.shape != each.before.shape:
                continue
            moved = float(vector_norm(each.exact - each.before))
            missed = float(vector_norm(each.exact - _sample(each.tensor)))
            if moved > _FP32_NOISE * float(vector_norm(each.before)) and missed > limits.stall * moved:
                site = each.last.site
                site = site._replace(layer=each.name.rpartition(".")[0]) if each.name else site
                value = Value(site, each.last.order, each.tensor.dtype, error=min(missed / moved, 1.0))
                yield Damage("stall", value)


def _sample(tensor: Tensor) -> Tensor:
    return sample(whole(tensor.detach()), _SAMPLE)


class Updates:
    """Watches one optimizer step for weights that have a gradient and do not move."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._watched = [
            (name, weight, sample(weight, _SAMPLE), sample(weight.grad, _SAMPLE) != 0)
            for name, weight in weights.items()
            if weight.dtype in LIMITS and weight.numel() and weight.grad is not None and not weight.grad.is_sparse
        ]

    def fault(self) -> Fault | None:
        """Call this after a step that was applied."""
        lost, pushed = {}, 0.0
        for name, weight, before, has_gradient in self._watched:
            stands_for = weight.numel() / len(before)
            lost[name] = stands_for * int((has_gradient & (sample(weight, _SAMPLE) == before)).sum())
            pushed += stands_for * int(has_gradient.sum())
        share = sum(lost.values()) / (pushed or 1)
        if not lost or share <= LIMITS[self._watched[0][1].dtype].stall:
            return None
        site = Site("the update", *user_place(), max(lost, key=lost.__getitem__).rpartition(".")[0])
        what = f"leaves {percent(share)} of the weights where they were, as update=nearest rounds their steps away"
        return Fault(site, site, what, share, [[UPDATE], []])


def samples_of(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: sample(weight, _SAMPLE)
        for name, weight in weights.items()
        if weight.dtype in LIMITS and is_plain(weight) and weight.numel()
    }


def stalls_since(
    before: Mapping[str, Tensor], weights: Mapping[str, Tensor], trained: Collection[Tensor]
) -> list[Fault]:
    """Find weights that code outside the passes nudges, as a callback does a target network that was never frozen.

    No shadow sees such a write. What shows is that a few elements have moved by a unit or two, and the rest not at all.
    """
    now, faults = samples_of({name: weights[name] for name in before if name in weights}), []
    comparable = sorted(name for name in now if now[name].shape == before[name].shape)  # not another rank's shard
    for module, group in groupby(comparable, lambda name: name.partition(".")[0]):
        names = list(group)
        # Biases often start at zero, where any step shows, and the scales of norms at one, where none does.
        judged = [name for name in names if weights[name].dim() > 1] or names
        old, new = (torch.cat([samples[name].cpu() for name in judged]) for samples in (before, now))
        standing, unit = float((old == new).float().mean()), torch.finfo(weights[names[0]].dtype).eps
        creeps = _STANDING < standing < 1 and (new - old).abs().max() <= 2 * unit * new.abs().max()
        if creeps and not any(_keeps_up(weights[name], before[name], trained) for name in judged):
            layers = list(dict.fromkeys(name.rpartition(".")[0] for name in names))
            site = Site("an update by hand during the run", *user_place(), module if all(layers) else "")
            what = f"leaves {percent(standing)} of the weights where they were, as its steps are rounded away"
            faults.append(Fault(site, site, what, standing, [layers, []], can_replay=False))
    return faults


def _keeps_up(weight: Tensor, before: Tensor, trained: Collection[Tensor]) -> bool:
    """Whether a weight is about as near to a trained one as it has moved, as a plain copy of that is."""
    now = sample(weight, _SAMPLE)
    reach = 2 * vector_norm(now - before.to(now.device))
    alike = (each for each in trained if is_plain(each) and each.shape == weight.shape)
    return any(vector_norm(sample(each, _SAMPLE) - now) < reach for each in alike)
