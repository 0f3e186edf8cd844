"""Following NaN and infinity back from the loss or a gradient to the operation that made them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from prectrain.audit import measure
from prectrain.audit.checks import Operand
from prectrain.audit.flow import NonFinite, Value


class NanTracer:
    """The first non-finite value is not always the cause: masks hold -inf, and `where` discards a branch."""

    def __init__(self, names: Mapping[int, str]) -> None:
        """`names` are those of the weights and buffers, by the id of their storage."""
        self._names = names
        self._masks: set[Value] = set()  # infinite on purpose
        self._result: NonFinite | None = None
        self._gradient: NonFinite | None = None
        self._latest: NonFinite | None = None
        self._has_ends = False

    @property
    def cause(self) -> NonFinite | None:
        """Where a pass returns no tensor and has no gradients, its last non-finite value is all there is to go by."""
        return self._result or self._gradient or (None if self._has_ends else self._latest)

    def see_result(self, value: Value) -> None:
        self._result, self._has_ends = self._result or value.nonfinite, True

    def see_gradient(self, value: Value) -> None:
        self._gradient, self._has_ends = self._gradient or value.nonfinite, True

    def see(self, value: Value, real: Tensor, exact: Tensor | None, operands: Sequence[Operand], args: Any) -> None:
        low, high = measure.extremes(real)
        if math.isfinite(low) and math.isfinite(high):
            return
        if known := [each.value.nonfinite for each in operands if each.value and each.value.nonfinite]:
            value.nonfinite = self._latest = min(known, key=lambda each: each.value.order)
            return
        given = [each.real for each in operands if each.value is None and not _is_finite(each.real)]
        is_asked_for = any(isinstance(arg, float) and math.isinf(arg) for arg in args)
        is_masked = any(each.value in self._masks for each in operands)
        names = [name for tensor in given if (name := self._names.get(id(tensor.untyped_storage())))]
        if not math.isnan(high) and (is_asked_for or is_masked or (given and high < math.inf)):
            self._masks.add(value)
            return
        limit = torch.finfo(real.dtype).max
        large = [each.value for each in operands if each.value and measure.largest(each.real) > limit]
        in_fp32 = exact is None or value.error < math.inf
        found = NonFinite(value, in_fp32, names[0] if names else None, large[0].site if large else None)
        value.nonfinite = self._latest = found


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(map(math.isfinite, measure.extremes(tensor)))
