"""Auditing a run: checking the steps that are due before they are taken, and acting on what that shows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from prectrain.audit.check import Check, History
from prectrain.audit.findings import (
    Fault,
    Finding,
    advice,
    first_non_finite,
    input_fault,
    one_per_line,
    percent,
    remedy,
)
from prectrain.audit.measure import sample
from prectrain.audit.readings import Audited, rows_of
from prectrain.audit.schedule import CheckSchedule, Jumps
from prectrain.audit.search import Search
from prectrain.audit.sites import Site, user_place
from prectrain.audit.tape import Tape
from prectrain.base.errors import PrectrainError, warn
from prectrain.base.types import StateDict
from prectrain.parallel.world import World
from prectrain.passes.outcome import Step
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, PrecisionPolicy

_NO_MEMORY = "audit: a check ran out of memory, even on fewer rows, so that step was not compared with fp32."
_NO_LABELS = (
    "A mean over no labels is NaN, so look for a batch in which every label is ignored. Leave it out, "
    "or have batch_weight return the number of labels that count."
)
_MOST_STRIDE = 64


class Explanation(NamedTuple):
    text: str
    is_precision: bool  # whether fp32 would have been finite


class Auditor:
    """Owns the schedule of checks and the findings. Call its methods on every rank, unless they take a `world`."""

    def __init__(self, engine: Audited) -> None:
        self.engine, self.schedule = engine, CheckSchedule()
        self.findings: list[Finding] = []
        self._tape: Tape | None = None
        self._tape_began = 0  # after so many steps
        self._jumped: Step | None = None
        self._has_checked_alone = False
        self._warned: set[str] = set()
        self._warnings = 0
        self._before_update: dict[str, Tensor] | None = None

    def start(self) -> None:
        """Begin to audit under a policy that the user has chosen."""
        self._chosen = self.engine.plan.policy
        self._advised: PrecisionPolicy | None = None  # the cure for the findings that the run has not taken
        self._history = History()
        self._is_on = self._chosen.audit != "off" and bool(self.engine.plan.halves)
        self.schedule.training = self.schedule.evaluation = True

    @property
    def widens(self) -> bool:
        return self._chosen.audit == "widen" and bool(self.engine.plan.halves)

    @property
    def is_due(self) -> bool:
        """Whether the next step of training is checked."""
        return self._is_on and self.schedule.training

    # The steps of `fit`, and evaluation.

    def before_step(self, step: Step) -> None:
        """Check a step if that is due. The engine may be under another plan afterwards."""
        if not self.is_due or self._has_lazy_weights():
            return
        jumped, self._jumped, self._tape, self.schedule.training = self._jumped, None, None, False
        # A fault that only some batches have shows in the one that jumped, and need not in the next.
        self._audit(jumped or step, self._history, self.schedule.step + 1, self.engine.world)
        self._sample_weights()

    def after_step(self, number: int, applied: bool | Tensor = True) -> None:
        if not self._is_on:
            self.schedule.step = number
            return
        if self._before_update is not None:
            before, self._before_update = self._before_update, None
            self._check_update(before, number, bool(applied))
        # A cure would invalidate a graph that another optimizer has yet to use, as a GAN's generator does.
        if self._tape and (self._tape.is_full or number > self._tape_began + 1):
            self._end_tape()
        self.schedule.after_step(number, self.engine.world)

    def observe(self, number: int, loss: float | None, norm: float | None, step: Step | None = None) -> None:
        """Take in a step's figures, whenever they reach the host."""
        if self._is_on and self.schedule.observe(loss, norm):
            self._jumped = step

    def before_evaluation(self, step: Step, world: World) -> None:
        """Check the first batch that is evaluated. `world` holds the ranks that are evaluating."""
        is_alone = world.size < self.engine.world.size
        is_due = self._is_on and self.schedule.evaluation and not (is_alone and self._has_checked_alone)
        if is_due and not self._has_lazy_weights():
            self.schedule.evaluation = self._has_checked_alone = is_alone  # the ranks' schedules have to agree
            self._audit(step, History(), self.schedule.step, world)

    def cure(self, step: Step | None, world: World | None = None) -> bool:
        """Under `audit=widen`, upcast what made a step non-finite, and return whether to take it again."""
        world = world or self.engine.world
        if step is None:  # in the user's own loop, only a step that is due has been recorded
            self.schedule.training = True
            return bool(self._tape) and self.widens and self._audit_tape()
        if not self.widens or world.size < self.engine.world.size:
            return False
        history = replace(self._history if step.training else History(), stride=1)  # any row may be the cause
        return self._audit(step, history, self.schedule.step + step.training, world)

    def _has_lazy_weights(self) -> bool:
        """A trial would initialise them."""
        return any(map(nn.parameter.is_lazy, self.engine.weights.params.values()))

    def _audit(self, step: Step, history: History, number: int, world: World) -> bool:
        """Check a step, and return whether the plan has changed."""
        engine = self.engine
        plan = engine.plan.under(self._advised) if self._advised else engine.plan
        if not plan.halves:
            return False
        check, faults = self._checked(step, plan, history, world)
        if not faults:  # if the step raises an error, it is about to do so again
            return False
        search = Search(plan, faults, check.called, check.faults_left)
        if search.policy == plan.policy and check.is_out_of_memory:
            what = f"At step {number}, {faults[0].describe()}, and the search for a cure ran out of memory."
            raise PrectrainError(f"{what} Pass a smaller batch to prectrain.diagnose, or to go on, set audit=off.")
        is_together, is_cured = world.size == engine.world.size, search.policy != plan.policy
        applied = self.widens and is_together and is_cured
        self._report(search.faults, number, search.policy if is_cured else engine.plan.policy, applied)
        if applied:
            engine.rebuild(plan.under(search.policy))
        elif is_together and is_cured:
            self._advised = search.policy
        return applied

    def _checked(self, step: Step, plan: Plan, history: History, world: World) -> tuple[Check, list[Fault] | None]:
        """Return a check and its faults. If it runs out of memory, try again with savings, and with fewer rows."""
        while True:
            check = Check(self.engine, step, history, world)
            faults = check.faults(plan, ours=check.fit_memory(plan))
            if faults or not check.is_out_of_memory:
                return check, faults
            if world.size == self.engine.world.size and self.engine.memory.save_in_trials(step):
                continue
            stride = 2 * max(history.stride, 1)
            if stride > _MOST_STRIDE or any(world.gather(rows_of(step, stride) is None)):
                self._warn(_NO_MEMORY, _NO_MEMORY)
                return check, None
            history.stride = stride

    def _report(self, faults: list[Fault], number: int, cure: PrecisionPolicy, applied: bool) -> None:
        policy = self.engine.plan.policy
        found = [Finding.of(fault, number, policy, cure, applied) for fault in one_per_line(faults)]
        known = {(each.where, each.origin, each.fix) for each in self.findings}
        news = [each for each in found if (each.where, each.origin, each.fix) not in known]
        self.findings += news
        if policy.audit == "raise" or (self.widens and cure == policy):
            self.schedule.training = True  # or a second `fit` would get past it
            raise PrectrainError("\n".join([*map(str, found), "To go on regardless, set audit=warn."]))
        if self.engine.world.is_main:
            for each in news:
                warn(f"audit: {each}")

    # update=nearest, whose loss no gradient shows. It is the user's own choice, so it is never undone.

    def _sample_weights(self) -> None:
        weights = self.engine.weights
        groups = [group for each in weights.optimizers for group in each.param_groups]
        if self._chosen.update == "nearest" and all(group.get("lr", 1) for group in groups):
            tables = {id(m.weight) for m in weights.modules[""].modules() if isinstance(m, nn.Embedding)}
            params = {name: p for name, p in weights.params.items() if p.requires_grad and id(p) not in tables}
            self._before_update = {name: sample(p) for name, p in params.items() if p.dtype in HALF and p.numel()}

    def _check_update(self, before: Mapping[str, Tensor], number: int, applied: bool) -> None:
        params = self.engine.weights.params
        standing = {name: float((sample(params[name]) == old).float().mean()) for name, old in before.items()}
        count = sum(params[name].numel() for name in before)
        share = min(self.engine.world.gather(sum(standing[name] * params[name].numel() / count for name in before)))
        if applied and share > 0.5 and not any("update=auto" in each.fix for each in self.findings):
            site = Site("the update", *user_place(), max(standing, key=standing.__getitem__).rpartition(".")[0])
            what = f"leaves {percent(share)} of the weights where they were, as update=nearest rounds their steps away"
            cure = replace(self.engine.plan.policy, update="auto")
            self._report([Fault.at(site, what, share)], number, cure, applied=False)

    # A loop of the user's own has no Step. One is recorded, and checked after its update.

    def recording(self, forward: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """Return the context of an outermost `Trainer.autocast`, given the one that runs under the policy."""
        if self._tape and self._tape.is_full and self.schedule.step > self._tape_began and not self._has_gradients():
            self._end_tape()
        trains = bool(self.engine.weights.optimizers)
        is_due = self._is_on and (self.schedule.training if trains else self.schedule.evaluation)
        if not is_due or self._has_lazy_weights():
            return forward
        return self._recording(forward, trains) if self._tape or not trains or torch.is_grad_enabled() else forward

    @contextmanager
    def _recording(self, forward: AbstractContextManager[None], trains: bool) -> Iterator[None]:
        plan, weights = self.engine.plan, self.engine.weights
        tape = self._tape or Tape({**plan.roots, **weights.modules}, plan.device, len(weights.optimizers) or 1)
        if trains and not self._tape:
            self._tape, self._tape_began = tape, self.schedule.step
            self._sample_weights()
        with forward, tape.recording():
            yield
        if not trains and not torch.is_grad_enabled():
            self.before_evaluation(tape.step(), World())

    def unrecorded(self) -> AbstractContextManager[None]:
        """Return a context for `backward` and `step`, which the user's own loop may call inside `autocast`."""
        return self._tape.paused() if self._tape else nullcontext()

    def _has_gradients(self) -> bool:
        return any(param.grad is not None for param in self.engine.weights.params.values())

    def _end_tape(self) -> None:
        self._audit_tape()
        self._tape, self.schedule.training = None, False

    def _audit_tape(self) -> bool:
        assert self._tape
        with self.unrecorded():
            return self._audit(self._tape.step(), self._history, self._tape_began + 1, self.engine.world)

    def before_backward(self, loss: Tensor, again: Callable[[Tensor], None]) -> None:
        """Take note of a backward pass in the user's own loop. `again` runs the same one from another loss."""
        if self._tape:
            self._tape.add_backward(loss, again)

    # Non-finite values.

    def cause(self, step: Step | None, world: World | None = None) -> Explanation | None:
        """Return where a step goes non-finite, if it does again. None stands for that of the user's own loop."""
        if step is None and self._tape:
            step = self._tape.step()
        with self.unrecorded():
            return step and self._cause(step, world or self.engine.world)

    def _cause(self, step: Step, world: World) -> Explanation | None:
        plan = self.engine.plan
        inputs = world.gather([input_fault(each.batch, plan) for each in step.micro_batches])
        if fault := next(filter(None, chain.from_iterable(inputs)), None):
            return Explanation(fault, is_precision=True)
        check = Check(self.engine, step, History(), world)
        shadow = check.shadow(plan, trace=True)
        own = None
        if cause := shadow.flow.non_finite:
            own = first_non_finite(cause, shadow.locator.modules), cause.in_fp32, cause.value.site.op
        if (found := next(filter(None, world.gather(own)), None)) is None:
            return None
        text, in_fp32, op = found
        if op.startswith("nll_loss") and in_fp32:
            return Explanation(f"{text} {_NO_LABELS}", is_precision=False)
        if not plan.halves or not (faults := check.faults(plan)):
            return Explanation(f"{text} {advice(plan, in_fp32=True)}", is_precision=False)
        cure = Search(plan, faults, check.called, check.faults_left).policy
        return Explanation(f"{text} {remedy(plan.policy, cure)}", is_precision=True)

    def explain(self, step: Step | None) -> str:
        """Say where a step goes non-finite, and what to try."""
        found = self.cause(step)
        return found.text if found else advice(self.engine.plan)

    def warn_once(self, what: str, step: Step | None, world: World | None = None) -> None:
        """Say `what` with its cause, which is looked for at the 1st, 4th, 16th, ... call."""
        self._warnings += 1
        if self._warnings in (4**n for n in range(12)):
            self.say_once(what, self.cause(step, world))

    def say_once(self, what: str, cause: Explanation | None) -> None:
        text = cause.text if cause else f"It was finite when run again, or could not be. {advice(self.engine.plan)}"
        self._warn(text, f"{what}. {text}")

    def _warn(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warn(message)

    # Checkpoints.

    def state_dict(self) -> dict[str, object]:
        return {
            "chosen": self._chosen.to_dict(),
            "advised": self._advised and self._advised.to_dict(),
            "findings": [each.to_dict() for each in self.findings],
            "checks": asdict(self.schedule),
            "history": asdict(self._history),
        }

    def _began_under(self, state: StateDict) -> PrecisionPolicy | None:
        return PrecisionPolicy(**state["audit"]["chosen"]) if state.get("audit") else None

    def policy_for(self, state: StateDict) -> PrecisionPolicy:
        """Return the policy under which to go on from a checkpoint: if it began as this run did, the widened one."""
        return PrecisionPolicy(**state["policy"]) if self._began_under(state) == self._chosen else self._chosen

    def load_state_dict(self, state: StateDict) -> None:
        began, saved = self._began_under(state), state.get("audit", {})
        self.schedule, self._history, self._advised = CheckSchedule(state["global_step"]), History(), None
        self._tape = self._jumped = None
        if began and replace(began, audit=self._chosen.audit) == self._chosen:
            self.findings = [Finding.from_dict(each) for each in saved["findings"]]
        if began == self._chosen and "checks" in saved:  # format 2 has none, and its next step is checked
            series = {key: Jumps(**saved["checks"][key]) for key in ("loss", "norm")}
            self.schedule, self._history = CheckSchedule(**saved["checks"] | series), History(**saved["history"])
            self._advised = saved["advised"] and PrecisionPolicy(**saved["advised"])
            if self.schedule.step < state["global_step"]:  # it was saved at the end of a step
                self.schedule.after_step(state["global_step"], self.engine.world)
