"""Weighted means of logged values, which stay on the device until somebody reads them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError
from prectrain.parallel.world import World
from prectrain.run.steps import Weight

_MOST_ELEMENTS = 1000  # of one value that are logged, each under a name of its own


def as_numbers(values: Mapping[str, Any], examples: float | None = None) -> dict[str, Any]:
    """Return floats, or scalar tensors where reading a value would make the host wait.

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
    def __init__(self, sums: Mapping[str, Any] | None = None) -> None:
        self.sums: dict[str, tuple[Any, float]] = dict(sums or {})  # by name: weighted sum, and weight

    def add(self, values: Mapping[str, Any], weight: Weight, part: float = 1.0) -> None:
        """Add a batch's values. Of a loss that is a sum, they are the given `part` of one total."""
        for name, value in values.items():
            factor = weight.loss if name == "loss" else weight.examples
            factor, more = (1.0, part) if name == "loss" and weight.is_sum else (factor, factor)
            if factor:
                self.add_sum(name, value * factor, more)

    def add_sum(self, name: str, total: Any, weight: float) -> None:
        known = self.sums.get(name)
        self.sums[name] = (total, weight) if known is None else (known[0] + total, known[1] + weight)

    def merge(self, other: "Averages") -> None:
        for name, (total, weight) in other.sums.items():
            self.add_sum(name, total, weight)

    def mean(self, name: str) -> Any:
        total, weight = self.sums.get(name, (None, 0.0))
        return total / weight if weight else None

    def state_dict(self) -> dict[str, tuple[float, float]]:
        return {name: (float(total), count) for name, (total, count) in self.sums.items()}

    def over_ranks(self, world: World) -> "Averages":
        merged = Averages()
        for sums in world.gather(self.state_dict()):
            merged.merge(Averages(sums))
        return merged

    def means(self, prefix: str = "") -> dict[str, Any]:
        """A name that starts with a slash takes no prefix."""
        means = {name: total / count for name, (total, count) in self.sums.items() if count}
        return {name[1:] if name.startswith("/") else prefix + name: mean for name, mean in means.items()}


class LazyLogs(Mapping[str, float]):
    """Logs whose values come from the device only when they are looked up."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> float:
        value = self._values[name]
        return value.item() if isinstance(value, Tensor) else value() if callable(value) else value

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
