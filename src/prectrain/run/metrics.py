"""The user's metrics, each of which gives its value on the whole set: functions, and objects that sum for themselves.

A function is called on all outputs at once. Where those are too large to keep, or differ in shape, the batches' values
are pooled instead, in a way that has been tested to give the same.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, require, warn
from prectrain.base.tensors import concatenated, count_examples, describe, map_tensors, tensors_in
from prectrain.run.averages import as_numbers
from prectrain.step.batch import call_checked
from prectrain.step.denominators import Denominators
from prectrain.step.engine import Engine

_KEPT_BYTES = 2**27  # of outputs and targets on the device, beyond which a function's values are pooled if they can be
_MOST_BYTES = 2**32  # on the host, for a function whose values cannot
_SPLIT_BATCHES = 16  # that are cut in two to test a way of pooling
_AS_AN_OBJECT = "Pass an object with update, compute and reset, such as one of torchmetrics."

# From the values of some batches and their weights, to the value of all.
_POOLINGS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "mean": lambda values, weights: np.average(values, weights=weights),
    "root mean square": lambda values, weights: np.average(values**2, weights=weights) ** 0.5,
    "perplexity": lambda values, weights: np.exp(np.average(np.log(values), weights=weights)),
    "sum": lambda values, _: values.sum(),
    "max": lambda values, _: values.max(),
    "min": lambda values, _: values.min(),
}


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


class _Batch(NamedTuple):
    arguments: tuple[Any, ...]  # the output and the targets
    examples: int


class _Given(NamedTuple):
    metric: str
    batch: _Batch
    values: dict[str, Any]  # those of a function


class _Score(NamedTuple):
    """A function's values on one batch, with the two things that they may be a mean over."""

    values: dict[str, Any]
    denominator: Tensor | float
    examples: int


class Metrics:
    """The metrics of one evaluation.

    Attributes:
        pending: what each metric was given of this batch, and a function's values. They count if the batch does.
    """

    def __init__(self) -> None:
        self.pending: list[_Given] = []
        self._objects: dict[str, Any] = {}
        self._functions: dict[str, _Function] = {}

    def reset(self, metrics: Mapping[str, Any], engine: Engine) -> None:
        self._objects = {name: metric for name, metric in metrics.items() if is_metric_object(metric)}
        self._functions = {
            name: _Function(name, each, engine) for name, each in metrics.items() if name not in self._objects
        }
        for metric in metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(engine.device)
        for metric in self._objects.values():
            metric.reset()

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """Free the outputs that were kept when the block ends."""
        try:
            yield
        finally:
            self.pending, self._functions = [], {}

    def score(self, metrics: Mapping[str, Any], engine: Engine, output: object, batch: object) -> dict[str, Any]:
        """Return the values on this batch of those `metrics` that are functions."""
        scores: dict[str, Any] = {}
        for name, metric in metrics.items():
            is_object = is_metric_object(metric)
            given = _Batch(engine.scored(output, batch, metric.update if is_object else metric), count_examples(batch))
            values = {} if is_object else (self._functions.get(name) or _Function(name, metric, engine)).call(given)
            self.pending.append(_Given(name, given, values))
            scores |= values
        return scores

    def update(self, engine: Engine, own: Sequence[_Given], returned: Mapping[str, Any] | None) -> None:
        """Take in what a batch left `pending`. `returned` is what a subclass's `eval_step` made of its values."""
        copies: dict[int, Tensor] = {}  # which the functions share
        for name, batch, values in own:
            if name in self._functions:
                self._functions[name].add(batch, values, copies)
                if returned is not None and any(returned.get(key) is not value for key, value in values.items()):
                    self._functions[name].is_replaced = True
        # torchmetrics combines ranks by itself. Any other metric object is shown every rank's outputs.
        everyone = given = [(name, batch.arguments) for name, batch, _ in own if name in self._objects]
        if engine.world.size > 1 and not all(map(_syncs, self._objects.values())):
            everyone = engine.mover.move(list(chain(*engine.world.gather(map_tensors(Tensor.cpu, given)))))
        for name, metric in self._objects.items():
            for arguments in (each for key, each in (given if _syncs(metric) else everyone) if key == name):
                call_checked(metric.update, *arguments)

    def compute(self, means: Mapping[str, float]) -> dict[str, float]:
        """Return the `means` over batches, with the metrics' values on the whole set. Call this on every rank."""
        results = dict(means)
        for function in self._functions.values():
            if values := function.compute():
                stale = function.keys - values.keys()
                results = {key: value for key, value in results.items() if key not in stale} | values
        for name, metric in self._objects.items():
            results |= as_numbers(_named(name, metric.compute()))
        return {key: float(value) for key, value in results.items()}


class _Function:
    """A metric function, with the batches that it has to be called on, or its values on them.

    Attributes:
        keys: those that its values have had on any batch.
        is_replaced: whether `eval_step` has logged other values in their place, which are then averaged.
    """

    def __init__(self, name: str, function: Callable[..., Any], engine: Engine) -> None:
        self.name, self.function, self.engine = name, function, engine
        self.keys: set[str] = set()
        self.is_replaced = False
        self._by_example: dict[str, bool] = {}  # whether a result has always had a value for each example
        self._kept: list[_Batch] = []
        self._bytes, self._next_test = 0, _KEPT_BYTES
        self._scores: list[_Score] = []
        # By key, a name in `_POOLINGS` and the field of `_Score` to weigh by. A function may state its own weight.
        self._pooling: dict[str, tuple[str, str]] | None = {} if callable(getattr(function, "weight", None)) else None

    def call(self, batch: _Batch) -> dict[str, Any]:
        try:
            return self._numbers(call_checked(self.function, *batch.arguments), batch.examples)
        except (ValueError, ZeroDivisionError, IndexError):  # an AUC has no value on a batch of one class
            if self._pooling is not None:
                raise
            return {}

    def _numbers(self, result: object, examples: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in _named(self.name, result).items():
            self._by_example[key] = self._by_example.get(key, True) and getattr(value, "shape", ())[:1] == (examples,)
            values |= as_numbers({key: torch.as_tensor(value).float().mean() if self._by_example[key] else value})
        return values

    def _score(self, batch: _Batch) -> _Score:
        """Call the function outside an evaluation step, but as it is called inside one."""
        context, watch = self.engine.context, Denominators(batch.examples)
        arguments = map_tensors(lambda tensor: tensor.to(self.engine.device), batch.arguments)
        with context.forward(True), context.computing_in(torch.float32), watch:
            result = self.function(*arguments)
            values = self._numbers(result, batch.examples)
        denominator = watch.of(result)
        if denominator is None and (by_example := tensors_in(result)) and all(self._by_example.values()):
            denominator = by_example[0].numel()
        return _Score(values, batch.examples if denominator is None else denominator, batch.examples)

    def add(self, batch: _Batch, values: dict[str, Any], copies: dict[int, Tensor]) -> None:
        self.keys |= values.keys()
        if self._pooling == {}:
            self._scores.append(_Score(values, self.function.weight(*batch.arguments), batch.examples))  # type: ignore[attr-defined]
        elif self._pooling:
            self._scores.append(self._score(batch))
        else:
            self._keep(batch, copies)

    def _keep(self, batch: _Batch, copies: dict[int, Tensor]) -> None:
        device = "cpu" if self._bytes > _KEPT_BYTES else None

        def copy(tensor: Tensor) -> Tensor:  # the model or the loader may use its memory again
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().to(device, copy=True)
            return copies[id(tensor)]

        self._kept.append(map_tensors(copy, batch))
        self._bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))
        if self._bytes > self._next_test:
            # Batches whose values are all alike show nothing, so they are believed only when there are many.
            self._pooling = self._find_pooling(self._kept, sceptical=self._bytes < 4 * _KEPT_BYTES)
            self._next_test = 2 * self._bytes
        if self._pooling:
            self._scores, self._kept = list(map(self._score, self._kept)), []
        elif self._bytes > _MOST_BYTES:
            raise PrectrainError(
                f"metrics[{self.name!r}] is no mean over batches, so it needs all outputs at once, and those exceed "
                f"{_MOST_BYTES >> 30} GB. {_AS_AN_OBJECT}"
            )

    def compute(self) -> dict[str, float]:
        """Return the values on all ranks' batches, or none where the mean over batches is to stand."""
        own = (self._kept, self._scores, self._pooling, self.is_replaced, self.keys)
        world = self.engine.world
        kept, scores, poolings, replaced, keys = zip(
            *world.gather(own if world.size == 1 else map_tensors(Tensor.cpu, own)), strict=True
        )
        self.keys = set().union(*keys)
        batches, scored = list(chain(*kept)), list(chain(*scores))
        if any(replaced) or not (batches or scored) or (len(batches) + len(scored) == 1 and self.keys):
            return {}
        if not scored and (whole := self._on_all(batches)) is not None:
            return whole
        scored += map(self._score, batches)
        pooling = next((each for each in poolings if each is not None), None)
        if pooling is None and (pooling := self._find_pooling(batches, sceptical=False)) is None:
            raise PrectrainError(
                f"metrics[{self.name!r}] is no mean over batches, and its arguments do not fit together into one "
                f"batch ({describe(batches[0].arguments, 'args')}). {_AS_AN_OBJECT}"
            )
        found = dict.fromkeys(key for score in scored for key in score.values)
        return {key: _pooled(scored, key, *pooling.get(key, ("mean", "denominator"))) for key in found}

    def _on_all(self, batches: Sequence[_Batch]) -> dict[str, float] | None:
        """Return the values on one batch made of all, if the function can be called so."""
        with suppress(Exception):  # whatever the user's function raises for a batch that it was not written for
            return self._score(_joined(batches)).values
        with suppress(Exception):
            aligned = _aligned(batches)
            for batch, reshaped in zip(batches, aligned, strict=True):
                if reshaped is batch or not _close(self._score(batch).values, self._score(reshaped).values):
                    return None
            return self._score(_joined(aligned)).values
        return None

    def _find_pooling(self, batches: Sequence[_Batch], sceptical: bool) -> dict[str, tuple[str, str]] | None:
        """Return for each key a way of pooling that gives a batch's value from those of its parts, if there is one."""
        tests: list[tuple[_Score, list[_Score]]] = []
        for make in _wholes_and_parts(batches):
            with suppress(Exception):
                whole, parts = make()
                tests.append((self._score(whole), list(map(self._score, parts))))
        if not tests and not sceptical:
            warn(f"metrics[{self.name!r}] cannot be called on other batches, so it is averaged. {_AS_AN_OBJECT}")
            return dict.fromkeys(self.keys, ("mean", "examples"))
        pooling = {}
        for key in self.keys & {key for whole, _ in tests for key in whole.values}:
            ways = product(_POOLINGS, ("denominator", "examples"))
            fitting = [
                way
                for way in ways
                if all(
                    _close({key: whole.values[key]}, {key: _pooled(parts, key, *way)})
                    for whole, parts in tests
                    if key in whole.values and float(whole.denominator)
                )
            ]
            if not fitting or (sceptical and len({name for name, _ in fitting}) > 1):
                return None
            pooling[key] = fitting[0]
        return pooling or None


def _pooled(scores: Sequence[_Score], key: str, pooling: str, weighed_by: str) -> float:
    pairs = [(float(score.values[key]), float(getattr(score, weighed_by))) for score in scores if key in score.values]
    if not (counted := [pair for pair in pairs if pair[1]]):
        return pairs[0][0] if pairs else np.nan
    with np.errstate(all="ignore"):
        return float(_POOLINGS[pooling](*np.array(counted).T))


def _close(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        np.isclose(float(first[key]), float(second[key]), rtol=1e-4, atol=1e-9, equal_nan=True) for key in first
    )


def _joined(batches: Sequence[_Batch]) -> _Batch:
    device = next((tensor.device for tensor in tensors_in(batches[-1])), None)  # the host, if any batch is there
    moved = map_tensors(lambda tensor: tensor.to(device), [batch.arguments for batch in batches])
    sizes = [batch.examples for batch in batches]
    return _Batch(tuple(concatenated(column, sizes) for column in zip(*moved, strict=True)), sum(sizes))


def _wholes_and_parts(batches: Sequence[_Batch]) -> Iterator[Callable[[], tuple[_Batch, Sequence[_Batch]]]]:
    """Yield functions that each make a batch and its parts: by joining batches of one shape, or by cutting one."""
    by_shape: dict[object, list[_Batch]] = {}
    for batch in batches:
        by_shape.setdefault(tuple(tensor.shape[1:] for tensor in tensors_in(batch)), []).append(batch)
    for group in by_shape.values():
        if len(group) > 1:
            yield partial(lambda parts: (_joined(parts), parts), group)
    for batch in batches[:: len(batches) // _SPLIT_BATCHES + 1]:
        if batch.examples > 1 and all(len(each) == batch.examples for each in tensors_in(batch) if each.ndim):
            yield partial(lambda whole: (whole, _cut(whole)), batch)


def _cut(batch: _Batch) -> list[_Batch]:
    """Return two parts, of unlike sizes where there are enough examples, so that their weights matter."""
    middle = max(batch.examples // 3, 1)

    def part(rows: range) -> _Batch:
        return _Batch(
            map_tensors(lambda each: each[rows.start : rows.stop] if each.ndim else each, batch.arguments), len(rows)
        )

    return [part(range(middle)), part(range(middle, batch.examples))]


def _aligned(batches: Sequence[_Batch]) -> list[_Batch]:
    """Where the batches differ in length or image size, make each token or pixel an example of its own."""
    columns = zip(*map(tensors_in, batches), strict=True)
    varying = [
        [dim for dim in range(1, column[0].ndim) if len({each.shape[dim] for each in column}) > 1] for column in columns
    ]
    if not any(varying):
        return list(batches)

    def folded(tensor: Tensor, dims: list[int]) -> Tensor:
        shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
        return tensor.movedim(dims, list(range(1, len(dims) + 1))).reshape(-1, *shape[1:]) if dims else tensor

    def aligned(batch: _Batch) -> _Batch:
        dims = iter(varying)
        arguments = map_tensors(lambda tensor: folded(tensor, next(dims)), batch.arguments)
        return _Batch(arguments, count_examples(arguments))

    return list(map(aligned, batches))


def _named(name: str, value: object) -> dict[str, Any]:
    return {f"{name}/{key}": part for key, part in value.items()} if isinstance(value, Mapping) else {name: value}


def _syncs(metric: object) -> bool:
    return (
        all(map(_syncs, metric.values())) if isinstance(metric, nn.ModuleDict) else hasattr(metric, "sync_on_compute")
    )
