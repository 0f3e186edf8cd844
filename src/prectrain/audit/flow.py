"""The record of a pass: how far off each value is, and what it was computed from. It holds no tensors."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import torch

from prectrain.audit.limits import LIMITS
from prectrain.audit.sites import Site

FP8_OF = "fp8 of "  # before a layer's name: it is enough to take that layer back to bf16
_NEGLIGIBLE = 0.002  # of a value's squared error


@dataclass(slots=True, eq=False)
class Value:
    """One result of one operation.

    Attributes:
        order: its place in the pass.
        size: the root mean square of its shadow.
        error: relative to its shadow.
        rounding: the relative error that this operation's own rounding brought.
        drift: the largest error of an undamaged product that it descends from.
        noise: where a cancellation has magnified its error, the operand's error over that operand's spread.
        narrows: whether the operation would give this dtype even from fp32 operands.
        sources: the values that its error came from, each with a weight.
        damage: set while its error is beyond the limits.
        nonfinite: set if it holds NaN or infinity, to where that began.
    """

    site: Site
    order: int
    dtype: torch.dtype
    size: float = 0.0
    error: float = 0.0
    rounding: float = 0.0
    drift: float = 0.0
    noise: float = 0.0
    narrows: bool = False
    sources: tuple[tuple["Value", float], ...] = ()
    damage: "Damage | None" = None
    nonfinite: "NonFinite | None" = None

    def feeders(self) -> list[str]:
        """Return the other layers whose results give this value its narrow dtype."""
        found, waiting = {}, {self: None}
        while waiting:
            for source, _ in waiting.popitem()[0].sources:
                if source.dtype in LIMITS and source not in found:
                    found[source] = source.site.layer
                    if source.site.layer == self.site.layer and not source.narrows:
                        waiting[source] = None
        return [layer for layer in dict.fromkeys(found.values()) if layer != self.site.layer]


@dataclass(eq=False)
class Damage:
    """An error that jumped beyond the limits. It is a fault only once it reaches something that matters.

    Attributes:
        value: in which it first showed.
        largest: the largest magnitude of that value's shadow.
        holders: further layers whose dtype cannot hold the values that descend from it.
        sequels: later overflows among those values, which this one hides from the real pass.
        is_fault: whether it has reached a layer's product, the gradients, or the result.
        is_floor: whether it is the rounding of a prediction, laid bare by subtracting its target.
        needs_repeat: whether only a few small gradients were lost, which counts if the next step loses them too.
    """

    kind: Literal["overflow", "underflow", "rounding", "index", "stall", "flush"]
    value: Value
    largest: float = 0.0
    holders: list[str] = field(default_factory=list)
    sequels: list["Damage"] = field(default_factory=list)
    is_fault: bool = False
    is_floor: bool = False
    needs_repeat: bool = False

    def origins(self) -> tuple[Value, list[list[str]]]:
        """Return where most of the error began, and the layers that carry it from there, likeliest first.

        Each item of the list is a group of layers to add, should the groups before it not be enough.
        """
        shares, carried = _shares(self.value)
        origin = max(shares, key=shares.__getitem__, default=self.value)
        narrow = [(value, share) for value, share in carried if value.dtype in LIMITS]
        # Most operations follow their operands into fp32. Only those that narrow them have to be told.
        likely = [v for v, share in narrow if shares[v] > 0.1 or (share > 0.1 and v.narrows)]
        groups = [
            [origin.site.layer, *(value.site.layer for value in likely), *self.holders],
            [value.site.layer for value, _ in narrow],
        ]
        if origin.dtype.itemsize == 1:
            in_fp8 = [FP8_OF + value.site.layer for value, _ in narrow if value.dtype.itemsize == 1]
            groups = [in_fp8, groups[0] + groups[1]]
        return origin, [list(dict.fromkeys(group)) for group in groups]


@dataclass(eq=False)
class NonFinite:
    """An operation that gave NaN or infinity, with no such value from an earlier one among its operands.

    Attributes:
        in_fp32: whether its shadow is not finite either, so that precision is not the cause.
        operand: the name of a weight among its operands that was not finite already.
        after: the site of an operand that was beyond the range of the result's dtype.
    """

    value: Value
    in_fp32: bool
    operand: str | None = None
    after: Site | None = None


def _shares(last: Value) -> tuple[dict[Value, float], list[tuple[Value, float]]]:
    """Split a value's squared error among the roundings before it, and say what share each value carries."""
    shares: dict[Value, float] = {}
    carried: list[tuple[Value, float]] = []
    waiting: dict[Value, float] = defaultdict(float, {last: 1.0})
    queue = [(-last.order, last)]
    while queue:
        value = heapq.heappop(queue)[1]
        share, total = waiting.pop(value), sum(weight for _, weight in value.sources)
        if share < _NEGLIGIBLE:
            continue
        # The two norms differ by chance, and a small remainder would send the blame far upstream.
        own = 1.0 if not total or value.rounding >= 0.9 * value.error else (value.rounding / value.error) ** 2
        if value.narrows and last.error == math.inf:  # NaN comes from a few elements, of which norms say little
            own = 1.0
        shares[value] = share * own
        carried.append((value, share))
        for source, weight in value.sources if own < 1 else ():
            if source not in waiting:
                heapq.heappush(queue, (-source.order, source))
            waiting[source] += share * (1 - own) * weight / total
    return shares, carried
