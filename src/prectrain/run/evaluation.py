"""One pass over data without training, in which each example counts once however many ranks there are."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.tensors import count_examples, map_tensors, named_tensors, widen
from prectrain.parallel.world import World
from prectrain.repair import tracing
from prectrain.run.averages import Averages, as_numbers
from prectrain.run.metrics import Metrics
from prectrain.run.steps import Steps, Weight, weigh
from prectrain.step.engine import Engine

NO_BATCH = object()  # stands in on a rank whose data has ended


@contextmanager
def eval_mode(engine: Engine) -> Iterator[None]:
    if (
        engine.world.size == 1
    ):  # in the user's own loop, nothing else may report a step that the device has masked
        engine.guard.synchronize()
    trained = engine.weights.modules.values()
    modes = {module: module.training for root in trained for module in root.modules()}
    try:
        for root in (*trained, *engine.plan.roots.values()):
            root.eval()
        with torch.no_grad(), engine.scope.session(), engine.evaluated_weights():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        engine.strategy.release()


def evaluate(
    steps: Steps,
    engine: Engine,
    metrics: Metrics,
    batches: Iterable[Any],
    first: Callable[[Any], None] | None = None,
) -> dict[str, float]:
    """Return the averages over this rank's `batches` and the other ranks'. `first` is shown the first batch."""
    averages, count = _summed(steps, engine, metrics, batches, first)
    if not count:
        raise PrectrainError(
            f"The data to evaluate at {user_line()} is empty: it gave no batches. If it is a generator, "
            "which can be read only once, pass a list or a DataLoader."
        )
    return averages.over_ranks(engine.world).means() | metrics.compute()


def try_batches(steps: Steps, engine: Engine, metrics: Metrics, batches: Iterable[Any]) -> None:
    """Like `evaluate`, but with no result, which a metric may be unable to give for so few examples."""
    _summed(steps, engine, metrics, batches, None)
    metrics.reset(steps.metrics, engine.device)


def _summed(
    steps: Steps,
    engine: Engine,
    metrics: Metrics,
    batches: Iterable[Any],
    first: Callable[[Any], None] | None,
) -> tuple[Averages, int]:
    averages, count = Averages(), 0
    metrics.reset(steps.metrics, engine.device)
    with eval_mode(engine):
        for count, (batch, is_own) in enumerate(_in_step(batches, engine.world), start=1):
            if first and count == 1:
                first(batch)
            weight = weigh(steps, engine, batch) if is_own else Weight(0.0, 0.0)
            values = as_numbers(_eval_step(steps, engine, metrics, batch), count_examples(batch))
            if isinstance(loss := values.get("loss"), float) and weight.loss and not math.isfinite(loss):
                _refuse_overflow(steps, engine, steps.eval_step, batch)
            if weight.examples:
                averages.add(values, weight, part=count == 1 and engine.world.is_main)
            metrics.update(engine, is_own)
    return averages, count


def _eval_step(steps: Steps, engine: Engine, metrics: Metrics, batch: Any) -> dict[str, Any]:
    metrics.pending.clear()
    try:
        return engine.run(steps.eval_step, steps.to_device(batch))
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():  # the loss itself takes a gradient, as a penalty does
        return engine.run(steps.eval_step, steps.to_device(batch))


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
        lent = None if all(has) else world.gather(batch if world.rank == donor else None)[donor]
        yield (lent, False) if batch is NO_BATCH else (batch, True)


def predict(steps: Steps, engine: Engine, batches: Iterable[Any]) -> list[Any]:
    outputs = []
    with eval_mode(engine):
        for batch in batches:
            output = engine.call(steps.forward, steps.to_device(batch))
            outputs.append(map_tensors(lambda tensor: widen(tensor.detach().cpu()), output))
            if engine.plan.loss_scaling and any(
                t.isnan().any() or t.isposinf().any() for _, t in named_tensors(outputs[-1])
            ):
                _refuse_overflow(steps, engine, steps.forward, batch)
    return outputs


def _refuse_overflow(steps: Steps, engine: Engine, method: Callable[[Any], Any], batch: Any) -> None:
    """Under fp16, a non-finite result is likely to be the policy's doing, and is not returned without a word."""
    plan = engine.plan
    if torch.float16 not in plan.halves or engine.strategy.shards:
        return
    replay = partial(engine.runner.run, method, steps.to_device(batch))
    if cause := tracing.input_fault(batch, plan) or tracing.trace(replay, plan.roots, plan):
        raise PrectrainError(f"The model's output is not finite. {cause}")
