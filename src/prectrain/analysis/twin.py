"""A copy of a Trainer under another policy."""

import copy
import logging
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from prectrain.analysis.copying import copy_of
from prectrain.audit.shadow import Shadow
from prectrain.base.errors import PrectrainError, logger, whole_number
from prectrain.base.randomness import preserved_randomness, random_state, set_random_state
from prectrain.base.tensors import is_finite, map_tensors, named_tensors, widen
from prectrain.optim.scale import FLOOR
from prectrain.parallel.world import World
from prectrain.precision.policy import HALF, PrecisionPolicy
from prectrain.run.feed import Feed, check_batches
from prectrain.step.engine import Engine, MicroBatch
from prectrain.trainer import Trainer, attach, engine_of


@contextmanager
def replaying(trainer: Trainer, batches: Iterable[Any], limit: int) -> Iterator[list[Any]]:
    """Yield the first batches, and leave the trainer, the loader and the generators as they were."""
    if not isinstance(trainer, Trainer):
        raise PrectrainError(f"trainer must be a prectrain.Trainer, but is a {type(trainer).__name__}.")
    if engine_of(trainer).strategy.shards:
        raise PrectrainError("Replays need the whole model, and fsdp holds shards. Run this in one process.")
    with preserved_randomness(trainer.device):
        taken = _take(batches, whole_number("limit", limit))

    def quiet(record: logging.LogRecord) -> bool:  # each twin would announce the same repairs again
        return False

    # A closure, such as a loss with a weight penalty, still refers to the original modules.
    grads = {param: param.grad for param in engine_of(trainer).weights.params.values()}
    logger.addFilter(quiet)
    try:
        for param in grads:
            param.grad = None
        with preserved_randomness(trainer.device), torch.enable_grad():
            yield taken
    finally:
        logger.removeFilter(quiet)
        for param, grad in grads.items():
            param.grad = grad


def _take(batches: Any, limit: int) -> list[Any]:
    check_batches("batches", batches)
    if isinstance(batches, Tensor | Mapping) or (
        isinstance(batches, tuple) and len({t.shape[1:] for t in batches if isinstance(t, Tensor)}) > 1
    ):
        raise PrectrainError("batches looks like a single batch. Put it in a list: [batch].")
    feed = Feed(batches, World())
    before = copy.deepcopy(feed.snapshot())
    try:
        taken = [cloned(batch) for batch in islice(batches, limit)]
    finally:
        for generator, state in zip(feed.generators, before["generators"], strict=True):
            generator.set_state(state)
        if feed.stateful:
            batches.load_state_dict(before["loader"])
    if not taken:
        raise PrectrainError("batches is empty, so there is nothing to replay. Pass at least one batch.")
    return taken


def cloned(batch: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), batch)


class Twin:
    """Starts from the trainer's weights at their best precision, and from the generators as they are now."""

    def __init__(self, trainer: Trainer, policy: PrecisionPolicy, **runner: Any) -> None:
        """It runs eagerly, unless `runner` sets `compile` or `cuda_graph`."""
        twin, settings = copy_of(trainer)
        runner = {"compile": False, "cuda_graph": False} | runner
        settings = replace(settings, policy=replace(policy, audit="off"), **runner)
        self._engine = Engine(settings, twin.device, World())
        attach(twin, self._engine)
        twin.epoch, twin.global_step, twin.total_steps = (trainer.epoch, trainer.global_step, trainer.total_steps)
        twin.examples_seen, twin.history = trainer.examples_seen, copy.deepcopy(trainer.history)
        weakref.finalize(self, vars(twin).clear)  # a Trainer refers to itself, and would outlive its use
        self._trainer, self._random = twin, random_state(twin.device)
        self.plan, self.params, self.trains = (self._engine.plan, self._engine.weights.params, bool(settings.optimizer))
        self.modules = {
            name: module
            for prefix, root in self.plan.roots.items()
            for name, module in root.named_modules(prefix=prefix)
        }
        if not (self.trains and twin.model.training):
            twin.model.train(self.trains)
        for optimizer in self._engine.optimizers.values():
            if callable(getattr(optimizer, "train", None)):  # a schedule-free optimizer has modes too
                optimizer.train()  # type: ignore[attr-defined]
        if engine_of(trainer).step_state.scaling:
            self.scale = engine_of(trainer).step_state.scale.value

    @property
    def scale(self) -> float:
        return self._engine.step_state.scale.value

    @scale.setter
    def scale(self, value: float) -> None:
        self._engine.step_state.set_scale(value)

    def run(self, batch: Any, step: bool = False) -> Any:
        """Return the logged values of a training step, or, with no optimizer, the model's output."""
        twin = self._trainer
        if not self.trains:
            with torch.no_grad(), twin.autocast():
                return twin.forward(twin.to_device(batch))
        self._engine.gradients.discard()
        self._engine.repeat = lambda: twin.train_step(twin.to_device(batch))
        return self._engine.run(twin.train_step, twin.to_device(batch), MicroBatch(1.0, step))

    def shadow(self, **options: Any) -> Shadow:
        """Return a shadow for one replay. It has no budget, so it keeps every value that is still in use."""
        return self._engine.auditor.shadows.new(bounded=False, **options)

    def replay(self, batch: Any, step: bool = False, shadow: Shadow | None = None) -> Any:
        """Like `run`, with the random numbers that any other twin draws at its replay of the same number."""
        device, batch = self._trainer.device, cloned(batch)
        with preserved_randomness(device), _DrawsInFp32():
            set_random_state(self._random, device)
            with self._engine.auditor.shadows.watching(shadow):
                result = self.run(batch, step)
            self._random = random_state(device)
        self._engine.outcomes.reset()  # no guard stops a twin, so one bad step must not mask the others
        if shadow:
            shadow.finish(result)
        return result

    def gradients(self) -> dict[str, Tensor]:
        """Those of the last replay, by name, still multiplied by `scale`."""
        names = {param: name for name, param in reversed(self.params.items())}
        grads = {name: p.grad.to_dense() for p, name in reversed(names.items()) if p.grad is not None}
        return {n: torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for n, g in grads.items()}

    def lower_scale(self, batch: Any, result: Any) -> float | None:
        """If the last replay overflowed, return the loss scale at which the scaler's halving would end."""

        def fits(exponent: int) -> bool:
            self.scale = 2.0**exponent
            self.replay(batch)
            return all(map(is_finite, self.gradients().values()))

        if not self.plan.loss_scaling or not finite(result) or all(map(is_finite, self.gradients().values())):
            return None
        low, high = int(math.log2(FLOOR)), int(math.log2(self.scale))
        if high <= low or not fits(low):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        return 2.0**low

    def weights(self) -> dict[str, Tensor]:
        """By name, with their compensation or as their masters."""
        return self._engine.weights.values(self.params)

    def state(self) -> list[Tensor]:
        """Weights, buffers, optimizer state, compensation and master weights."""
        held = [*self._engine.weights.extra.values(), *([*o.state.values()] for o in self._engine.optimizers.values())]
        own = [[*module.parameters(False), *module.buffers(False)] for module in self.modules.values()]
        return [tensor for _, tensor in named_tensors([held, own])]

    def session(self) -> AbstractContextManager[None]:
        """A context that holds the process-wide settings across steps, as `fit` does."""
        return self._engine.scope.session()


def finite(result: Any) -> bool:
    """Whether a replay's result is sound. -inf is how scores say "never"."""
    values = result.values() if isinstance(result, Mapping) else ()
    tensors = [torch.tensor(v) for v in values if isinstance(v, float)] + [t for _, t in named_tensors(result)]
    return not any(bool((t.isnan() | t.isposinf()).any()) for t in tensors if t.is_floating_point())


class _DrawsInFp32(TorchDispatchMode):
    """From one seed, torch draws other numbers in half precision, which would pass for rounding error."""

    DRAWS = ("rand", "randn", "rand_like", "randn_like", "normal", "bernoulli", "native_dropout")
    FILLS = ("uniform_", "normal_", "bernoulli_", "exponential_")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        if name not in self.DRAWS + self.FILLS or "out" in kwargs:
            return func(*args, **kwargs)
        dtype = kwargs.get("dtype") or next((arg.dtype for arg in args if isinstance(arg, Tensor)), None)
        if dtype not in HALF:
            return func(*args, **kwargs)
        wide = {**kwargs, "dtype": torch.float32} if "dtype" in kwargs else kwargs
        result = func(*map_tensors(widen, args), **wide)
        if name in self.FILLS:
            return args[0].copy_(result)
        return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, result)
