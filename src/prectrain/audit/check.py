"""Checking one step: is its outcome under a plan off fp32's, and if so, at which line?

The error of each part of the outcome is judged beside the noise between batches, which training absorbs anyway.

- Far below the noise, it is no fault.
- About as large as the noise, it is a fault, unless the shadow shows it to be ordinary rounding: that of a prediction
  which has converged, or that which a deep model magnifies from layer to layer.
- In between, it is a fault if the shadow finds a line at which the error jumps.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from prectrain.audit.findings import Fault, percent
from prectrain.audit.readings import LOSS, Audited, Part, Reading, read, rows_of, watch
from prectrain.audit.shadow import Shadow
from prectrain.audit.sites import Site, user_place
from prectrain.base.memory import is_out_of_memory
from prectrain.optim.scale import FLOOR
from prectrain.parallel.world import World
from prectrain.passes.outcome import Step
from prectrain.passes.verification import in_fp32
from prectrain.precision.plan import STATISTICS_NORM, Plan

T = TypeVar("T")

# After changing a figure here or in flow.py, run scripts/false_alarms.py.
_SUSPECT = 0.1  # of a part's size and of its noise, from where an error is worth a look
_OFF, _OFF_NOISE = 0.25, 0.7  # of the same, from where it is a fault by itself
_LOST = 0.25  # of fp32's gradient: what is smaller is lost, whatever the noise
_FAINT = 0.005  # of the whole gradient, now or at the start: an error below this is no fault by itself
_NEGLIGIBLE = 1e-8  # Adam's epsilon. Gradients below it hardly move a weight, as behind a layer scale of 1e-6
_FALL = 0.03  # of the loss's fall so far, from where an error in the loss matters
_HEADROOM, _LEAST_HEADROOM = 0.25, 16 * 2**20  # beyond the step's own memory: a share of it, and bytes
_CLEAR = 0.5  # a cure has to keep to this share of the limits, so that the next check does not find the fault again


@dataclass
class History:
    """What the checks of a run remember.

    Attributes:
        loss, gradient_norm: in fp32, at the first check.
        ordinary: the largest error, as a share of the noise, in which the shadow has found nothing.
        stride: one row in so many is checked. It is 0 until the step's memory is known.
    """

    loss: float | None = None
    gradient_norm: float = 0.0
    ordinary: float = 0.0
    stride: int = 0


class _Gap(NamedTuple):
    """How far one part of an outcome is from fp32's.

    Attributes:
        unit: what the error is held against, where the noise is smaller.
        is_faint: whether the error is too small, beside the rest of the outcome, to be a fault by itself.
    """

    error: float
    size: float
    unit: float
    is_lost: bool = False
    is_faint: bool = False

    def level(self, noise: float = 0.0) -> float:
        return self.error / max(self.unit, noise, 1e-300)


class Check:
    """Compares one step under any plan with the same step in fp32. Every rank of `world` runs the same trials.

    Attributes:
        called: the modules that the step runs, once the shadow has seen it.
        error: if `thorough`, the last that a trial raised.
        is_out_of_memory: whether a trial has run out of memory on any rank.
        scale: the loss scale of the last plan's trial.
    """

    def __init__(self, engine: Audited, step: Step, history: History, world: World, thorough: bool = False) -> None:
        """If `thorough`, a lost gradient counts however small it is, and the loss scale is the highest that works."""
        self.engine, self.step, self.history, self.world = engine, step, history, world
        self.called: list[str] = []
        self.error: Exception | None = None
        self.scale, self.is_out_of_memory = engine.scaler.value, False
        self._thorough, self._fp32 = thorough, in_fp32(engine.plan)
        self._off: set[Part] = set()  # under any plan so far
        self._repeats: dict[bool, Reading | None] = {}

    def faults(self, plan: Plan, margin: float = 1.0, ours: Reading | None = None) -> list[Fault] | None:
        """Return the faults of the step under `plan` on all ranks, or None if it raises an error."""
        if (ours := ours or self._read(plan)) is None:
            return None
        exact, faults = self.exact, []
        if exact is None and self.is_out_of_memory:
            return None
        if exact and self._any(not exact.is_finite()):
            return []  # precision is not the cause
        if exact and self.history.loss is None:
            self.history.loss, self.history.gradient_norm = exact.size(LOSS), exact.gradient_norm
        if self._any(not ours.is_finite()):
            faults = self._non_finite(plan, margin)
        elif exact is None:  # the step cannot run in fp32, so the shadow has to do
            faults = _counted(self.shadow(plan, margin))
        elif self._any(exact.casts_to_half) and self._any(bool(self._shared)):
            faults = [fault for fault in _counted(self.shadow(plan, margin)) if fault.site.where in self._shared]
        if exact and not self._any(bool(faults) or not ours.is_finite()):
            faults = self._compared(plan, ours, exact, margin)
        return [fault for own in self.world.gather(faults) for fault in own]

    def faults_left(self, plan: Plan) -> list[Fault] | None:
        """Return the faults under a plan that is meant as a cure, and so has to keep well within the limits."""
        return self.faults(plan, _CLEAR)

    @cached_property
    def _shared(self) -> set[str]:
        """The lines that a cast spelt out in the code, such as `.half()`, damages in the fp32 step too."""
        return {fault.site.where for fault in _counted(self.shadow(self._fp32))}

    def _non_finite(self, plan: Plan, margin: float) -> list[Fault]:
        shadow = self.shadow(plan, margin, trace=True)
        if (faults := _counted(shadow)) or not (self.exact and (cause := shadow.flow.non_finite)):
            return faults
        return [Fault.at(cause.value.site, "is NaN or infinite where fp32 is finite")]

    def _compared(self, plan: Plan, ours: Reading, exact: Reading, margin: float) -> list[Fault]:
        gaps = self._gaps(ours, exact)
        lost = {part for part, gap in gaps.items() if gap.is_lost}
        if not self._any(bool(lost) or any(gap.level() > _SUSPECT * margin for gap in gaps.values())):
            return []

        noise = {part: self._noise(part, exact) for part in gaps}
        levels = {part: gap.level(noise[part]) for part, gap in gaps.items()}
        suspect = lost | {part for part in gaps if levels[part] > _SUSPECT * margin}
        off = self._beyond_noise(ours, exact, gaps, noise, margin) | {part for part in lost if not gaps[part].is_faint}
        is_news = margin < 1 or LOSS in suspect or max(levels.values()) > 1.5 * self.history.ordinary
        if not self._any(bool(off or lost or (suspect and is_news))):
            return []
        if plan.loss_scaling and self.step.training and self._scale_effect:
            return [_scale_fault(self.shadow(plan), self._scale_effect)]

        shadow = self.shadow(plan, margin, layers={part.layer for part in suspect if part.kind == "gradient"})
        faults = _counted(shadow) if suspect else []
        if floors := [damage for damage in shadow.flow.damages if damage.is_floor]:
            off &= lost
            if LOSS in gaps and self._floor_matters(gaps[LOSS], noise[LOSS], margin):
                faults += map(Fault.of, floors)
        if LOSS in gaps and gaps[LOSS].size + gaps[LOSS].error < _FALL * (self.history.loss or 0.0):
            off &= lost  # fp32 could not get much further
        if shadow.flow.amplifies:
            off &= lost | {LOSS}
        self._off |= off
        if off and not faults:
            worst = max(off, key=lambda part: (levels[part], part))
            return [_likeliest(shadow, worst, gaps[worst].error / (exact.size(worst) or gaps[worst].error))]
        if not faults:
            self.history.ordinary = min(max(self.history.ordinary, *levels.values()), _OFF_NOISE)
        return faults

    def _gaps(self, ours: Reading, exact: Reading) -> dict[Part, _Gap]:
        counts: Counter[str] = Counter()
        for name, param in self.engine.weights.params.items():
            counts[name.rpartition(".")[0]] += param.numel()
        gaps, faint = {}, _FAINT * exact.gradient_norm
        for part in sorted(exact.parts.keys() | ours.parts.keys()):
            error, size = ours.distance(exact, part), exact.size(part)
            if part.kind == "gradient":
                matters = self._thorough or error > min(faint, _NEGLIGIBLE * math.sqrt(counts[part.layer]))
                is_lost = matters and ours.size(part) < _LOST * size
                unit = size
                if error <= faint:  # Adam gives a faint gradient its full step, but many are pure noise
                    unit = max(size * _OFF / _SUSPECT, error / _OFF) if matters else math.inf
                gaps[part] = _Gap(error, size, unit, is_lost, error <= faint)
            elif part == LOSS:
                # Its own size is no measure where its terms cancel, as in PPO, or once it has all but converged.
                least = max(faint, _FALL * ((self.history.loss or 0.0) - size))
                gaps[part] = _Gap(error, size, max(size / 3, least / _SUSPECT), is_faint=error <= faint)
            else:
                gaps[part] = _Gap(error, size, size / 3 if part.kind == "output" else size)
        return gaps

    def _beyond_noise(
        self, ours: Reading, exact: Reading, gaps: dict[Part, _Gap], noise: dict[Part, float], margin: float
    ) -> set[Part]:
        """Return the parts that are off by themselves. An evaluation has none, as its outputs may hold choices."""
        at_start = {"gradient": self.history.gradient_norm, "loss": self.history.loss or 0.0}
        off = set()
        for part, gap in gaps.items():
            limit = max(_OFF * gap.size, _OFF_NOISE * noise[part], _FAINT * at_start.get(part.kind, 0.0))
            if self.step.training and not gap.is_faint and gap.error > limit * (margin if part in self._off else 1):
                off.add(part)
        # What also differs between two trials in fp32 is no error, as when a kernel has dropout masks of its own.
        if self._any(bool(off)) and (again := self._repeat(reseed=self._any(ours.draws != exact.draws))):
            off = {part for part in off if gaps[part].error > 2 * again.distance(exact, part)}
        return off

    def _floor_matters(self, loss: _Gap, noise: float, margin: float) -> bool:
        """Every prediction ends on its rounding. That is a fault only if fp32 would get much further."""
        first = self.history.loss or 0.0
        fall = first - loss.size
        has_fallen = fall > max(0.4 * first, 2 * noise)
        return has_fallen and not loss.is_faint and loss.error > max(_SUSPECT * loss.size, _FALL * fall) * margin

    @cached_property
    def _scale_effect(self) -> float:
        """By how much a loss scale changes fp32's own gradient, as it does where a hook clamps that. Else 0."""
        exact, scaled = self.exact, self._read_fp32(self.step, scale=max(self.scale, 2.0**10))
        if not (exact and scaled):
            return 0.0
        errors = {part: scaled.distance(exact, part) for part in exact.parts if part.kind == "gradient"}
        parts = [
            part for part in errors if errors[part] > max(_SUSPECT * exact.size(part), _FAINT * exact.gradient_norm)
        ]
        if self._any(bool(parts)) and (again := self._repeat(reseed=False)):
            parts = [part for part in parts if errors[part] > 3 * again.distance(exact, part)]
        shares = [errors[part] / (exact.size(part) or errors[part]) for part in parts]
        return max(self.world.gather(max(shares, default=0.0)))

    # The trials.

    def fit_memory(self, plan: Plan) -> Reading | None:
        """Go on with so few rows that a check needs little more memory than the run. Return any reading to reuse."""
        if reading := None if self.history.stride else self._read(plan, peak=True):
            params = set(self.engine.weights.params.values())
            weights, gradients = sum(p.nbytes for p in params), sum(p.nbytes for p in params if p.requires_grad)
            peak = max(self.world.gather(reading.peak))
            room = _HEADROOM * (weights + peak) + (gradients if self.step.training else 0)  # a trial keeps none
            # fp32 takes twice the memory, and the shadow three times, with temporaries on top.
            self.history.stride = max(self.world.gather(math.ceil(4 * peak / (peak + max(room, _LEAST_HEADROOM)))))
            self.history.stride = self.history.stride or 1
        has_statistics = any(isinstance(each, STATISTICS_NORM) and each.training for each in plan.roots[""].modules())
        for stride in range(self.history.stride, 1, -1):
            fewer = rows_of(self.step, stride, least=8 if has_statistics else 1)
            if not self._any(fewer is None):
                whole, self.step = self.step, fewer or self.step
                if (cut := self._read(plan)) and not self._any(not cut.is_finite()):
                    return cut
                self.step = whole  # the model needs all of its rows, or these have no labels
                break
        return reading

    @cached_property
    def exact(self) -> Reading | None:
        """The step in fp32, unless that raises an error."""
        return self._read_fp32(self.step)

    def _repeat(self, reseed: bool) -> Reading | None:
        if reseed not in self._repeats:
            self._repeats[reseed] = self._read_fp32(self.step, seed=1 if reseed else None)
        return self._repeats[reseed]

    @cached_property
    def _halves(self) -> tuple[Reading, Reading] | None:
        even, odd = (rows_of(self.step, 2, start) for start in (0, 1))
        if self._any(not (self.step.training and even and odd)) or not (even and odd):
            return None
        first = self._read_fp32(even)
        second = first and self._read_fp32(odd)
        return (first, second) if first and second and first.is_finite() and second.is_finite() else None

    def _noise(self, part: Part, exact: Reading) -> float:
        """Return how far apart two batches of this size put a part, going by the two halves of this one."""
        if self._halves:
            return self._halves[0].distance(self._halves[1], part) / math.sqrt(2)
        return exact.size(part) if part.kind in ("gradient", "buffers") else 0.0

    def _read_fp32(self, step: Step, scale: float | None = None, seed: int | None = None) -> Reading | None:
        return self._try(lambda: read(self.engine, step, self._fp32, scale, seed))

    def _read(self, plan: Plan, peak: bool = False) -> Reading | None:
        """Read the step under `plan`, at a lower loss scale if its gradients overflow."""
        self.scale = self.engine.scaler.value if plan.loss_scaling else 1.0
        while reading := self._try(lambda: read(self.engine, self.step, plan, self.scale, peak=peak)):
            overflows = self._any(not reading.is_finite()) and not self._any(not reading.is_finite("loss", "output"))
            if not (overflows and plan.loss_scaling) or self.scale <= FLOOR:
                break
            self.scale = max(self.scale / (2 if self._thorough else 16), FLOOR)
        return reading

    def shadow(
        self, plan: Plan, margin: float = 1.0, layers: Collection[str] | None = None, trace: bool = False
    ) -> Shadow:
        """Return the shadow of the step. If that runs out of memory, it holds what it found until then."""
        shadow = Shadow(self.engine.weights, plan, margin=margin, trace=trace)
        self._try(lambda: watch(self.engine, self.step, plan, shadow, self.scale if plan.loss_scaling else 1.0, layers))
        called = (name for own in self.world.gather(shadow.locator.called) for name in own)
        self.called = list(dict.fromkeys([*self.called, *called]))
        return shadow

    def _try(self, trial: Callable[[], T]) -> T | None:
        """Return a trial's result, or None if it raises on any rank. The user's code may raise anything."""
        result, failed, is_full = None, False, False
        try:
            result = trial()
        except Exception as error:
            failed, is_full = True, is_out_of_memory(error)
            self.error = error if self._thorough and not is_full else None  # its traceback holds the activations
        ranks = self.world.exchange([failed, is_full])
        self.is_out_of_memory |= any(is_full for _, is_full in ranks)
        return None if any(failed for failed, _ in ranks) else result

    def _any(self, flag: bool) -> bool:
        return any(each for (each,) in self.world.exchange([flag]))


def _counted(shadow: Shadow) -> list[Fault]:
    return [Fault.of(damage) for damage in shadow.flow.damages if damage.counts]


def _likeliest(shadow: Shadow, part: Part, error: float) -> Fault:
    """Return the fault behind a part that is off, where the shadow has found nothing that counts by itself."""
    subject = {"buffers": "the state in the buffers"}.get(part.kind, f"the {part.kind}")
    effect = f"{subject}{f' of layer {part.layer!r}' if part.layer else ''} is {percent(error)} off fp32"
    if damages := shadow.flow.damages:
        return Fault.of(min(damages, key=lambda damage: damage.kind == "rounding"))._replace(effect=effect)
    site = shadow.locator.first.get(part.layer) or Site("the step", *user_place(), part.layer)
    return Fault.at(site, f"is the first call where {effect}", error)


def _scale_fault(shadow: Shadow, share: float) -> Fault:
    sites = [*shadow.locator.backward_code] or [Site("the backward pass", *user_place(), "")]
    site = sites[-1]._replace(backward=False)
    what = f"depends on fp16's loss scale, which changes the gradient by {percent(share)}"
    return Fault(site, site, what, share, (), needs_no_scale=True)
