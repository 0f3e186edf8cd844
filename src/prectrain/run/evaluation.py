"""One pass over data without training, in which each example counts once however many ranks there are."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.tensors import map_tensors, named_tensors, widen
from prectrain.repair import tracing
from prectrain.run.averages import Averages, as_number
from prectrain.run.feed import Feed

if TYPE_CHECKING:
    from prectrain.trainer import Trainer

_NONE = object()


def is_metric_object(metric: object) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


@contextmanager
def eval_mode(trainer: "Trainer") -> Iterator[None]:
    engine = trainer._engine
    engine.check_dtypes()
    modes = {module: module.training for root in engine.trained.values() for module in root.modules()}
    try:
        for root in (*engine.trained.values(), *engine.roots.values()):
            root.eval()
        with torch.no_grad(), engine.scope.session():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        if engine.sharding:
            engine.sharding.reshard()


def evaluate(trainer: "Trainer", feed: Feed) -> dict[str, float]:
    world, averages, count = feed.world, Averages(), 0
    objects = {name: metric for name, metric in trainer.metrics.items() if is_metric_object(metric)}
    for metric in objects.values():
        metric.reset()
    with eval_mode(trainer):
        for batch, is_own in _in_step(feed):
            count += 1
            weight = trainer._weigh(batch) if is_own else 0.0
            values = _eval_step(trainer, batch)
            if isinstance(loss := values.get("loss"), float) and weight and not math.isfinite(loss):
                _refuse_overflow(trainer, trainer.eval_step, batch)
            if weight:
                averages.add(values, weight)
            _update(trainer, objects, trainer._metric_arguments if is_own else [])
        trainer._metric_arguments = []
    if not count:
        raise PrectrainError(
            f"The data to evaluate at {user_line()} is empty: it gave no batches. If it is a generator, "
            "which can be read only once, pass a list or a DataLoader."
        )
    results = averages.over_ranks(world).means()
    for name, metric in objects.items():
        value = metric.compute()
        parts = (
            {f"{name}/{key}": part for key, part in value.items()}
            if isinstance(value, Mapping)
            else {name: value}
        )
        results |= {key: float(as_number(key, part)) for key, part in parts.items()}
    return results


def _eval_step(trainer: "Trainer", batch: Any) -> dict[str, Any]:
    trainer._metric_arguments = []
    try:
        return trainer._run(trainer.eval_step, batch)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():  # the loss itself takes a gradient, as a penalty does
        return trainer._run(trainer.eval_step, batch)


def _in_step(feed: Feed) -> Iterator[tuple[Any, bool]]:
    """Yield (batch, whether it counts). A rank whose data has ended repeats a batch until all have ended."""
    if feed.world.size == 1:
        yield from zip(feed, repeat(True))
        return
    for batch in chain(feed, repeat(_NONE)):
        has = feed.world.gather(batch is not _NONE)
        if not any(has):
            return
        donor = has.index(True)
        lent = None if all(has) else feed.world.gather(batch if feed.world.rank == donor else None)[donor]
        yield (lent, False) if batch is _NONE else (batch, True)


def _update(trainer: "Trainer", objects: Mapping[str, Any], own: list[tuple[Any, ...]]) -> None:
    """torchmetrics combines ranks by itself. Any other metric object is shown every rank's outputs."""
    world, everyone = trainer._engine.world, own
    if world.size > 1 and not all(hasattr(metric, "sync_on_compute") for metric in objects.values()):
        everyone = trainer._move(list(chain(*world.gather(map_tensors(Tensor.cpu, own)))))
    for metric in objects.values():
        for arguments in own if hasattr(metric, "sync_on_compute") else everyone:
            metric.update(*arguments)


def predict(trainer: "Trainer", batches: Any) -> list[Any]:
    outputs = []
    with eval_mode(trainer):
        for batch in batches:
            moved = trainer.to_device(batch)
            with trainer.autocast():
                output = trainer.forward(moved)
            outputs.append(map_tensors(lambda tensor: widen(tensor.detach().cpu()), output))
            if trainer.plan.loss_scaling and any(
                t.isnan().any() or t.isposinf().any() for _, t in named_tensors(outputs[-1])
            ):
                _refuse_overflow(trainer, trainer.forward, batch)
    return outputs


def _refuse_overflow(trainer: "Trainer", method: Any, batch: Any) -> None:
    """Under fp16, a non-finite result is likely to be the policy's doing, and is not returned without a word."""
    engine = trainer._engine
    if torch.float16 not in engine.plan._halves or engine.sharding:
        return

    def replay() -> None:
        with trainer.autocast():
            method(trainer.to_device(batch))

    cause = tracing.input_fault(batch, engine.plan) or tracing.trace(replay, engine.roots, engine.plan)
    if cause:
        raise PrectrainError(f"The model's output is not finite. {cause}")
