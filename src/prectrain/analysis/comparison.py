"""A policy's gradients, or with no optimizer its outputs, against those of a replay in fp32."""

import math
from collections import defaultdict
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prectrain.analysis.twin import Twin, finite
from prectrain.audit import measure
from prectrain.base.tensors import named_tensors
from prectrain.precision.policy import PrecisionPolicy
from prectrain.trainer import Trainer

_SAMPLE = 2048  # elements from which a percentile is taken


@dataclass(frozen=True)
class Stats:
    """How tensors compare with fp32's. They add up over tensors and batches. Magnitudes are fp32's.

    Attributes:
        difference, exact: sums of squares.
        nonzero, flushed: how many elements are not zero in fp32, and how many of those have become zero.
        smallest: the first percentile of the magnitudes that are not zero.
        limit: the largest value that the narrowest of the dtypes holds.
    """

    difference: float = 0.0
    exact: float = 0.0
    nonzero: int = 0
    flushed: int = 0
    smallest: float = math.inf
    largest: float = 0.0
    limit: float = math.inf

    @classmethod
    def of(cls, real: Tensor, exact: Tensor) -> "Stats":
        size, difference, _ = measure.compare(real, exact)
        sample = measure.sample(exact, _SAMPLE).abs()
        sample = sample[sample > 0]
        # A ReLU that falls the other way also gives a zero, but in place of an ordinary value.
        is_tiny = exact.abs() < torch.finfo(torch.float16).tiny
        return cls(
            difference**2 if math.isfinite(difference) else math.inf,
            size**2,
            int(exact.count_nonzero()),
            int(((real == 0) & (exact != 0) & (is_tiny | ~real.any())).sum()),
            float(sample.kthvalue(1 + len(sample) // 100).values) if len(sample) else math.inf,
            measure.largest(exact),
            torch.finfo(real.dtype).max,
        )

    @property
    def error(self) -> float:
        return measure.relative(math.sqrt(self.difference), math.sqrt(self.exact))

    def __add__(self, other: "Stats") -> "Stats":
        ways = (sum, sum, sum, sum, min, max, min)
        return Stats(*(way(pair) for way, *pair in zip(ways, astuple(self), astuple(other), strict=True)))  # type: ignore[operator]


class Deviation(NamedTuple):
    error: float
    scale: float  # the loss scale at which the scaler's halving would end
    tensors: dict[str, Stats]  # each weight's gradient times that scale, or each output


def compare(trainer: Trainer, policy: PrecisionPolicy, batches: list[Any], scale: float | None = None) -> Deviation:
    ours, exact = Twin(trainer, policy), Twin(trainer, PrecisionPolicy(repair=policy.repair))
    ours.scale = scale = scale or ours.scale
    tensors: dict[str, Stats] = defaultdict(Stats)
    for batch in batches:
        result = ours.replay(batch)
        if lower := ours.lower_scale(batch, result):
            del ours, exact  # the search for a scale has moved the buffers and the generators on
            return compare(trainer, policy, batches, lower)
        if not finite(result):
            return Deviation(math.inf, scale, {})
        found = _compared(ours, result)
        for name, wanted in _compared(exact, exact.replay(batch)).items():
            if wanted.numel():
                got = found[name] if name in found else torch.zeros_like(wanted)
                tensors[name] += Stats.of(got, wanted * (ours.scale if ours.trains else 1))
    return Deviation(sum(tensors.values(), Stats()).error, scale, dict(tensors))


def _compared(twin: Twin, result: Any) -> dict[str, Tensor]:
    if twin.trains:
        return twin.gradients()
    return {name: tensor for name, tensor in named_tensors(result) if tensor.is_floating_point()}
