"""Taking each step within the memory that there is."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import torch

from prectrain.base.errors import warn
from prectrain.base.memory import is_out_of_memory
from prectrain.base.modules import patched
from prectrain.base.tensors import count_examples
from prectrain.base.types import Options, StateDict
from prectrain.memory import errors
from prectrain.memory.blocks import Survey
from prectrain.memory.errors import OutOfMemory
from prectrain.memory.limits import UNTRIED, HostLimit
from prectrain.memory.measure import footprint_of
from prectrain.memory.micro_batches import Call, run_in_parts
from prectrain.memory.saver import Saver
from prectrain.memory.search import NOT_FINITE, DoesNotFit, Fit, Search, count_elements, largest_batch
from prectrain.optim.weights import Weights
from prectrain.parallel.world import World
from prectrain.passes.outcome import MicroBatch, Outcome, Step, Trial
from prectrain.passes.runner import Runner
from prectrain.passes.settings import Settings
from prectrain.passes.verification import in_fp32
from prectrain.precision.plan import Plan
from prectrain.precision.savings import Savings, budget_of

Result = TypeVar("Result")
Size = list[int]  # the figures with which a step's memory grows

_NOTHING = Savings()
_TRAINING = ""
_GROWTH = 1.05  # of a size that has been tried, which is let pass untried
_RECHECKS = frozenset(4**power for power in range(1, 16))  # the steps at which a split is compared again


class Host(Protocol):
    """What a planner needs of the engine."""

    device: torch.device
    plan: Plan
    settings: Settings
    weights: Weights
    world: World
    runner: Runner
    updated: bool  # whether the attempt at a step has begun its update, and so cannot be taken again

    @property
    def run_trial(self) -> Trial: ...

    def set_savings(self, savings: Savings) -> None: ...


@dataclass
class _Choice:
    """What is settled for training, for evaluation or for prediction. They are apart, so none affects the others.

    Attributes:
        sizes: of the steps that were found to fit.
        expected: the bytes that the run was then expected to hold between steps.
        steps: how many the planner has seen to.
        is_short: whether a trial has run out of memory.
        for_trials: by a step's method, a size and the savings with which that fits in fp32, or None if none do.
    """

    savings: Savings = _NOTHING
    sizes: list[Size] = field(default_factory=list)
    expected: int = 0
    steps: int = 0
    is_short: bool = False
    for_trials: dict[str, tuple[Size, Savings | None]] = field(default_factory=dict)


class Planner:
    """Chooses savings as the `memory` setting asks, and takes a step again if it runs out."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._upcoming: Step | None = None  # which has been prepared and not yet taken
        self._trying: tuple[Savings, Survey | None] | None = None  # during a trial
        self._is_splitting = False
        self._warned: set[str] = set()
        self._start()

    def _start(self) -> None:
        host = self.host
        self._setting, self._budget = host.settings.memory, budget_of(host.settings.memory)
        self._plans_ahead = self._setting not in ("auto", "off")
        self._is_idle = False  # whether steps need nothing but the host's limit
        self._choices = {_TRAINING: _Choice()}
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or host.world.size)
        is_limited = host.device.type == "cpu" and self._setting != "off"
        self._limit = HostLimit(is_limited, self._plans_ahead, ranks)

    def reset(self) -> None:
        """Choose anew at the next step. If only the policy has changed, a step in progress keeps its savings."""
        if self._setting != self.host.settings.memory:
            self._start()
        vars(self).pop("_saver", None)
        self._choices = {key: _Choice(each.savings) for key, each in self._choices.items()}
        self._adopt(self._choices[_TRAINING], self._choices[_TRAINING].savings)

    @cached_property
    def _saver(self) -> Saver:
        return Saver(self.host.plan.roots, bool(self.host.weights.strategy.shards))

    def _choice(self, step: Step) -> _Choice:
        key = _TRAINING if step.training else getattr(step.method, "__name__", "evaluation")
        return self._choices.get(key) or self._choices.setdefault(key, _Choice())

    def _world(self, step: Step) -> World:
        """The ranks that have to choose alike."""
        return self.host.world if step.training or self.host.weights.strategy.shards else World()

    # Taking a step.

    def prepare(self, step: Step) -> None:
        """Choose savings ahead of a step, where "min" or a size asks for that. Call it once for each step."""
        self._upcoming = step
        if self._is_idle:
            return
        choice, weights = self._choice(step), self.host.weights
        choice.steps += 1
        if choice.steps <= 2 and (step.training or not self._choices[_TRAINING].steps):
            footprint = footprint_of(self.host.plan, weights, step.training)
            untried = max(footprint.held, UNTRIED) if choice.steps == 1 else 0
            self._limit.expect(untried + footprint.coming + footprint.update)
        elif step.training and not self._plans_ahead:
            self._is_idle = not any(each.savings for each in self._choices.values())
        if choice.steps == 1 and any(map(torch.nn.parameter.is_lazy, weights.params.values())):
            return  # a trial could not undo their taking a shape
        if step.training and choice.savings.micro_batches > 1 and choice.steps in _RECHECKS:
            self._recheck(step, choice)
        if (self._setting == "min" and not choice.sizes) or (self._budget and self._is_untried(step, choice)):
            self._choose(step, choice)
            choice.sizes.append(self._size_of(step))

    def take(self, step: Step, attempt: Callable[[], Result]) -> Result:
        """Return `attempt()`, which runs the passes of `step` and on an error puts back what they changed."""
        has_failed, self._upcoming = False, None
        while True:
            try:
                if step.training:
                    with self._limit:
                        return attempt()
                with _together(self._world(step)), self._limit:  # no update follows, at which the ranks would meet
                    return attempt()
            except Exception as error:
                if step.training and self.host.updated:
                    if is_out_of_memory(error):
                        raise self._explained(step, errors.first_line(error), "in the update") from error
                    raise
                failure = [error]
            cause = self._cause(step, failure)
            if self._setting == "off":
                raise self._explained(step, cause, 'with memory="off"')
            self._choose(step, self._choice(step), cause, has_failed)
            has_failed = True

    def _cause(self, step: Step, failure: list[Exception]) -> str:
        """Tell the other ranks of an error, and raise it. But if some rank has run out of memory, return how."""
        try:
            with _together(self._world(step)):
                raise failure.pop()  # no name may keep it, since its traceback holds the activations
        except OutOfMemory as error:
            cause = errors.first_line(error)
        if self._world(step).size > 1 and self.host.world.link.broken:
            raise self._explained(step, cause, "while other ranks were in a collective that cannot be withdrawn")
        gc.collect()
        return cause

    def _size_of(self, step: Step) -> Size:
        batch = largest_batch(step)
        trained = sum(param.requires_grad for param in self.host.weights.params.values())
        elements = count_elements(batch)
        return [elements, elements // max(count_examples(batch), 1), trained, min(len(step.micro_batches), 2)]

    def _is_untried(self, step: Step, choice: _Choice) -> bool:
        size = self._size_of(step)
        untried = not any(_is_within(size, each) for each in choice.sizes)
        if choice.steps == 2:  # before the first update, the optimizer's state could only be estimated
            untried |= self._search(step).footprint.held > choice.expected * _GROWTH
        return any(flag for (flag,) in self._world(step).exchange([untried]))

    # Choosing.

    def _search(self, step: Step, plan: Plan | None = None, world: World | None = None) -> Search:
        footprint = footprint_of(self.host.plan, self.host.weights, step.training)
        room = None if self._budget is None else self._budget - footprint.held
        plan, world, blocks = plan or self.host.plan, world or self._world(step), list(self._saver.blocks)
        return Search(partial(self._shared_trial, world), step, plan, world, blocks, footprint, room)

    def _choose(self, step: Step, choice: _Choice, cause: str | None = None, has_failed: bool = False) -> None:
        """Settle on savings that fit. `cause` is the device's error. If the step `has_failed` before, save more."""
        search, ran_out = self._search(step), cause is not None
        current = choice.savings if ran_out or choice.sizes else _NOTHING
        try:
            if self._setting == "min" and not ran_out:
                fit = search.smallest()
            elif not has_failed and (as_it_is := search.fit(current, ran_out)):
                fit = as_it_is
            else:
                fit = search.most(current) if self._setting == "min" else search.cheapest(current, ran_out)
        except DoesNotFit as failure:
            raise self._error_for(search, failure, cause) from None
        choice.expected, choice.for_trials = search.footprint.held + search.footprint.coming, {}
        if ran_out or (step.training and fit.savings and fit.savings != choice.savings):
            self._report(search, fit, ran_out)
        self._adopt(choice, fit.savings)

    def _recheck(self, step: Step, choice: _Choice) -> None:
        """A term of the loss that couples the examples may come in late, or show only on some batches."""
        verdict = self._search(step).compare_parts(choice.savings)
        if isinstance(verdict, Savings):
            self._adopt(choice, verdict)
        elif verdict not in (None, NOT_FINITE):
            self._adopt(choice, replace(choice.savings, micro_batches=1, shared_draws=False))
            self._warn_once(f"batches are no longer split to save memory, since {verdict}.")
            choice.for_trials = {}
            if self._budget:
                choice.sizes = []

    def _adopt(self, choice: _Choice, savings: Savings) -> None:
        choice.savings, self._is_idle = savings, False
        if choice is self._choices[_TRAINING] and savings != self.host.plan.savings:
            self.host.set_savings(savings)

    def _report(self, search: Search, fit: Fit, ran_out: bool) -> None:
        what = "the step" if search.step.training else "evaluation"
        why = f"{what} ran out of memory on {self.host.device}" if ran_out else f"with memory={self._setting!r}"
        if fit.savings:
            found = f"{why}, {'so it now' if ran_out else what} uses {search.described(fit)}"
            self._warn_once(found, about=f"{what}: {fit.savings}")
        else:
            self._warn_once(f"{why}, but fitted when it was taken again.")

    def _warn_once(self, message: str, about: str | None = None) -> None:
        if (about or message) not in self._warned and self.host.world.is_main:
            self._warned.add(about or message)
            warn(message)

    def _error_for(self, search: Search, failure: DoesNotFit, cause: str | None) -> OutOfMemory:
        fixes = []
        if cause is None and self._budget and (least := search.least()) is not None:
            fixes.append(f'memory="{errors.rounded_up(search.footprint.held + least)}", the least that would do')
        if failure.examples:
            fixes.append(f"a batch size of {failure.examples} with a larger accumulate, which may train differently")
        over_budget = cause is None and self._budget
        first = f"memory={self._setting!r} cannot be met." if over_budget else cause or "No trial of the step fits."
        split = f". The batch cannot be split, since {failure.why_whole}" if failure.why_whole else ""
        return self._explained(search.step, first, f"with every saving that leaves the result the same{split}", *fixes)

    def _explained(self, step: Step, cause: str, when: str, *fixes: str) -> OutOfMemory:
        host = self.host
        return errors.explained(cause, when, fixes, host.plan, host.settings, host.weights, step.training)

    # Trials.

    def trial(self, step: Step, plan: Plan, **options: Any) -> Outcome:
        """Run a `Trial` for someone else, within the memory.

        Where that is short, all the trials of one step have the same savings, so that they can be compared: those
        with which it fits in fp32, or under "min" its own.
        """
        choice = self._choice(step)
        if self._is_splitting:  # this one weighs a part of a batch
            savings = replace(self._trying[0] if self._trying else choice.savings, micro_batches=1, shared_draws=False)
        elif options.get("compiled"):  # this one is to run as the step does
            savings = choice.savings
        elif self._saves_in_trials(choice):
            savings = self._savings_for_trials(step, choice, self._world(step))
        else:
            return self._rescued_trial(step, plan, options)
        return self._run_trial(step, plan, savings, None, **options)

    def save_in_trials(self, step: Step) -> bool:
        """Call this on every rank once a trial has run out of memory. Return whether later ones will need less."""
        choice = self._choice(step)
        helps = self._setting == "auto" and not self._saves_in_trials(choice)
        choice.is_short |= helps
        return helps

    def _saves_in_trials(self, choice: _Choice) -> bool:
        return self._plans_ahead or bool(choice.savings) or choice.is_short

    def _rescued_trial(self, step: Step, plan: Plan, options: Options) -> Outcome:
        """Run a trial with no savings, and if it runs out of memory, again with some."""
        if self._setting == "off" or isinstance(options.get("around"), ContextDecorator):  # which is for one use
            return self._run_trial(step, plan, _NOTHING, None, **options)
        world = self.host.world if self.host.weights.strategy.shards else World()  # each trial gathers the shards
        with suppress(OutOfMemory), _together(world):
            return self._run_trial(step, plan, _NOTHING, None, **options)
        savings = self._savings_for_trials(step, replace(self._choice(step), for_trials={}), world)
        return self._run_trial(step, plan, savings, None, **options)

    def _savings_for_trials(self, step: Step, choice: _Choice, world: World) -> Savings:
        real = self._upcoming if self._upcoming and self._choice(self._upcoming) is self._choice(step) else None
        if real and (choice.savings or choice.sizes) and (self._setting == "min" or not self.host.plan.halves):
            return choice.savings
        step = real or step
        size, method = self._size_of(step), getattr(step.method, "__qualname__", "")
        is_known = method in choice.for_trials and _is_within(size, choice.for_trials[method][0])
        if not all(flag for (flag,) in world.exchange([is_known])):
            choice.for_trials[method] = size, self._fitting_in_fp32(step, world, is_real=real is not None)
        _, savings = choice.for_trials[method]
        if savings is None:
            raise OutOfMemory(f"A trial of the step in fp32 does not fit, with memory={self._setting!r}.")
        return savings

    def _fitting_in_fp32(self, step: Step, world: World, is_real: bool) -> Savings | None:
        """Outside a run's real steps, as for `tune`, a result is worth more than keeping to a size."""
        search = self._search(step, in_fp32(self.host.plan), world)
        footprint = search.footprint._replace(gradients={}, summed={}, update=0)  # a trial keeps only samples
        search = replace(search, footprint=footprint, room=search.room if is_real else None)
        try:
            is_least = self._setting == "min" or (self._budget and not is_real)
            return (search.smallest() if is_least else search.most()).savings
        except DoesNotFit:
            return None

    def _shared_trial(self, world: World, step: Step, plan: Plan, survey: Survey | None, **options: Any) -> Outcome:
        with _together(world):
            try:
                return self._run_trial(step, plan, plan.savings, survey, **options)
            finally:
                if self.host.weights.strategy.shards:  # a rank that fails alone soon closes the group that FSDP holds
                    world.exchange(())

    def _run_trial(self, step: Step, plan: Plan, savings: Savings, survey: Survey | None, **options: Any) -> Outcome:
        with patched([(self, "_trying", (savings, survey))]), self._limit:
            try:
                return self.host.run_trial(step, plan, **options)
            except Exception as error:
                if is_out_of_memory(error):
                    errors.drop_activations(error)
                raise

    # Passes.

    def run_pass(self, step: Step, plan: Plan, micro_batch: MicroBatch, last: bool, call: Call) -> object:
        """Return `call(batch, share, last)`, run with the savings for this step or trial."""
        if self._is_idle and not self._trying:
            return call(micro_batch.batch, micro_batch.share, last)
        savings, survey = self._trying or (self._choice(step).savings, None)
        if not savings and not self._plans_ahead:
            return call(micro_batch.batch, micro_batch.share, last)

        def saving(batch: object, share: float, last: bool) -> object:
            runner = self.host.runner
            with self._saver.in_force(savings, survey, runner.compiler if runner.may_compile(step.training) else None):
                return call(batch, share, last)

        if savings.micro_batches == 1:
            return saving(micro_batch.batch, micro_batch.share, last)
        with patched([(self, "_is_splitting", True)]):
            return run_in_parts(step, savings, plan.device, micro_batch, last, saving, self._world(step).size > 1)

    def own_loop(self) -> AbstractContextManager[None]:
        """Return the context for a pass of the user's own loop. That cannot be tried, so a size counts as "min"."""
        if not self._plans_ahead or self._saver.is_in_force:
            return nullcontext()
        return self._saver.in_force(Savings(chunked_loss=True, recomputed=tuple(self._saver.blocks)))

    # Checkpoints.

    def state_dict(self) -> StateDict:
        choice = self._choices[_TRAINING]
        savings = asdict(choice.savings) | {"recomputed": list(choice.savings.recomputed)}
        counts = {"sizes": [list(size) for size in choice.sizes], "expected": choice.expected, "steps": choice.steps}
        return {"setting": self._setting, "policy": self.host.plan.policy.name, "savings": savings, **counts}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on with the saved choice, so that a resume is exact. Under another setting or policy, choose anew."""
        if (state.get("setting"), state.get("policy")) == (self._setting, self.host.plan.policy.name):
            savings = Savings(**state["savings"] | {"recomputed": tuple(state["savings"]["recomputed"])})
            sizes = [list(size) for size in state["sizes"]]
            self._choices[_TRAINING] = _Choice(sizes=sizes, expected=state["expected"], steps=state["steps"])
            self._adopt(self._choices[_TRAINING], savings)
            self._limit.has_run_out |= bool(savings) and not self._plans_ahead


@contextmanager
def _together(world: World) -> Iterator[None]:
    """If the block runs out of memory on any rank, raise `OutOfMemory` on all."""
    with world.together("a step"), errors.as_out_of_memory():
        yield


def _is_within(size: Size, tried: Size) -> bool:
    return all(new <= old * _GROWTH for new, old in zip(size, tried, strict=True))
