"""Finding out what a loss or a metric of the user's own is a mean over, such as the tokens that are not masked.

`Denominators` watches one pass and sees what it divides by. `CountRules` then learns to read that number off a batch,
so that later passes need no watching.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from enum import Flag, auto
from math import isclose
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from prectrain.base.tensors import count_examples, named_tensors, tensors_in
from prectrain.base.types import Options

IGNORED = -100  # torch's and Hugging Face's default

_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
_RECIPROCALS = ("reciprocal", "__rdiv__", "__rtruediv__")
_PRODUCTS = ("mul", "mul_", "__mul__", "__rmul__")
_COUNTS = ("sum", "mean", "count_nonzero")
_GUARDS = ("clamp", "clamp_", "clamp_min", "clamp_min_", "clip", "max", "maximum", "to", "float", "double", "type_as")
_LINEAR = ("mul", "mul_", "neg", "where", "sum", "view", "reshape", "flatten", "nan_to_num")
_TAKE_A_TEMPLATE = ("to", "type_as", "view_as", "expand_as", "reshape_as")  # whose values they do not use
_BY_CLASS = ("cross_entropy", "nll_loss")
_CONFIRMATIONS = 8  # batches in a row on which the rules are checked. After that, at doubling intervals.


class _Origin(Flag):
    DATA = auto()  # or a constant. A term of the weights alone, such as their decay, is the same for every batch.
    WEIGHTS = auto()  # so it is no count of the data, as the denominator of a Dice loss is not
    SELECTION = auto()  # by a mask, so that its size depends on the data


class _Count(NamedTuple):
    value: Tensor | float
    varies: bool  # with the values in a batch, and not only with its shape


class Denominators(TorchFunctionMode):
    """Notes, for each scalar that the block computes, the counts by which its terms were divided."""

    def __init__(self, examples: int) -> None:
        super().__init__()
        self.examples = examples
        self._origins = WeakIdKeyDictionary()
        self._terms = WeakIdKeyDictionary()  # of a scalar: a `_Count` for each mean in it
        self._counts = WeakIdKeyDictionary()  # of a scalar that counts: its value before any guard against 0
        self._read: set[float] = set()  # the counts that the block has turned into Python numbers
        self._divisors = WeakIdKeyDictionary()  # of a tensor that is still to be summed: the count it was divided by

    def of(self, value: object) -> Tensor | float | None:
        """Return what `value` is a mean over, if it is one. Of several terms, the first decides.

        A batch that has nothing for that term still counts for the others.
        """
        loss = value.get("loss", value) if isinstance(value, Mapping) else value
        terms = [term for tensor in tensors_in(loss) for term in self._terms.get(tensor, ())]
        if not terms:
            return None
        return 1 if len(terms) > 1 and not terms[0].value and any(term.value for term in terms) else terms[0].value

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and isinstance(result, Tensor | tuple | list):
            name, inputs = getattr(func, "__name__", ""), tensors_in((args, kwargs))
            if name.endswith("_like") or name.startswith("new_"):
                inputs = []
            elif name in _TAKE_A_TEMPLATE:
                inputs = inputs[:1]
            origin = self._origin(name, inputs)
            for tensor in tensors_in(result) if origin else ():
                self._origins[tensor] = origin
            if isinstance(result, Tensor) and inputs and not result.is_nested:
                self._note(result, name, inputs, args, kwargs or {})
        elif not torch.compiler.is_compiling() and isinstance(result, int | float) and self._is_count(args):
            self._read.add(result)
        return result

    def _is_count(self, args: Sequence[object]) -> bool:
        return bool(args) and isinstance(args[0], Tensor) and args[0] in self._counts

    def _origin(self, name: str, inputs: Sequence[Tensor]) -> _Origin:
        origin = _Origin(0)
        for tensor in inputs:
            unseen = _Origin.DATA | _Origin.WEIGHTS if tensor.requires_grad else _Origin.DATA  # as a compiled model's
            origin |= _Origin.WEIGHTS if isinstance(tensor, nn.Parameter) else self._origins.get(tensor, unseen)
        by_mask = name == "__getitem__" and any(index.dtype == torch.bool for index in inputs[1:])
        return origin | _Origin.SELECTION if by_mask or name in ("masked_select", "nonzero") else origin

    def _note(self, result: Tensor, name: str, inputs: Sequence[Tensor], args: Sequence[Any], options: Options) -> None:
        terms = [term for tensor in inputs for term in self._terms.get(tensor, ())]
        divisor = next((self._divisors[tensor] for tensor in inputs if tensor in self._divisors), None)
        first, origin = inputs[0], self._origins[result]
        if result.ndim:
            if result.numel() <= len(terms):  # a stack of means
                self._terms[result] = terms
            elif name in _DIVISIONS and inputs[-1] in self._counts:
                self._divisors[result] = inputs[-1]
            elif name in _LINEAR and divisor is not None:
                self._divisors[result] = divisor
            return
        is_selected = _Origin.SELECTION in origin
        number = args[-1] if args and isinstance(args[-1], int | float) else 0
        if name in _DIVISIONS and len(args) > 1:
            terms = self._divided(self._terms.get(first, []) if args[0] is first else [], args[1])
        elif name in _RECIPROCALS or (name in ("pow", "__pow__") and number == -1):
            terms = self._divided([], first)
        elif name in _PRODUCTS and 0 < number <= 1 and round(1 / number, 3) in self._read:
            terms = self._divided(terms, round(1 / number))
        elif name == "mean" and first.ndim:
            terms = self._divided(terms, first.numel(), is_selected)
        elif name == "nanmean":
            terms = [_Count(first.numel() - first.isnan().sum(), True)]
        elif options.get("reduction") == "mean" and name in _BY_CLASS and len(inputs) > 1:
            terms = [_Count(_labels(first, inputs[1], options), True)]
        elif options.get("reduction") in ("mean", "batchmean"):
            terms = [_Count(first.numel(), is_selected)]
        if divisor is not None and name in ("sum", "mean", "dot"):
            terms = self._divided(terms, divisor)
        if terms and _Origin.DATA in origin:
            self._terms[result] = terms
        if _Origin.WEIGHTS not in origin and (name in _COUNTS or any(each in self._counts for each in inputs)):
            self._counts[result] = self._counts.get(first, result.clone()) if name in _GUARDS else result.clone()

    def _divided(self, terms: list[_Count], divisor: object, varies: bool = False) -> list[_Count]:
        """Return the terms of a quotient. Dividing by anything but a count changes none."""
        if isinstance(divisor, Tensor):
            is_given = not divisor.is_floating_point() and self._origins.get(divisor, _Origin.DATA) is _Origin.DATA
            count = _Count(self._counts.get(divisor, divisor), True) if is_given or divisor in self._counts else None
        else:
            # An epsilon may have been added.
            is_whole = isinstance(divisor, int | float) and divisor >= 0 and divisor % 1 < 1e-3
            count = _Count(divisor, varies) if is_whole else None  # type: ignore[arg-type]
        if count is None:
            return terms
        is_over_examples = not count.varies and count.value == self.examples <= len(terms)  # of a loop over them
        if not terms or is_over_examples:
            return [count]
        return [_Count(term.value * count.value, term.varies or count.varies) for term in terms]


class Watched:
    """Wraps a step's method, to find what the loss that it returns is a mean over.

    Attributes:
        mode: entered around each call, unless it is `outside`: then the caller enters it.
    """

    def __init__(self, method: Callable[[Any], object], outside: bool = False) -> None:
        self.method, self.outside, self.mode = method, outside, Denominators(0)
        self._passes: list[tuple[int, Tensor | float | None]] = []  # the examples and the denominator of each

    def __call__(self, batch: object) -> object:
        self.mode.examples = count_examples(batch)
        with nullcontext() if self.outside else self.mode:
            result = self.method(batch)
        self._passes.append((self.mode.examples, self.mode.of(result)))
        return result

    def denominator(self, batch: object) -> float | None:
        """Add up the last passes that make up `batch`. To fit the memory it may have been split, and tried again."""
        left, total = count_examples(batch), 0.0
        for examples, count in reversed(self._passes):
            if count is None:
                return None
            left, total = left - examples, total + float(count)
            if left <= 0:
                break
        return total


def _labels(scores: Tensor, labels: Tensor, options: Options) -> Tensor | int:
    """Return what cross entropy divides by."""
    if labels.is_floating_point() and labels.shape == scores.shape:
        return labels.numel() // labels.shape[min(1, labels.ndim - 1)]
    counts, weight = labels != options.get("ignore_index", IGNORED), options.get("weight")
    return counts.sum() if weight is None else weight[labels[counts].long()].sum()


class _Rule(NamedTuple):
    """One way to count something in a batch."""

    kind: Literal["examples", "positions", "sum", "other than"]
    tensor: str = ""
    start: int = 0  # 1 where nothing predicts the first position
    ignored: int = 0
    dims: int | None = None  # the leading ones, whose positions count
    factor: int = 1

    def apply(self, tensors: Mapping[str, Tensor], examples: int) -> float | None:
        if self.kind == "examples":
            return examples * self.factor
        if (tensor := tensors.get(self.tensor)) is None or (self.start and tensor.ndim < 2):
            return None
        tensor = tensor[:, 1:] if self.start else tensor
        if self.kind == "positions":
            return tensor.shape[: self.dims].numel() * self.factor
        counted = tensor if self.kind == "sum" else (tensor != self.ignored) & (tensor == tensor)  # nor NaN
        return float(counted.sum()) * self.factor


class CountRules:
    """The ways of counting that have matched a loss's denominator on every batch for which it was measured."""

    def __init__(self) -> None:
        self._rules: list[_Rule] = []
        self._batches = self._confirmed = 0

    @property
    def has_begun(self) -> bool:
        return self._batches > 0

    def known(self, batch: object) -> float | None:
        """Return the denominator for the next batch, or None if it has to be measured and given to `learn`."""
        self._batches += 1
        if not self._rules or self._confirmed < _CONFIRMATIONS or self._batches.bit_count() == 1:
            return None
        first, *others = self._counts(batch, self._rules)
        return first if first and all(_agree(first, other) for other in others) else None

    def guess(self, batch: object) -> float | None:
        return self._counts(batch, self._rules[:1])[0] if self._rules else None

    def learn(self, batch: object, measured: Tensor | float | None) -> float:
        """Drop the rules that miss a measured denominator, and return it. None is for a loss that showed none."""
        if measured is None:
            measured = self.guess(batch)
        denominator = float(count_examples(batch) if measured is None else measured)
        counts = self._counts(batch, self._rules)
        self._rules = [rule for rule, count in zip(self._rules, counts, strict=True) if _agree(count, denominator)]
        self._confirmed += 1
        if not self._rules:
            self._rules, self._confirmed = self._fitting(batch, denominator), 0
        return denominator

    def _fitting(self, batch: object, denominator: float) -> list[_Rule]:
        """Return the rules whose count gives `denominator`, at most times a whole number such as a width."""
        rules = list(_rules_for(_dense_tensors(batch)))
        factors = [denominator / count if count else 0 for count in self._counts(batch, rules)]
        fitting = [
            rule._replace(factor=round(factor))
            for rule, factor in zip(rules, factors, strict=True)
            if factor >= 0.5 and _agree(factor, round(factor))
        ]
        return sorted(fitting, key=lambda rule: rule.factor)

    def _counts(self, batch: object, rules: Sequence[_Rule]) -> list[float | None]:
        tensors, examples = _dense_tensors(batch), count_examples(batch)
        return [rule.apply(tensors, examples) for rule in rules]


def _rules_for(tensors: Mapping[str, Tensor]) -> Iterator[_Rule]:
    yield _Rule("examples")
    for index, (name, tensor) in enumerate(tensors.items()):
        is_input = index == 0 and len(tensors) > 1 and tensor.is_floating_point()  # too large to read at every step
        for start in range(2 if tensor.ndim > 1 else 1):
            yield _Rule("positions", name, start)
            if tensor.ndim > 2:
                yield _Rule("positions", name, start, dims=2)
            if not is_input and tensor.numel():
                yield _Rule("sum", name, start)
                padding = {IGNORED, -1, 0}
                if not tensor.is_floating_point():
                    padding.add(int(tensor.flatten().cpu().long().mode().values))
                yield from (_Rule("other than", name, start, ignored) for ignored in sorted(padding))


def _dense_tensors(batch: object) -> dict[str, Tensor]:
    found = named_tensors(batch)
    return {
        name: each for name, each in found if each.layout == torch.strided and not (each.is_nested or each.is_complex())
    }


def _agree(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and isclose(first, second, rel_tol=1e-6, abs_tol=1e-3)


def has_one_label_per_example(batch: object) -> bool:
    """Whether this is a pair of inputs and labels in which there is nothing that a loss could mask."""
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(labels := batch[1], Tensor)):
        return False
    if labels.ndim == 0 or labels.numel() != len(labels) or labels.is_complex():
        return False
    if not labels.is_cpu:  # reading them would make the host wait
        return True
    return not any(
        label == IGNORED or label != label or (label < 0 and isinstance(label, int))
        for label in labels.flatten().tolist()
    )
