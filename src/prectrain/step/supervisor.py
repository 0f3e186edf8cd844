"""Taking each step, and taking it again if it was not finite.

A CPU knows at once. Elsewhere the host runs ahead and learns it some steps later. The device has skipped every update
since, so the host rolls its own side back to that step, and from there both cases are the same.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from prectrain.audit import Auditor, advice, input_fault
from prectrain.base.errors import PrectrainError, warn
from prectrain.base.memory import is_out_of_memory
from prectrain.base.tensors import is_finite, named_tensors
from prectrain.memory.planner import Planner
from prectrain.optim.scale import FLOOR, highest_finite
from prectrain.parallel.world import World
from prectrain.passes.context import PrecisionContext
from prectrain.passes.outcome import Step, Trial
from prectrain.precision.plan import Plan
from prectrain.step import readback
from prectrain.step.savepoint import Savepoint, StepSaver
from prectrain.step.update import Applied, Updater

_MOST_BAD_STEPS = 20  # in 100
_MOST_BYTES = 2**30  # of batches and savepoints that are kept for steps whose outcome is unread


class Supervised(Protocol):
    """What a supervisor uses of the engine."""

    plan: Plan
    world: World
    context: PrecisionContext
    auditor: Auditor
    memory: Planner
    updater: Updater
    saver: StepSaver

    @property
    def trial(self) -> Trial: ...
    def run_passes(self, step: Step) -> list[object]: ...


class Listener(Protocol):
    """The loop's side of one step. If the step is taken again, so are these calls."""

    before_update: Callable[[], None] | None

    def count_steps(self, count: int) -> None: ...
    def record(self, results: list[Any]) -> Tensor | float | None:
        """Take what the passes have logged, and return the step's loss."""

    def end(self, attempt: "Attempt") -> None:
        """The step has been taken, though its outcome may still be on the device."""

    def conclude(self, attempt: "Attempt") -> None:
        """Its outcome is on the host, and final."""


@dataclass(slots=True)
class Attempt:
    """One try at a step. In a loop of the user's own, it is only an update, with no `step` and no `listener`."""

    number: int
    step: Step | None = None
    listener: Listener | None = None
    waits: bool = True  # whether the host waits for the outcome
    kept: int = 0  # the number of its updates that an earlier try has applied, as a GAN's first one
    start: Sequence[Savepoint] = ()
    updates: list[Applied] = field(default_factory=list)
    failed_at: int | None = None  # the first of those that the host knows to have been skipped
    loss: Tensor | float | None = None
    scale: dict[str, float] | None = None  # the loss scaler before it, while its outcome is unread

    @property
    def has_bad_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)


class Supervisor:
    """Attributes:
    current: the attempt whose passes are running.
    applied: whether the last step skipped no update, as a flag on the device until the host knows.
    """

    def __init__(self, engine: Supervised) -> None:
        self.engine, self.updater, self.scaler = engine, engine.updater, engine.updater.scaler
        self.current: Attempt | None = None
        self.applied: bool | Tensor = True
        self._turn = 0  # the number of updates that the current passes have come to
        self._on_cpu = engine.plan.device.type == "cpu"
        self._unread: deque[Attempt] = deque()
        self._unread_bytes = 0
        self._in_flight: tuple[int, readback.Readback] | None = None  # the oldest of those, and how many
        self._bad_steps: deque[int] = deque(maxlen=_MOST_BAD_STEPS)
        self._last_skipped: Attempt | None = None
        self._applied_in_run = False

    # Taking a step.

    def take(self, attempt: Attempt, wait: bool = False) -> None:
        """Run a step of `fit`, until it is finite or cannot be made so."""
        assert attempt.step
        assert attempt.listener
        attempt.waits = wait or self._on_cpu or self.scaler.is_untested or torch.is_anomaly_enabled()
        if attempt.waits and self._unread:
            self.synchronize()
        attempt.listener.count_steps(attempt.number - 1)
        while True:
            results = self.engine.memory.take(attempt.step, partial(self._try, attempt))
            attempt.loss = attempt.listener.record(results)
            if not attempt.waits or self.updater.finite or not self._recover(attempt):
                break
        self._end(attempt)

    def _try(self, attempt: Attempt) -> list[object]:
        """Run the passes. If they run out of memory, put back all that they have changed."""
        engine, strategy = self.engine, self.updater.strategy
        assert attempt.step
        attempt.start = engine.saver.save(attempt.step.micro_batches)
        del attempt.updates[attempt.kept :]
        self.current, self._turn, self.updater.is_stepping, attempt.failed_at = attempt, 0, False, None
        try:
            results = engine.run_passes(attempt.step)
        except Exception as error:
            if is_out_of_memory(error) or engine.world.size > 1:  # another rank may have run out
                attempt.kept = len(attempt.updates) if attempt.failed_at is None else attempt.failed_at
                self.abandon()
                _restore(attempt.start)
            raise
        finally:
            self.current = None
        strategy.release()
        engine.saver.learn(attempt.start)
        return results

    def update(
        self, names: Sequence[str], again: Callable[[], object] | None, correction: float = 1.0
    ) -> bool | Tensor:
        """Step the named optimizers, as a part of the current attempt. Return whether weights moved."""
        attempt, updater, moved = self.current, self.updater, False
        assert attempt
        if attempt.listener and (hook := attempt.listener.before_update):
            is_checked = self.scaler.enabled and attempt.waits  # an overflow is routine, and no business of a hook's
            if not is_checked or updater.are_finite():
                hook()
        for name in names:
            if self._turn < attempt.kept and attempt.updates[self._turn].name == name:
                updater.drop(name)
            elif applied := updater.step(name, correction, again, attempt.waits):
                if updater.finite is False and attempt.failed_at is None:
                    attempt.failed_at = len(attempt.updates)
                attempt.updates.append(applied)
            else:
                continue
            self._turn, moved = self._turn + 1, moved or updater.finite is not False
        if self.scaler.enabled and not self._on_cpu:  # a graph that replays the step needs one type
            return torch.full((), moved, device=self.engine.plan.device) & updater.finite
        return moved

    def take_own(
        self, names: Sequence[str], again: Callable[[], object] | None, correction: float, attempt: Attempt
    ) -> bool | Tensor:
        """Update in a loop of the user's own. Its batch cannot be taken again, so an overflow is not left unread."""
        attempt.waits = self._on_cpu or self.scaler.enabled or torch.is_anomaly_enabled()
        if attempt.waits:
            self.synchronize()
        self.current, self._turn = attempt, 0
        try:
            moved = self.update(names, again, correction)
        finally:
            self.current = None
        if attempt.waits and not self.updater.finite:
            self._recover(attempt)
        self._end(attempt)
        return moved

    def _end(self, attempt: Attempt) -> None:
        self.applied = self.updater.finite if not attempt.waits else attempt.failed_at is None
        if attempt.listener:
            attempt.listener.count_steps(attempt.number)
            self.updater.strategy.after_step(self.updater.weights.buffers)
        if attempt.waits:
            self._conclude(attempt)
        else:
            self._queue(attempt)
        if self.applied is not False:
            self.scaler.count_step()
        if attempt.listener:
            attempt.listener.end(attempt)

    def abandon(self) -> None:
        """Forget the passes that an error has cut short."""
        self.updater.discard()
        self.updater.strategy.abandon_step()
        self.updater.strategy.release()
        if not self._unread:
            self.updater.finite = True

    # Outcomes that are read late.

    def _queue(self, attempt: Attempt) -> None:
        self._unread.append(attempt)
        attempt.scale = self.scaler.state_dict()
        if attempt.step and self.engine.world.size == 1:  # several ranks have to read at the same step
            batches = named_tensors([each.batch for each in attempt.step.micro_batches])
            self._unread_bytes += sum(each.nbytes for each in attempt.start)
            self._unread_bytes += sum(each.numel() * each.element_size() for _, each in batches)

    def poll(self) -> None:
        """Act on the outcomes that are due, without making a GPU idle. Call this between steps, on every rank."""
        if not self._unread:
            return
        device, in_flight = self.engine.plan.device, self._in_flight[0] if self._in_flight else 0
        if self.updater.finite is False or self._unread_bytes > _MOST_BYTES:
            self.synchronize()
        elif len(self._unread) - in_flight >= readback.period(device, self._unread[0].number):
            self._receive()
            self._send()
            if not readback.overlaps(device):
                self._receive()

    def synchronize(self) -> None:
        """Wait for every outcome, and act on it. Call this on every rank."""
        while self._unread and not self.current:
            self._send()
            self._receive()

    def _send(self) -> None:
        values = [value for each in self._unread for value in (each.loss, *(update.norm for update in each.updates))]
        self._in_flight, self._unread_bytes = (len(self._unread), readback.Readback(values, self.engine.plan.device)), 0

    def _receive(self) -> None:
        if self._in_flight is None:
            return
        (count, sent), self._in_flight = self._in_flight, None
        values, arrived = iter(sent.read()), list(self._unread)[:count]
        for attempt in arrived:
            attempt.loss = next(values)
            attempt.updates = [each._replace(norm=next(values) or 0.0) for each in attempt.updates]
            failures = (index for index, each in enumerate(attempt.updates) if not math.isfinite(each.norm))
            attempt.failed_at = next(failures, None)
        for attempt in arrived:
            if not self._unread or self._unread[0] is not attempt:  # a cure has settled them all meanwhile
                return
            self._unread.popleft()
            if attempt.failed_at is None:
                self._conclude(attempt)
            else:
                self._go_back_to(attempt)
        if not self._unread and isinstance(self.updater.finite, Tensor):
            self.applied = self.updater.finite = True

    def _go_back_to(self, failed: Attempt) -> None:
        later, self._unread = list(self._unread), deque()
        for attempt in reversed(later):
            _roll_back(attempt.updates)
            _restore(attempt.start)
        _roll_back(failed.updates[failed.failed_at :])
        self.scaler.load_state_dict(failed.scale)
        failed.waits = True
        if failed.listener:
            failed.listener.count_steps(failed.number - 1)
        if self._recover(failed):
            self.take(failed, wait=True)
        else:
            self._end(failed)
        for attempt in later:
            if attempt.step:
                self.take(Attempt(attempt.number, attempt.step, attempt.listener), wait=True)
            else:
                self.scaler.skipped += 1

    # A step whose gradients were not finite.

    def _recover(self, attempt: Attempt) -> bool:
        """Return True once the step is worth another try, from its start. Or else skip it, or stop the run."""
        engine, step = self.engine, attempt.step
        if step:
            self.updater.discard()
        self.updater.finite, attempt.kept = True, attempt.failed_at or 0
        bad_loss = any(engine.world.gather(attempt.has_bad_loss))
        engine.context.raise_for_bad_ids()
        end = [Savepoint(each.places) for each in attempt.start]
        _restore(attempt.start)
        try:
            if step and self._find_cure(step, bad_loss):
                end = []
                return True
            self._give_up(attempt, bad_loss)
            return False
        finally:
            for ended, started in zip(end, attempt.start, strict=False):
                ended.restore()
                started.restore_non_finite()

    def _find_cure(self, step: Step, bad_loss: bool) -> bool:
        """A lower loss scale, or more layers in fp32."""
        engine, scaler = self.engine, self.scaler
        if scaler.enabled and not bad_loss and (scale := highest_finite(scaler.value, partial(self._is_finite, step))):
            scaler.set(scale)
            return True
        return engine.auditor.cure(step)

    def _is_finite(self, step: Step, scale: float) -> bool:
        outcome = self.engine.trial(
            step,
            self.engine.plan,
            scale=scale,
            keep=lambda name, grad: grad.sum(dtype=torch.promote_types(grad.dtype, torch.float32)),
        )
        return all(self.engine.world.gather(all(map(is_finite, outcome.grads.values()))))

    def _give_up(self, attempt: Attempt, bad_loss: bool) -> None:
        """fp16 can fail on a batch where fp32 would not, so under loss scaling one bad step does not stop the run."""
        engine, scaler, step = self.engine, self.scaler, attempt.step
        if not step and scaler.enabled and not bad_loss and scaler.value > FLOOR:
            scaler.set(scaler.value / 2)
        elif (step or not engine.auditor.cure(None)) and not scaler.enabled:
            self._stop(f"The {'loss' if bad_loss else 'gradient'} is not finite at step {attempt.number}", attempt)
        else:
            for each in step.micro_batches if step and bad_loss else ():
                if fault := input_fault(each.batch, engine.plan, range_only=True):
                    raise PrectrainError(f"The loss is not finite at step {attempt.number}. {fault}")
            what = "loss" if bad_loss else "gradient"
            self._count_bad(attempt, what)
            engine.auditor.warn_once(
                f"the training {what} is not finite at step {attempt.number}, which was skipped", step
            )
        self.scaler.skipped, self._last_skipped = self.scaler.skipped + 1, attempt

    def _count_bad(self, attempt: Attempt, what: str) -> None:
        self._bad_steps.append(attempt.number)
        if len(self._bad_steps) == _MOST_BAD_STEPS and self._bad_steps[0] > attempt.number - 100:
            self._stop(f"The {what} was not finite in {_MOST_BAD_STEPS} of the steps up to {attempt.number}", attempt)

    def _stop(self, what: str, attempt: Attempt) -> NoReturn:
        explanation = self.engine.auditor.explain(attempt.step)
        if attempt.listener:
            attempt.listener.count_steps(attempt.number)
        self.reset()
        raise PrectrainError(f"{what}. {explanation}")

    # Outcomes that are final.

    def _conclude(self, attempt: Attempt) -> None:
        if isinstance(attempt.loss, Tensor):
            attempt.loss = attempt.loss.item()
        if attempt.listener:
            attempt.listener.conclude(attempt)
        if attempt.failed_at is not None:
            return
        self._applied_in_run = True
        norm = float(attempt.updates[0].norm) if attempt.updates else None
        self.engine.auditor.observe(attempt.number, attempt.loss, norm, attempt.step)
        if attempt.has_bad_loss:
            self._note_bad_loss(attempt)

    def _note_bad_loss(self, attempt: Attempt) -> None:
        """Its gradients are finite, so the other ranks know nothing of it."""
        what = f"the training loss is not finite at step {attempt.number}"
        if self.engine.world.size == 1:
            self._count_bad(attempt, "loss")
            if not self.engine.auditor.cure(attempt.step):
                self.engine.auditor.warn_once(what, attempt.step)
        elif not self._bad_steps:
            self._bad_steps.append(attempt.number)
            warn(f"{what}. Its gradients are finite. Look for a batch in which every label is ignored.")

    def finish(self) -> None:
        """Check a whole run, which may have been too short for the limit on bad steps."""
        self.synchronize()
        last, applied = self._last_skipped, self._applied_in_run
        self._last_skipped, self._applied_in_run = None, False
        if last and last.step and not applied and any(self.engine.world.gather(last.has_bad_loss)):
            self._stop("Every step was skipped, as the loss was not finite", last)
        for name, param in self.updater.weights.params.items():
            if param.requires_grad and not torch.nn.parameter.is_lazy(param) and not is_finite(param):
                fix = advice(self.engine.plan)
                raise PrectrainError(f"The parameter {name!r} is not finite after the last step. {fix}")

    def reset(self) -> None:
        """Forget the steps so far, as the run goes on from a checkpoint or from an error."""
        self._unread.clear()
        self._bad_steps.clear()
        self._in_flight, self._unread_bytes = None, 0
        self.updater.finite, self.updater.is_stepping = True, False


def _restore(savepoints: Sequence[Savepoint]) -> None:
    for savepoint in savepoints:
        savepoint.restore()


def _roll_back(updates: Sequence[Applied]) -> None:
    for update in reversed(updates):
        if update.roll_back:
            update.roll_back()
