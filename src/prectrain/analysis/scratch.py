"""Borrowing a Trainer and its data for measurements, and giving both back as they were."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, logger, whole_number
from prectrain.base.modules import patched
from prectrain.base.randomness import preserved_randomness
from prectrain.base.tensors import copied
from prectrain.parallel.world import World
from prectrain.passes.outcome import MicroBatch, Step
from prectrain.run.accumulation import own_loop_weight
from prectrain.run.loader import ResumableLoader, check_batches
from prectrain.step.engine import Engine
from prectrain.step.savepoint import Places, Savepoint
from prectrain.trainer import Trainer, attach, engine_of


def first_batches(trainer: Trainer, batches: Iterable[Any], limit: int) -> list[Any]:
    """Return up to `limit` batches, and leave the loader and the random generators as they were."""
    if not isinstance(trainer, Trainer):
        raise PrectrainError(f"trainer must be a prectrain.Trainer, but is a {type(trainer).__name__}.")
    check_batches("batches", batches)
    is_tuple = isinstance(batches, tuple) and len({each.shape[1:] for each in batches if isinstance(each, Tensor)}) > 1
    if is_tuple or isinstance(batches, Tensor | Mapping):
        raise PrectrainError("batches looks like a single batch. Put it in a list: [batch].")
    feed = ResumableLoader(batches, World())
    before = copy.deepcopy(feed.snapshot())
    try:
        with preserved_randomness(trainer.device):
            taken = [copied(batch) for batch in islice(batches, whole_number("limit", limit))]
    finally:
        feed.set_generator_states(before["generators"])
        if feed.stateful:
            feed.source.load_state_dict(before["loader"])
    if not taken:
        raise PrectrainError("batches is empty. Pass at least one batch.")
    return taken


@contextmanager
def steps_on(trainer: Trainer, batches: Iterable[Any]) -> Iterator[list[Step]]:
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


@contextmanager
def scratch_run(trainer: Trainer, **settings: Any) -> Iterator[None]:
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
    with ExitStack() as undo:
        undo.enter_context(_quiet())
        undo.enter_context(patched([(trainer, "callbacks", [])]))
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
        yield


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
