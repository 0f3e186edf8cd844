"""Auditing a run: shadowing the passes that are due, and acting on what they show."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prectrain.audit import cure, tracing
from prectrain.audit.findings import Fault, faults_of, merged
from prectrain.audit.ledger import Ledger
from prectrain.audit.schedule import Schedule
from prectrain.audit.shadow import Shadow
from prectrain.audit.shadowing import Audited, Replay, Shadows
from prectrain.audit.stalls import Updates, samples_of, stalls_since
from prectrain.audit.widening import widen
from prectrain.base.errors import PrectrainError
from prectrain.passes.context import NOTHING
from prectrain.precision.policy import PrecisionPolicy

_MOST_OWN_BLOCKS = 16  # after which an audit ends in a loop that never calls `step`


class Explanation(NamedTuple):
    text: str
    is_precision: bool  # whether fp32 would have been finite


class Auditor:
    """Owns the schedule of audits and the findings. An audit watches the real pass, and only widening and
    explaining NaN run a batch again.
    """

    def __init__(self, engine: Audited) -> None:
        self.engine, self.shadows = engine, Shadows(engine)
        self.schedule, self.ledger = Schedule(), Ledger()
        self._faults: list[Fault] | None = None  # of the step in progress, if it is an audited one
        self._evaluation_faults: list[Fault] = []  # that wait to be widened
        self._called: dict[str, None] = {}  # the modules that have run
        self._own: Shadow | None = None  # in the user's own loop, from a step's first block to its update
        self._own_blocks = 0
        self._own_cause: Explanation | None = None
        self._samples: dict[str, Tensor] = {}  # of the weights that no optimizer moves, at the last audit

    def start(self) -> None:
        """Begin to audit under a policy that the user has chosen."""
        self._chosen = self.engine.plan.policy
        if self.widens and self.engine.strategy.shards:
            raise PrectrainError(
                "audit=widen changes dtypes in mid-run, and under fsdp they are fixed. Use audit=raise, and "
                "start again with the override that it gives."
            )
        self.schedule.training = self.schedule.evaluation = True
        self.ledger.layers = []

    @property
    def widens(self) -> bool:
        return self._chosen.audit == "widen" and bool(self.engine.plan.halves)

    # The passes.

    @property
    def has_audited(self) -> bool:
        """Whether the step in progress is an audited one."""
        return self._faults is not None or self._own_blocks > 0

    def is_due(self, training: bool) -> bool:
        due = self.schedule.training if training else self.schedule.evaluation
        return due and bool(self.engine.plan.halves) and not self.shadows.is_watching

    def _new_shadow(self, trace: bool = False) -> Shadow | None:
        return None if self._chosen.audit == "off" else self.shadows.new(trace=trace)

    def run(self, run_pass: Callable[[], Any], training: bool) -> Any:
        """Return `run_pass()`, which is audited."""
        with self.shadows.watching(shadow := self._new_shadow()):
            result = run_pass()
        self._conclude(shadow, result, training, can_widen=True)
        return result

    @contextmanager
    def evaluation_unaudited(self) -> Iterator[None]:
        """Keep the audit of the first evaluation for after the block."""
        due, self.schedule.evaluation = self.schedule.evaluation, False
        try:
            yield
        finally:
            self.schedule.evaluation = due

    def forward(self, engine: Audited) -> AbstractContextManager[None]:
        """Return the context of `Trainer.autocast`. It holds on to `engine`, as it may outlive its Trainer."""
        if self.is_due(bool(self._own_blocks) or torch.is_grad_enabled()) and not engine.runner.scope.depth:
            return self._own_forward(engine)
        return engine.runner.forward()

    @contextmanager
    def _own_forward(self, engine: Audited) -> Iterator[None]:
        training = bool(self._own_blocks) or torch.is_grad_enabled()
        # There is no batch to replay here, so after a skipped step it is this pass that has to explain it.
        shadow = self._own or self._new_shadow(trace=self.schedule.skipped > 0)
        if training:
            self._own, self._own_blocks = shadow, self._own_blocks + 1
        with self.shadows.watching(shadow), engine.runner.forward():
            yield
        if not training:
            self._conclude(shadow, None, training, can_widen=False)
        elif self._own_blocks >= _MOST_OWN_BLOCKS:
            self._end_own_step()
            self._report(self.ledger.news(self._faults or []), self.schedule.step + 1)
            self._faults = None

    def backward(self) -> AbstractContextManager[None]:
        """Return a context for a backward pass, which the user's own loop may run outside `autocast`."""
        return self.shadows.watching(self._own) if self._own_blocks else NOTHING

    def update(self, step: Callable[..., bool | Tensor], *args: Any) -> bool | Tensor:
        """Return `step(*args)`, which updates the weights. No shadow sees it, but an audit sees whether they moved."""
        shadow, weights = self.shadows.current, self.engine.weights
        if not (shadow or self._own or self._faults is not None) or self._chosen.audit == "off":
            return step(*args)
        with shadow.paused() if shadow else nullcontext():
            rates = [group.get("lr", 1) for each in weights.optimizers for group in each.param_groups]
            updates = Updates(weights.params if weights.update == "nearest" and all(rates) else {})
            moved = step(*args)
            if (fault := updates.fault()) and moved:
                self._faults = [*(self._faults or []), fault]
        return moved

    def _end_own_step(self) -> None:
        shadow, self._own, self._own_blocks = self._own, None, 0
        self._conclude(shadow, None, training=True, can_widen=True)
        self._own_cause = self._explanation(shadow) if shadow else None

    def _conclude(self, shadow: Shadow | None, result: Any, training: bool, can_widen: bool) -> None:
        faults = []
        if shadow:
            self.shadows.finish(shadow, result)
            faults = self._faults_of(shadow)
        if training:
            self.schedule.training, self._faults = False, faults + (self._faults or [])
            return
        self.schedule.evaluation = False
        if can_widen and self.widens and self.engine.world.size == 1:  # other ranks may not be evaluating
            self._evaluation_faults = faults
        else:
            self._report(self.ledger.news(faults), self.schedule.step)

    def _faults_of(self, shadow: Shadow) -> list[Fault]:
        self._called |= dict.fromkeys(shadow.locator.called)
        return merged(faults_of(shadow.faults))

    # Between passes. `replay` runs a step's batches again, and there is none in the user's own loop.

    def after_step(self, step: int, replay: Replay | None) -> bool:
        """Act on this step's audit, if it had one. Return whether the plan has changed. Call it on every rank."""
        if self._own_blocks:
            self._end_own_step()
        self.schedule.after_step(step)
        faults, self._faults = self._faults, None
        if faults is None or self._chosen.audit == "off":
            return False
        faults = self._of_all_ranks(self.ledger.news(faults + self._unseen_stalls(faults), is_step=True))
        if self.widens:
            return self._widen(faults, step, replay if any(fault.can_replay for fault in faults) else None)
        self._report(faults, step, warn=self.engine.world.is_main)
        return False

    def _unseen_stalls(self, seen: list[Fault]) -> list[Fault]:
        weights, idle, named = self.engine.weights, self._idle(), {name for fault in seen for name in fault.suspects[0]}
        before, self._samples = self._samples, samples_of(idle)
        faults = stalls_since(before, idle, set(weights.params.values()) - weights.unstepped)
        return merged([fault for fault in faults if not named.issuperset(fault.suspects[0])])

    def _idle(self) -> dict[str, Tensor]:
        weights = self.engine.weights
        return {name: param for name, param in weights.params.items() if param in weights.unstepped}

    def cure(self, step: int, replay: Replay | None) -> bool:
        """Under `audit=widen`, widen what made a step non-finite, and return whether anything did."""
        if not self.widens or replay is None:
            return self.widens and self.after_step(step, replay)
        faults = self._faults_of(self.shadows.replay(replay))
        changed = self._widen(self._of_all_ranks(self.ledger.news(faults)), step, replay)
        self._faults = None if changed else self._faults
        return changed

    def cure_evaluation(self, replay: Replay, is_finite: bool) -> bool:
        """Under `audit=widen`, widen what spoils a batch of an evaluation, and return whether anything did."""
        faults, self._evaluation_faults = self._evaluation_faults, []
        if not faults and not is_finite and self.engine.world.size == 1:
            faults = self._faults_of(self.shadows.replay(replay))
        return self._widen(self.ledger.news(faults), self.schedule.step, replay)

    def _of_all_ranks(self, faults: list[Fault]) -> list[Fault]:
        parts = self.engine.world.gather((faults, list(self._called)))
        self._called = dict.fromkeys(name for _, called in parts for name in called)
        return merged([fault for own, _ in parts for fault in own])

    def _report(self, faults: list[Fault], step: int, warn: bool = True) -> None:
        if faults:
            plan = self.engine.plan
            self.ledger.layers += [name for fault in faults for name in fault.suspects[0]]
            policy = cure.untried(plan, self.ledger.layers, list(self._called), faults)
            self.ledger.add(faults, step, plan.policy, policy, warn=warn)

    def _widen(self, faults: list[Fault], step: int, replay: Replay | None) -> bool:
        if not faults:
            return False
        before, known = self.engine.plan.policy, self.ledger.layers
        faults = widen(self.shadows, faults, list(self._called), replay, known, self._of_all_ranks)
        after = self.engine.plan.policy
        if after == before:
            self.ledger.layers += [name for fault in faults for name in fault.suspects[0]]
        self.schedule.training |= replay is None  # the next step has to show whether that was enough
        self.ledger.add(faults, step, before, after, applied=True, warn=self.engine.world.is_main)
        return after != before

    def explain(self, step: int, replay: Replay | None) -> Explanation | None:
        """Say where these batches go non-finite on this rank, if they do again."""
        if replay is None:
            return self._own_cause
        shadow = self.shadows.replay(replay, trace=True, bounded=False)
        if self._chosen.audit != "off" and not self.widens:
            self._report(self.ledger.news(self._faults_of(shadow)), step, warn=False)
        return self._explanation(shadow)

    def _explanation(self, shadow: Shadow) -> Explanation | None:
        if (cause := shadow.non_finite) is None:
            return None
        plan, faults = self.engine.plan, self._faults_of(shadow)
        layers = [name for fault in faults for name in fault.suspects[0]]
        policy = cure.untried(plan, layers, list(self._called), faults) if faults else plan.policy
        text = f"{tracing.located(cause, shadow.locator.modules)} {tracing.remedy(cause, plan, policy)}"
        return Explanation(text, not cause.in_fp32)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        return {
            "chosen": self._chosen.to_dict(),
            "schedule": asdict(self.schedule),
            "samples": {name: self._samples[name] for name in self._idle() if name in self._samples},
            **self.ledger.state_dict(),
        }

    def _continues(self, state: Mapping[str, Any]) -> bool:
        """Whether a checkpoint's run began under this run's policy, and is audited in the same way."""
        return bool(state.get("audit")) and PrecisionPolicy(**state["audit"]["chosen"]) == self._chosen

    def policy_for(self, state: Mapping[str, Any]) -> PrecisionPolicy:
        """Return the policy under which to go on from a checkpoint: the one that its audits have widened."""
        return PrecisionPolicy(**state["policy"]) if self._continues(state) else self.engine.plan.policy

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._faults, self._own, self._own_blocks, self._samples = None, None, 0, {}
        if self._continues(state):
            self._samples = dict(state["audit"].get("samples", {}))
            self.schedule = Schedule(**state["audit"]["schedule"])
            self.ledger.load_state_dict(state["audit"])
        else:
            self.schedule = Schedule(state["global_step"], skipped=state["skipped_steps"])
