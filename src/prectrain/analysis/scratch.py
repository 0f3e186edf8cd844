"""Borrowing a Trainer and its data to time real steps, and giving both back as they were."""

import copy
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, logger, whole_number
from prectrain.base.modules import patched
from prectrain.base.randomness import preserved_randomness
from prectrain.base.tensors import copied
from prectrain.base.torch_internals import is_profiling
from prectrain.parallel.world import World
from prectrain.passes.outcome import MicroBatch, Step
from prectrain.run.accumulation import own_loop_weight
from prectrain.run.callback import Callback
from prectrain.run.loader import ResumableLoader, check_batches
from prectrain.step.engine import Engine
from prectrain.step.savepoint import Places, Savepoint
from prectrain.trainer import Trainer, attach, engine_of

OWN = "prectrain"  # the phase of all that lies between the others


def first_batches(trainer: Trainer, batches: Iterable[object], limit: int) -> list[object]:
    """Return up to `limit` batches, and leave the loader and the random generators as they were."""
    if not isinstance(trainer, Trainer):
        raise PrectrainError(f"trainer must be a prectrain.Trainer, but is a {type(trainer).__name__}.")
    check_batches("batches", batches)
    is_tuple = isinstance(batches, tuple) and len({each.shape[1:] for each in batches if isinstance(each, Tensor)}) > 1
    if is_tuple or isinstance(batches, Tensor | Mapping):
        raise PrectrainError("batches looks like a single batch. Put it in a list: [batch].")
    loader = ResumableLoader(batches, World())
    before = copy.deepcopy(loader.snapshot())
    try:
        with preserved_randomness(trainer.device):
            taken = [copied(batch) for batch in islice(batches, whole_number("limit", limit))]
    finally:
        loader.set_generator_states(before["generators"])
        if loader.stateful:
            loader.source.load_state_dict(before["loader"])
    if not taken:
        raise PrectrainError("batches is empty. Pass at least one batch.")
    return taken


@contextmanager
def steps_on(trainer: Trainer, batches: Iterable[object]) -> Iterator[list[Step]]:
    """Yield a step for each batch, to try: the training step, or with no optimizer, the forward pass in eval mode."""
    engine = engine_of(trainer)
    modes = {module: module.training for module in trainer.model.modules()}
    weigh, trains = partial(own_loop_weight, trainer, engine), bool(engine.optimizers)
    try:
        if not (trains and trainer.model.training):
            trainer.model.train(trains)
        method = trainer.train_step if trains else trainer.forward
        yield [Step(method, [MicroBatch(batch)], trains, weigh) for batch in batches]
    finally:
        for module, training in modes.items():
            module.training = training


class Stopwatch(Callback):
    """Gives each moment of a step to the innermost phase that it lies in. `steps` has the seconds of each, by phase."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.open = device, [OWN]
        self.steps: list[dict[str, float]] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.perf_counter()

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._lap()
        self.steps.append(self._seconds)
        self._seconds = defaultdict(float)

    def _lap(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        before, self._since = self._since, time.perf_counter()
        self._seconds[self.open[-1]] += self._since - before

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._lap()
        self.open.append(name)
        try:
            with torch.profiler.record_function(name) if is_profiling() else nullcontext():
                yield
        finally:
            self._lap()
            self.open.pop()


@contextmanager
def scratch_run(trainer: Trainer, **settings: Any) -> Iterator[Stopwatch]:
    """Inside the block, `trainer` has a new run under other `settings`, on copies of its tensors.

    A trial cannot be timed, since it watches every operation and makes no update. Here the steps are real ones, in
    one process, without the audit, the scheduler or the Trainer's own callbacks.
    """
    engine = engine_of(trainer)
    if engine.strategy.shards:
        raise PrectrainError("Timing a step takes the whole model, and fsdp holds shards. Run this in one process.")
    engine.synchronize()
    policy = replace(settings.pop("policy", trainer.policy), audit="off")
    alone: dict[str, Any] = {"scheduler": None, "strategy": "auto", "param_groups": None}
    settings |= alone | {"policy": policy, "optimizer": engine.optimizers or None}
    modules = [*engine.plan.roots.values(), *engine.weights.modules.values()]
    watch = Stopwatch(engine.device)
    with ExitStack() as undo:
        undo.enter_context(_quiet())
        undo.enter_context(patched([(trainer, "callbacks", [watch])]))
        for optimizer in engine.optimizers.values():
            state = defaultdict(dict, {param: copied(each) for param, each in optimizer.state.items()})
            undo.enter_context(patched([(optimizer, "state", state)]))
        places = Places.of([vars(trainer), *modules, *engine.optimizers.values()], engine.device, through_code=True)
        undo.callback(Savepoint(places).restore)
        for tensor in {*places.large, *(param for module in modules for param in module.parameters())}:
            if tensor.is_leaf and not nn.parameter.is_lazy(tensor):
                undo.callback(_put_back, tensor, tensor.data, tensor.grad, tensor.requires_grad)
                tensor.grad, tensor.data = None, tensor.data.clone()
        attach(trainer, Engine(replace(engine.settings, **settings), engine.device, World()))
        yield watch


def _put_back(tensor: Tensor, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    tensor.grad, tensor.data = None, data
    tensor.requires_grad_(requires_grad).grad = grad


@contextmanager
def _quiet() -> Iterator[None]:
    """Each scratch run would announce the same repairs again."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
