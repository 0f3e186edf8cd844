"""Stopping a run that has gone non-finite, and saying where it did."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from prectrain.audit import tracing
from prectrain.audit.alerts import Alerts
from prectrain.audit.auditor import Auditor
from prectrain.audit.shadowing import Replay
from prectrain.base.errors import PrectrainError
from prectrain.base.tensors import is_finite, named_tensors
from prectrain.optim.scale import FLOOR
from prectrain.precision.plan import STATISTICS_NORM, Plan
from prectrain.step.gradients import Gradients
from prectrain.step.start import StepStart

_MOST_SKIPS_IN_A_ROW = 40  # the scale falls from its start to its floor in 24
_ROUTINE_SKIPS = 16  # in a row, which bring the scale down to 1
_MOST_BAD_LOSSES = 20  # in 100 steps
# Where the device cannot say in passing how a step went, the host waits for that after as many steps as the run
# has taken, within these bounds, or once the batches that it keeps for a replay are this large.
_SHORTEST_LAG, _LONGEST_LAG, _MOST_BYTES = 64, 256, 2**30


class _BadStep(NamedTuple):
    step: int
    batches: Sequence[Any]
    overflowed: list[Tensor]
    bad_loss: bool
    in_a_row: int
    scale: float  # after it
    replay: Replay | None

    @property
    def routine(self) -> bool:
        """Whether a lower loss scale is likely to cure it."""
        return not self.bad_loss and self.in_a_row <= _ROUTINE_SKIPS


def _replayed(run: Callable[[Any], object], batches: Sequence[Any], start: StepStart | None) -> list[object]:
    if start:
        start.rewind_randomness()
    return [run(batch) for batch in batches]


def _due(step: int) -> int:
    """The step by which the outcome of `step` is on the host."""
    return step + min(max(step, _SHORTEST_LAG), _LONGEST_LAG) - 1


class Guard:
    """Under loss scaling, an overflow is routine and its step is skipped. Otherwise the first one stops the run."""

    def __init__(self, gradients: Gradients, plan: Plan, auditor: Auditor) -> None:
        self.gradients, self.plan = gradients, plan
        self.auditor, self.alerts = auditor, Alerts(auditor)
        self.weights, self.state = gradients.weights, gradients.state
        self.outcomes = gradients.outcomes
        self.skipped_last = False  # of the last step whose outcome was read
        self.replay: Callable[[Any], object] | None = None  # inside `fit`: runs a batch again without an update
        self.on_non_finite: Callable[[bool], None] = lambda routine: None  # may raise a better error
        self.revision: Callable[[], int] = lambda: 0  # changes when a repair is found
        self._search: tuple[int, float] | None = None  # while checks wait for one: the revision and scale before
        self._searched_until = self._step = 0
        self._in_a_row = self._skipped_in_run = 0
        self._bad_losses: deque[int] = deque(maxlen=_MOST_BAD_LOSSES)
        self._unread: deque[tuple[int, int]] = deque()  # each step's number, and its batches' bytes
        self._bad_steps: deque[_BadStep] = deque()  # read, and not yet checked
        self._last_skipped: _BadStep | None = None
        self._saved: Tensor | None = None
        self._start: StepStart | None = None
        norms = [m for m in plan.roots[""].modules() if isinstance(m, STATISTICS_NORM)]
        goes_on = self.state.scaling or plan.policy.audit == "widen"
        self._norms = [m for m in norms if m.track_running_stats] if goes_on else []
        self.before_step()

    def reset(self) -> None:
        """Forget the steps so far, as the run goes on from a checkpoint."""
        self._go_on()
        self._in_a_row = 0
        self._bad_losses.clear()

    def _go_on(self) -> None:
        self.outcomes.reset()
        self._bad_steps.clear()
        self._search, self._searched_until = None, 0

    def _statistics(self) -> list[Any]:
        statistics: list[Any] = [buffer for norm in self._norms for buffer in (norm.running_mean, norm.running_var)]
        return [buffer for buffer in statistics if not torch.nn.parameter.is_lazy(buffer)]

    def before_step(self) -> None:
        """Keep BatchNorm's statistics: an overflow in a skipped step's forward pass would spoil them for good."""
        self.state.applied = True
        self.outcomes.stepped.clear()
        if self._norms and (statistics := self._statistics()):
            self._saved = torch.cat(statistics)
        self._start, self._is_cured = None, False
        if self.replay and (self.state.scaling or self.auditor.widens):
            self._start = StepStart(self.weights, self.plan.device, with_buffers=self.auditor.widens)

    def _restore_statistics(self, saved: Tensor) -> None:
        statistics = self._statistics()
        now = torch.cat(statistics)
        if now.shape == saved.shape:  # unless a lazy layer has just taken its shape
            restored = torch.where(now.isfinite(), now, saved.to(now.device))
            torch._foreach_copy_(statistics, restored.split_with_sizes([len(each) for each in statistics]))

    def after_step(self, step: int, batches: Sequence[Any], loss: Tensor | float | None) -> bool:
        """Check the step that was just taken, or off the CPU those whose outcome has reached the host.

        Return whether to take it again: it was not finite and has been undone, and the plan is now wider.
        """
        if self._saved is not None and (self.state.applied is not True or not self.state.scaling):
            self._restore_statistics(self._saved)
        is_sound = not (self.outcomes.late or self.outcomes.overflowed) and (loss is None or math.isfinite(loss))
        if is_sound and not self.auditor.has_audited:
            self.skipped_last, self._in_a_row = False, 0
            self.auditor.schedule.after_step(step)
            return False
        replay = self.replay and partial(_replayed, self.replay, batches, self._start)
        note = partial(self._note, step, batches, replay)
        if self.outcomes.late:
            self._check_late(step, batches, loss, note)
        else:
            note(loss)
            self._check_all()
        if self.auditor.widens:  # or a bad step would be cured at a step that depends on timing
            self.synchronize()
        # Of several optimizers, some may have made their update.
        if self._is_cured and self._start and len(self.weights.optimizers) == 1:
            self._start.go_back()
            self.state.skipped -= 1
            return True
        self.auditor.after_step(step, replay)
        return False

    def _check_late(
        self, step: int, batches: Sequence[Any], loss: Tensor | float | None, note: Callable[[Any], None]
    ) -> None:
        readback, unread, self._step = self.outcomes.readback, self._unread, step
        unread.append((step, sum(each.numel() * each.element_size() for _, each in named_tensors(batches))))
        readback.add(loss, note)
        readback.poll()
        is_due = unread and (_due(unread[0][0]) <= step or sum(size for _, size in unread) > _MOST_BYTES)
        if is_due or self.outcomes.failed or self._search:
            readback.wait()
        if self._search:
            self._end_search(*self._search)
        # A check may need every rank, so several make it at a step that does not depend on when each one reads.
        self._check_all(step if self.weights.strategy.world.size > 1 else math.inf)

    def synchronize(self) -> None:
        """Wait for the outcomes that are still on the device, and check them. Call this on every rank."""
        self.outcomes.readback.wait()
        self._check_all()

    def _note(self, step: int, batches: Sequence[Any], replay: Replay | None, loss: Any) -> None:
        outcomes = self.outcomes
        if self._unread:
            self._unread.popleft()
        overflowed, outcomes.overflowed = outcomes.overflowed, []
        bad_loss = loss is not None and not math.isfinite(loss) and (bool(overflowed) or not outcomes.failed)
        self.skipped_last = bool(overflowed) and self.state.scaling
        self.state.skipped += self.skipped_last
        if overflowed or bad_loss:
            self._in_a_row += bool(overflowed)
            self._bad_steps.append(
                _BadStep(step, batches, overflowed, bad_loss, self._in_a_row, self.state.scale.value, replay)
            )
        else:
            self._in_a_row = 0

    def _check_all(self, now: float = math.inf) -> None:
        try:
            while self._bad_steps and not self._search and _due(self._bad_steps[0].step) <= now:
                revision = self.revision()  # a replay in the check may be what finds the repair
                self._check(bad := self._bad_steps.popleft())
                is_late = self.outcomes.late and not self.auditor.widens
                if is_late and bad.overflowed and bad.step > self._searched_until:
                    self._start_search(bad, revision)
        except BaseException:
            self._go_on()
            raise

    def _start_search(self, bad: _BadStep, revision: int) -> None:
        """The next pass looks for an overflow to repair. Steps taken in the meantime must not stop the run first."""
        if not all(self.weights.strategy.world.gather(bad.routine)):
            self._search, self._searched_until = (revision, bad.scale), self._step + 1

    def _end_search(self, revision: int, scale: float) -> None:
        self._search = None
        repaired = any(self.weights.strategy.world.gather(self.revision() != revision))
        if repaired:  # so the overflows were no fault of the scale's
            self._bad_steps.clear()
            self._in_a_row = 0
            self.state.set_scale(max(scale, self.state.scale.value))

    def _check(self, bad: _BadStep) -> None:
        step, batches, overflowed, bad_loss, in_a_row, scale, replay = bad
        self.on_non_finite(bad.routine)
        scaling = self.state.scaling
        if overflowed and self.auditor.widens and self._cure(bad):
            return
        if overflowed and not scaling:
            self._stop(f"The {'loss' if bad_loss else 'gradient'} is not finite at step {step}", bad)
        if overflowed:
            self._last_skipped, self._skipped_in_run = bad, self._skipped_in_run + 1
            self.auditor.schedule.after_skip()
        if bad_loss:
            for batch in batches if scaling else ():
                if fault := tracing.input_fault(batch, self.plan, range_only=True):
                    raise PrectrainError(f"The loss is not finite at step {step}. {fault}")
        if any(self.weights.strategy.world.gather(bad_loss)) if overflowed else bad_loss:
            self._bad_losses.append(step)
            self.alerts.bad_loss(step, batches, replay, skipped=bool(overflowed))
        if len(self._bad_losses) == _MOST_BAD_LOSSES and self._bad_losses[0] > step - 100:
            self._stop(f"The loss was not finite in {_MOST_BAD_LOSSES} of the steps up to {step}", bad)
        if in_a_row >= _MOST_SKIPS_IN_A_ROW:
            self._stop(f"{in_a_row} steps in a row, up to step {step}, were skipped for non-finite gradients", bad)
        if overflowed and scale <= FLOOR:
            self.alerts.at_floor(step, batches, replay, overflowed)

    def _cure(self, bad: _BadStep) -> bool:
        scaling = self.state.scaling
        if self._start:
            self._start.mend_buffers()
        if not self.auditor.cure(bad.step, bad.replay):
            return False
        self._go_on()
        self._is_cured = self.skipped_last = True
        self.state.applied, self._in_a_row = False, 0
        self.state.skipped += not scaling
        if scaling and self.state.scaling:  # the step was no fault of the scale's
            self.state.set_scale(2 * bad.scale)
        return True

    def finish(self, steps: int) -> None:
        """Check a whole run of `steps` steps, which may have been too short for the limits above."""
        self._search, self._searched_until = None, self._step  # no pass is left to find a repair in
        self.synchronize()
        last, skipped = self._last_skipped, self._skipped_in_run
        self._last_skipped, self._skipped_in_run = None, 0
        if last and steps:
            if self._in_a_row >= steps and self._bad_losses:
                self._stop(f"All {steps} steps were skipped, as the loss was not finite", last)
            self.alerts.finish(steps, min(skipped, steps), last.batches, last.replay, last.overflowed)
        for name, param in self.weights.params.items():
            if param.requires_grad and not torch.nn.parameter.is_lazy(param) and not is_finite(param):
                advice = tracing.advice(self.plan, [name.rpartition(".")[0]])
                raise PrectrainError(f"The parameter {name!r} is not finite after the last step. {advice}")

    def _stop(self, what: str, bad: _BadStep) -> NoReturn:
        cause = self.alerts.cause(bad.step, bad.batches, bad.replay, bad.overflowed)
        raise PrectrainError(f"{what}. {cause}")
