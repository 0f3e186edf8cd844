"""One pass over data without training, in which each example counts once however many ranks there are."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any

import torch

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.tensors import count_examples, map_tensors, widen
from prectrain.parallel.world import World
from prectrain.passes.outcome import MicroBatch, Step
from prectrain.run.averages import Averages, as_numbers
from prectrain.run.feed import Feed
from prectrain.run.finite import LossWatch, finite_prediction
from prectrain.run.scoring import Metrics
from prectrain.run.steps import Steps, Weigher, Weight, is_default
from prectrain.step.denominators import CountRules, Watched
from prectrain.step.engine import Engine

NO_BATCH = object()  # stands in on a rank whose data has ended


def evaluate(
    steps: Steps, engine: Engine, metrics: Metrics, feed: Feed, read: Callable[[Feed], Iterable[object]] = iter
) -> dict[str, float]:
    """Return the loss and the metrics on all ranks' batches. `read` starts a pass over this rank's."""
    with engine.evaluating(), metrics.releasing():
        while True:
            evaluation = _Evaluation(steps, engine, metrics, is_real=True)
            if not evaluation.run(read(feed)):
                raise PrectrainError(
                    f"The data to evaluate at {user_line()} is empty: it gave no batches. If it is a generator, "
                    "which can be read only once, pass a list or a DataLoader."
                )
            if not evaluation.losses.finish(can_repeat=not isinstance(feed.source, Iterator)):
                return metrics.compute(evaluation.averages.over_ranks(engine.world).means())


def sanity_check(steps: Steps, engine: Engine, metrics: Metrics, batches: Iterable[object]) -> None:
    """Like `evaluate`, but with no result, which a metric may be unable to give for so few examples."""
    with engine.evaluating(), metrics.releasing():
        _Evaluation(steps, engine, metrics, is_real=False).run(batches)
        metrics.reset(steps.metrics, engine)


class _Evaluation:
    """Runs `eval_step` on each batch, and adds up what it returns."""

    def __init__(self, steps: Steps, engine: Engine, metrics: Metrics, is_real: bool) -> None:
        self.steps, self.engine, self.metrics, self.is_real = steps, engine, metrics, is_real
        self.averages, self.losses = Averages(), LossWatch(engine)
        self._weigher, self._rules = Weigher(steps, engine, training=False), CountRules()
        self._has_own_step = not is_default(steps, "eval_step")
        metrics.reset(steps.metrics, engine)

    def run(self, batches: Iterable[object]) -> int:
        """Return the number of batches of the rank that has most."""
        count, world = 0, self.engine.world
        for count, (batch, is_own) in enumerate(_in_step(batches, world), start=1):
            step, again = Step(self.steps.eval_step, [MicroBatch(batch)], False, self._part_weight), True
            while again:  # after a NaN has been cured
                logged, weight = self._run_and_weigh(step) if is_own else (self._run(step), Weight(0.0, 0.0))
                values, pending = as_numbers(logged, count_examples(batch)), list(self.metrics.pending)
                again = self.losses.see(step, values.get("loss") if self.is_real and weight.loss else None)
            if weight.examples:
                self.averages.add(values, weight, part=count == 1 and world.is_main)
            self.metrics.update(self.engine, pending if weight.examples else [], logged if self._has_own_step else None)
        return count

    def _run_and_weigh(self, step: Step) -> tuple[dict[str, Any], Weight]:
        """A loss of the user's own is watched until it is clear what it is a mean over."""
        batch = step.micro_batches[0].batch
        weight = self._weigher.weigh(batch)
        if not self._weigher.measures:
            return self._run(step), weight
        if (count := self._rules.known(batch)) is not None:
            return self._run(step), Weight(weight.examples, count)
        watched = Watched(step.method)
        logged = self._run(step._replace(method=watched))
        return logged, Weight(weight.examples, self._rules.learn(batch, watched.denominator(batch)))

    def _run(self, step: Step) -> dict[str, Any]:
        try:
            return self.engine.evaluate(step, self.metrics.pending.clear, audited=self.is_real)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
        with torch.enable_grad():  # the loss itself takes a gradient, as a penalty does
            return self.engine.evaluate(step, self.metrics.pending.clear, audited=self.is_real)

    def _part_weight(self, part: object) -> float | None:
        pending = list(self.metrics.pending)
        weight = self._weigher.loss_weight(part, self._rules, may_run=True)
        self.metrics.pending[:] = pending  # without what a trial has added
        return weight


def _in_step(batches: Iterable[object], world: World) -> Iterator[tuple[object, bool]]:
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


def predict(steps: Steps, engine: Engine, batches: Iterable[object]) -> list[Any]:
    def on_host(step: Step) -> object:
        return map_tensors(lambda tensor: widen(tensor.detach().cpu()), engine.predict(step))

    outputs = []
    with engine.evaluating():
        # Under fsdp, a forward pass takes every rank.
        for batch, is_own in _in_step(batches, engine.world if engine.strategy.shards else World()):
            output = finite_prediction(engine, Step(steps.forward, [MicroBatch(batch)], training=False), on_host)
            if is_own:
                outputs.append(output)
    return outputs
