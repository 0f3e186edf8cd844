"""Checking one step: is its outcome under a plan off fp32's, and if so, at which line?

The error of each part of the outcome is judged beside the noise between batches, which training absorbs anyway.

- Far below the noise, it is no fault.
- About as large as the noise, it is a fault, unless the shadow shows it to be ordinary rounding: that of a prediction
  which has converged, or that which a deep model magnifies from layer to layer.
- In between, it is a fault if the shadow finds a line at which the error jumps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from prectrain.audit.new.findings import Fault, one_per_line, percent
from prectrain.audit.new.readings import LOSS, Audited, Part, Reading, new_shadow, read, rows_of, watch
from prectrain.audit.new.shadow import Shadow
from prectrain.audit.new.sites import Site, user_place
from prectrain.base.memory import is_out_of_memory
from prectrain.parallel.world import World
from prectrain.passes.outcome import Step
from prectrain.precision.plan import STATISTICS_NORM, Plan

T = TypeVar("T")

# After changing a figure here or in flow.py, run scripts/false_alarms.py.
_SUSPECT = 0.1  # of a part's size and of its noise, from where an error is worth a look. A third of that for a loss
_OFF, _OFF_NOISE = 0.25, 0.7  # of the same, from where it is a fault by itself
_LOST = 0.25  # of fp32's gradient: what is smaller is lost, whatever the noise
_FAINT = 0.005  # of the whole gradient, now or at the start: an error below this is no fault by itself
_FALL = 0.03  # of the loss's fall so far, from where a floor under the loss matters
_LOWEST_SCALE = 2.0**-8  # gradients that need a lower loss scale are too large for their dtype
_HEADROOM, _LEAST_HEADROOM = 0.25, 16 * 2**20  # beyond the step's own memory: a share of it, and bytes
CLEAR = 0.5  # a cure has to keep to this share of the limits, so that the next check does not find the fault again


@dataclass
class History:
    """What the checks of a run remember.

    Attributes:
        loss, gradient_norm: in fp32, at the first check.
        ordinary: the largest error, as a share of the noise, in which the shadow has found nothing.
        stride: every how-manieth row is checked, or 0 before the step's memory is known.
    """

    loss: float | None = None
    gradient_norm: float = 0.0
    ordinary: float = 0.0
    stride: int = 0


class Check:
    """Compares one step under any plan with the same step in fp32. Every rank of `world` runs the same trials.

    Attributes:
        called: the modules that the step runs, once the shadow has seen it.
        error: the last that a trial raised.
        scale: the loss scale of the last trial, if the run's own overflowed.
    """

    def __init__(self, engine: Audited, step: Step, history: History, world: World) -> None:
        self.engine, self.step, self.history, self.world = engine, step, history, world
        self.called: list[str] = []
        self.error: Exception | None = None
        self.scale: float | None = None
        self._off: set[Part] = set()  # under any plan so far
        self._repeats: dict[bool, Reading | None] = {}
        self._is_first = history.loss is None

    def fit_memory(self, plan: Plan) -> Reading | None:
        """Go on with so few rows that fp32 needs little more memory than the run. Return any reading to reuse."""
        reading = None if self.history.stride else self._read(plan, peak=True)
        if reading:
            held = sum(param.nbytes for param in set(self.engine.weights.params.values()))
            gradients = sum(param.nbytes for param in set(self.engine.weights.params.values()) if param.requires_grad)
            peak = max(self.world.gather(reading.peak))
            room = max(_HEADROOM * (held + peak) + (gradients if self.step.training else 0), _LEAST_HEADROOM)
            # fp32 takes twice the memory, and the shadow three times, with temporaries on top.
            self.history.stride = math.ceil(4 * peak / (peak + room)) or 1
        has_statistics = any(isinstance(each, STATISTICS_NORM) and each.training for each in plan.roots[""].modules())
        for stride in range(self.history.stride, 1, -1):
            if not self._any((fewer := rows_of(self.step, stride, least=8 if has_statistics else 1)) is None):
                whole, self.step = self.step, fewer or self.step
                if cut := self._read(plan):
                    return cut
                self.step = whole  # the model needs all of its rows
                break
        return reading

    def faults(self, plan: Plan, margin: float = 1.0, ours: Reading | None = None) -> list[Fault] | None:
        """Return the faults of the step under `plan` on all ranks, or None if it raises an error."""
        if (ours := ours or self._read(plan)) is None:
            return None
        exact = self.exact
        if exact and self._any(not exact.is_finite()):
            return []  # precision is not the cause
        if exact and self.history.loss is None:
            self.history.loss = float(exact.parts[LOSS].sum()) if LOSS in exact.parts else 0.0
            self.history.gradient_norm = exact.gradient_norm
        if self._any(not ours.is_finite()):
            faults = self._non_finite(plan, margin)
        else:
            faults = self._compared(plan, ours, margin)
        return one_per_line(fault for own in self.world.gather(faults) for fault in own)

    def _non_finite(self, plan: Plan, margin: float) -> list[Fault]:
        shadow = self.shadow(plan, margin, trace=True)
        faults = [Fault.of(damage) for damage in shadow.flow.damages if damage.counts]
        if faults or not (self.exact or shadow.flow.non_finite):
            return faults
        site = shadow.flow.non_finite.value.site if shadow.flow.non_finite else Site("the step", *user_place(), "")
        return [Fault.at(site, "is NaN or infinite where fp32 is finite")] if self.exact else []

    def _compared(self, plan: Plan, ours: Reading, margin: float) -> list[Fault]:
        exact = self.exact
        if exact is None or self._any(exact.casts_to_half):  # there is no true fp32 step, so the shadow has to do
            shadow = self.shadow(plan, margin)
            if faults := [Fault.of(damage) for damage in shadow.flow.damages if damage.counts]:
                self._any(True)
                return faults
            if self._any(False) or exact is None:
                return []
        errors = {part: ours.distance(exact, part) for part in exact.parts.keys() | ours.parts.keys()}
        faint = _FAINT * exact.gradient_norm
        sizes = {part: max(exact.size(part), 4 * faint if part.kind == "gradient" else 0) for part in errors}
        lost = {part for part in errors if part.kind == "gradient" and ours.size(part) < _LOST * exact.size(part)}
        if self._is_first and margin == 1:  # behind a layer scale of 1e-6, gradients underflow until it has grown
            lost = {part for part in lost if errors[part] > faint}

        def level(part: Part, noise: float) -> float:
            size = sizes[part] / 3 if part.kind in ("loss", "output") else sizes[part]
            return errors[part] / max(size, noise, 1e-300)

        if not self._any(bool(lost) or any(level(part, 0) > _SUSPECT * margin for part in errors)):
            return []
        if plan.loss_scaling and self.step.training and (fault := self._scale_fault(plan, exact)):
            return [fault]
        noise = {part: self._noise(part) for part in errors}
        levels = {part: level(part, noise[part]) for part in errors}
        suspect = lost | {part for part in errors if levels[part] > _SUSPECT * margin}
        off = self._beyond_noise(ours, errors, sizes, noise, margin) | {part for part in lost if errors[part] > faint}
        is_news = margin < 1 or max(levels.values()) > 1.5 * self.history.ordinary
        if not self._any(bool(off or lost or (suspect and is_news))):
            return []

        shadow = self.shadow(plan, margin, layers={part.layer for part in suspect if part.kind == "gradient"})
        damages = [damage for damage in shadow.flow.damages if damage.counts and suspect]
        if floors := [damage for damage in shadow.flow.damages if damage.is_floor]:
            loss, first = exact.size(LOSS), self.history.loss or 0.0
            has_fallen = first - loss > max(0.4 * first, 2 * noise.get(LOSS, 0.0))
            if has_fallen and errors.get(LOSS, 0.0) > max(_OFF * loss, _FALL * (first - loss)) * margin:
                damages += floors
            off &= lost
        if shadow.flow.amplifies:
            off &= lost | {LOSS}
        if not damages and not off:
            self.history.ordinary = min(max(self.history.ordinary, *levels.values()), _OFF_NOISE)
            return []
        self._off |= off
        if damages:
            return [Fault.of(damage) for damage in damages]
        worst = max(off, key=lambda part: (levels[part], part))
        return [_likeliest(shadow, worst, errors[worst] / (exact.size(worst) or errors[worst]))]

    def _beyond_noise(
        self,
        ours: Reading,
        errors: dict[Part, float],
        sizes: dict[Part, float],
        noise: dict[Part, float],
        margin: float,
    ) -> set[Part]:
        exact = self.exact
        assert exact
        least = {"gradient": _FAINT * self.history.gradient_norm, "loss": _FAINT * abs(self.history.loss or 0.0)}
        off = set()
        for part, error in errors.items():
            limit = max(_OFF * sizes[part], _OFF_NOISE * noise[part], least.get(part.kind, 0.0))
            if self.step.training and error > limit * (margin if part in self._off else 1):
                off.add(part)
        if self._any(bool(off)):  # what differs between two trials in fp32 is no error, as from a generator of its own
            reseed = self._any(ours.draws != exact.draws)
            if reseed not in self._repeats:
                self._repeats[reseed] = self._try(read, self.step, self._fp32, None, 1 if reseed else None)
            if again := self._repeats[reseed]:
                off = {part for part in off if errors[part] > 2 * again.distance(exact, part)}
        return off

    def _scale_fault(self, plan: Plan, exact: Reading) -> Fault | None:
        """Code that is not linear in the gradient, such as a hook that clamps it, feels the scale in fp32 too."""
        if (share := self._scale_effect) is None:
            return None
        sites = list(self.shadow(plan).locator.backward_code)
        site = sites[-1] if sites else Site("the backward pass", *user_place(), "")
        what = f"depends on fp16's loss scale, which changes the gradient by {percent(share)}"
        return Fault(site._replace(backward=False), site, what, share, (), needs_no_scale=True)

    @cached_property
    def _scale_effect(self) -> float | None:
        exact, scaled = self.exact, self._try(read, self.step, self._fp32, 2.0**10)
        again = self._repeats[False] = self._try(read, self.step, self._fp32)
        if not (exact and scaled and again):
            return None
        parts = [part for part in exact.parts if part.kind == "gradient" and exact.size(part)]
        # A power of two changes no digit, so any more than the difference between two trials is the code's doing.
        shares = [
            scaled.distance(exact, part) / exact.size(part)
            for part in parts
            if scaled.distance(exact, part) > 3 * again.distance(exact, part) + _FAINT * exact.gradient_norm
        ]
        share = max(self.world.gather(max(shares, default=0.0)))
        return share if share > _SUSPECT else None

    # The trials.

    @cached_property
    def _fp32(self) -> Plan:
        plan = self.engine.plan
        return plan.under(replace(plan.policy, name="fp32", layers={}, tf32=False))

    @cached_property
    def exact(self) -> Reading | None:
        """The step in fp32, unless that raises an error."""
        return self._try(read, self.step, self._fp32)

    @cached_property
    def _halves(self) -> list[Reading]:
        steps = [rows_of(self.step, 2, start) for start in (0, 1)]
        if self._any(not self.step.training or None in steps):
            return []
        return [each for step in steps if (each := self._try(read, step, self._fp32)) and each.is_finite()]

    def _noise(self, part: Part) -> float:
        """Return how far apart two batches of this size put a part. Unless that can be measured, take its size."""
        if len(self._halves) < 2:
            return self.exact.size(part) if self.exact and part.kind in ("gradient", "buffers") else 0.0
        return self._halves[0].distance(self._halves[1], part) / math.sqrt(2)

    def _read(self, plan: Plan, peak: bool = False) -> Reading | None:
        """Read the step under `plan`, at a lower loss scale if its gradients overflow."""
        self.scale = None
        while (reading := self._try(read, self.step, plan, self.scale, None, peak)) and plan.loss_scaling:
            is_routine = not self._any(not reading.is_finite("loss", "output"))
            if not (is_routine and self._any(not reading.is_finite())) or self.scale == _LOWEST_SCALE:
                break
            self.scale = (self.scale or 2.0**16) / 16
        return reading

    def shadow(self, plan: Plan, margin: float = 1.0, layers: set[str] | None = None, trace: bool = False) -> Shadow:
        """Return the shadow of the step. If it runs out of memory, it holds what it found until then."""
        shadow = new_shadow(self.engine, plan, margin=margin, trace=trace)
        self._try(watch, self.step, plan, shadow, self.scale, layers)
        called = (name for own in self.world.gather(shadow.locator.called) for name in own)
        self.called = list(dict.fromkeys([*self.called, *called]))
        return shadow

    def _try(self, run: Callable[..., T], *args: object) -> T | None:
        """Return `run(engine, *args)`, or None if it raises on any rank. The user's code may raise anything."""
        result, failed = None, False
        try:
            result = run(self.engine, *args)
        except Exception as error:
            # A traceback holds on to the activations.
            self.error, failed = error.with_traceback(None) if is_out_of_memory(error) else error, True
        return None if self._any(failed) else result

    def _any(self, flag: bool) -> bool:
        return any(each for (each,) in self.world.exchange([flag]))


def _likeliest(shadow: Shadow, part: Part, error: float) -> Fault:
    """Return the fault behind a part that is off, where the shadow has found nothing that counts by itself."""
    subject = f"the {part.kind}" + (f" of layer {part.layer!r}" if part.layer else "")
    effect = f"{subject} is {percent(error)} off fp32"
    if damages := shadow.flow.damages:
        fault = Fault.of(min(damages, key=lambda damage: damage.kind == "rounding"))
        return fault._replace(what=f"{fault.what}, and {effect}")
    site = shadow.locator.first.get(part.layer) or Site("the step", *user_place(), part.layer)
    return Fault.at(site, f"may be why {effect}", error)
