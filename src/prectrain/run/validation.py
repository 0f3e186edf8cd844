"""Validation inside `fit`, which a signal can cut short without a trace."""

from collections.abc import Iterator, Mapping, Sized
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from prectrain.base.errors import PrectrainError
from prectrain.base.randomness import preserved_randomness, random_state, set_random_state
from prectrain.run.evaluation import NO_BATCH, evaluate, sanity_check
from prectrain.run.feed import Feed, check_batches
from prectrain.run.hooks import Hooks, RolledBack
from prectrain.run.position import Fingerprint
from prectrain.run.scoring import Metrics
from prectrain.run.steps import is_default
from prectrain.step.engine import Engine


def named_sets(val: Any) -> dict[str, Any]:
    """Return the validation sets by the prefix of their values in a row."""
    sets = {f"val/{name}/": each for name, each in val.items()} if isinstance(val, Mapping) else {"val/": val}
    for prefix, batches in sets.items():
        check_batches(prefix.rstrip("/"), batches)
        if isinstance(val, Mapping) and hasattr(batches, "shape"):
            raise PrectrainError("val looks like a single batch. Put it in a list: [batch].")
    return sets


class Validation:
    def __init__(self, sets: Mapping[str, Any], engine: Engine, metrics: Metrics, hooks: Hooks, resumed: bool) -> None:
        self.engine, self.metrics, self.hooks = engine, metrics, hooks
        self.state, self.interrupts = hooks.state, hooks.interrupts
        stated = engine.settings.rank_data["val"]
        self.feeds = {prefix: Feed(each, engine.world, stated, "validation") for prefix, each in sets.items()}
        for prefix, feed in self.feeds.items():
            before = self.state.val_feeds.get(prefix)
            feed.continues = resumed or (before is not None and before.is_over(feed.source))
        self.state.val_feeds = self.feeds
        self._other_data = False

    def restore(self) -> None:
        """Bring the loaders to where an uninterrupted run would have them."""
        self._set_generators(self.state.val_generators or [])

    def try_out(self) -> None:
        """Score one batch and leave no trace, so that a metric that cannot work fails now and not after an epoch."""
        steps, engine = self.hooks.trainer, self.engine
        if not (steps.metrics or engine.layout.is_named) or not is_default(steps, "eval_step"):
            return  # a subclass's eval_step may keep what it sees
        if any(map(torch.nn.parameter.is_lazy, engine.weights.params.values())):
            return
        generators = self.generators()
        for feed in self.feeds.values():
            if isinstance(feed.source, Sized) and not feed.stateful:
                with preserved_randomness(engine.device):
                    sanity_check(steps, engine, self.metrics, islice(self._until_stopped(feed), 1))
        self._set_generators(generators)
        engine.runner.check_next()

    def generators(self) -> list[Any]:
        return list(chain(*(feed.generator_states() for feed in self.feeds.values())))

    def _set_generators(self, states: list[Any]) -> None:
        for feed in self.feeds.values():
            feed.set_generator_states(states)
            states = states[len(feed.generators) :]

    def measure(self) -> dict[str, float]:
        """Return the values for a row. Whatever weights were validated stay in the model until `announce`."""
        device = self.engine.device
        before = random_state(device), self.generators()
        row: dict[str, float] = {}
        try:
            self.hooks.emit("on_validation_start")
            for prefix, feed in self.feeds.items():
                values = evaluate(self.hooks.trainer, self.engine, self.metrics, feed, partial(self._read, prefix))
                row |= {prefix + name: value for name, value in values.items()}
        except RolledBack:
            raise
        except BaseException as error:
            # What prectrain refuses, such as an output that is not finite, is no reason to replace last.pt.
            self.hooks.failed_between_steps |= not isinstance(error, PrectrainError)
            set_random_state(before[0], device)
            self._set_generators(before[1])
            raise
        if any(self.engine.world.gather(self._other_data)):
            self.hooks.tell("on_run_changed", "validation")
        self._other_data = False
        losses = [row[prefix + "loss"] for prefix in self.feeds if prefix + "loss" in row]
        return row if "val/" in self.feeds or not losses else {"val/loss": sum(losses) / len(losses)} | row

    def _read(self, prefix: str, feed: Feed) -> Iterator[Any]:
        for index, batch in enumerate(self._until_stopped(feed)):
            if index == 0:
                self._recognise(prefix, feed, None if batch is NO_BATCH else batch)
            yield batch

    def _until_stopped(self, feed: Feed) -> Iterator[Any]:
        batches, failed = _lazily(feed, self.state.validated_at), False
        while True:
            try:
                ahead = [next(batches)]
            except StopIteration:
                ahead = []
            except BaseException as error:
                self.interrupts.put_off(error)  # a signal to the whole job kills the loader's workers too
                ahead, failed = [], True
            numbers, failures, more = zip(
                *feed.world.exchange([self.interrupts.number, failed, len(ahead)]), strict=True
            )
            if any(failures) or (any(numbers) and any(more)):
                raise self.interrupts.exception(int(max(numbers)))
            if not any(more):
                return
            yield ahead[0] if ahead else NO_BATCH

    def _recognise(self, prefix: str, feed: Feed, batch: Any) -> None:
        if feed.continues and prefix in self.state.val_data:
            return
        was, now = self.state.val_data.get(prefix), Fingerprint.of(feed.source, batch)
        self._other_data |= was is not None and (was.size, was.digest) != (now.size, now.digest)
        self.state.val_data[prefix], feed.continues = now, True


def _lazily(feed: Feed, number: int) -> Iterator[Any]:
    feed.number = number
    yield from feed
