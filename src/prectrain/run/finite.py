"""Curing or explaining the NaN of an evaluation or a prediction, on any device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError
from prectrain.base.tensors import named_tensors
from prectrain.parallel.world import World
from prectrain.passes.outcome import Step
from prectrain.step.engine import Engine

_UNREAD = 16  # losses that may wait on the device, each with its batch, before the host reads them all at once


class LossWatch:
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
        if step is None or not any(found for (found,) in engine.world.exchange([self._bad is not None])):
            return False
        if can_repeat and engine.auditor.cure(step):
            return True
        _explain(engine, step, engine.world, "the loss on the data to evaluate is not finite")
        return False


def finite_prediction(engine: Engine, step: Step, predict: Callable[[Step], object]) -> object:
    """Return `predict(step)`, whose tensors are on the CPU, after curing what fp16 has made non-finite in it."""
    output = predict(step)
    world = engine.world if engine.strategy.shards else World()  # only under fsdp do all ranks predict
    while torch.float16 in engine.plan.halves and any(found for (found,) in world.exchange([_has_nan(output)])):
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
