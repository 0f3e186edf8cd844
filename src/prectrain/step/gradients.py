"""From a loss to an update: scale, accumulate, average over ranks, check, clip and step."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean, notice, user_line
from prectrain.base.tensors import is_finite, widen
from prectrain.optim.scale import StepState
from prectrain.optim.schedules import Schedules
from prectrain.optim.weights import Weights
from prectrain.precision.policy import HALF


class PendingNorms(NamedTuple):
    """Gradient norms that are still on the device, where reading them would make the host wait."""

    params: list[Tensor]
    norms: Tensor


class Gradients:
    """Holds gradients between `backward` and `step`.

    Attributes:
        overflowed: the parameters whose gradients were not finite in the steps since this was last cleared.
        pending: the norms of steps that were taken without reading them.
    """

    def __init__(self, weights: Weights, schedules: Schedules, state: StepState) -> None:
        self.weights, self.schedules, self.state = weights, schedules, state
        self.updates, self.strategy = schedules.updates, weights.strategy
        self.clip_norm: float | None = None
        self.before_update: Callable[[], None] | None = None
        self.sum_in_fp32 = False  # whether half-precision gradients are accumulated
        self.overflowed: list[Tensor] = []
        self.pending: list[PendingNorms] = []
        self._sums: dict[Tensor, Tensor] = {}  # in fp32: a half-precision sum would drop the small batches
        self._scaled: set[str] = set()  # the optimizers whose gradients came through `backward`
        self._versions: list[tuple[Tensor, int]] | None = []  # of a scaled gradient; None after the notice
        self._found, self._one = torch.tensor([0, 1], dtype=torch.float32, device="cpu")

    def names(self, optimizer: Optimizer | str | None) -> list[str]:
        optimizers = self.updates
        if not optimizers:
            raise PrectrainError(
                "This Trainer has no optimizer, so it only evaluates and predicts. Pass optimizer=."
            )
        if optimizer is None:
            return list(optimizers)
        found = [name for name, update in optimizers.items() if optimizer in (name, update.optimizer)]
        if not found:
            hint = did_you_mean(optimizer, optimizers) if isinstance(optimizer, str) else ""
            raise PrectrainError(
                f"That optimizer is not one of this Trainer's: {', '.join(optimizers)}.{hint}"
            )
        return found

    def backward(
        self, run: Callable[..., None], loss: Tensor, only: str | None, share: float, last: bool
    ) -> None:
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
        seed = torch.full_like(loss, share * self.state.scale.value)
        self._scaled.update(self.updates if only is None else [only])
        inputs = (
            None if only is None else [param for param in self.updates[only].params if param.requires_grad]
        )
        if inputs and len(inputs) == len({param for param in params if param.requires_grad}):
            inputs = None  # nothing to leave out, and re-entrant checkpointing refuses `inputs`
        # An exchange's sums cannot be told apart by optimizer, so with several there is one every time.
        self.strategy.backward(partial(run, loss, seed), inputs, params, last or len(self.updates) > 1)
        if self.sum_in_fp32:
            self._add_to_sums()
        if self.state.scaling and self._versions is not None:
            grads = (param.grad for param in inputs or params if param.grad is not None)
            self._versions = [(grad, grad._version) for grad in islice(grads, 1)]

    def start_scaling(self) -> None:
        self.state.set_scaling(True)
        self._multiply_waiting(self.state.scale.value)

    def _add_to_sums(self) -> None:
        for update in self.updates.values():
            for param in update.params:
                if param.dtype in HALF and param.grad is not None:
                    known = self._sums.get(param)
                    self._sums[param] = param.grad.float() if known is None else known.add_(widen(param.grad))
                    param.grad = None

    def step(self, names: Sequence[str], correction: float = 1.0) -> bool:
        """Step the named optimizers, each unless its gradients are not finite. Return whether weights moved."""
        self._check_untouched()
        scale, applied = self.state.scale, []
        before = scale.value
        for name in names:
            update = self.updates[name]
            params = update.params
            if grads := self._reduced(name, params):
                finite, factor = self._checked_and_clipped(grads, unscale=correction / before)
                if finite:
                    if self.before_update:
                        self.before_update()
                    update.step(grads, factor)
                    self.schedules.after_update(name)
                else:
                    self.overflowed += [param for param in grads if not is_finite(grads[param])] or list(
                        grads
                    )
                applied.append(finite)
            self._scaled.discard(name)
            self.discard(params)
        if applied:
            scale.update(all(applied))
        if scale.value != before:  # another optimizer may hold gradients at the old scale
            self._multiply_waiting(scale.value / before)
        return any(applied)

    def _check_untouched(self) -> None:
        if self._versions:
            changed = any(grad._version != version for grad, version in self._versions)
            self._versions = None if changed else []
            if changed:
                notice(
                    f"gradients were changed before step at {user_line()}, while they still carry the loss "
                    "scale. Clipping them there stops learning: use clip_norm instead."
                )

    def _reduced(self, name: str, params: list[Tensor]) -> dict[Tensor, Tensor]:
        """Return the gradients, summed over the window and averaged over the ranks."""
        grads = {param: grad for param in params if (grad := param.grad) is not None}
        if self._sums:
            grads |= {param: self._sums[param] for param in params if param in self._sums}
        self.strategy.reduce(params, grads)
        if grads and name not in self._scaled and self.state.scaling:
            raise PrectrainError(
                f"step at {user_line()} found gradients that did not come from this Trainer's backward, "
                "so they lack the loss scale. Call backward(loss) on the Trainer, not loss.backward()."
            )
        return {param: grads[param] for param in params if param in grads} if self._sums else grads

    def _checked_and_clipped(
        self, grads: dict[Tensor, Tensor], unscale: float
    ) -> tuple[bool, Tensor | float]:
        """Return whether to apply `grads`, and the factor that unscales and clips them."""
        if self.clip_norm is None and next(iter(grads)).is_cpu and not self.strategy.shards:
            return self._all_finite(list(grads.values())), unscale
        norms = self._norms(grads)
        total = torch.linalg.vector_norm(norms)
        # Without a scale no step is skipped on purpose, so a GPU need not be waited for.
        finite = not (total.is_cpu or self.state.scaling or torch.is_anomaly_enabled())
        if finite:
            self.pending.append(PendingNorms(list(grads), norms))
        else:
            finite = math.isfinite(total.item())
        if self.clip_norm is None:
            return finite, unscale
        # The arithmetic of clip_grad_norm_, to the bit.
        return finite, (self.clip_norm / (total * unscale + 1e-6)).clamp(max=1.0) * unscale

    def _all_finite(self, grads: list[Tensor]) -> bool:
        """The cheapest check on a CPU: GradScaler's private kernel, which takes all gradients in one call."""
        try:
            torch._amp_foreach_non_finite_check_and_unscale_(grads, self._found, self._one)
            finite = not self._found.item()
        except RuntimeError:  # it takes no sparse, complex or overlapping tensors
            finite = all(map(is_finite, grads))
        if not finite:
            self._found.zero_()
        return finite

    def _norms(self, grads: dict[Tensor, Tensor]) -> Tensor:
        """Return each gradient's norm in fp32, the same on every rank."""
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads.values()]
        dense = [torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad for grad in dense]
        each: dict[int, Tensor] = {}
        for dtype in {grad.dtype for grad in dense}:  # foreach kernels take one dtype at a time
            alike = {n: grad for n, grad in enumerate(dense) if grad.dtype == dtype}
            wide = torch.float32 if dtype in HALF else None
            each.update(zip(alike, torch._foreach_norm(list(alike.values()), 2, dtype=wide), strict=True))
        return self.strategy.total_norms(torch.stack([each[n] for n in range(len(dense))]), grads)

    def _multiply_waiting(self, factor: float) -> None:
        waiting = {param.grad for param in self.weights.params.values() if param.grad is not None}
        for grad in (*waiting, *self._sums.values()):
            grad.mul_(factor)

    def discard(self, params: Sequence[Tensor] | None = None) -> None:
        """Drop the gradients of `params`, or of everything."""
        for param in self.weights.params.values() if params is None else params:
            param.grad = None
            if self._sums:
                self._sums.pop(param, None)
