"""Watching a replay at every module's boundary, and comparing it with fp32's on a sample of each tensor."""

import math
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prectrain.analysis.twin import Twin, finite
from prectrain.base.tensors import named_tensors
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy
from prectrain.trainer import Trainer

SAMPLE = 2048
_FP16_NORMAL = torch.finfo(torch.float16).tiny
_MASK = -1e4  # attention masks hold "very negative", which is another number in each dtype


class Tap(NamedTuple):
    """One tensor of a step. `side` is "in" or "out" of the `call`-th call of a layer, or "weight"."""

    layer: str
    side: str
    call: int
    item: str
    gradient: bool = False


class Sample(NamedTuple):
    shape: torch.Size
    places: Tensor
    values: Tensor
    stands_for: float  # elements of the tensor for each of the sample's
    masked: bool = False


@dataclass
class Stats:
    """How one tensor compares with fp32's, summed over batches. Magnitudes are fp32's."""

    difference: float = 0.0  # sums of squares
    bulk: float = 0.0  # the difference without the worst tenth of the elements
    exact: float = 0.0
    nonzero: int = 0
    flushed: int = 0
    smallest: float = math.inf  # the first percentile of the magnitudes that are not zero
    largest: float = 0.0
    dtype: torch.dtype = torch.float32

    @property
    def error(self) -> float:
        return self.relative(self.difference)

    def relative(self, squares: float) -> float:
        return math.sqrt(squares / self.exact) if self.exact else math.inf if squares == math.inf else 0.0

    def __add__(self, other: "Stats") -> "Stats":
        sums = [a + b for a, b in zip(self._sums(), other._sums(), strict=True)]
        dtype = min(self.dtype, other.dtype, key=lambda each: torch.finfo(each).max)
        return Stats(*sums, min(self.smallest, other.smallest), max(self.largest, other.largest), dtype)  # type: ignore[call-arg,arg-type]

    def _sums(self) -> tuple[Any, ...]:
        return self.difference, self.bulk, self.exact, self.nonzero, self.flushed


@dataclass
class Trial:
    """A replay under one policy. `crash` holds the layer that raised, and the message."""

    plan: Plan
    scale: float
    stats: dict[Tap, Stats] = field(default_factory=dict)
    finite: bool = True
    crash: tuple[str, str] | None = None


class Reference:
    """The replay in fp32, against which policies are tried.

    Attributes:
        callers: each layer's input and output taps in the order of the step, with the layer that called it.
        ranges: the magnitudes of each tap.
    """

    def __init__(self, trainer: Trainer, batches: list[Any]) -> None:
        self.trainer, self.batches = trainer, batches
        self.callers: dict[Tap, str] = {}
        self.ranges: dict[Tap, Stats] = defaultdict(Stats)
        self.samples: list[dict[Tap, Sample]] = [{} for _ in batches]
        twin = Twin(trainer, PrecisionPolicy(repair=trainer.policy.repair))
        self.trains, self.finite = twin.trains, True
        self.kinds = {name: type(module).__name__ for name, module in twin.modules.items()}
        for batch, samples in zip(batches, self.samples, strict=True):
            watcher = _Watcher(twin, partial(self._keep, samples))
            self.finite &= finite(watcher.replay(batch))
            self.callers |= watcher.callers
        self.finite &= all(
            each.largest < math.inf for tap, each in self.ranges.items() if tap.side == "weight"
        )

    def _keep(self, samples: dict[Tap, Sample], tap: Tap, tensor: Tensor) -> None:
        low, high = (float(extreme) for extreme in tensor.aminmax())
        masked = not tap.gradient and low <= _MASK and (low < -1e30 or int((tensor == low).sum()) > 1)
        samples[tap] = sample = take_sample(tensor)._replace(masked=masked)
        sizes = sample.values.abs()
        if masked:
            sizes = sizes[sample.values > _MASK]
            low = float(sizes.max()) if len(sizes) else 0.0
        sizes = sizes[sizes > 0]
        smallest = float(sizes.kthvalue(1 + len(sizes) // 100).values) if len(sizes) else math.inf
        largest = math.inf if math.isnan(high) else max(abs(low), high)
        self.ranges[tap] += Stats(smallest=smallest, largest=largest)

    def attempt(self, policy: PrecisionPolicy, count: int | None = None, scale: float | None = None) -> Trial:
        """Replay the first `count` batches, or all, under `policy`."""
        twin = Twin(self.trainer, policy)
        twin.scale = scale or twin.scale
        trial = Trial(twin.plan, twin.scale)
        for batch, samples in zip(self.batches[:count], self.samples, strict=False):
            found: dict[Tap, Stats | None] = {}
            watcher = _Watcher(twin, partial(self._compare, trial, samples, found))
            try:
                result = watcher.replay(batch)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:  # fp32 ran, so precision is the cause
                trial.crash = watcher.running[-1], str(error).partition("\n")[0]
                break
            if lower := twin.lower_scale(batch, result):
                del twin, watcher  # the search for a scale has moved its buffers and generators on
                return self.attempt(policy, count, lower)
            for tap, stats in self._comparable(found).items():
                trial.stats[tap] = trial.stats.get(tap, self.ranges[tap]) + stats
            trial.finite &= finite(result)
        return trial

    def _comparable(self, found: dict[Tap, Stats | None]) -> dict[Tap, Stats]:
        """Where shapes differ, as when a token goes to another expert, the siblings' rows may differ too."""
        callers = {self.callers.get(tap) for tap, stats in found.items() if stats is None} - {None}
        inside = tuple(f"{caller}." if caller else "" for caller in callers)
        return {
            tap: stats
            for tap, stats in found.items()
            if stats and (tap.side == "weight" or not tap.layer or not tap.layer.startswith(inside))
        }

    def _compare(
        self,
        trial: Trial,
        samples: dict[Tap, Sample],
        found: dict[Tap, Stats | None],
        tap: Tap,
        tensor: Tensor,
    ) -> None:
        sample = samples.get(tap)
        if sample is None or sample.shape != tensor.shape:
            found[tap] = None
            return
        scale = trial.scale if tap.gradient else 1.0
        ours, exact = values_at(tensor, sample.places) / scale, sample.values.double()
        kept = exact.isfinite() & ((exact > _MASK) | (ours > _MASK) | (not sample.masked))
        ours, exact = ours[kept], exact[kept]
        squares = (ours - exact).square().nan_to_num(math.inf, math.inf)
        difference = float(squares.sum())
        bulk = float(
            squares.topk(len(squares) - len(squares) // 10, largest=False, sorted=False).values.sum()
        )
        low, high = (float(extreme) for extreme in tensor.aminmax())
        if not (high < math.inf and (low > -math.inf or sample.masked)):
            difference = math.inf if self.ranges[tap].largest < math.inf else 0.0
        # A ReLU that falls the other way also gives a zero, but of an ordinary value.
        small = (exact.abs() * scale < _FP16_NORMAL) & trial.plan.loss_scaling
        flushed = (exact != 0) & (ours == 0) & (small | (low == high))
        sums = [
            each * sample.stands_for
            for each in (difference, min(bulk, difference), float(exact.square().sum()))
        ]
        found[tap] = Stats(
            sums[0], sums[1], sums[2], int(exact.count_nonzero()), int(flushed.sum()), dtype=tensor.dtype
        )


def take_sample(tensor: Tensor) -> Sample:
    count = tensor.numel()
    places = _places(count)
    values = values_at(tensor, places)
    if count > SAMPLE and values.count_nonzero() < SAMPLE // 8:  # such as an embedding's gradient
        nonzero = tensor.reshape(-1).nonzero()[:, 0].cpu()
        if count := len(nonzero):
            places = nonzero[_places(count)]
            values = values_at(tensor, places)
    return Sample(tensor.shape, places, values.float(), max(count / len(places), 1))


def values_at(tensor: Tensor, places: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[places.to(tensor.device)].cpu().double()


@lru_cache(maxsize=256)
def _places(count: int) -> Tensor:
    if count <= SAMPLE:
        return torch.arange(count)
    return torch.randint(count, (SAMPLE,), generator=torch.Generator().manual_seed(0))


class _Watcher:
    """Hands each tap of one replay to `see`."""

    def __init__(self, twin: Twin, see: Any) -> None:
        self.twin, self.see = twin, see
        self.callers: dict[Tap, str] = {}
        self.running = [""]
        self._calls: Counter[str] = Counter()
        self._hooks = ExitStack()

    def replay(self, batch: Any) -> Any:
        with self._hooks as hooks:
            for name, module in self.twin.modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = partial(self._enter, name), partial(self._leave, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave))
            result = self.twin.replay(batch)
        for name, grad in self.twin.gradients().items():
            if grad.numel():
                layer, _, key = name.rpartition(".")
                self.see(Tap(layer, "weight", 0, key, True), grad)
        return result

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._calls[name] += 1
        self._tap(name, "in", (args, kwargs))
        self.running.append(name)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        while self.running.pop() != name:  # checkpointing leaves a recomputation by an exception
            pass
        self._tap(name, "out", output)

    def _tap(self, name: str, side: str, value: Any) -> None:
        with self.twin.unrepaired():
            for item, tensor in named_tensors(value, ""):
                is_dense = tensor.layout == torch.strided and not tensor.is_nested
                if tensor.is_floating_point() and is_dense and tensor.numel():
                    tap = Tap(name, side, self._calls[name], item)
                    self.callers[tap] = self.running[-1]
                    self.see(tap, tensor.detach())
                    if tensor.requires_grad:
                        hook = partial(self._gradient, tap._replace(gradient=True))
                        self._hooks.enter_context(tensor.register_hook(hook))

    def _gradient(self, tap: Tap, grad: Tensor | None) -> None:
        with self.twin.unrepaired():
            if grad is not None and not grad.is_sparse:
                self.see(tap, grad.detach())
