"""Telling a fault from the rounding that every model shows.

A healthy network gathers error a little at a time. Damage is a jump in the error, and it is a fault only if
it lasts until it reaches a layer's product, the gradients or the result. So a mean that happens to be near
zero, an overflow in a branch that `where` discards, and a call that a repair then redoes are no faults.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prectrain.audit import measure
from prectrain.audit.flow import Damage, Value
from prectrain.audit.limits import LIMITS, LOWEST_USEFUL_SCALE, Limits
from prectrain.audit.operators import Operator

_MAGNIFIED = 3  # times its operands' error, from where an operation counts as a cancellation


class Operand(NamedTuple):
    real: Tensor
    exact: Tensor
    value: Value | None
    is_shadowed: bool  # otherwise `exact` is only `real`, widened


class Checks:
    """Collects the `faults` of one pass, in its order."""

    def __init__(self, loss_scale: Callable[[], float | None], tolerance: float) -> None:
        self.faults: list[Damage] = []
        self.limits: Limits = min(LIMITS.values())
        self._loss_scale, self._tolerance = loss_scale, tolerance
        self._gradient = 0.0  # sums of squares
        self._gradient_errors: dict[Damage, float] = defaultdict(float)
        self._matrices = 0
        self._lost: Counter[Damage] = Counter()  # matrices

    def limit(self, value: Value) -> float:
        return self.limits.jump * self._tolerance + self.limits.growth * value.drift

    def compare(self, value: Value, op: Operator, real: Tensor, exact: Tensor, operands: Sequence[Operand]) -> None:
        """Fill in how far `real` is from `exact`, and where that came from."""
        if real.dtype in LIMITS:
            self.limits = max(self.limits, LIMITS[real.dtype])
        rounds = real.dtype in LIMITS and not op.is_selection
        size, difference, rounding = measure.compare(real, exact, rounds)
        value.size, value.error = size / math.sqrt(real.numel()), measure.relative(difference, size)
        known = [(each, each.value) for each in operands if each.value is not None]
        value.drift = max([source.drift for each, source in known if each.is_shadowed], default=0.0)
        value.rounding = measure.relative(rounding, size)
        value.narrows = op.is_product or op.name in ("cast", "copy")
        known = [(each, source) for each, source in known if source.error and each.is_shadowed]
        if not known:
            return
        if op.is_product:  # a bias that dwarfs the product also decides its error
            known = [(each, s) for each, s in known if each.real.dim() == 1 and s.size > 0.9 * value.size] or known
        weights = [min(s.error * (s.size if op.is_sum else 1), 1e15) ** 2 for _, s in known]
        value.sources = tuple(zip([source for _, source in known], weights, strict=True))
        worst, source = known[weights.index(max(weights))]
        if abs(value.error - source.error) < 0.002 * source.error:  # such as a product with 2
            value.rounding = 0.0
        value.noise = source.noise
        if not value.noise and math.inf > value.error > max(_MAGNIFIED * source.error, self.limits.jump / 4):
            # Against a constant target, a prediction that does not vary has simply converged.
            alike = [each.exact for each in operands if each.exact.shape == worst.exact.shape]
            spreads = [measure.spread(each) for each in alike if each.is_floating_point()]
            value.noise = max(source.error * source.size / max(spreads) if min(spreads) else 0.0, 1e-9)

    def compare_weight(self, value: Value, real: Tensor, precise: Tensor) -> None:
        size, difference, _ = measure.compare(real, precise)
        value.size = size / math.sqrt(real.numel())
        value.error = value.rounding = measure.relative(difference, size)

    def check(self, value: Value, op: Operator, exact: Tensor, operands: Sequence[Operand]) -> None:
        """Mark a value as damaged if it is, and confirm the damage that has reached a product."""
        limit, operands = self.limit(value), operands[: op.operands]
        damaged = [each.value.damage for each in operands if each.value and each.value.damage]
        lasts = value.error > self.limits.lasting * limit
        if damaged and lasts:
            value.damage = min(damaged, key=lambda damage: (self._is_routine(damage), damage.value.order))
            if value.damage.kind != "rounding" and value.dtype in LIMITS:
                self._follow_range(value, value.damage, op, exact, operands)
        elif value.error > limit:
            value.damage = self._damage(value, exact)
        if op.is_product and value.damage is None:
            value.drift = max(value.drift, value.error)
        # Attention near its start averages its values, and so hides what is wrong with its queries.
        if op.is_product and not value.site.backward and (lasts or op.operands):
            for damage in damaged:
                if not damage.value.site.backward:
                    self.confirm(damage)
        if not value.site.in_model and not value.site.backward:
            for each in operands:
                self._see_output(each)

    def _see_output(self, output: Operand) -> None:
        """The loss of an untrained model hardly depends on its output, so the output counts by itself."""
        damage = output.value.damage if output.value else None
        if damage and damage.value.site.in_model and output.real.numel() > 1 and output.is_shadowed:
            site = damage.value.site
            if "loss" in site.op or site.op in ("sub", "add", "gather", "index"):  # it may return its losses
                self._confirm_unless_converged(damage)
            elif damage.kind == "rounding":
                self.confirm(damage)

    def _follow_range(
        self, value: Value, damage: Damage, op: Operator, exact: Tensor, operands: Sequence[Operand]
    ) -> None:
        """One overflow or underflow hides the next, but the shadow still shows which other layers have one."""
        info = torch.finfo(value.dtype)
        most = info.max * ((self._loss_scale() or 1) if value.site.backward else 1)

        def is_beyond(tensor: Tensor) -> bool:
            largest = measure.largest(tensor) if tensor.numel() else 0
            return largest > most or (0 < largest < info.tiny and damage.kind == "underflow")

        if self._is_routine(damage):
            if value.error == math.inf and is_beyond(exact):
                value.damage = self._damage(value, exact)
        elif any(is_beyond(each.exact) for each in operands):
            if op.is_product:  # it narrows its operands, whatever their dtype
                damage.holders.append(value.site.layer)
        elif is_beyond(exact):
            value.rounding = value.error
            damage.holders.append(value.site.layer)
            if damage.kind == "overflow":
                damage.sequels.append(self._overflow(value, measure.largest(exact)))

    def _overflow(self, value: Value, largest: float) -> Damage:
        return Damage("overflow", value, largest / ((self._loss_scale() or 1) if value.site.backward else 1))

    def _damage(self, value: Value, exact: Tensor) -> Damage:
        largest, info = measure.largest(exact), torch.finfo(value.dtype)
        if value.error == math.inf and largest > info.max:
            value.rounding = value.error
            return self._overflow(value, largest)
        if value.size < info.tiny and value.rounding > 0.3 * value.error:
            value.rounding = value.error
            return Damage("underflow", value, largest)
        return Damage("rounding", value, largest)

    def confirm(self, damage: Damage) -> None:
        if not damage.is_fault:
            damage.is_fault = True
            self.faults.append(damage)

    def see_fp8(self, value: Value, real: Tensor, exact: Tensor) -> None:
        """One scale serves a whole tensor, so an outlier flushes the rest. It also hides that from a norm."""
        if not value.site.backward and (share := measure.flushed(real, exact)) > self.limits.lost:
            self.confirm(Damage("flush", Value(value.site, value.order, value.dtype, error=share)))

    def see_index(self, value: Value, real: Tensor, exact: Tensor) -> None:
        """Whole numbers, such as timesteps, that pass through a narrow dtype come back as their neighbours."""
        if real.dtype != torch.bool and real.numel() and not exact.frac().any():
            value.error = float((real != exact.to(real)).float().mean())
            if value.error > self.limits.jump:
                self.confirm(Damage("index", value, measure.largest(exact)))

    def see_gradient(self, value: Value, count: int, is_matrix: bool) -> None:
        """Take a weight's gradient of `count` elements into account."""
        squares = value.size**2 * count
        self._gradient += squares
        self._matrices += is_matrix
        if (damage := value.damage) is None:
            return
        if value.error == math.inf:
            if not self._is_routine(damage):
                self.confirm(damage)
            return
        self._gradient_errors[damage] += value.error**2 * squares
        # A bias before a norm has a gradient of pure noise, so only matrices count by themselves.
        if is_matrix and damage.kind != "rounding" and self.limits.lost < value.error:
            self._lost[damage] += 1

    def _is_routine(self, damage: Damage) -> bool:
        """Whether this is an overflow of the gradients that a lower loss scale cures."""
        is_scaled = damage.kind == "overflow" and damage.value.site.backward and self._loss_scale() is not None
        return is_scaled and damage.largest * LOWEST_USEFUL_SCALE < torch.finfo(damage.value.dtype).max

    def see_result(self, value: Value) -> None:
        """Take the loss or an output into account. Where there are gradients, they say what matters."""
        if value.damage and value.error == math.inf:
            self.confirm(value.damage)
        elif value.damage and not self._gradient:
            self._confirm_unless_converged(value.damage)

    def _confirm_unless_converged(self, damage: Damage) -> None:
        """Once its target is subtracted, a converged prediction is all rounding. But it varies by far more."""
        if damage.kind != "rounding":
            self.confirm(damage)
        elif damage.value.noise > self.limits.noise and not damage.is_fault:
            damage.is_floor = "loss" in damage.value.site.op
            self.confirm(damage)

    def finish(self) -> None:
        for damage, squares in self._gradient_errors.items():
            lost = self._lost[damage]
            # Behind a layer scale of 1e-6, a few gradients underflow until it has grown, which does no harm.
            is_widely_lost = damage.value.error > self.limits.lost or lost > self.limits.gradient * self._matrices
            if squares > self.limits.gradient**2 * self._gradient:
                self._confirm_unless_converged(damage)
            elif lost and is_widely_lost and not damage.is_fault:
                damage.needs_repeat = True
                self.confirm(damage)
