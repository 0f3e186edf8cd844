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
from prectrain.run import non_finite
from prectrain.run.averages import Averages, as_numbers
from prectrain.run.scoring import Metrics
from prectrain.run.steps import Steps, Weigher, Weight
from prectrain.step.engine import Engine

NO_BATCH = object()  # stands in on a rank whose data has ended


@contextmanager
def eval_mode(engine: Engine) -> Iterator[None]:
    if engine.world.size == 1:  # in the user's own loop, nothing else may report a step that the device has masked
        engine.guard.synchronize()
    trained = engine.weights.modules.values()
    modes = {module: module.training for root in trained for module in root.modules()}
    try:
        for root in (*trained, *engine.plan.roots.values()):
            root.eval()
        with torch.no_grad(), engine.scope.session(), engine.optimizer_modes.evaluating():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        engine.strategy.release()


def evaluate(
    steps: Steps, engine: Engine, metrics: Metrics, batches: Iterable[Any], first: Callable[[Any], None] | None = None
) -> dict[str, float]:
    """Return the averages over this rank's `batches` and the other ranks'. `first` is shown the first batch."""
    averages, count = _summed(steps, engine, metrics, batches, first, is_real=True)
    if not count:
        raise PrectrainError(
            f"The data to evaluate at {user_line()} is empty: it gave no batches. If it is a generator, "
            "which can be read only once, pass a list or a DataLoader."
        )
    return averages.over_ranks(engine.world).means() | metrics.compute()


def try_batches(steps: Steps, engine: Engine, metrics: Metrics, batches: Iterable[Any]) -> None:
    """Like `evaluate`, but with no result, which a metric may be unable to give for so few examples."""
    with engine.auditor.evaluation_unaudited():
        _summed(steps, engine, metrics, batches, None, is_real=False)
    metrics.reset(steps.metrics, engine.device)


def _summed(
    steps: Steps,
    engine: Engine,
    metrics: Metrics,
    batches: Iterable[Any],
    first: Callable[[Any], None] | None,
    is_real: bool,
) -> tuple[Averages, int]:
    averages, count, weigher = Averages(), 0, Weigher(steps, engine)
    run = partial(_eval_step, steps, engine, metrics)
    losses = non_finite.LossWatch(engine, run)
    metrics.reset(steps.metrics, engine.device)
    with eval_mode(engine):
        for count, (batch, is_own) in enumerate(_in_step(batches, engine.world), start=1):
            if first and count == 1:
                first(batch)
            weight = weigher.weigh(batch) if is_own else Weight(0.0, 0.0)
            values = as_numbers(run(batch), count_examples(batch))
            if is_real and engine.auditor.widens:
                is_finite = not weight.loss or math.isfinite(values.get("loss", 0.0))
                if engine.auditor.cure_evaluation(partial(run, batch), is_finite):
                    values = as_numbers(run(batch), count_examples(batch))
            losses.see(batch, values.get("loss") if is_real and weight.loss else None)
            if weight.examples:
                averages.add(values, weight, part=count == 1 and engine.world.is_main)
            metrics.update(engine, is_own)
        losses.finish()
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
        lent = None if all(has) else world.broadcast(batch if world.rank == donor else None, donor)
        yield (lent, False) if batch is NO_BATCH else (batch, True)


def predict(steps: Steps, engine: Engine, batches: Iterable[Any]) -> list[Any]:
    def run(batch: Any) -> Any:
        output = engine.call(steps.forward, steps.to_device(batch))
        return map_tensors(lambda tensor: widen(tensor.detach().cpu()), output)

    outputs = []
    with eval_mode(engine):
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
