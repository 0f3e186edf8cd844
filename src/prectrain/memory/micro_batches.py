"""Running a batch in parts, joining their results, and checking that this gives the whole batch's step."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prectrain.base.randomness import random_state, set_random_state
from prectrain.base.tensors import count_examples, map_tensors, named_tensors
from prectrain.base.torch_internals import NormBase, TorchDispatchMode, schema_of, tree_map, tree_map_only
from prectrain.passes.outcome import MicroBatch, Outcome, Step
from prectrain.precision.plan import Plan
from prectrain.precision.savings import Savings

Call = Callable[[object, float, bool], object]  # one pass, given a batch, its share, and whether it ends the step

# How far rounding may move a tensor, as a share of its norm: with fp32 or TF32 throughout, and with half precision.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 5e-2
_NEGLIGIBLE = 0.1  # of a typical gradient's norm. A smaller one, such as that of a key's bias, may be all rounding


class Rows(NamedTuple):
    """The examples from `start` to `stop`, of a batch of `total`."""

    start: int
    stop: int
    total: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, batch: object) -> Any:
        """Return these examples. What has no entry for each example is passed whole."""

        def is_listed(value: object) -> bool:
            return value is not batch and _has_item_for_each(value, self.total)

        def cut(value: Any) -> Any:
            has_rows = isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (self.total,)
            return value[self.start : self.stop] if has_rows or is_listed(value) else value

        return tree_map(lambda v: cut(v) if is_listed(v) else map_tensors(cut, v, cut), batch, is_leaf=is_listed)


def _has_item_for_each(value: object, examples: int) -> bool:
    """Whether this is a list such as a detector's images, and not one of several batched tensors."""
    if not isinstance(value, list | tuple) or len(value) != examples:
        return False
    return not all(isinstance(item, Tensor) and item.shape[:1] == (examples,) for item in value)


class _Part(NamedTuple):
    rows: Rows
    loss: float  # what its loss counts for in the whole batch's


def run_in_parts(
    step: Step, savings: Savings, device: torch.device, micro_batch: MicroBatch, last: bool, call: Call, in_step: bool
) -> object:
    """Run one pass as several smaller ones. With `in_step`, every rank runs as many."""
    batch = micro_batch.batch
    parts = _parts(step, batch, savings.micro_batches)
    padding = [parts[-1]._replace(loss=0.0)] * (savings.micro_batches - len(parts)) if in_step else []
    start, results = random_state(device) if savings.shared_draws else None, []
    for number, (rows, loss) in enumerate([*parts, *padding], start=1):
        if start is not None:
            set_random_state(start, device)
        with _SharedDraws(rows) if savings.shared_draws else nullcontext():
            result = call(rows.of(batch), micro_batch.share * loss, last and number == len(parts) + len(padding))
        results.append(map_tensors(Tensor.detach, result))
    return _joined(results[: len(parts)], parts, is_loss=True)


def _parts(step: Step, batch: object, count: int) -> list[_Part]:
    total = count_examples(batch)
    edges = sorted({-(-total * index // count) for index in range(count + 1)})
    rows = [Rows(start, stop, total) for start, stop in pairwise(edges)]
    weights = [step.weigh(each.of(batch)) for each in rows]
    if None in weights:  # the loss is a sum
        return [_Part(each, 1.0) for each in rows]
    if not (whole := sum(filter(None, weights))):
        return [_Part(each, each.size / total) for each in rows] or [_Part(Rows(0, 0, 0), 1.0)]
    parts = [_Part(each, (weight or 0.0) / whole) for each, weight in zip(rows, weights, strict=True)]
    return [part for part in parts if part.loss or not step.training]  # with every label ignored, its mean is NaN


def _joined(results: Sequence[Any], parts: Sequence[_Part], is_loss: bool) -> Any:
    """Return the whole batch's result: values for each example are concatenated, and the others averaged."""
    first = results[0]
    if len(results) == 1:
        return first
    if isinstance(first, Mapping):
        joined = {key: _joined([each.get(key) for each in results], parts, "loss" in str(key)) for key in first}
        return joined if type(first) is dict else type(first)(**joined)
    sizes = [part.rows.size for part in parts]
    if isinstance(first, Tensor) and [each.shape[:1] for each in results] == [(size,) for size in sizes]:
        return torch.cat(list(results))
    if isinstance(first, list) and all(map(_has_item_for_each, results, sizes)):
        return [item for each in results for item in each]
    if isinstance(first, list | tuple):
        items = [_joined(each, parts, is_loss) for each in zip(*results, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if isinstance(first, Tensor | float | int) and not any(each is None for each in results):
        weights = [part.loss if is_loss else part.rows.size / parts[-1].rows.total for part in parts]
        terms = [(each, weight) for each, weight in zip(results, weights, strict=True) if weight]
        scale = 1 if is_loss else sum(weights)
        return sum(each * (weight / scale) for each, weight in terms)
    return first


class _SharedDraws(TorchDispatchMode):
    """Draws random numbers for the whole batch and keeps a part's rows, so that dropout's masks stay the same."""

    supports_higher_order_operators = True

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        self.rows = rows

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if not is_random or "attention" in func.__name__ or "rnn" in func.__name__:  # those draw inside a kernel
            return func(*args, **kwargs)
        names = [argument.name for argument in schema_of(func).arguments][: len(args)]
        at = names.index("size") if "size" in names else 0
        shape = args[at] if "size" in names else getattr(args[0], "shape", ())
        if not shape or not shape[0] or shape[0] % self.rows.size:
            return func(*args, **kwargs)
        each = shape[0] // self.rows.size  # the leading axis may be the examples times the heads or the tokens
        own, whole_shape = slice(self.rows.start * each, self.rows.stop * each), (self.rows.total * each, *shape[1:])

        def padded(tensor: Tensor) -> Tensor:
            if tensor.shape != tuple(shape):
                return tensor
            whole = torch.empty_permuted(whole_shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device)
            whole.zero_()[own] = tensor
            return whole

        whole_args = list(tree_map_only(Tensor, padded, args))
        if "size" in names:
            whole_args[at] = whole_shape
        result = func(*whole_args, **kwargs)
        if schema_of(func).is_mutable:
            return args[0].copy_(result[own])
        return tree_map_only(Tensor, lambda tensor: tensor[own].clone(), result)


def difference(whole: Outcome, parts: Outcome, plan: Plan, training: bool, draws: bool) -> str | None:
    """Say how a batch's parts differ from the whole by more than rounding, if they do."""
    if whole.written:
        return f"the step writes to {whole.written[0]!r}, and each part would do so anew"
    if whole.in_stages:
        return "the step goes on from an update of its own, which would come only after the last part"
    tolerance = _HALF_TOLERANCE if plan.halves else _TOLERANCE
    modules = {name: each for prefix, root in plan.roots.items() for name, each in root.named_modules(prefix=prefix)}
    if name := _furthest(whole.buffers, parts.buffers, tolerance, negligible=0.0):
        layer = name.rpartition(".")[0]
        if isinstance(modules.get(layer), NormBase):
            kind = "InstanceNorm" if "Instance" in type(modules[layer]).__name__ else "BatchNorm"
            return f"the {kind} {layer!r} is in training mode, and takes its statistics from the whole batch"
        return f"each part would write to {name!r} anew"
    coupled = "so the examples of a batch depend on each other, as with a contrastive loss or batch statistics"
    if draws:
        coupled += ", or its random numbers cannot be shared out by example"
    if whole.loss is not None and parts.loss is not None:
        losses = float(whole.loss), float(parts.loss)
        if abs(losses[0] - losses[1]) > tolerance * abs(losses[0]):
            return f"the loss of a batch is {losses[0]:.4g} and that of its parts {losses[1]:.4g}, {coupled}"
    if name := _furthest(whole.grads, parts.grads, tolerance, _NEGLIGIBLE):
        return f"the parts of a batch give another gradient for {name!r}, {coupled}"
    if not training:
        wanted, found = (dict(named_tensors(each.results[0], "output")) for each in (whole, parts))
        if name := _furthest(wanted, found, tolerance, negligible=0.0):
            return f"the parts of a batch give another {name}, {coupled}"
    return None


def _furthest(
    wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], tolerance: float, negligible: float
) -> str | None:
    """Return the name of the first tensor that is off by more than `tolerance` of its norm."""
    values = {name: _as_values(tensor) for name, tensor in wanted.items()}
    norms = {name: float(tensor.norm()) for name, tensor in values.items()}
    floor = negligible * math.sqrt(sum(norm**2 for norm in norms.values()) / max(len(norms), 1))
    for name, value in values.items():
        if name not in found or found[name].shape != wanted[name].shape:
            return name
        if not float(_as_values(found[name]).dist(value)) <= tolerance * (norms[name] + floor):
            return name
    return next(iter(found.keys() - wanted.keys()), None)


def _as_values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float().nan_to_num(0, 0, 0)
