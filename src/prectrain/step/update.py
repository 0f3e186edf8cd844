"""From a loss to new weights: scale, accumulate, all-reduce, unscale, clip, step and schedule."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from prectrain.base.errors import PrectrainError, did_you_mean, user_line
from prectrain.base.tensors import is_finite, upcast_half
from prectrain.base.torch_internals import accumulation_hooks
from prectrain.optim.scale import FLOOR, LossScaler, highest_finite
from prectrain.optim.schedules import Schedules
from prectrain.optim.update import Closure, NotFinite, Undo, Update
from prectrain.optim.weights import Weights
from prectrain.precision.policy import HALF
from prectrain.step.grads import Backward, fresh_gradients, multiply_grads, upcast_grads
from prectrain.step.savepoint import Places, Savepoint

Grads = dict[Tensor, Tensor]


class Place(NamedTuple):
    """A micro-batch's place in its accumulation step."""

    share: float  # of the step's gradient
    last: bool


class Applied(NamedTuple):
    """One optimizer's update. With a `norm` that is still on the device, the host only assumes that it was applied."""

    name: str
    norm: float | Tensor  # of the true gradients, before clipping. NaN if the host knows the update to be skipped.
    roll_back: Callable[[], None] | None = None  # the host's side of it


class Updater:
    """Holds gradients between `backward` and `step`.

    Attributes:
        finite: whether all gradients have been finite since this was last set. Once it is false, every update is
            skipped, so that the weights are still those that the bad batch met when the host learns of it.
    """

    def __init__(self, weights: Weights, schedules: Schedules, scaler: LossScaler) -> None:
        self.weights, self.schedules, self.scaler = weights, schedules, scaler
        self.updates, self.strategy = schedules.updates, weights.strategy
        self.clip_norm: float | None = None
        self.finite: bool | Tensor = True
        self.is_stepping = False  # stays true if an optimizer fails in its step, which nothing can undo
        self._carried = 1.0  # the loss scale that is in `.grad` now
        self._losses: dict[str, Tensor | float] = {}  # by optimizer, from its `backward` until its `step`
        self._optimizers = [update.optimizer for update in self.updates.values()]
        self.strategy.follow(partial(_params_of, self._optimizers), len(self.updates))
        self.look_again()

    def look_again(self) -> None:
        """Follow a change to the parameters' hooks or to the schedulers."""
        self._has_hooks = any(map(accumulation_hooks, self.params))
        self.takes_closures = any(update.takes_closure for update in self.updates.values())
        self._schedule_places: dict[str, Places] = {}

    @property
    def params(self) -> list[Tensor]:
        return _params_of(self._optimizers)

    def names(self, optimizer: Optimizer | str | None) -> list[str]:
        if not self.updates:
            raise PrectrainError("This Trainer has no optimizer, so it only evaluates and predicts. Pass optimizer=.")
        if optimizer is None:
            return list(self.updates)
        found = [name for name, update in self.updates.items() if optimizer in (name, update.optimizer)]
        if not found:
            hint = did_you_mean(optimizer, self.updates) if isinstance(optimizer, str) else ""
            raise PrectrainError(f"That optimizer is not one of this Trainer's: {', '.join(self.updates)}.{hint}")
        return found

    def inputs(self, names: Sequence[str]) -> list[Tensor] | None:
        """Return the parameters to backpropagate into, or None for all: re-entrant checkpoints allow nothing else."""
        if len(names) == len(self.updates):
            return None
        inputs = {param: None for name in names for param in self.updates[name].params if param.requires_grad}
        return None if len(inputs) == sum(param.requires_grad for param in self.params) else list(inputs)

    # The update.

    def backward(self, run: Backward, loss: Tensor, names: Sequence[str], place: Place, visible: bool) -> None:
        """Add a micro-batch's share of the loss's gradient, for the named optimizers.

        If the user's code runs before the step, the gradients are `visible`: `.grad` then holds what fp32 would, and
        after the last micro-batch its mean over the ranks.
        """
        share, last = place
        for name in names:
            term = loss.detach() * share if self.updates[name].evaluates_again is not False else 0.0
            self._losses[name] = self._losses.get(name, 0.0) + term
        self._rescale(self.scaler.value)
        run_from = partial(run, loss, torch.full_like(loss, share * self._carried))
        if self._has_hooks:
            run_from = self._guarded(last)(run_from)
        overlap = not (visible and self.scaler.enabled)
        self.strategy.backward(run_from, self.inputs(names), last, overlap)
        if visible:
            self._rescale(1.0)
        if not last:
            upcast_grads(self.params)
        elif visible:
            self.strategy.all_reduce()

    def step(self, name: str, correction: float, again: Callable[[], object] | None, wait: bool) -> Applied | None:
        """Step one optimizer if its gradients are finite, and drop them. Return None if it has none.

        Args:
            correction: a factor for the gradients.
            again: repeats the forward and backward passes, for an optimizer that takes a closure.
            wait: whether the host may wait for the device, to know the outcome at once.
        """
        update, applied = self.updates[name], None
        if grads := self._all_reduced(name):
            wait = wait or update.waits(grads)
            norm, factor = self._measure(update, grads, correction / self._carried, wait)
            self.is_stepping = True  # only now, as until the ranks have met, another may run out of memory
            if not wait:
                assert isinstance(norm, Tensor)
                self.finite = finite = (norm < math.inf) & self.finite  # one kernel, where isfinite takes four
                schedule = self._save_schedule(name)
                undo = update.step(grads, factor, finite)
                applied = Applied(name, norm, partial(self._roll_back, name, undo, schedule))
            elif (
                self.finite and self._is_usable(grads, norm) and self._step_now(name, grads, factor, correction, again)
            ):
                applied = Applied(name, float(norm))
            else:
                self.finite, applied = False, Applied(name, math.nan)
        if self.finite is not False and (grads or (self._has_hooks and name in self._losses)):
            self.schedules.after_update(name)
        self.drop(name)
        self.is_stepping = False
        return applied

    def _grads(self, name: str) -> Grads:
        groups = self.updates[name].optimizer.param_groups
        return {param: grad for group in groups for param in group["params"] if (grad := param.grad) is not None}

    def _all_reduced(self, name: str) -> Grads:
        self.strategy.all_reduce(before_step_of=name)
        grads = self._grads(name)
        if self.scaler.enabled and grads and name not in self._losses and self.strategy.world.size == 1:
            raise PrectrainError(
                f"step at {user_line()} found gradients that did not come from this Trainer's backward, "
                "so they lack the loss scale. Call backward(loss) on the Trainer, not loss.backward()."
            )
        return grads

    def _measure(
        self, update: Update, grads: Grads, unscale: float, wait: bool
    ) -> tuple[float | Tensor, float | Tensor]:
        """Return the norm of the true gradients, and the factor that unscales and clips them."""
        each = update.norms(grads)
        if wait and self.clip_norm is None and each[0].is_cpu and not self.strategy.shards:
            return math.hypot(*map(Tensor.item, each)) * unscale, unscale  # two calls less for a tiny model
        norm = torch.linalg.vector_norm(self.strategy.total_norms(torch.stack(each), grads))
        norm = norm if unscale == 1 else norm * unscale
        if self.clip_norm is None:
            return norm, unscale
        clip = (self.clip_norm / (norm + 1e-6)).clamp(max=1.0)  # the arithmetic of clip_grad_norm_, to the bit
        return norm, clip if unscale == 1 else clip * unscale

    def _is_usable(self, grads: Grads, norm: float | Tensor) -> bool:
        # Finite gradients can have a norm beyond fp32, which matters only where it is used.
        return math.isfinite(norm) or (isinstance(norm, float) and all(map(is_finite, grads.values())))

    def _step_now(
        self, name: str, grads: Grads, factor: float | Tensor, correction: float, again: Callable[[], object] | None
    ) -> bool:
        update, closure = self.updates[name], None
        if again and update.evaluates_again is not False:
            closure = Closure(self._loss(name, correction), partial(self._evaluate, name, correction, again))
        elif update.needs_closure:
            raise PrectrainError(
                f"{type(update.optimizer).__name__} evaluates the loss several times in a step, and step at "
                f"{user_line()} was given no way to. Pass closure=, a function that returns the loss, or use fit."
            )
        try:
            update.step(grads, factor, None, closure)
        except NotFinite:
            return False
        return True

    def _save_schedule(self, name: str) -> Savepoint:
        if name not in self._schedule_places:
            found = Places.of([self.updates[name].optimizer, self.schedules.schedulers.get(name)])
            self._schedule_places[name] = Places(found.containers, found.tensors)
        return Savepoint(self._schedule_places[name])

    def _roll_back(self, name: str, undo: Undo | None, schedule: Savepoint) -> None:
        self.updates[name].take_back(undo)
        schedule.restore()

    def drop(self, name: str) -> None:
        for group in self.updates[name].optimizer.param_groups:
            for param in group["params"]:
                param.grad = None
        self._losses.pop(name, None)

    def discard(self) -> None:
        """Drop all gradients."""
        for param in (*self.weights.params.values(), *self.params):
            param.grad = None
        self._losses = {}

    # The loss scale.

    def _rescale(self, scale: float) -> None:
        if scale != self._carried:
            multiply_grads(self.params, scale / self._carried)
            self._carried = scale

    def true_gradients(self, correction: Callable[[str], float]) -> Grads:
        """Return a copy of every gradient, in fp32 at least."""
        self.strategy.all_reduce()
        return {
            param: upcast_half(param.grad) * (correction(name) / self._carried)
            for name, update in self.updates.items()
            for param in update.params
            if param.grad is not None
        }

    def are_finite(self) -> bool:
        """Whether the gradients are on every rank. The host waits for that."""
        norms = [
            norm
            for name, update in self.updates.items()
            if (grads := self._grads(name))
            for norm in update.norms(grads)
        ]
        finite = not norms or bool(torch.stack(norms).isfinite().all())
        return all(flag for (flag,) in self.strategy.world.exchange([finite]))

    def fit_scale(self, run: Backward, loss: Tensor, names: Sequence[str], share: float) -> None:
        """Lower the loss scale until this loss's gradients are finite. `run` must retain the graph."""

        def gives_finite(scale: float) -> bool:
            with fresh_gradients([*self.weights.params.values(), *self.params]):
                run(loss, torch.full_like(loss, share * scale), self.inputs(names))
                return self.are_finite()

        with suppress(RuntimeError):  # a compiled graph may refuse to be retained, and is then as it was
            if not gives_finite(self.scaler.value):
                self.scaler.set(highest_finite(self.scaler.value, gives_finite) or self.scaler.value)

    @contextmanager
    def _guarded(self, last: bool) -> Iterator[None]:
        """An optimizer may step from a hook in the backward pass only where that sees what `step` would."""
        obstacles = {
            "they carry the loss scale": self.scaler.enabled,
            "half-precision weights would lose small updates": any(param.dtype in HALF for param in self.params),
            "they are not yet accumulated": not last,
            "they are not yet clipped": self.clip_norm is not None,
            "they are not yet averaged over the ranks": self.strategy.world.size > 1,
        }

        def refuse(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if reason := next((reason for reason, holds in obstacles.items() if holds), None):
                raise PrectrainError(
                    f"{type(optimizer).__name__}.step at {user_line()} takes gradients inside the backward pass, where "
                    f"{reason}. Remove the hook, and let the Trainer step. To save memory, set memory=."
                )

        with register_optimizer_step_pre_hook(refuse):
            yield

    # Closures.

    def has_gradients(self, names: Sequence[str]) -> bool:
        return any(param.grad is not None for name in names for param in self.updates[name].params)

    def note_loss(self, names: Sequence[str], loss: object) -> None:
        """Take the loss of gradients that did not come through `backward`."""
        if isinstance(loss, Tensor) and not self.scaler.enabled:
            self._losses |= {name: loss.detach() for name in names if name not in self._losses}

    def _loss(self, name: str, correction: float) -> Tensor | None:
        """The loss that the gradients are of. Every rank's optimizer must see the same, to take the same steps."""
        if not isinstance(loss := self._losses.get(name), Tensor):
            return None
        self.strategy.world.average([loss := loss * correction])
        return loss

    def _evaluate(
        self, name: str, correction: float, again: Callable[[], object]
    ) -> tuple[Tensor | None, Grads, float | Tensor]:
        """Compute one optimizer's gradients anew, and leave those of the others as they are."""
        own = set(self.updates[name].params)
        others = {param: param.grad for param in self.params if param not in own}
        scale, carried, losses = self.scaler.value, self._carried, self._losses
        try:
            while True:
                self.discard()
                self.note_loss([name], again())
                if not (grads := self._all_reduced(name)):
                    raise PrectrainError(f"The closure of step at {user_line()} left no gradients. Return the loss.")
                norm, factor = self._measure(self.updates[name], grads, correction / self._carried, wait=True)
                if self._is_usable(grads, norm):
                    return self._loss(name, correction), grads, factor
                if not self.scaler.enabled or self.scaler.value <= FLOOR:
                    raise NotFinite
                self.scaler.value /= 2  # the step is under way, so only this evaluation can be taken again
        finally:
            self.scaler.value, self._carried, self._losses = scale, carried, losses
            for param, grad in others.items():
                param.grad = grad


def _params_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(param for group in groups for param in group["params"]))
