"""How the error flows through a pass: where it jumps, where that began, and whether it lasts.

A healthy network gathers error a little in each layer. Damage is a jump above that. It shows a fault's line only
if it lasts until it reaches a layer's product, a gradient or the result. So a mean that happens to be near zero, an
overflow in a branch that `where` discards, and a call that a repair then redoes do not count.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from prectrain.audit import measure
from prectrain.audit.operators import LOW_PRECISION, Operator
from prectrain.audit.sites import Site
from prectrain.precision.calls import Args

# After changing a figure here or in check.py, run scripts/false_alarms.py.
_JUMP, _FP8_JUMP = 0.06, 0.2  # the relative error beyond which a value is damaged,
_GROWTH = 6  # plus so many times the error of the layers before it
_LASTING = 0.4  # of that limit, while damage lasts
_COARSE = 0.1  # of a prediction's spread, from where its rounding is too much
_FLUSHED = 0.9  # of an fp8 operand's elements
_DEEP, _AMPLIFIED = 8, 3  # after so many products, an error of so many epsilons is the model's own doing


@dataclass(slots=True, eq=False)
class Value:
    """One result of one operation. It holds no tensor.

    Attributes:
        size: the root mean square of its fp32 values.
        error, rounding: relative to that: in all, and from this operation's own rounding.
        source: the operand that most of the other error came from.
        drift: the largest error of an undamaged product that it descends from.
        depth: how many products lie before it.
        grain: where a cancellation has magnified its error, the operand's error over that operand's spread.
    """

    site: Site
    dtype: torch.dtype
    size: float = 0.0
    error: float = 0.0
    rounding: float = 0.0
    source: "Value | None" = None
    drift: float = 0.0
    depth: int = 0
    grain: float = 0.0
    damage: "Damage | None" = None
    nonfinite: "NonFinite | None" = None

    def trail(self) -> Iterator["Value"]:
        """Yield this value, and those that its error came through, back to the rounding that made most of it."""
        value = self
        yield value
        while value.source and value.rounding < 0.7 * value.error:
            value = value.source
            yield value


class Operand(NamedTuple):
    real: Tensor
    exact: Tensor
    value: Value | None
    is_shadowed: bool  # otherwise `exact` is only `real`, upcast


@dataclass(eq=False)
class Damage:
    """An error that jumped.

    Attributes:
        value: in which it first showed.
        largest: the largest magnitude of that value in fp32.
        grain: the coarsest of its values', or 0 if no cancellation is behind it.
        counts: whether it has done what no healthy model's rounding does.
        is_floor: whether it is only the rounding of a fine prediction, laid bare by subtracting its target.
    """

    kind: Literal["overflow", "underflow", "rounding", "choice", "flush"]
    value: Value
    largest: float = 0.0
    grain: float = 0.0
    counts: bool = False
    is_floor: bool = False


@dataclass(eq=False)
class NonFinite:
    """An operation that gave NaN or infinity, with no such value from an earlier one among its operands.

    Attributes:
        in_fp32: whether its fp32 result is not finite either.
        operand: the name of a weight among its operands that was not finite already.
        after: the site of an operand that was beyond the range of the result's dtype.
    """

    value: Value
    in_fp32: bool
    operand: str | None = None
    after: Site | None = None


class Flow:
    """Judges the values of one pass, in its order.

    Attributes:
        amplifies: whether the model magnifies ordinary rounding from layer to layer, as a deep BatchNorm net does.
        non_finite: where the NaN or infinity in the result or the gradients began.
    """

    def __init__(self, names: Mapping[int, str], margin: float) -> None:
        """`names` are those of the weights and buffers, by the id of their storage. `margin` scales the limit."""
        self.damages: list[Damage] = []
        self.jump, self.amplifies = _JUMP, False
        self._names, self._margin = names, margin
        self._masks: set[Value] = set()  # infinite on purpose
        self._non_finite: list[NonFinite] = []
        self._ends: list[NonFinite] = []

    @property
    def non_finite(self) -> NonFinite | None:
        return min(self._ends, key=self._non_finite.index, default=None)

    def compare(self, value: Value, op: Operator, real: Tensor, exact: Tensor, operands: Sequence[Operand]) -> None:
        """Fill in how far `real` is from `exact`, and where that came from."""
        size, difference, rounding = measure.compare(real, exact)
        value.size, value.error = size / math.sqrt(real.numel()), measure.relative(difference, size)
        value.rounding = 0.0 if op.is_selection else measure.relative(rounding, size)
        known = [(each, each.value) for each in operands if each.value and each.value.error and each.is_shadowed]
        if not known:
            return
        value.drift = max(source.drift for _, source in known)
        worst, source = max(known, key=lambda pair: pair[1].error * (pair[1].size if op.is_sum else 1))
        value.source, value.grain = source, source.grain
        if abs(value.error - source.error) < 0.002 * source.error:  # such as a product with 2
            value.rounding = 0.0
        is_magnified = not value.grain and math.inf > value.error > max(3 * source.error, self.jump / 4)
        # A difference of two fine predictions may itself be a coarse one, which shows where it meets its target.
        is_compared = source.damage is not None and (op.name == "sub" or "loss" in op.name) and len(known) == 1
        if is_magnified or is_compared:
            # Against a constant target, a prediction that does not vary has simply converged.
            spreads = [measure.spread(each.exact) for each in operands if each.exact.shape == worst.exact.shape]
            is_known = min(spreads) > 0 and (is_magnified or len(spreads) > 1)
            value.grain = max(source.error * source.size / max(spreads) if is_known else 0.0, value.grain, 1e-9)

    def judge(self, value: Value, op: Operator, real: Tensor, exact: Tensor | None, given: Sequence[Operand]) -> None:
        """Mark a value as damaged if it is, and count the damage that has reached a product."""
        is_attention = op.name == "attention" and not value.site.backward
        sources = [each.value for each in (given[:3] if is_attention else given) if each.value]  # no masks
        damages = [source.damage for source in sources if source.damage]
        value.depth = max((source.depth for source in sources), default=0) + op.is_product
        if real.element_size() == 1:
            self.jump = _FP8_JUMP
        limit = self.jump * self._margin + _GROWTH * value.drift
        lasts = value.error > _LASTING * limit
        is_new_overflow = value.error == math.inf and all(source.error < math.inf for source in sources)
        if damages and lasts and not is_new_overflow:
            value.damage = min(damages, key=self.damages.index)
            if value.source and value.source.grain and value.source.damage is value.damage:
                value.damage.grain = max(value.damage.grain, value.grain)
        elif exact is not None and value.error > limit:
            value.damage = self._add(self._jumped(value, exact))
        if value.site.backward:
            return
        if op.is_product and value.damage is None and value.dtype in LOW_PRECISION:
            value.drift = max(value.drift, value.error)
            self.amplifies |= value.depth >= _DEEP and value.error > _AMPLIFIED * torch.finfo(value.dtype).eps
        # Attention near its start averages its values, and so hides what is wrong with its queries.
        if is_attention or (op.is_product and lasts):
            for damage in damages:
                damage.counts |= not damage.value.site.backward
        # One scale serves a whole fp8 tensor, so an outlier flushes the rest. It also hides that from a norm.
        is_fp8 = exact is not None and op.name == "cast" and real.element_size() == 1
        if is_fp8 and (share := measure.flushed(real, exact)) > _FLUSHED:  # type: ignore[arg-type]
            self._add(Damage("flush", Value(value.site, value.dtype, error=share, rounding=share), counts=True))

    def _add(self, damage: Damage) -> Damage:
        self.damages.append(damage)
        return damage

    def _jumped(self, value: Value, exact: Tensor) -> Damage:
        largest, info = measure.largest(exact), torch.finfo(value.dtype)
        overflows = value.error == math.inf and largest > info.max
        if overflows or (value.size < info.tiny and value.rounding > 0.3 * value.error):
            value.rounding = value.error
            return Damage("overflow" if overflows else "underflow", value, largest)
        # One task's coarse prediction may be lost from sight in the sum with the others.
        is_coarse = value.site.in_loss and not value.site.backward and value.grain > _COARSE
        return Damage("rounding", value, largest, value.grain, counts=is_coarse)

    def see_choice(self, site: Site, real: Tensor, exact: Tensor, operands: Sequence[Operand]) -> None:
        """Compare the indices or the mask that an operation gave with those that fp32 gives."""
        share = float((real != exact).float().mean())
        if share > self.jump:
            sources = [each.value for each in operands if each.value and each.value.error]
            value = Value(site, real.dtype, error=share, source=max(sources, key=lambda v: v.error, default=None))
            # Near ties fall either way in any model. Whole numbers, such as ids, must come back as they went in.
            self._add(Damage("choice", value, counts=site.op == "cast" and not operands[0].exact.frac().any()))

    def see_end(self, value: Value, is_off: bool) -> None:
        """Take a result or a gradient into account. `is_off` says whether the check has found it to be so."""
        if value.nonfinite:
            self._ends.append(value.nonfinite)
        if (damage := value.damage) is None or not is_off:
            return
        site, grain = damage.value.site, damage.grain
        if damage.kind != "rounding" or value.error == math.inf:
            damage.counts = True
        elif 0 < grain <= _COARSE:
            damage.is_floor = site.in_loss or (site.op in ("sub", "add", "log_softmax") and not site.backward)
        else:  # gradients cancel in the backward pass of any model, as before a norm or a softmax
            damage.counts |= site.in_loss or not site.backward

    def trace(self, value: Value, real: Tensor, exact: Tensor | None, operands: Sequence[Operand], args: Args) -> None:
        """Follow NaN and infinity. The first is not always the cause: masks hold -inf, and `where` discards."""
        low, high = measure.extremes(real)
        if math.isfinite(low + high):
            return
        if known := [each.value.nonfinite for each in operands if each.value and each.value.nonfinite]:
            value.nonfinite = min(known, key=self._non_finite.index)
            return
        given = [each.real for each in operands if not each.value and not math.isfinite(sum(measure.extremes(each[0])))]
        is_asked_for = any(isinstance(arg, float) and math.isinf(arg) for arg in args)
        is_masked = any(each.value in self._masks for each in operands)
        if not math.isnan(high) and (is_asked_for or is_masked or (given and high < math.inf)):
            self._masks.add(value)
            return
        name = next(filter(None, (self._names.get(id(tensor.untyped_storage())) for tensor in given)), None)
        limit = torch.finfo(real.dtype).max
        after = next((each.value.site for each in operands if each.value and measure.largest(each.real) > limit), None)
        value.nonfinite = NonFinite(value, exact is None or value.error < math.inf, name, after)
        self._non_finite.append(value.nonfinite)
