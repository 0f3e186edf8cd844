"""Stopping a run that has gone non-finite, and saying where it did."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError, notice
from prectrain.base.tensors import is_finite
from prectrain.precision.plan import STATISTICS_NORM, Plan
from prectrain.repair import tracing
from prectrain.step.gradients import Gradients, PendingNorms

_MOST_SKIPS_IN_A_ROW = 40  # the scale falls from its start to its floor in 24
_ROUTINE_SKIPS = 16  # in a row, which bring the scale down to 1
_MOST_BAD_LOSSES = 20  # in 100 steps
_LONGEST_LAG = 32  # steps that the host may run ahead of a check


class _PendingStep(NamedTuple):
    step: int
    batches: Sequence[Any]
    norms: list[PendingNorms]
    total: Tensor
    done: Any  # the CUDA event after which `total` is on the host


class Guard:
    """Under loss scaling, an overflow is routine and its step is skipped. Otherwise the first one stops the run."""

    def __init__(self, gradients: Gradients, plan: Plan) -> None:
        self.gradients, self.plan = gradients, plan
        self.weights, self.state = gradients.weights, gradients.state
        self.replay: Callable[[Any], object] | None = (
            None  # inside `fit`: runs a batch again without an update
        )
        self.on_non_finite: Callable[[bool], None] = lambda routine: None  # may raise a better error
        self._in_a_row = 0
        self._bad_losses: deque[int] = deque(maxlen=_MOST_BAD_LOSSES)
        self._pending: deque[_PendingStep] = deque()
        self._last_bad: tuple[Sequence[Any], list[Tensor]] = ((), [])
        self._saved: list[Tensor] = []
        norms = [m for m in plan.roots[""].modules() if isinstance(m, STATISTICS_NORM)]
        self._norms = [m for m in norms if m.track_running_stats] if self.state.scaling else []
        self.before_step()

    def reset(self) -> None:
        """Forget the steps so far, as the run goes on from a checkpoint."""
        self._in_a_row = 0
        self._bad_losses.clear()
        self._pending.clear()
        self.gradients.overflowed, self.gradients.pending = [], []

    def _statistics(self) -> list[Any]:
        statistics: list[Any] = [
            buffer for norm in self._norms for buffer in (norm.running_mean, norm.running_var)
        ]
        return [buffer for buffer in statistics if not torch.nn.parameter.is_lazy(buffer)]

    def before_step(self) -> None:
        """Keep BatchNorm's statistics: an overflow in a skipped step's forward pass would spoil them for good."""
        if self._norms and (statistics := self._statistics()):
            self._saved = list(torch._foreach_mul(statistics, 1.0))

    def after_step(self, step: int, batches: Sequence[Any], loss: Tensor | float | None) -> None:
        """Check the step that was just taken."""
        gradients = self.gradients
        if gradients.pending:
            self._defer(step, batches, loss)
            return
        if not gradients.overflowed and not (isinstance(loss, float) and not math.isfinite(loss)):
            self._in_a_row = 0
            return
        overflowed, gradients.overflowed = gradients.overflowed, []
        bad_loss = loss is not None and not math.isfinite(loss)
        self.on_non_finite(not bad_loss and self._in_a_row < _ROUTINE_SKIPS)
        if overflowed and not self.state.scaling:
            self._stop(
                f"The {'loss' if bad_loss else 'gradient'} is not finite at step {step}", batches, overflowed
            )
        if overflowed:
            self.state.skipped += 1
            self._in_a_row += 1
            self._last_bad = batches, overflowed
            for buffer, saved in zip(self._statistics(), self._saved, strict=False):
                buffer.copy_(torch.where(buffer.isfinite(), buffer, saved))
        if bad_loss:
            for batch in batches if self.state.scaling else ():
                if fault := tracing.input_fault(batch, self.plan, range_only=True):
                    raise PrectrainError(f"The loss is not finite at step {step}. {fault}")
        if any(self.weights.strategy.world.gather(bad_loss)) if overflowed else bad_loss:
            self._bad_losses.append(step)
        if len(self._bad_losses) == _MOST_BAD_LOSSES and self._bad_losses[0] > step - 100:
            self._stop(
                f"The loss was not finite in {_MOST_BAD_LOSSES} of the steps up to {step}",
                batches,
                overflowed,
            )
        if self._in_a_row >= _MOST_SKIPS_IN_A_ROW:
            what = (
                f"{self._in_a_row} steps in a row, up to step {step}, were skipped for non-finite gradients"
            )
            self._stop(what, batches, overflowed)

    def _defer(self, step: int, batches: Sequence[Any], loss: Tensor | float | None) -> None:
        norms, self.gradients.pending = self.gradients.pending, []
        total, done = torch.cat([each.norms for each in norms]).sum(), None
        if loss is not None:
            total = total + loss * 0
        if total.is_cuda:
            total, done = total.to("cpu", non_blocking=True), torch.cuda.Event()
            done.record()
        self._pending.append(_PendingStep(step, batches, norms, total, done))
        if len(self._pending) > _LONGEST_LAG:
            self.synchronize()
        while self._pending and self._pending[0].done is not None and self._pending[0].done.query():
            self._check_pending(self._pending.popleft())

    def synchronize(self) -> None:
        """Wait for the checks that are still on the device."""
        while self._pending:
            self._check_pending(self._pending.popleft())

    def _check_pending(self, pending: _PendingStep) -> None:
        if pending.done is not None:
            pending.done.synchronize()
        if not math.isfinite(pending.total.item()):
            self._pending.clear()
            self.on_non_finite(False)
            pairs = [
                pair for each in pending.norms for pair in zip(each.params, each.norms.tolist(), strict=True)
            ]
            overflowed = [param for param, norm in pairs if not math.isfinite(norm)]
            self._stop(
                f"The run went non-finite at step {pending.step}", pending.batches, overflowed, late=True
            )

    def finish(self, steps: int) -> None:
        """Check a whole run of `steps` steps, which may have been too short for the limits above."""
        self.synchronize()
        (batches, overflowed), self._last_bad = self._last_bad, ((), [])
        if steps and self._in_a_row >= steps:
            if self._bad_losses:
                self._stop(f"All {steps} steps were skipped, as the loss was not finite", batches, overflowed)
            notice(
                f"all {steps} steps were skipped while the loss scale came down, so no weight has moved yet."
            )
        for name, param in self.weights.params.items():
            if param.requires_grad and not torch.nn.parameter.is_lazy(param) and not is_finite(param):
                advice = tracing.advice(self.plan, [name.rpartition(".")[0]])
                raise PrectrainError(f"The parameter {name!r} is not finite after the last step. {advice}")

    def _stop(
        self, what: str, batches: Sequence[Any], overflowed: list[Tensor], late: bool = False
    ) -> NoReturn:
        plan, cause = self.plan, None
        for batch in batches:
            cause = cause or tracing.input_fault(batch, plan)
        # Under fsdp a replay needs every rank, and a late one would see only the spoilt weights.
        if self.replay and not late and not self.weights.strategy.shards:
            modules = {**plan.roots, **self.weights.modules}
            for batch in batches:
                cause = cause or tracing.trace(partial(self.replay, batch), modules, plan)
        if not cause:
            spoilt = set(overflowed)
            names = [name for name, param in self.weights.params.items() if param in spoilt]
            cause = f"The last parameter with a non-finite gradient is {names[-1]!r}. " if names else ""
            cause += tracing.advice(plan, [name.rpartition(".")[0] for name in names[-1:]])
            if late:
                cause += (
                    " Under torch.autograd.set_detect_anomaly(True, False), the error names the very module."
                )
        raise PrectrainError(f"{what}. {cause}")
