"""One pass over data without training, in which each example counts once however many ranks there are."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.tensors import count_examples, map_tensors, named_tensors, widen
from prectrain.parallel.world import World
from prectrain.passes.outcome import Method, MicroBatch, Step
from prectrain.run import non_finite
from prectrain.run.averages import Averages, as_numbers
from prectrain.run.scoring import Metrics
from prectrain.run.steps import Steps, Weigher, Weight, is_default
from prectrain.step.denominators import CountRules, Watched
from prectrain.step.engine import Engine

NO_BATCH = object()  # stands in on a rank whose data has ended


def eval_mode(engine: Engine) -> AbstractContextManager[None]:
    return engine.evaluating()


def evaluate(
    steps: Steps, engine: Engine, metrics: Metrics, batches: Iterable[Any], first: Callable[[Any], None] | None = None
) -> dict[str, float]:
    """Return the loss and the metrics on all ranks' `batches`. `first` is shown this rank's first batch."""
    with engine.evaluating():
        try:
            averages, count = _summed(steps, engine, metrics, batches, first, is_real=True)
            if not count:
                raise PrectrainError(
                    f"The data to evaluate at {user_line()} is empty: it gave no batches. If it is a generator, "
                    "which can be read only once, pass a list or a DataLoader."
                )
            return metrics.compute(averages.over_ranks(engine.world).means())
        finally:
            metrics.release()


def try_batches(steps: Steps, engine: Engine, metrics: Metrics, batches: Iterable[Any]) -> None:
    """Like `evaluate`, but with no result, which a metric may be unable to give for so few examples."""
    with engine.auditor.evaluation_unaudited(), engine.evaluating():
        _summed(steps, engine, metrics, batches, None, is_real=False)
    metrics.reset(steps.metrics, engine)
    metrics.release()


def _summed(
    steps: Steps,
    engine: Engine,
    metrics: Metrics,
    batches: Iterable[Any],
    first: Callable[[Any], None] | None,
    is_real: bool,
) -> tuple[Averages, int]:
    averages, count, scorer = Averages(), 0, _Scorer(steps, engine, metrics)
    losses, has_own_step = non_finite.LossWatch(engine, scorer.run), not is_default(steps, "eval_step")
    metrics.reset(steps.metrics, engine)
    for count, (batch, is_own) in enumerate(_in_step(batches, engine.world), start=1):
        if first and count == 1:
            first(batch)
        logged, weight = scorer.run_and_weigh(batch) if is_own else (scorer.run(batch), Weight(0.0, 0.0))
        values = as_numbers(logged, count_examples(batch))
        if is_real and engine.auditor.widens:
            is_finite = not weight.loss or math.isfinite(values.get("loss", 0.0))
            if engine.auditor.cure_evaluation(partial(scorer.run, batch), is_finite):
                values = as_numbers(logged := scorer.run(batch), count_examples(batch))
        losses.see(batch, values.get("loss") if is_real and weight.loss else None)
        if weight.examples:
            averages.add(values, weight, part=count == 1 and engine.world.is_main)
        metrics.update(engine, is_own and bool(weight.examples), logged if has_own_step else None)
    losses.finish()
    return averages, count


class _Scorer:
    """Runs `eval_step`. A loss of the user's own is watched until it is clear what it is a mean over."""

    def __init__(self, steps: Steps, engine: Engine, metrics: Metrics) -> None:
        self.steps, self.engine, self.metrics = steps, engine, metrics
        self._weigher, self._rules = Weigher(steps, engine, training=False), CountRules()

    def run_and_weigh(self, batch: object) -> tuple[dict[str, Any], Weight]:
        weight = self._weigher.weigh(batch)
        if not self._weigher.measures:
            return self.run(batch), weight
        if (count := self._rules.known(batch)) is not None:
            return self.run(batch), Weight(weight.examples, count)
        logged = self.run(batch, watched := Watched(self.steps.eval_step))
        return logged, Weight(weight.examples, self._rules.learn(batch, watched.denominator(batch)))

    def run(self, batch: object, method: Method | None = None) -> dict[str, Any]:
        step = Step(method or self.steps.eval_step, [MicroBatch(batch)], False, self._loss_weight)
        try:
            return self.engine.evaluate(step, before=self.metrics.pending.clear)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
        with torch.enable_grad():  # the loss itself takes a gradient, as a penalty does
            return self.engine.evaluate(step, before=self.metrics.pending.clear)

    def _loss_weight(self, batch: object) -> float | None:
        pending = list(self.metrics.pending)
        weight = self._weigher.loss_weight(batch, self._rules, may_run=True)
        self.metrics.pending[:] = pending  # without what a trial has added
        return weight


def _in_step(batches: Iterable[Any], world: World) -> Iterator[tuple[Any, bool]]:
    """Yield (batch, whether it counts). A rank whose data has ended repeats a batch until all have ended."""
    if world.size == 1:
        yield from zip(batches, repeat(True))
        return
    for batch in chain(batches, repeat(NO_BATCH)):
        has = [bool(flag) for (flag,) in world.exchange([batch is not NO_BATCH])]
        if not any(has):
            return
        donor = has.index(True)
        lent = None if all(has) else world.broadcast(batch if world.rank == donor else None, donor)
        yield (lent, False) if batch is NO_BATCH else (batch, True)


def predict(steps: Steps, engine: Engine, batches: Iterable[Any]) -> list[Any]:
    def run(batch: Any) -> Any:
        output = engine.predict(Step(steps.forward, [MicroBatch(batch)], training=False))
        return map_tensors(lambda tensor: widen(tensor.detach().cpu()), output)

    outputs = []
    with engine.evaluating():
        # Under fsdp, a forward pass takes every rank.
        for batch, is_own in _in_step(batches, engine.world if engine.strategy.shards else World()):
            output = run(batch)
            if not is_own:
                continue
            if engine.auditor.widens and engine.auditor.cure_evaluation(partial(run, batch), _is_sound(output)):
                output = run(batch)
            if torch.float16 in engine.plan.halves and not _is_sound(output):
                non_finite.explain(engine, run, [batch], "prediction", alone=True)
            outputs.append(output)
    return outputs


def _is_sound(output: Any) -> bool:
    """-inf is how scores say "never"."""
    tensors = [tensor for _, tensor in named_tensors(output) if tensor.is_floating_point()]
    return not any(tensor.isnan().any() or tensor.isposinf().any() for tensor in tensors)
