"""Weighted means of logged values, which stay on the device until somebody reads them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError
from prectrain.parallel.world import World

_MOST_ELEMENTS = 1000  # of one value that are logged, each under a name of its own
Number = float | Tensor  # a scalar tensor where reading it would make the host wait


@dataclass(slots=True)
class WeightedBatch:
    """A batch, and what it counts for. By default that is nothing."""

    batch: object
    examples: int = 0
    weight: float = 0.0  # in the averages of metrics and logged values
    loss_weight: float = 0.0  # in the gradient and the average of the loss
    is_sum: bool = False  # whether the loss is one, and is not averaged at all
    share: float = 0.0  # of its step's gradient
    part: float = 0.0  # of the batches, on all ranks, whose summed losses make up one total


def as_numbers(values: Mapping[str, Any], examples: float | None = None) -> dict[str, Any]:
    """Return each value as one or more numbers.

    A tensor with a value for each of the `examples` gives their mean. Any other is logged by element.
    """
    numbers: dict[str, Any] = {}
    for name, value in values.items():
        if not isinstance(value, Tensor):
            if not isinstance(value, list | tuple | np.ndarray) or np.size(value) == 1:
                numbers[name] = _as_float(name, value)
                continue
            value = torch.as_tensor(value)
        if value.numel() == 1:
            numbers[name] = float(value.item()) if value.is_cpu else value.detach().float().reshape(())
        elif examples is not None and (examples in value.shape or value.numel() > _MOST_ELEMENTS):
            numbers |= as_numbers({name: value.detach().float().mean()})
        else:
            numbers |= as_numbers(_by_element(name, value))
    return numbers


def _by_element(name: str, value: Tensor) -> dict[str, Tensor]:
    if value.numel() > _MOST_ELEMENTS:
        raise PrectrainError(
            f"{name!r} has shape {tuple(value.shape)}, which is too many values to log. Reduce it to at most "
            f"{_MOST_ELEMENTS}, or read the metric in a callback."
        )
    keys = ("/".join(map(str, (name, *index))) for index in np.ndindex(*value.shape))
    return dict(zip(keys, value.detach().flatten(), strict=True))


def _as_float(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise PrectrainError(f"{name!r} must be a number or a tensor to be logged, but is {value!r}.") from None


class Averages:
    def __init__(self) -> None:
        self.sums: dict[str, tuple[Number, float]] = {}  # by name: weighted sum, and weight

    def add(self, values: Mapping[str, Number], batch: WeightedBatch) -> None:
        sums = self.sums
        for name, value in values.items():
            factor = weight = batch.loss_weight if name == "loss" else batch.weight
            if batch.is_sum and name == "loss":
                factor, weight = 1.0, batch.part
            if factor:
                known = sums.get(name)
                sums[name] = (known[0] + value * factor, known[1] + weight) if known else (value * factor, weight)

    def merge(self, sums: Mapping[str, tuple[Number, float]]) -> None:
        for name, (total, weight) in sums.items():
            known = self.sums.get(name)
            self.sums[name] = (known[0] + total, known[1] + weight) if known else (total, weight)

    def mean(self, name: str) -> Number | None:
        total, weight = self.sums.get(name, (0.0, 0.0))
        return total / weight if weight else None

    def state_dict(self) -> dict[str, tuple[float, float]]:
        return {name: (float(total), count) for name, (total, count) in self.sums.items()}

    def over_ranks(self, world: World) -> "Averages":
        merged = Averages()
        for sums in world.gather(self.state_dict()):
            merged.merge(sums)
        return merged

    def means(self, prefix: str = "") -> dict[str, Any]:
        """A name that starts with a slash takes no prefix."""
        means = {name: total / count for name, (total, count) in self.sums.items() if count}
        return {name[1:] if name.startswith("/") else prefix + name: mean for name, mean in means.items()}


class LazyLogs(Mapping[str, float]):
    """Logs whose values come from the device only when they are looked up."""

    def __init__(self, values: Mapping[str, Number]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> float:
        value = self._values[name]
        return value.item() if isinstance(value, Tensor) else value

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
