"""From a loss to an update: scale, accumulate, average over ranks, check, clip and step."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean, notice, user_line
from prectrain.base.tensors import widen
from prectrain.optim.scale import LossScale
from prectrain.optim.schedules import Schedules
from prectrain.precision.policy import HALF
from prectrain.repair.tracing import is_finite
from prectrain.step.engine import Engine


class Unchecked(NamedTuple):
    """Gradient norms that are still on the device, where reading them would make the host wait."""

    params: list[Tensor]
    norms: Tensor


class Gradients:
    """Holds gradients between `backward` and `step`.

    Attributes:
        overflowed: the parameters whose gradients were not finite in the steps since this was last cleared.
        unchecked: the same question left open, for steps that were taken without waiting for the answer.
    """

    def __init__(
        self, engine: Engine, schedules: Schedules, accumulate: int, clip_norm: float | None
    ) -> None:
        self.engine, self.schedules = engine, schedules
        self.accumulate, self.clip_norm = accumulate, clip_norm
        self.scale = LossScale() if engine.plan.loss_scaling else None
        self.overflowed: list[Tensor] = []
        self.unchecked: list[Unchecked] = []
        self._sums: dict[Tensor, Tensor] = {}  # in fp32: a half-precision sum would drop the small batches
        self._scaled: set[str] = set()  # the optimizers whose gradients came through `backward`
        self._versions: list[tuple[Tensor, int]] | None = []  # of a scaled gradient; None once it was said
        self._found, self._one = torch.tensor([0, 1], dtype=torch.float32, device="cpu")

    def names(self, optimizer: Optimizer | str | None) -> list[str]:
        optimizers = self.engine.optimizers
        if not optimizers:
            raise PrectrainError(
                "This Trainer has no optimizer, so it only evaluates and predicts. Pass optimizer=."
            )
        if optimizer is None:
            return list(optimizers)
        found = [name for name, built in optimizers.items() if built is optimizer or name == optimizer]
        if not found:
            hint = did_you_mean(optimizer, optimizers) if isinstance(optimizer, str) else ""
            raise PrectrainError(
                f"That optimizer is not one of this Trainer's: {', '.join(optimizers)}.{hint}"
            )
        return found

    def params(self, name: str) -> list[Tensor]:
        return [param for group in self.engine.optimizers[name].param_groups for param in group["params"]]

    def backward(
        self, loss: Tensor, only: str | None, share: float, last: bool, retain: bool = False
    ) -> None:
        """Add `share` of the loss's gradient, for one optimizer or all. `last` marks the end of a window."""
        if not loss.requires_grad:
            raise PrectrainError(
                f"The loss at {user_line()} has no gradient, so nothing can train.\nBetween the weights and "
                "the loss lies a step that is not differentiable (argmax, round, a comparison, .detach(), "
                ".item(), NumPy or no_grad), or every parameter is frozen. Compute the loss on the raw scores."
            )
        if self.scale is None and self.engine.plan.loss_scaling:  # the forward pass has shown the need
            self.scale = LossScale()
            self._multiply_waiting(self.scale.value)
        loss = widen(loss)
        seed = torch.full_like(loss, share * self.scale.value if self.scale else share)
        self._scaled.update(self.engine.optimizers if only is None else [only])
        inputs = None if only is None else [param for param in self.params(only) if param.requires_grad]
        if inputs and len(inputs) == len({p for p in self.engine.params.values() if p.requires_grad}):
            inputs = None  # nothing to leave out, and re-entrant checkpointing refuses `inputs`
        if sharding := self.engine.sharding:
            # FSDP's own sums cannot be told apart by optimizer, so with several it exchanges every time.
            sharding.exchange_in_backward(last or len(self.engine.optimizers) > 1)
            others = set(self.engine.params.values()) - set(inputs) if inputs else ()
            kept = {param: param.grad for param in others}
            for param in others:
                param.grad = None
            self.engine.scope.backward(loss, seed, None, retain)
            sharding.collect_gradients(set(inputs) if inputs else None)
            for param, grad in kept.items():
                param.grad = grad
        else:
            self.engine.scope.backward(loss, seed, inputs, retain)
        if self.accumulate > 1 and self.engine.plan.updates:
            self._add_to_sums()
        if self.scale and self._versions is not None:
            grads = (param.grad for param in inputs or self.engine.params.values() if param.grad is not None)
            self._versions = [(grad, grad._version) for grad in islice(grads, 1)]

    def _add_to_sums(self) -> None:
        for name in self.engine.optimizers:
            for param in self.params(name):
                if param.dtype in HALF and param.grad is not None:
                    known = self._sums.get(param)
                    self._sums[param] = param.grad.float() if known is None else known.add_(widen(param.grad))
                    param.grad = None

    def step(self, names: Sequence[str], correction: float = 1.0) -> bool:
        """Step the named optimizers, each unless its gradients are not finite. Return whether weights moved."""
        moved, finite, any_gradient = False, True, False
        if self._versions:
            changed = any(grad._version != version for grad, version in self._versions)
            self._versions = None if changed else []
            if changed:
                notice(
                    f"gradients were changed before step at {user_line()}, while they still carry the loss "
                    "scale. Clipping them there stops learning: use clip_norm instead."
                )
        unscale = correction / self.scale.value if self.scale else correction
        for name in names:
            params = self.params(name)
            grads = self._gathered(params)
            if grads:
                if self.scale and name not in self._scaled:
                    raise PrectrainError(
                        f"step at {user_line()} found gradients that did not come from this Trainer's backward, "
                        "so they lack the loss scale. Call backward(loss) on the Trainer, not loss.backward()."
                    )
                any_gradient = True
                if self._apply(name, grads, unscale):
                    self.schedules.after_update(name)
                    moved = True
                else:
                    finite = False
            self._scaled.discard(name)
            self.discard(params)
        if self.scale and any_gradient:
            self._rescale(self.scale, finite)
        return moved

    def _gathered(self, params: list[Tensor]) -> dict[Tensor, Tensor]:
        grads = {param: grad for param in params if (grad := param.grad) is not None}
        if self._sums:
            grads |= {param: self._sums[param] for param in params if param in self._sums}
        if self.engine.world.size > 1:
            self._average_over_ranks(params, grads)
        return {param: grads[param] for param in params if param in grads} if self._sums else grads

    def _average_over_ranks(self, params: list[Tensor], grads: dict[Tensor, Tensor]) -> None:
        world, sharding = self.engine.world, self.engine.sharding
        whole = [param for param in params if not sharding or param not in sharding.global_of]
        # A parameter that only some ranks used counts as zero on the others.
        own = {n: (grads[p].dtype, grads[p].is_sparse) for n, p in enumerate(whole) if p in grads}
        used = {n: kind for kinds in world.gather(own) for n, kind in kinds.items()}
        dense = {}
        for n, (dtype, _) in sorted(used.items()):
            grad = grads.pop(whole[n], None)
            dense[n] = torch.zeros_like(whole[n], dtype=dtype) if grad is None else grad.to_dense()
        world.average(list(dense.values()))
        for n, grad in dense.items():
            grads[whole[n]] = grad.to_sparse(1) if used[n][1] else grad
            if grad.dtype == whole[n].dtype:
                whole[n].grad = grads[whole[n]]

    def _apply(self, name: str, grads: dict[Tensor, Tensor], unscale: float) -> bool:
        factor: Tensor | float = unscale
        if self.clip_norm is None and self.engine.device.type == "cpu" and not self.engine.sharding:
            finite = self._all_finite(list(grads.values()))
        else:
            norms = self._norms(grads)
            total = torch.linalg.vector_norm(norms)
            # Without a scale no step is skipped on purpose, so a GPU need not be waited for.
            finite = not (total.is_cpu or self.scale or torch.is_anomaly_enabled())
            if finite:
                self.unchecked.append(Unchecked(list(grads), norms))
            else:
                finite = math.isfinite(total.item())
            if self.clip_norm is not None:  # the arithmetic of clip_grad_norm_, to the bit
                factor = (self.clip_norm / (total * unscale + 1e-6)).clamp(max=1.0) * unscale
        if not finite:
            self.overflowed += [param for param, grad in grads.items() if not is_finite(grad)] or list(grads)
            return False
        self.engine.updaters[name].step(grads, factor)
        return True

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
        norms = torch.stack([each[n] for n in range(len(dense))])
        if sharding := self.engine.sharding:
            squares = norms.square()
            self.engine.world.average([squares])
            parts = [self.engine.world.size if param in sharding.global_of else 1 for param in grads]
            norms = (squares * torch.tensor(parts).to(squares.device, non_blocking=True)).sqrt()
        return norms

    def _rescale(self, scale: LossScale, finite: bool) -> None:
        before = scale.value
        scale.update(finite)
        if scale.value != before:  # another optimizer may hold gradients at the old scale
            self._multiply_waiting(scale.value / before)

    def _multiply_waiting(self, factor: float) -> None:
        waiting = {param.grad for param in self.engine.params.values() if param.grad is not None}
        for grad in (*waiting, *self._sums.values()):
            grad.mul_(factor)

    def discard(self, params: Sequence[Tensor] | None = None) -> None:
        """Drop the gradients of `params`, or of everything."""
        for param in self.engine.params.values() if params is None else params:
            param.grad = None
            if self._sums:
                self._sums.pop(param, None)
