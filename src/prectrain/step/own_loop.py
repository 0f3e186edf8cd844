"""What `backward` and `step` remember outside `fit`, where the batches still to come are unknown."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from torch import Tensor, nn

from prectrain.base.torch_internals import member_tables
from prectrain.step.savepoint import Places, Savepoint


class OwnLoop:
    """Weighs each batch as if the rest of its accumulation step were like the first, and corrects that at the step."""

    def __init__(self, accumulate: int) -> None:
        self.accumulate = accumulate
        self._weights: dict[str, list[float]] = {}  # by optimizer, of the accumulation step so far
        self._calls: Counter[str] = Counter()
        self._correction = 1.0
        self.batch: object = None  # the last one moved, whose weight the next backward has
        self.loss: Tensor | None = None  # of the last backward
        self.steps = 0
        self.strays: set[Tensor] = set()  # parameters of no optimizer, which had no gradient at the last look
        self.buffers = Places()  # the small ones, into which a step that is skipped must not leave NaN
        self.start: Sequence[Savepoint] | None = None  # of those, once a step has begun
        self._tables: list[dict[str, object]] = []
        self._members: list[int] = []

    def follow(self, roots: Iterable[nn.Module]) -> None:
        modules = [module for root in roots for module in root.modules()]
        self.buffers = Places(tensors=Places.of(modules).small_buffers)
        self._tables = [table for module in modules for table in member_tables(module)]
        self.sees_new_members()

    def sees_new_members(self) -> bool:
        """Whether the model has been given a module or a parameter since the last call."""
        before, self._members = self._members, list(map(id, chain.from_iterable(map(dict.values, self._tables))))
        return before != self._members

    def share(self, name: str, weight: float | None) -> tuple[float, bool]:
        """Return a batch's share of the gradient, and whether it ends its accumulation step. A sum has no `weight`."""
        if weight is None:
            return 1.0, self._calls[name] + 1 == self.accumulate
        weights = self._weights.setdefault(name, [])
        if len(weights) <= self._calls[name]:  # a second backward on the same batch adds no weight
            weights.append(weight)
        return weights[-1] / self._assumed(weights), self._calls[name] + 1 == self.accumulate

    def close(self, names: Sequence[str]) -> float | None:
        """Count a call of `step`. If it ends an accumulation step, return the factor that corrects the gradients."""
        self._calls.update(names)
        if self._calls[names[0]] < self.accumulate:
            return None
        for name in names:
            del self._calls[name]
        # A backward for all optimizers is counted under the first one's name.
        known = [self._weights.pop(name) for name in names if name in self._weights]
        if known and sum(known[0]):
            self._correction = self._assumed(known[0]) / sum(known[0])
        return self._correction

    def correction(self, name: str) -> float:
        """Return what `close` will, if the accumulation step has all its batches, and otherwise 1."""
        weights = self._weights[name] if name in self._weights else next(iter(self._weights.values()), [0.0])
        total = sum(weights)
        return self._assumed(weights) / total if total and len(weights) == self.accumulate else 1.0

    def _assumed(self, weights: list[float]) -> float:
        return next((weight for weight in weights if weight), 1.0) * self.accumulate
