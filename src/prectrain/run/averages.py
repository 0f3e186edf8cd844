"""Weighted means of logged values, which stay on the device until somebody reads them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from prectrain.base.errors import PrectrainError
from prectrain.parallel.world import World


def as_number(name: str, value: Any) -> Any:
    """Return a float, or a scalar tensor if reading `value` would make the host wait."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            value = value.detach().float().mean()
        return float(value.item()) if value.is_cpu else value.detach().float().reshape(())
    try:
        return float(value)
    except (TypeError, ValueError):
        raise PrectrainError(
            f"{name!r} must be a number or a tensor to be logged, but is {value!r}."
        ) from None


def as_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: as_number(name, value) for name, value in values.items()}


class Averages:
    def __init__(self, sums: Mapping[str, Any] | None = None) -> None:
        self.sums: dict[str, tuple[Any, float]] = dict(sums or {})  # by name: weighted sum, and weight

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        for name, value in values.items():
            total, count = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = total + value * weight, count + weight

    def merge(self, other: "Averages") -> None:
        for name, (more, weight) in other.sums.items():
            total, count = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = total + more, count + weight

    def state_dict(self) -> dict[str, tuple[float, float]]:
        return {name: (float(total), count) for name, (total, count) in self.sums.items()}

    def over_ranks(self, world: World) -> "Averages":
        merged = Averages()
        for sums in world.gather(self.state_dict()):
            merged.merge(Averages(sums))
        return merged

    def means(self, prefix: str = "") -> dict[str, Any]:
        return {prefix + name: total / count for name, (total, count) in self.sums.items() if count}


class LazyLogs(Mapping[str, float]):
    """Logs whose values come from the device only when they are looked up."""

    def __init__(self, values: dict[str, Any]) -> None:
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
