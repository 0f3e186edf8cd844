"""The user's metrics: functions, whose values are averaged, and objects, which sum for themselves."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.errors import require
from prectrain.base.tensors import map_tensors
from prectrain.run.averages import as_number
from prectrain.step.engine import Engine
from prectrain.step.objective import call_checked


def is_metric_object(metric: object) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def checked_metrics(metrics: Any) -> dict[str, Any]:
    require(metrics is None or isinstance(metrics, Mapping), "metrics", metrics, "a dict by name")
    for name, metric in (metrics or {}).items():
        is_metric = callable(metric) or is_metric_object(metric)
        require(is_metric, f"metrics[{name!r}]", metric, "a function, or have update, compute and reset")
    return dict(metrics or {})


class Metrics:
    """The metrics of one evaluation.

    Attributes:
        pending: the arguments that `score` was given for this batch. Objects see them only if the batch counts.
    """

    def __init__(self) -> None:
        self.pending: list[tuple[Any, ...]] = []
        self._objects: dict[str, Any] = {}

    def reset(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._objects = {name: metric for name, metric in metrics.items() if is_metric_object(metric)}
        for metric in metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
        for metric in self._objects.values():
            metric.reset()

    def score(self, metrics: Mapping[str, Any], arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Return the values of those `metrics` that are functions."""
        self.pending.append(arguments)
        return {
            name: call_checked(fn, *arguments) for name, fn in metrics.items() if not is_metric_object(fn)
        }

    def update(self, engine: Engine, counts: bool) -> None:
        """torchmetrics combines ranks by itself. Any other metric object is shown every rank's outputs."""
        own = everyone = self.pending if counts else []
        self.pending = []
        if engine.world.size > 1 and not all(map(_syncs, self._objects.values())):
            everyone = engine.mover.move(list(chain(*engine.world.gather(map_tensors(Tensor.cpu, own)))))
        for metric in self._objects.values():
            for arguments in own if _syncs(metric) else everyone:
                metric.update(*arguments)

    def compute(self) -> dict[str, float]:
        results: dict[str, float] = {}
        for name, metric in self._objects.items():
            value = metric.compute()
            parts = (
                {f"{name}/{key}": part for key, part in value.items()}
                if isinstance(value, Mapping)
                else {name: value}
            )
            results |= {key: float(as_number(key, part)) for key, part in parts.items()}
        return results


def _syncs(metric: object) -> bool:
    return hasattr(metric, "sync_on_compute")
