"""Finding, by trials, the cheapest savings with which a step fits."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prectrain.base.memory import format_bytes, is_out_of_memory
from prectrain.base.randomness import random_state
from prectrain.base.tensors import count_examples, is_finite, map_tensors, tensors_in
from prectrain.base.torch_internals import OpOverload, no_torch_function
from prectrain.memory.blocks import Survey
from prectrain.memory.measure import Footprint, Meter
from prectrain.memory.micro_batches import Rows, why_not_split
from prectrain.parallel.world import World
from prectrain.passes.outcome import MicroBatch, Outcome, Step
from prectrain.passes.verification import describe_failure, in_fp32, sampled
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF
from prectrain.precision.savings import Savings

NOT_FINITE = "the gradients are not finite, so they cannot be compared"

_CHUNK_SHARES = (0.85, 0.7, 0.57, 0.45, 0.35, 0.26, 0.19, 0.13, 0.08, 0.04)  # larger chunks are faster
_MOST_IN_FP32 = 8  # examples. Few show best that they depend on each other
_MARGIN = 1 / 16  # of all that a run holds, which a device that has run out is left for its allocator's waste
# "min" takes the largest micro-batches that need no more than pairs of examples do, plus this share and these bytes.
_MIN_SHARE, _MIN_BYTES = 0.2, 2**22


class Fit(NamedTuple):
    savings: Savings
    peak: int  # on top of the footprint's `held`


class DoesNotFit(Exception):
    """Attributes:
    why_whole: why the batch cannot be split, if that is so.
    examples: in that case, how many examples would fit in a batch, if that is known.
    """

    def __init__(self, why_whole: str | None = None, examples: int | None = None) -> None:
        self.why_whole, self.examples = why_whole, examples


@dataclass(frozen=True)
class Search:
    """Call each method on every rank. They all get the same savings.

    Attributes:
        trial: runs a trial as `trial(step, plan, survey, **options)`. If it fails on any rank, it raises on all.
        blocks: the names of those that might be recomputed.
        room: the most bytes that a trial may hold, besides what the device allows.
    """

    trial: Callable[..., Outcome]
    step: Step
    plan: Plan
    world: World
    blocks: Sequence[str]
    footprint: Footprint
    room: int | None = None
    _surveys: dict[int, Fit] = field(default_factory=dict)  # by the number of parts. A copy with less room shares it

    def _examples(self) -> int:
        return max(self.world.gather(count_examples(largest_batch(self.step))))

    # What a planner asks.

    def fit(self, savings: Savings, ran_out: bool) -> Fit | None:
        """Return the peak under `savings`, if that fits. A device that `ran_out` must have a margin too."""
        return self._measure(savings, spare=round(self.footprint.held * _MARGIN) if ran_out else 0)

    def cheapest(self, beyond: Savings, ran_out: bool) -> Fit:
        """Return the cheapest savings that fit, of those that save more than `beyond`."""
        most = self.most(beyond)
        savings, spare = most.savings, round((self.footprint.held + most.peak) * _MARGIN) if ran_out else 0
        ladder = [replace(savings, chunked_loss=False, recomputed=())] if savings.chunked_loss else []
        if savings.chunked_loss and not ran_out:
            ladder += [replace(savings, chunk_share=share, recomputed=()) for share in _CHUNK_SHARES]
        ladder += [replace(savings, recomputed=savings.recomputed[:count]) for count in range(len(savings.recomputed))]
        ladder = [each for each in ladder if _rank(each) > _rank(beyond)]
        fits: dict[Savings, Fit | None] = {}
        first = bisect_left(ladder, True, key=lambda each: bool(fits.setdefault(each, self._measure(each, spare))))
        return (first < len(ladder) and fits[ladder[first]]) or most

    def most(self, beyond: Savings | None = None) -> Fit:
        """Return every saving that has an effect, with the fewest micro-batches that fit."""
        examples, parts = self._examples(), beyond.micro_batches if beyond else 1
        while True:
            fit = self._surveyed(1) if parts == 1 else self._split(parts, examples)
            if fit and (beyond is None or _rank(fit.savings) > _rank(beyond)):
                return fit
            if parts >= examples:
                raise DoesNotFit
            parts = min(2 * parts, examples)

    def smallest(self) -> Fit:
        """Return what "min" stands for. A batch stays whole if it draws random numbers, which are slow to share."""
        footprint, pair = self.footprint, replace(self, step=self._sample(2), _surveys={})
        with suppress(DoesNotFit):
            if self._examples() > 3 and (floor := pair._surveyed_parts(1)):
                peak = floor.peak + sum(footprint.summed.values())  # which a later part finds there
                room = round(peak + (footprint.held + peak) * _MIN_SHARE + _MIN_BYTES)
                if not (fit := replace(self, room=room).most()).savings.shared_draws:
                    return fit
        return self.most()

    def least(self) -> int | None:
        """Return the least room in which `most` would succeed, or None if the device does not have that much."""
        free, examples = replace(self, room=None), self._examples()
        try:
            fit = free._split(-(-examples // 2), examples) if examples > 2 else None
        except DoesNotFit:
            fit = None
        fit = fit or free._surveyed(1)
        return fit and fit.peak

    def compare_parts(self, savings: Savings) -> Savings | str | None:
        """Compare the examples of one micro-batch, or two at least, with their two halves.

        Return `savings`, made right for a step that draws random numbers; or why the halves differ; or None if that
        many examples do not fit.
        """
        size = -(-self._examples() // savings.micro_batches)
        try:
            verdict = self._compare(savings, self._sample(max(size, 2)), self.plan)
        except Exception as error:
            return None if is_out_of_memory(error) else f"a part of it {describe_failure(error)}"
        if isinstance(verdict, Savings) and self.plan.halves:  # whose rounding can hide a weak dependence
            with suppress(Exception):  # some models have no step in fp32
                few = self._sample(min(max(size // 2, 2), _MOST_IN_FP32))
                if isinstance(exact := self._compare(savings, few, in_fp32(self.plan)), str) and exact != NOT_FINITE:
                    return exact
        return verdict

    def described(self, fit: Fit) -> str:
        savings = fit.savings
        costs = ["a second forward pass of the head"] if savings.chunked_loss and self.step.training else []
        if savings.recomputed:
            costs.append(f"about {len(savings.recomputed) / len(self.blocks) / 3:.0%} more computation in the blocks")
        if savings.micro_batches > 1:
            costs.append(f"{savings.micro_batches} smaller passes in place of each")
        return (
            f"{savings}, and needs about {format_bytes(self.footprint.held + fit.peak)}. "
            f"The result is the same up to rounding. It costs {' and '.join(costs) or 'next to no time'}."
        )

    # Trials.

    def _split(self, parts: int, examples: int) -> Fit | None:
        if not (fit := self._surveyed_parts(parts)):
            return None
        verdict, size = self.compare_parts(fit.savings), -(-examples // parts)
        if verdict is None and size > 2:  # these parts fit with nothing to spare, and smaller ones can be compared
            return None
        if not isinstance(verdict, Savings):
            unchecked = "two examples do not fit at once, so nothing shows that the parts would give the same step"
            raise DoesNotFit(verdict or unchecked, size)
        return fit if verdict == fit.savings else self._measure(verdict)

    def _surveyed_parts(self, parts: int) -> Fit | None:
        try:
            return self._surveyed(parts)
        except Exception as error:
            raise DoesNotFit(f"a part of it {describe_failure(error)}") from error

    def _surveyed(self, parts: int) -> Fit | None:
        """Try every saving. Leave out those that have no effect or that this model cannot take."""
        if known := self._surveys.get(parts):
            return known if self.room is None or known.peak <= self.room else None
        savings = Savings(True, tuple(self.blocks) if self.step.training else (), parts)
        while True:
            survey, fit, failure = Survey(), None, None
            try:
                fit = self._measure(savings, survey=survey)
            except Exception as error:
                failure = error.with_traceback(None) if savings.chunked_loss or savings.recomputed else error
            surveys: list[Survey] = self.world.gather(survey)
            if unrepeatable := set().union(*(each.unrepeatable for each in surveys)):
                savings = replace(savings, recomputed=tuple(n for n in savings.recomputed if n not in unrepeatable))
            elif failure and (savings.chunked_loss or savings.recomputed):
                savings = replace(savings, chunked_loss=bool(savings.recomputed), recomputed=())
            elif failure:
                raise failure
            else:
                repeated = tuple(name for name in savings.recomputed if any(name in each.repeated for each in surveys))
                used = Savings(any(each.chunked for each in surveys), repeated, parts)
                return fit and self._surveys.setdefault(parts, Fit(used, fit.peak))

    def _measure(self, savings: Savings, spare: int = 0, survey: Survey | None = None) -> Fit | None:
        """Run one batch with the footprint allocated, and `spare` bytes more. Return None if it does not fit."""
        footprint, device, parts = self.footprint, self.plan.device, savings.micro_batches
        step, tried = self._sample(None), savings
        if parts > 2 and not savings.shared_draws:  # the second part needs as much as any later one
            step, tried = self._sample(2 * -(-self._examples() // parts)), replace(savings, micro_batches=2)
        accumulates = len(self.step.micro_batches) > 1
        waiting = dict(footprint.summed if accumulates or parts > 1 else footprint.gradients)
        meter, ballast = Meter(device, self.room), list[Tensor]()

        def allocate(*sizes: int) -> None:
            ballast.extend(torch.empty(size, dtype=torch.uint8, device=device) for size in sizes)

        def keep(name: str, grad: Tensor) -> Tensor:
            allocate(waiting.pop(name, 0))
            return torch.zeros((), device=device)

        @contextmanager
        def metered() -> Iterator[None]:
            with meter:
                allocate(footprint.coming, spare, *(waiting.pop(name) for name in list(waiting) if accumulates))
                yield
                allocate(footprint.update)

        try:
            self.trial(step, replace(self.plan, savings=tried), survey, keep=keep, around=metered())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return None
        finally:
            ballast.clear()
        return Fit(savings, max(self.world.gather(meter.peak - spare)))

    def _sample(self, count: int | None) -> Step:
        """Return a step on the first `count` examples of the largest batch, or on all."""
        batch = largest_batch(self.step)
        if count is not None and count < (total := count_examples(batch)):
            batch = Rows(0, count, total).of(batch)
        return self.step._replace(micro_batches=[MicroBatch(batch)])

    def _compare(self, savings: Savings, step: Step, plan: Plan) -> Savings | str:
        watches: list[_Watch] = []

        def run(savings: Savings, scale: float | None) -> Outcome:
            watches.append(watch := _Watch(plan.device, self.room))
            return sampled(partial(self.trial, step, replace(plan, savings=savings), None, around=watch, scale=scale))

        for scale in (None, 2.0**8, 1.0) if plan.loss_scaling else (None,):
            whole = run(replace(savings, micro_batches=1, shared_draws=False), scale)
            in_half = bool(plan.halves) or watches[-1].casts_to_half
            savings = replace(savings, shared_draws=any(self.world.gather(watches[-1].draws)))
            halves = run(replace(savings, micro_batches=2), scale)
            if all(self.world.gather(all(map(is_finite, (*whole.grads.values(), *halves.grads.values()))))):
                reason = why_not_split(whole, halves, step, replace(plan, savings=savings), in_half)
                return next(filter(None, self.world.gather(reason)), None) or savings
        return NOT_FINITE


class _Watch(Meter):
    """Also notes whether its block draws random numbers, and whether the model casts to half precision by itself."""

    draws = casts_to_half = False

    def __enter__(self) -> "_Watch":
        self._random = _random_state(self.device)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.draws = _random_state(self.device) != self._random

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        self.casts_to_half |= func is torch.ops.aten._to_copy.default and (kwargs or {}).get("dtype") in HALF
        return super().__torch_dispatch__(func, types, args, kwargs)


def largest_batch(step: Step) -> object:
    return max((each.batch for each in step.micro_batches), key=count_elements)


def count_elements(batch: object) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


def _rank(savings: Savings) -> tuple[int, int, bool, float]:
    return savings.micro_batches, len(savings.recomputed), savings.chunked_loss, -savings.chunk_share


def _random_state(device: torch.device) -> object:
    with no_torch_function():
        return map_tensors(Tensor.tolist, random_state(device))
