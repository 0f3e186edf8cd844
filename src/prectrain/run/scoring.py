"""The user's metrics: functions, whose values are averaged, and objects, which sum for themselves."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.errors import require
from prectrain.base.tensors import count_examples, map_tensors
from prectrain.run.averages import as_numbers
from prectrain.step.engine import Engine
from prectrain.step.objective import call_checked


def is_metric_object(metric: object) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def checked_metrics(metrics: Any) -> dict[str, Any]:
    if isinstance(metrics, nn.ModuleDict):  # such as torchmetrics' MetricCollection
        metrics = dict(metrics.items())
    require(metrics is None or isinstance(metrics, Mapping), "metrics", metrics, "a dict by name")
    for name, metric in (metrics or {}).items():
        is_metric = callable(metric) or is_metric_object(metric)
        require(is_metric, f"metrics[{name!r}]", metric, "a function, or have update, compute and reset")
    return dict(metrics or {})


class Metrics:
    """The metrics of one evaluation.

    Attributes:
        pending: this batch's arguments for each object, which sees them only if the batch counts.
    """

    def __init__(self) -> None:
        self.pending: list[tuple[str, tuple[Any, ...]]] = []
        self._by_example: dict[str, bool] = {}  # whether a function's first result had a value for each example
        self._objects: dict[str, Any] = {}

    def reset(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._objects = {name: metric for name, metric in metrics.items() if is_metric_object(metric)}
        self._by_example = {}
        for metric in metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
        for metric in self._objects.values():
            metric.reset()

    def score(self, metrics: Mapping[str, Any], engine: Engine, output: Any, batch: Any) -> dict[str, Any]:
        """Return the values of those `metrics` that are functions."""
        values: dict[str, Any] = {}
        for name, metric in metrics.items():
            if is_metric_object(metric):
                self.pending.append((name, engine.scored(output, batch, metric.update)))
                continue
            examples = count_examples(batch)
            for key, value in _named(name, call_checked(metric, *engine.scored(output, batch, metric))).items():
                by_example = self._by_example.setdefault(key, getattr(value, "shape", ())[:1] == (examples,))
                values |= as_numbers({key: torch.as_tensor(value).float().mean() if by_example else value})
        return values

    def update(self, engine: Engine, counts: bool) -> None:
        """torchmetrics combines ranks by itself. Any other metric object is shown every rank's outputs."""
        own = everyone = self.pending if counts else []
        self.pending = []
        if engine.world.size > 1 and not all(map(_syncs, self._objects.values())):
            everyone = engine.mover.move(list(chain(*engine.world.gather(map_tensors(Tensor.cpu, own)))))
        for name, metric in self._objects.items():
            for arguments in (each for key, each in (own if _syncs(metric) else everyone) if key == name):
                call_checked(metric.update, *arguments)

    def compute(self) -> dict[str, float]:
        results = {
            key: value
            for name, metric in self._objects.items()
            for key, value in _named(name, metric.compute()).items()
        }
        return {key: float(value) for key, value in as_numbers(results).items()}


def _named(name: str, value: Any) -> dict[str, Any]:
    return {f"{name}/{key}": part for key, part in value.items()} if isinstance(value, Mapping) else {name: value}


def _syncs(metric: object) -> bool:
    return (
        all(map(_syncs, metric.values())) if isinstance(metric, nn.ModuleDict) else hasattr(metric, "sync_on_compute")
    )
