"""Passes over data without training, in which each example counts once however many ranks there are."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.randomness import preserved_randomness, random_state, set_generator_states, set_random_state
from prectrain.base.tensors import count_examples, map_tensors, named_tensors, upcast_half
from prectrain.parallel.world import World
from prectrain.passes.outcome import MicroBatch, Step
from prectrain.run.accumulation import LossWeights
from prectrain.run.averages import Averages, WeightedBatch, as_numbers
from prectrain.run.hooks import Hooks, RolledBack
from prectrain.run.loader import Fingerprint, ResumableLoader, check_batches
from prectrain.run.metrics import Metrics
from prectrain.run.state import Steps, is_default
from prectrain.step.denominators import CountRules, Watched
from prectrain.step.engine import Engine

NO_BATCH = object()  # stands in on a rank whose data has ended
_UNREAD = 16  # losses that may wait on the device, each with its batch, before the host reads them all at once


def evaluate(
    steps: Steps,
    engine: Engine,
    metrics: Metrics,
    loader: ResumableLoader,
    read: Callable[[ResumableLoader], Iterable[object]] = iter,
) -> dict[str, float]:
    """Return the loss and the metrics on all ranks' batches. `read` starts a pass over this rank's."""
    with engine.evaluating(), metrics.releasing():
        while True:
            evaluation = _Evaluation(steps, engine, metrics, is_real=True)
            if not evaluation.run(read(loader)):
                raise PrectrainError(
                    f"The data to evaluate at {user_line()} is empty: it gave no batches. If it is a generator, "
                    "which can be read only once, pass a list or a DataLoader."
                )
            if not evaluation.losses.finish(can_repeat=not isinstance(loader.source, Iterator)):
                return metrics.compute(evaluation.averages.over_ranks(engine.world).means())


class _Evaluation:
    """Runs `eval_step` on each batch, and adds up what it returns."""

    def __init__(self, steps: Steps, engine: Engine, metrics: Metrics, is_real: bool) -> None:
        self.steps, self.engine, self.metrics, self.is_real = steps, engine, metrics, is_real
        self.averages, self.losses = Averages(), _LossWatch(engine)
        self._loss_weights, self._rules = LossWeights(steps, engine, training=False), CountRules()
        self._has_own_step = not is_default(steps, "eval_step")
        metrics.reset(steps.metrics, engine)

    def run(self, batches: Iterable[object]) -> int:
        """Return the number of batches of the rank that has most."""
        count, world = 0, self.engine.world
        weigh = partial(_part_weight, self._loss_weights, self._rules, self.metrics)
        for count, (batch, is_own) in enumerate(_in_step(batches, world), start=1):
            step, again = Step(self.steps.eval_step, [MicroBatch(batch)], False, weigh), True
            while again:  # after a NaN has been cured
                logged, weighted = self._run_and_weigh(step) if is_own else (self._run(step), WeightedBatch(batch))
                values, pending = as_numbers(logged, count_examples(batch)), list(self.metrics.pending)
                again = self.losses.see(step, values.get("loss") if self.is_real and weighted.loss_weight else None)
            if weighted.weight:
                weighted.part = count == 1 and world.is_main
                self.averages.add(values, weighted)
            self.metrics.update(self.engine, pending if weighted.weight else [], logged if self._has_own_step else None)
        return count

    def _run_and_weigh(self, step: Step) -> tuple[dict[str, Any], WeightedBatch]:
        """A loss of the user's own is watched until it is clear what it is a mean over."""
        batch = step.micro_batches[0].batch
        weighted = self._loss_weights.weigh(batch)
        count = self._rules.known(batch) if self._loss_weights.measures else weighted.loss_weight
        watched = Watched(step.method) if count is None else None
        logged = self._run(step._replace(method=watched) if watched else step)
        weighted.loss_weight = self._rules.learn(batch, watched.denominator(batch)) if watched else count or 0.0
        return logged, weighted

    def _run(self, step: Step) -> dict[str, Any]:
        try:
            return self.engine.evaluate(step, self.metrics.pending.clear, audited=self.is_real)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
        with torch.enable_grad():  # the loss itself takes a gradient, as a penalty does
            return self.engine.evaluate(step, self.metrics.pending.clear, audited=self.is_real)


def _part_weight(loss_weights: LossWeights, rules: CountRules, metrics: Metrics, part: object) -> float | None:
    """As a method of `_Evaluation`, which keeps steps, this would make a cycle that holds the model's memory."""
    pending = list(metrics.pending)
    weight = loss_weights.loss_weight(part, rules, may_run=True)
    metrics.pending[:] = pending  # without what a trial has added
    return weight


def _in_step(batches: Iterable[object], world: World) -> Iterator[tuple[object, bool]]:
    """Yield (batch, whether it counts). A rank whose data has ended repeats a batch until all have ended."""
    for batch in chain(batches, repeat(NO_BATCH)):
        if not (found := world.lend([] if batch is NO_BATCH else [batch])):
            return
        yield found[0], batch is not NO_BATCH


def predict(steps: Steps, engine: Engine, batches: Iterable[object]) -> list[Any]:
    def on_host(step: Step) -> object:
        return map_tensors(lambda tensor: upcast_half(tensor.detach().cpu()), engine.predict(step))

    outputs = []
    with engine.evaluating():
        # Under fsdp, a forward pass takes every rank.
        for batch, is_own in _in_step(batches, engine.world if engine.strategy.shards else World()):
            output = _finite_prediction(engine, Step(steps.forward, [MicroBatch(batch)], training=False), on_host)
            if is_own:
                outputs.append(output)
    return outputs


# Curing or explaining a NaN, on any device.


class _LossWatch:
    """Finds the first batch of an evaluation whose loss is not finite, without waiting for each."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._unread: list[tuple[Tensor | float, Step]] = []
        self._bad: Step | None = None
        self._last: Step | None = None

    def see(self, step: Step, loss: Tensor | float | None) -> bool:
        """Take in a batch's loss. Return whether to evaluate the batch again, as its NaN has been cured."""
        self._last = step
        if loss is None or self._bad:
            return False
        if isinstance(loss, float) and self.engine.world.size == 1 and not math.isfinite(loss):
            if self.engine.auditor.cure(step):
                return True
            self._bad = step
        self._unread.append((loss, step))
        if len(self._unread) == _UNREAD or isinstance(loss, float):
            self._read()
        return False

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        tensors = [loss.float() for loss, _ in unread if isinstance(loss, Tensor)]
        read = iter(torch.stack(tensors).tolist() if tensors else ())
        bad = [step for loss, step in unread if not math.isfinite(next(read) if isinstance(loss, Tensor) else loss)]
        self._bad = self._bad or next(iter(bad), None)

    def finish(self, can_repeat: bool) -> bool:
        """Return whether to evaluate all batches again, as a NaN has been cured. Call this on every rank."""
        self._read()
        engine, step = self.engine, self._bad or self._last
        if step is None or not engine.world.any(self._bad is not None):
            return False
        if can_repeat and engine.auditor.cure(step):
            return True
        _explain(engine, step, engine.world, "the loss on the data to evaluate is not finite")
        return False


def _finite_prediction(engine: Engine, step: Step, predict: Callable[[Step], object]) -> object:
    """Return `predict(step)`, whose tensors are on the CPU, after curing what fp16 has made non-finite in it."""
    output = predict(step)
    world = engine.world if engine.strategy.shards else World()  # only under fsdp do all ranks predict
    while torch.float16 in engine.plan.halves and world.any(_has_nan(output)):
        if not engine.auditor.cure(step, world):
            _explain(engine, step, world, "the prediction is not finite")
            break
        output = predict(step)
    return output


def _has_nan(output: object) -> bool:
    """-inf is how scores say "never"."""
    tensors = [tensor for _, tensor in named_tensors(output) if tensor.is_floating_point()]
    return any(tensor.isnan().any() or tensor.isposinf().any() for tensor in tensors)


def _explain(engine: Engine, step: Step, world: World, what: str) -> None:
    """What fp16 has made non-finite is an error. Any other NaN is the model's own, and gets a warning."""
    found = engine.auditor.cause(step, world)
    if found and found.is_precision and torch.float16 in engine.plan.halves:
        raise PrectrainError(f"The model's output is not finite. {found.text}")
    engine.auditor.say_once(what, found)


# Validation inside `fit`.


def named_sets(val: object) -> dict[str, object]:
    """Return the validation sets by the prefix of their values in a row."""
    sets = {f"val/{name}/": each for name, each in val.items()} if isinstance(val, Mapping) else {"val/": val}
    for prefix, batches in sets.items():
        check_batches(prefix.rstrip("/"), batches)
        if isinstance(val, Mapping) and hasattr(batches, "shape"):
            raise PrectrainError("val looks like a single batch. Put it in a list: [batch].")
    return sets


class Validation:
    """Evaluation inside `fit`, which a signal or an error can cut short without a trace."""

    def __init__(
        self, sets: Mapping[str, object], engine: Engine, metrics: Metrics, hooks: Hooks, resumed: bool
    ) -> None:
        self.engine, self.metrics, self.hooks = engine, metrics, hooks
        self.state, self.interrupts = hooks.state, hooks.interrupts
        stated = engine.settings.rank_data["val"]
        self.loaders = {
            prefix: ResumableLoader(each, engine.world, stated, "validation") for prefix, each in sets.items()
        }
        for prefix, loader in self.loaders.items():
            before = self.state.val_loaders.get(prefix)
            loader.continues = resumed or (before is not None and before.is_over(loader.source))
        self.state.val_loaders = self.loaders
        self._generators = [generator for loader in self.loaders.values() for generator in loader.generators]
        self._other_data = False

    def restore(self) -> None:
        """Bring the loaders to where an uninterrupted run would have them."""
        set_generator_states(self._generators, self.state.val_generators or [])

    def sanity_check(self) -> None:
        """Score one batch and leave no trace, so that a metric that cannot work fails now and not after an epoch."""
        steps, engine = self.hooks.trainer, self.engine
        if not (steps.metrics or engine.layout.is_named) or not is_default(steps, "eval_step"):
            return  # a subclass's eval_step may keep what it sees
        if any(map(torch.nn.parameter.is_lazy, engine.weights.params.values())):
            return
        for loader in self.loaders.values():
            if isinstance(loader.source, Sized) and not loader.stateful:
                preserved = preserved_randomness(engine.device, self._generators)
                with preserved, engine.evaluating(), self.metrics.releasing():
                    _Evaluation(steps, engine, self.metrics, is_real=False).run(islice(self._until_stopped(loader), 1))
                    self.metrics.reset(steps.metrics, engine)
        engine.runner.check_next()

    def generator_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def measure(self) -> dict[str, float]:
        """Return the values for a row. Whatever weights were validated stay in the model after it."""
        device = self.engine.device
        before = random_state(device), self.generator_states()
        row: dict[str, float] = {}
        try:
            self.hooks.emit("on_validation_start")
            for prefix, loader in self.loaders.items():
                values = evaluate(self.hooks.trainer, self.engine, self.metrics, loader, partial(self._read, prefix))
                row |= {prefix + name: value for name, value in values.items()}
        except RolledBack:
            raise
        except BaseException as error:
            # An error of prectrain's, such as an output that is not finite, is no reason to replace last.pt.
            self.hooks.failed_between_steps |= not isinstance(error, PrectrainError)
            set_random_state(before[0], device)
            set_generator_states(self._generators, before[1])
            raise
        if self.engine.world.any(self._other_data):
            self.hooks.notify("on_run_changed", "validation")
        self._other_data = False
        losses = [row[prefix + "loss"] for prefix in self.loaders if prefix + "loss" in row]
        return row if "val/" in self.loaders or not losses else {"val/loss": sum(losses) / len(losses)} | row

    def _read(self, prefix: str, loader: ResumableLoader) -> Iterator[object]:
        for index, batch in enumerate(self._until_stopped(loader)):
            if index == 0:
                self._recognise(prefix, loader, None if batch is NO_BATCH else batch)
            yield batch

    def _until_stopped(self, loader: ResumableLoader) -> Iterator[object]:
        batches, failed = _lazily(loader, self.state.validated_at), False
        while True:
            try:
                ahead = [next(batches)]
            except StopIteration:
                ahead = []
            except BaseException as error:
                self.interrupts.put_off(error)  # a signal to the whole job kills the loader's workers too
                ahead, failed = [], True
            numbers, failures, more = zip(
                *loader.world.exchange([self.interrupts.number, failed, len(ahead)]), strict=True
            )
            if any(failures) or (any(numbers) and any(more)):
                raise self.interrupts.exception(int(max(numbers)))
            if not any(more):
                return
            yield ahead[0] if ahead else NO_BATCH

    def _recognise(self, prefix: str, loader: ResumableLoader, batch: object) -> None:
        if loader.continues and prefix in self.state.val_data:
            return
        was, now = self.state.val_data.get(prefix), Fingerprint.of(loader.source, batch)
        self._other_data |= was is not None and (was.size, was.digest) != (now.size, now.digest)
        self.state.val_data[prefix], loader.continues = now, True


def _lazily(loader: ResumableLoader, number: int) -> Iterator[object]:
    loader.number = number
    yield from loader
