"""Telling a fault from the rounding that every model shows, and the layer that causes it from its heirs.

A healthy network gathers error a little at a time, and a deep one can gather a lot. A fault is a step.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import torch

from prectrain.analysis.probes import Reference, Stats, Tap, Trial
from prectrain.precision.policy import dtype_name
from prectrain.repair.ranges import FP16_MAX

HARMLESS = 0.04  # a relative error of the gradient that is not worth a change
_STEP, _GROWTH = 0.025, 5  # one stretch of code may add this much, to so many times the error so far
_CHAOS = 0.25  # activations that have drifted further than this have unrelated gradients
_FEW = 0.5  # the error allowed to a few elements, which a near tie in a top-k or a maximum can swap


class Fault(NamedTuple):
    layer: str  # whose own code made the error
    what: str
    position: int  # how far the step got: forward through the taps, and then back
    tap: Tap | None = None
    follows: bool = False  # whether it could be the same fault as one before it, a layer further on


def weight_gradients(trial: Trial) -> dict[str, Stats]:
    """By layer. A bias before a norm has a gradient of pure noise, so it is judged with its weight."""
    layers: dict[str, Stats] = defaultdict(Stats)
    for tap, stats in trial.stats.items():
        if tap.side == "weight":
            layers[tap.layer] += stats
    return dict(layers)


def overall_error(reference: Reference, trial: Trial) -> float:
    """The relative error of the whole gradient, or with no optimizer, of the outputs."""
    if trial.crash or not trial.finite:
        return math.inf
    if reference.trains:
        return sum(weight_gradients(trial).values(), Stats()).error
    outputs = [tap for tap in reference.callers if tap.side == "out" and tap in trial.stats]
    ends = [tap for tap in outputs if not tap.layer] or [tap for tap in outputs if not reference.callers[tap]]
    return max((trial.stats[tap].error for tap in ends), default=0.0)


def find_fault(reference: Reference, trial: Trial, watched: Collection[Tap | None] = ()) -> Fault | None:
    """Return the first fault of a step. A `watched` tap has shown one, and must now be well clear of it."""
    if trial.crash:
        layer, message = trial.crash
        position = next((n for n, tap in enumerate(reference.callers) if tap[:2] == (layer, "out")), 0)
        return Fault(layer, f"raises an error: {message.rstrip('.')}", position)
    layers = _telling_gradients(trial)
    if max([overall_error(reference, trial), *(stats.error for stats in layers.values())]) <= HARMLESS / 2:
        return None
    inherited = 0.0
    for position, (tap, caller) in enumerate(reference.callers.items()):
        stats = trial.stats.get(tap)
        if stats is None or (stats.nonzero < 16 and stats.error < math.inf):
            continue  # a loss near zero has a large relative error by chance
        if _is_step(stats, inherited, 0.5 if tap in watched else 1):
            return _forward_fault(reference, tap, caller, stats, inherited, position)
        inherited = max(inherited, stats.error)
    # An error of e in the activations turns about that share of ReLUs over, which costs the gradient sqrt(e).
    allowed = HARMLESS + 3 * math.sqrt(inherited)
    wrong = {name: stats for name, stats in layers.items() if stats.error > allowed}
    if not (inherited < _CHAOS and _breaks_going_back(reference, trial, inherited)):
        wrong = {}
    if wrong := wrong | {name: stats for name, stats in layers.items() if _is_lost(stats)}:
        return _backward_fault(reference, trial, wrong, allowed)
    return None if trial.finite else Fault("", "gives a loss that is not finite", len(reference.callers))


def _is_step(stats: Stats, inherited: float, leniency: float = 1) -> bool:
    allowed = (_STEP + _GROWTH * inherited) * leniency
    return stats.relative(stats.bulk) > allowed or stats.error > _FEW + allowed


def _breaks_going_back(reference: Reference, trial: Trial, inherited: float) -> bool:
    """Whether gradients underflow, or their error takes a step, somewhere in the backward pass."""
    taps = [tap._replace(gradient=True) for tap in reversed(reference.callers)]
    passing = [trial.stats[tap] for tap in taps if tap in trial.stats]
    for stats in [*passing, *_telling_gradients(trial).values()]:
        if _is_step(stats, inherited) or (stats.error > HARMLESS and _underflows(stats)):
            return True
        inherited = max(inherited, stats.error)
    return False


def _is_lost(stats: Stats) -> bool:
    return stats.error == math.inf or (stats.flushed > stats.nonzero / 2 and stats.error > 0.5)


def _underflows(stats: Stats) -> bool:
    return stats.flushed > stats.nonzero / 20


def _telling_gradients(trial: Trial) -> dict[str, Stats]:
    """Leave out gradients that are so near zero that rounding noise is all there is to them."""
    layers = weight_gradients(trial)
    total = sum(layers.values(), Stats())
    return {
        name: stats
        for name, stats in layers.items()
        if total.relative(stats.difference) > HARMLESS
        or _is_lost(stats)
        or (trial.plan.loss_scaling and stats.error < 1.5)
    }


def _forward_fault(
    reference: Reference, tap: Tap, caller: str, stats: Stats, inherited: float, position: int
) -> Fault:
    layer = tap.layer if tap.side == "out" else caller
    where = "" if tap.side == "out" else f", before it calls {tap.layer!r}"
    if stats.dtype == torch.float16 and stats.largest < torch.finfo(stats.dtype).tiny:
        what = f"underflows: its values reach only {stats.largest:.3g}, and fp16 has nothing below 6e-08"
    elif stats.error < math.inf:
        what = f"turns an error of {percent(inherited)} into {percent(stats.error)}"
    elif stats.largest > FP16_MAX:
        what = f"overflows: its values reach {stats.largest:.3g}, and fp16 ends at 65504"
    else:
        what = "returns NaN or infinity from finite inputs, so a value inside it overflows or vanishes"
    inputs = [s for t, s in reference.ranges.items() if t[:3] == (layer, "in", tap.call) and not t.gradient]
    return Fault(layer, what + where, position, tap, any(each.largest > FP16_MAX for each in inputs))


def _backward_fault(reference: Reference, trial: Trial, wrong: dict[str, Stats], allowed: float) -> Fault:
    """Walk back to the first wrong weight gradient, and blame the start of the errors that lead up to it."""
    first: tuple[str, Stats, int] | None = None
    count = len(reference.callers)
    for position, (tap, caller) in enumerate(reversed(reference.callers.items()), start=count):
        stats = trial.stats.get(tap._replace(gradient=True))
        if tap.side == "in" and tap.layer in wrong:
            first = first or (tap.layer, wrong[tap.layer], position)
            break
        if stats is not None and stats.error <= allowed and not _is_lost(stats):
            first = None if stats.error < allowed / 2 and tap.side == "out" else first
        elif stats is not None and first is None:
            first = tap.layer if tap.side == "in" else caller, stats, position
    name = max(wrong, key=lambda name: wrong[name].error)
    layer, stats, position = first or (name, wrong[name], 2 * count)
    if stats.error == math.inf:
        what = "makes gradients NaN or infinite" + " at any loss scale" * trial.plan.loss_scaling
    elif _underflows(stats) and trial.plan.loss_scaling:
        share = percent(stats.flushed / stats.nonzero)
        what = f"has gradients that underflow: {share} of them become zero at a loss scale of {trial.scale:g}"
    else:
        what = f"has gradients that are off by {percent(stats.error)} in {dtype_name(trial.plan.compute)}"
    return Fault(layer, what, position, follows=True)


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return "-" if share is None else "not finite"
    return (
        f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}" if share >= 0.01 else f"{share:.2%}"
    )
