"""From a loss to an update: scale, accumulate, average over ranks, check, clip and step."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import islice
from operator import and_, or_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean, notice, user_line
from prectrain.base.tensors import is_finite, widen
from prectrain.optim.norms import norms_of
from prectrain.optim.scale import FLOOR, StepState
from prectrain.optim.schedules import Schedules
from prectrain.optim.update import Closure, NotFinite, is_one, multiply_plain
from prectrain.optim.weights import Weights
from prectrain.precision.policy import HALF
from prectrain.step.outcomes import Outcomes, PendingUpdate

Grads = dict[Tensor, Tensor]


class Gradients:
    """Holds gradients between `backward` and `step`."""

    def __init__(self, weights: Weights, schedules: Schedules, state: StepState, device: torch.device) -> None:
        self.weights, self.schedules, self.state = weights, schedules, state
        self.updates, self.strategy = schedules.updates, weights.strategy
        closures = any(update.evaluates_again is not False for update in self.updates.values())
        self.strategy.follow(len(self.updates), closures)
        self.outcomes = Outcomes(schedules, state, device)
        self.clip_norm: float | None = None
        self.before_update: Callable[[], None] | None = None
        self.unscale_first = False  # whether that is to find true gradients in `.grad`
        self.sum_in_fp32 = False  # whether half-precision gradients are accumulated
        self._sums: Grads = {}  # in fp32: a half-precision sum would drop the small batches
        self._scaled: set[str] = set()  # the optimizers whose gradients came through `backward`
        self._true: set[str] = set()  # those whose gradients are averaged over the ranks and unscaled already
        self._losses: dict[str, Tensor] = {}  # of the gradients so far, for the optimizers that take a closure
        self._shrink = 1.0  # of the loss scale, while an evaluation that overflowed is retried
        self._versions: list[tuple[Tensor, int]] | None = []  # of a scaled gradient; None after the notice

    def names(self, optimizer: Optimizer | str | None) -> list[str]:
        optimizers = self.updates
        if not optimizers:
            raise PrectrainError("This Trainer has no optimizer, so it only evaluates and predicts. Pass optimizer=.")
        if optimizer is None:
            return list(optimizers)
        found = [name for name, update in optimizers.items() if optimizer in (name, update.optimizer)]
        if not found:
            hint = did_you_mean(optimizer, optimizers) if isinstance(optimizer, str) else ""
            raise PrectrainError(f"That optimizer is not one of this Trainer's: {', '.join(optimizers)}.{hint}")
        return found

    def backward(self, run: Callable[..., None], loss: Tensor, only: str | None, share: float, last: bool) -> None:
        """Add `share` of the loss's gradient, for one optimizer or all. `last` marks the end of a window.

        `run(loss, gradient, inputs)` is the backward pass.
        """
        if not loss.requires_grad:
            raise PrectrainError(
                f"The loss at {user_line()} has no gradient, so nothing can train.\nBetween the weights and "
                "the loss lies a step that is not differentiable (argmax, round, a comparison, .detach(), "
                ".item(), NumPy or no_grad), or every parameter is frozen. Compute the loss on the raw scores."
            )
        loss, params = widen(loss), self.weights.params.values()
        for name in self.updates if only is None else [only]:
            self._scaled.add(name)
            if self.updates[name].evaluates_again is not False:
                self._losses[name] = self._losses.get(name, 0) + loss.detach() * share
        inputs = None if only is None else [param for param in self.updates[only].params if param.requires_grad]
        if inputs and len(inputs) == len({param for param in params if param.requires_grad}):
            inputs = None  # nothing to leave out, and re-entrant checkpointing refuses `inputs`
        seed = self.state.seed(loss, share * self._shrink)
        self.strategy.backward(partial(run, loss, seed), inputs, params, last, self._sums if self.sum_in_fp32 else None)
        if self.sum_in_fp32:
            self._add_to_sums()
            self.strategy.after_backward(self._sums)
        if self.state.scaling and self._versions is not None:
            grads = (param.grad for param in inputs or params if param.grad is not None)
            self._versions = [(grad, grad._version) for grad in islice(grads, 1)]

    def _add_to_sums(self) -> None:
        for update in self.updates.values():
            for param in update.params:
                if param.dtype in HALF and param.grad is not None:
                    known = self._sums.get(param)
                    self._sums[param] = param.grad.float() if known is None else known.add_(widen(param.grad))
                    param.grad = None

    def step(
        self, names: Sequence[str], correction: float = 1.0, again: Callable[[], Any] | None = None
    ) -> bool | Tensor:
        """Step the named optimizers, each unless its gradients are not finite. Return whether weights moved.

        `again` repeats the forward and backward passes, for an optimizer that takes a closure.
        """
        self._notice_edits()
        if self.before_update and self.unscale_first:
            self._announce(self.before_update, names, correction)
        elif self.before_update:
            self.before_update()
        applied = []
        for name in names:
            if grads := self._averaged(name):
                if self.weights.unstepped:
                    self.weights.unstepped.difference_update(grads)
                applied.append(self._apply(name, grads, correction, again))
            self._drop(name)
        if not applied:
            return False
        self._rescale(reduce(and_, applied), names)
        moved = reduce(or_, applied)
        return moved if self.state.scaling else moved is not False  # or else the run is about to stop

    def _apply(self, name: str, grads: Grads, correction: float, again: Any) -> bool | Tensor:
        update, outcomes, unscale = self.updates[name], self.outcomes, self._unscale(name, correction)
        outcomes.stepped.add(name)
        norms, norm, factor = self._measure(grads, unscale)
        finite = self.state.admit(norm)
        if finite is not None and (update.waits(grads) or torch.is_anomaly_enabled()):
            finite = None
        if finite is None or (self.state.scaling and self.schedules.edited(name)):
            outcomes.readback.wait()
        if outcomes.failed:
            return False
        closure = None
        if again and update.evaluates_again is not False:
            closure = Closure(self._loss(name, correction), partial(self._evaluate, name, correction, again))
        elif update.needs_closure:
            raise PrectrainError(
                f"{type(update.optimizer).__name__} evaluates the loss several times in a step, and step at "
                f"{user_line()} was given no way to. Pass closure=, a function that returns the loss, or use fit."
            )
        if finite is None:
            value = float(norm)
            spoilt = self._spoilt(grads, value)
            outcomes.record(name, value, spoilt)
            if spoilt:
                return False
        try:
            snapshot = update.step(grads, factor, finite, closure)
        except NotFinite as error:
            outcomes.readback.wait()
            outcomes.record(name, math.nan, *error.args)
            return False
        self.schedules.after_update(name, ahead=finite is not None)
        if finite is None:
            return True
        outcomes.defer(PendingUpdate(name, list(grads), norms, snapshot), norm)
        return finite

    def _unscale(self, name: str, correction: float) -> float | Tensor:
        return 1.0 if name in self._true else correction / self.state.multiplier()

    def _measure(self, grads: Grads, unscale: float | Tensor) -> tuple[Any, Any, float | Tensor]:
        """Return each gradient's norm, the true norm of all, and the factor that unscales and clips them."""
        each = norms_of(grads.values(), in_chunks=self.clip_norm is None)
        if self.clip_norm is None and not self.outcomes.late and not self.strategy.shards:
            return (each, math.hypot(*map(Tensor.item, each)) * unscale, unscale)  # two calls less for a tiny model
        norms = self.strategy.total_norms(torch.stack(each), grads)
        norm = torch.linalg.vector_norm(norms)
        if not is_one(unscale):
            norm = norm * unscale
        if self.clip_norm is None:
            return norms, norm, unscale
        # The arithmetic of clip_grad_norm_, to the bit.
        factor = (self.clip_norm / (norm + 1e-6)).clamp(max=1.0)
        return norms, norm, factor if is_one(unscale) else factor * unscale

    def _spoilt(self, grads: Grads, norm: float) -> list[Tensor]:
        """Return the parameters to blame, if a step with gradients of this norm must not be taken."""
        if math.isfinite(norm):
            return []
        spoilt = [param for param, grad in grads.items() if not is_finite(grad)]
        # Finite gradients can have a norm beyond fp32, which matters only where it clips or masks.
        usable = norm > 0 and self.clip_norm is None and next(iter(grads)).is_cpu and not self.strategy.shards
        return spoilt if spoilt or usable else list(grads)

    def _rescale(self, finite: bool | Tensor, stepped: Sequence[str]) -> None:
        state = self.state
        if not state.scaling:
            return
        state.applied = finite if state.applied is True else state.applied & finite
        waiting = len(stepped) < len(self.updates)  # another may hold gradients at the old scale
        before = state.multiplier() * 1 if waiting else 1.0
        state.rescale(finite)
        self.outcomes.end_step()
        if waiting:
            self._multiply_waiting(state.multiplier() / before)

    def start_scaling(self) -> None:
        self.outcomes.readback.wait()
        self.state.set_scaling(True)
        self._multiply_waiting(self.state.scale.value)

    def _multiply_waiting(self, factor: float | Tensor) -> None:
        if not is_one(factor):
            waiting = {param.grad for param in self.weights.params.values() if param.grad is not None}
            if grads := [*waiting, *self._sums.values()]:
                torch._foreach_mul_(grads, factor)

    def _notice_edits(self) -> None:
        if self._versions:
            changed = any(grad._version != version for grad, version in self._versions)
            self._versions = None if changed else []
            if changed:
                notice(
                    f"gradients were changed before step at {user_line()}, while they still carry the loss "
                    "scale. Clipping them there stops learning: use clip_norm instead."
                )

    # Gradients as they truly are.

    def _averaged(self, name: str) -> Grads:
        """Return an optimizer's gradients over the window so far and all ranks, still with the loss scale."""
        params = self.updates[name].params
        grads = {param: grad for param in params if (grad := param.grad) is not None}
        if self._sums:
            grads |= {param: self._sums[param] for param in params if param in self._sums}
        if name not in self._true:
            self.strategy.reduce(params, grads)
        if grads and self.state.scaling and name not in self._scaled:
            raise PrectrainError(
                f"step at {user_line()} found gradients that did not come from this Trainer's backward, "
                "so they lack the loss scale. Call backward(loss) on the Trainer, not loss.backward()."
            )
        return {param: grads[param] for param in params if param in grads} if self._sums else grads

    def true(self, correction: Callable[[str], float]) -> Grads:
        """Return a copy of every gradient, in fp32 at least."""
        return {
            param: widen(grad) * self._unscale(name, correction(name))
            for name in self.updates
            for param, grad in self._averaged(name).items()
        }

    def _announce(self, hook: Callable[[], None], names: Sequence[str], correction: float) -> None:
        """Call `hook` with true gradients in `.grad`, and keep what it makes of them."""
        shown: dict[Tensor, Tensor] = {}  # the true gradients of half-precision weights, which `.grad` has rounded
        for name in names:
            unscale, grads = self._unscale(name, correction), self._averaged(name)
            multiply_plain(grads, unscale)
            for param, grad in grads.items():
                if param.dtype in HALF and (grad.dtype != param.dtype or not is_one(unscale)):
                    shown[param] = self._sums[param] = grad.float().mul_(unscale)
                    param.grad = shown[param].to(param.dtype)
            self._true.add(name)
        hook()
        for param, exact in shown.items():
            if (left := param.grad) is None:
                del self._sums[param]
            elif left.is_sparse or exact.is_sparse:
                self._sums[param] = left.float()
            else:
                torch.where(left == exact.to(left.dtype), exact, left, out=exact)

    # Closures.

    def exist(self, names: Sequence[str]) -> bool:
        return any(p.grad is not None or p in self._sums for name in names for p in self.updates[name].params)

    def note_loss(self, names: Sequence[str], loss: Any) -> None:
        """Take the loss of gradients that did not come through `backward`."""
        if isinstance(loss, Tensor):
            self._losses.update({name: loss.detach() for name in names if name not in self._losses})

    def _loss(self, name: str, correction: float) -> Tensor | None:
        """The loss that the gradients are of. Every rank's optimizer must see the same, to take the same steps."""
        if (loss := self._losses.get(name)) is not None:
            self.strategy.world.average([loss := loss * correction])
        return loss

    def _evaluate(self, name: str, correction: float, again: Callable[[], Any]) -> tuple[Any, Grads, float | Tensor]:
        """Compute one optimizer's gradients anew, and leave those of the others as they are."""
        own = set(self.updates[name].params)
        others = {param: param.grad for param in self.weights.params.values() if param not in own}
        sums, kept = {p: each for p, each in self._sums.items() if p not in own}, (self._true, self._losses)
        try:
            while True:
                self.discard()
                self.note_loss([name], again())
                grads = self._averaged(name)
                if not grads:
                    raise PrectrainError(f"The closure of step at {user_line()} left no gradients. Return the loss.")
                _, norm, factor = self._measure(grads, self._unscale(name, correction / self._shrink))
                if not (spoilt := self._spoilt(grads, float(norm))):
                    return self._loss(name, correction), grads, factor
                # The step is under way, and cannot be skipped. So an overflow is retried at a smaller scale.
                if not self.state.scaling or self.state.scale.value * self._shrink <= FLOOR:
                    raise NotFinite(spoilt)
                self._shrink /= 2
        finally:
            self._shrink, self._sums, (self._true, self._losses) = 1.0, sums, kept
            for param, grad in others.items():
                param.grad = grad
            self._versions = self._versions and []

    def _drop(self, name: str) -> None:
        for param in self.updates[name].params:
            param.grad = None
            if self._sums:
                self._sums.pop(param, None)
        self._scaled.discard(name)
        self._true.discard(name)
        self._losses.pop(name, None)

    def discard(self) -> None:
        """Drop all gradients."""
        for param in self.weights.params.values():
            param.grad = None
        self._sums, self._true, self._losses = {}, set(), {}
