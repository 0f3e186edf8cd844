"""Running a batch in parts, joining their results, and checking that this gives the whole batch's step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prectrain.base.randomness import random_state, set_random_state
from prectrain.base.tensors import concatenated, count_examples, map_tensors, named_tensors
from prectrain.base.torch_internals import NormBase, OpOverload, TorchDispatchMode, schema_of, tree_map, tree_map_only
from prectrain.passes.outcome import MicroBatch, Outcome, Step
from prectrain.passes.verification import differences, largest_difference, sample
from prectrain.precision.plan import Plan
from prectrain.precision.savings import Savings

Call = Callable[[object, float, bool], object]  # one pass, given a batch, its share, and whether it ends the step

# The `Difference` that rounding may make: with fp32 or TF32 throughout, and with half precision.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2.5e-2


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
    """Run one pass as several smaller ones. With `in_step`, every rank runs as many.

    Return what the whole batch would have logged or predicted.
    """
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
    if step.logs:
        return _joined_logs(results[: len(parts)], parts)
    return None if step.training else concatenated(results[: len(parts)], [part.rows.size for part in parts])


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


def _joined_logs(logs: Sequence[Mapping[str, object]], parts: Sequence[_Part]) -> dict[str, Tensor]:
    """Values for each example are concatenated, and the others averaged."""
    joined = {}
    for name in dict.fromkeys(name for each in logs for name in each):
        found = [(torch.as_tensor(each[name]), part) for each, part in zip(logs, parts, strict=True) if name in each]
        if all(value.shape[:1] == (part.rows.size,) for value, part in found):
            joined[name] = torch.cat([value for value, _ in found])
        elif "loss" in name:
            joined[name] = torch.as_tensor(sum(value * part.loss for value, part in found if part.loss))
        else:
            examples = sum(part.rows.size for _, part in found)
            joined[name] = torch.stack([value * part.rows.size / examples for value, part in found]).sum(0)
    return joined


class _SharedDraws(TorchDispatchMode):
    """Draws random numbers for the whole batch and keeps a part's rows, so that dropout's masks stay the same."""

    supports_higher_order_operators = True

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        self.rows = rows

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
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


def why_not_split(whole: Outcome, parts: Outcome, step: Step, plan: Plan, in_half: bool) -> str | None:
    """Say how a batch's parts differ from the whole by more than rounding, if they do. Both outcomes are `sampled`."""
    if whole.written:
        return f"the step writes to {whole.written[0]!r}, and each part would do so anew"
    if whole.in_stages:
        return "the step goes on from an update of its own, which would come only after the last part"
    tolerance = _HALF_TOLERANCE if in_half else _TOLERANCE
    found = {kind: name for kind, (size, name) in differences(parts, whole).items() if not size <= tolerance}
    if name := found.get("buffer"):
        layer = name.rpartition(".")[0]
        modules = {path: each for key, root in plan.roots.items() for path, each in root.named_modules(prefix=key)}
        if isinstance(modules.get(layer), NormBase):
            kind = "InstanceNorm" if "Instance" in type(modules[layer]).__name__ else "BatchNorm"
            return f"the {kind} {layer!r} is in training mode, and takes its statistics from the whole batch"
        return f"each part would write to {name!r} anew"
    coupled = "so the examples of a batch depend on each other, as with a contrastive loss or batch statistics"
    if plan.savings.shared_draws:
        coupled += ", or its random numbers cannot be shared out by example"
    if "loss" in found and whole.loss is not None and parts.loss is not None:
        return (
            f"the loss of a batch is {float(whole.loss):.4g} and that of its parts {float(parts.loss):.4g}, {coupled}"
        )
    if name := found.get("gradient"):
        return f"the parts of a batch give another gradient for {name!r}, {coupled}"
    if step.training:
        return None
    size, name = largest_difference(_outputs(step, parts), _outputs(step, whole), floor=1e-6)
    return None if size <= tolerance else f"the parts of a batch give another {name}, {coupled}"


def _outputs(step: Step, outcome: Outcome) -> dict[str, Tensor]:
    result = outcome.results[0]
    if step.logs and isinstance(result, Mapping):
        result = {name: torch.as_tensor(value) for name, value in result.items()}
    return {name: sample(tensor) for name, tensor in named_tensors(result, "output")}
