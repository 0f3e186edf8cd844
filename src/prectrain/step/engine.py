"""Running the user's code: the steps of `fit`, evaluation, trials, and a loop of the user's own."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from torch.optim import Optimizer

from prectrain.audit import Auditor
from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.modules import named_parameters, patched
from prectrain.base.tensors import map_tensors, upcast_half, whole
from prectrain.base.torch_internals import function_mode_count
from prectrain.base.types import StateDict
from prectrain.graphs.selection import runner_for
from prectrain.memory.measure import Meter
from prectrain.memory.planner import Planner
from prectrain.parallel.world import World
from prectrain.passes.context import NOTHING
from prectrain.passes.outcome import Outcome, Step
from prectrain.passes.runner import Runner
from prectrain.passes.settings import Settings
from prectrain.passes.verification import verify
from prectrain.precision.plan import Plan
from prectrain.precision.savings import Savings
from prectrain.step import checks, objective
from prectrain.step.own_loop import OwnLoop
from prectrain.step.savepoint import Places, Savepoint, StepSaver
from prectrain.step.setup import Setup
from prectrain.step.supervisor import Attempt, Supervisor
from prectrain.step.trial import Collector, Keep, Sandbox, eager
from prectrain.step.update import Place

Weigh = Callable[[object], float | None]
_LONGEST_UNSURVEYED = 256  # steps


class Engine(Setup):
    """Runs passes on a model that is set up, and takes the calls of `backward` and `step` that they make.

    Attributes:
        owner: returns the Trainer, whose attributes are state that a step may change.
        logged: what the pass in progress has logged.
    """

    def __init__(self, settings: Settings, device: torch.device, world: World) -> None:
        super().__init__(settings, device, world)
        self.owner: Callable[[], Any] = lambda: None
        self.logged: dict[str, Any] = {}
        self.saver, self.own_loop = StepSaver(), OwnLoop(settings.accumulate)
        self._place: Place | None = None  # of the training pass in progress. None in a loop of the user's own.
        self._collector: Collector | None = None  # in a trial
        self._is_visible = True  # whether the user's code may look at `.grad`
        self._is_repeating = False  # whether the pass in progress is for an optimizer's closure
        self._written: set[Tensor] = set()  # the parameters that trials have seen the passes write to
        self._survey_at = 0  # the next step before which to look for what the user's code has changed
        proxy = weakref.proxy(self)  # a cycle would keep the model's memory until a collection
        self._make_runner = partial(runner_for, trial=partial(Engine.trial, proxy))
        self.runner = self._make_runner(self.settings, self.context, self.weights)
        self.supervisor, self.memory, self.auditor = Supervisor(proxy), Planner(proxy), Auditor(proxy)
        self.auditor.start()

    # What the loop calls.

    def session(self) -> AbstractContextManager[None]:
        """Return a context that holds the process-wide settings for many passes."""
        return self.context.session()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Return a context for the steps of one `fit`."""
        checks.check_model(self.owner().model, self.known_parameters())
        self._survey_at = 0
        try:
            with on_new_module(self._note_addition), on_new_parameter(self._note_addition):
                yield
        except BaseException:
            self.supervisor.abandon()
            self.weights.swap_back()
            raise
        finally:
            self._is_visible, self._survey_at = True, 0

    def train(self, attempt: Attempt, visible: bool) -> None:
        """Take a step. Its gradients are `visible` if the user's code runs between `backward` and the update."""
        step, self._is_visible = attempt.step, visible
        assert step
        self.weights.swap_back()
        self.optimizer_modes.train()
        self.memory.prepare(step)
        if self.scaler.is_untested:  # so this step may well be taken again
            self._survey_at = 0
        if attempt.number >= self._survey_at or self.runner.unverified or self.auditor.is_due:
            self._check(attempt.number, step)
        self.supervisor.take(attempt)
        self.auditor.after_step(attempt.number, self.supervisor.applied)
        self.supervisor.poll()

    def synchronize(self) -> None:
        """Wait for the outcomes that are still on the device, and act on them. Call this on every rank."""
        self.supervisor.synchronize()

    @property
    def updated(self) -> bool:
        """Whether an update has been cut short, so that its step cannot be taken again."""
        return self.updater.is_stepping

    def finish(self) -> None:
        self.supervisor.finish()
        self.optimizer_modes.eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self.world.size == 1:  # in the user's own loop, nothing else may report a step that the device has skipped
            self.synchronize()
        trained = self.weights.modules.values()
        modes = {module: module.training for root in trained for module in root.modules()}
        try:
            for root in (*trained, *self.plan.roots.values()):
                root.eval()
            with torch.no_grad(), self.session(), self.optimizer_modes.evaluating():
                yield
        finally:
            for module, training in modes.items():
                module.training = training
            self.strategy.release()

    def evaluate(self, step: Step, before: Callable[[], object] = lambda: None, audited: bool = True) -> Any:
        """Return what a step of one batch logs. `before` is called before each try, as it may run out of memory."""
        return self._without_update(step._replace(logs=True), before, self.world if audited else None)

    def predict(self, step: Step) -> object:
        return self._without_update(step, lambda: None, self.world if self.strategy.shards else World())

    def _without_update(self, step: Step, before: Callable[[], object], auditing: World | None) -> object:
        def attempt() -> object:
            before()
            return self.run_passes(step)[0]

        self.memory.prepare(step)
        if auditing:
            self.auditor.before_evaluation(step, auditing)
        return self.memory.take(step, attempt)

    # Checks before a step.

    def _check(self, number: int, step: Step) -> None:
        is_lazy = number == 1 and any(map(nn.parameter.is_lazy, self.weights.params.values()))
        if not is_lazy and (self.runner.unverified or self.auditor.is_due):  # a trial could not undo taking a shape
            self.synchronize()
            self.adopt_additions()
            if self.context.may_need_scaling:  # only a pass shows whether gradients go through a frozen fp16 module
                self.trial(step, self.plan)
                if any(self.world.gather(self.context.saw_fp16_gradient)):
                    self.start_loss_scaling()
            if self.runner.unverified and (plan := verify(step, self.runner, self.trial, self.world)):
                self.rebuild(plan)
            self.auditor.before_step(step)
        if number >= self._survey_at:
            self._survey(number)
            roots, trainer = [*self._roots(), *self.plan.roots.values()], self.owner()
            places = Places.of(roots, self.device, without=trainer.callbacks)  # those hear of each try
            if not is_lazy and (strays := self._strays()):
                self.trial(step, self.plan, around=checks.refusing_gradients(strays, trainer))
            self.saver.look_again(places)

    def _survey(self, number: int) -> None:
        """Look for what the user's code has changed, after twice as many steps each time."""
        self.adopt_additions()
        self.updater.look_again()
        self._survey_at = min(2 * number, number + _LONGEST_UNSURVEYED)

    def _note_addition(self, owner: nn.Module, name: str, value: object) -> None:
        if self._place is None and not self.strategy.shards:  # a pass may make a module only to call it
            self._survey_at = 0

    def _strays(self) -> set[Tensor]:
        return checks.trainable([*self._roots(), *self.plan.roots.values()], self.owner()) - self.known_parameters()

    def _roots(self) -> list[object]:
        """What holds the state of the user's code, besides the modules."""
        return [getattr(self.owner(), "__dict__", None), type(self.owner()), self.settings.loss_fn]

    # Passes.

    def run_passes(self, step: Step) -> list[Any]:
        """Run a step's method on each micro-batch, and return the results."""
        results, call, count = [], partial(self._pass, step), len(step.micro_batches)
        for number, each in enumerate(step.micro_batches, start=1):
            results.append(self.memory.run_pass(step, self.plan, each, number == count, call))
        return results

    def _pass(self, step: Step, batch: object, share: float, last: bool) -> Any:
        outer = self._place, self.logged
        self._place, self.logged = Place(share, last) if step.training else None, {}
        try:
            moved = batch if step.moved else self.owner().to_device(batch)
            method = step.method if self._collector else self.strategy.gathering(step.method)
            if step.training and not self._is_repeating and not self._collector:
                result = self.runner.train(method, moved, last, self.logged)
            else:
                result = self.runner.run(method, moved)
            return _logged(self.logged, result) if step.logs else result
        except (TypeError, AttributeError) as error:
            checks.explain_arrays(error, batch)
            raise
        finally:
            self._place, self.logged = outer

    def trial(self, step: Step, plan: Plan, **options: Any) -> Outcome:
        """See `outcome.Trial`. It saves memory beyond `plan` if it has to."""
        return self.memory.trial(step, plan, **options)

    def run_trial(
        self,
        step: Step,
        plan: Plan,
        *,
        scale: float | None = None,
        keep: Keep | None = None,
        around: AbstractContextManager[object] | None = None,
        compiled: bool = False,
        measure: bool = False,
    ) -> Outcome:
        is_own_plan, plan = plan is self.plan, self.context.amended(plan)
        if scale is None:
            scale = self.scaler.value if plan.loss_scaling else 1.0
        with Sandbox([*self._roots(), [each.batch for each in step.micro_batches]], self.weights, plan) as sandbox:
            collector, meter = Collector(sandbox, scale, keep), Meter(self.device) if measure else None
            with ExitStack() as stack:
                if compiled and is_own_plan:
                    runner, plan = self.runner, self.plan
                    sandbox.watch.save(self._written)
                else:
                    runner = Runner(self.context.fork(plan))
                    stack.enter_context(eager())
                    stack.enter_context(sandbox.watch)
                during = {"plan": plan, "context": runner.context, "runner": runner, "_collector": collector}
                stack.enter_context(patched([(self, key, value) for key, value in during.items()]))
                for context in (runner.context.session(), torch.set_grad_enabled(step.training), around, meter):
                    stack.enter_context(context or NOTHING)
                results = map_tensors(Tensor.detach, self.run_passes(step))
            outcome = collector.outcome(step, results, meter.peak if meter else None)
        params = named_parameters({**plan.roots, **self.weights.modules})
        self._written.update(params[name] for name in outcome.written)
        return outcome

    # What the Trainer's methods call.

    def to_device(self, batch: object) -> Any:
        if self._place is None and self.settings.accumulate > 1:
            self.own_loop.batch = batch
        return self.mover.move(batch)

    def scored(self, output: object, batch: object, taker: object) -> tuple[Any, ...]:
        """Return the arguments of `taker`, which is a loss or a metric."""
        scored = (output, *self.layout.targets(batch, taker))
        return map_tensors(upcast_half, scored) if self.plan.halves else scored

    @contextmanager
    def autocast(self, watch: Callable[[object], AbstractContextManager[object]]) -> Iterator[None]:
        """In the user's own loop, `watch` gives a context that finds out what the batch counts for."""
        if self._place or self._collector or self.context.depth:
            with self.runner.forward():
                yield
            return
        if trains := torch.is_grad_enabled():
            self._begin_own_step()
        watching = watch(self.own_loop.batch) if trains else NOTHING
        with self.memory.own_loop(), watching, self.auditor.recording(self.runner.forward()):
            yield

    def _begin_own_step(self) -> None:
        own = self.own_loop
        if own.start is None and self.updates:
            if own.steps + 1 >= self._survey_at or (own.sees_new_members() and not self.strategy.shards):
                self._survey(own.steps + 1)
                own.follow(self.weights.modules.values())
                checks.refuse_gradients(own.strays - self.known_parameters(), self.owner())
                own.strays = {each for each in self._strays() if each.grad is None}
            own.start = (Savepoint(own.buffers),) if self.plan.halves else ()

    def backward(self, loss: object, optimizer: Optimizer | str | None, retain: bool, weigh: Weigh) -> None:
        call = partial(self._backward, optimizer, retain, weigh)
        if not function_mode_count():
            return self.runner.around_backward(call, objective.loss_terms(loss)[0])
        with self.auditor.unrecorded(), self.context.lifted():
            self.runner.around_backward(call, objective.loss_terms(loss)[0])

    def _backward(self, optimizer: Optimizer | str | None, retain: bool, weigh: Weigh, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise PrectrainError(
                f"The loss at {user_line()} has no gradient, so nothing can train.\nBetween the weights and "
                "the loss lies a step that is not differentiable (argmax, round, a comparison, .detach(), "
                ".item(), NumPy or no_grad), or every parameter is frozen. Compute the loss on the raw scores."
            )
        names = self.updater.names(optimizer)
        if self._collector:
            run = partial(self.runner.backward, retain=retain)
            return self._collector.backward(run, loss, self.updater.inputs(names), self._place or Place(1.0, True))
        if self.context.saw_fp16_gradient and not self.plan.loss_scaling:
            self.start_loss_scaling()
        place = self._place or self._own_place(loss, optimizer, names, weigh)
        self.updater.backward(partial(self.runner.backward, retain=retain), loss, names, place, self._is_visible)

    def _own_place(self, loss: Tensor, optimizer: Optimizer | str | None, names: list[str], weigh: Weigh) -> Place:
        own = self.own_loop
        self._begin_own_step()
        self.auditor.before_backward(loss, partial(self.backward, optimizer=optimizer, retain=True, weigh=weigh))
        place = Place(*own.share(names[0], weigh(own.batch)))
        own.loss = loss.detach()
        if self.scaler.is_untested and not self.strategy.shards:
            self.updater.fit_scale(partial(self.runner.backward, retain=True), loss, names, place.share)
        return place

    def step(
        self, optimizer: Optimizer | str | None, count: Callable[[bool], int], closure: Callable[[], object] | None
    ) -> bool | Tensor:
        """Update, if an accumulation step has ended. In the user's own loop, `count` keeps the number of the step."""
        if self._is_repeating:
            return False
        names, place, attempt = self.updater.names(optimizer), self._place, self.supervisor.current
        passes = self._closure_passes(closure, optimizer, names) if closure else None
        if place and not place.last:
            return False
        if self._collector:
            self._collector.in_stages |= closure is not None
            self._collector.step([param for name in names for param in self.updates[name].params])
            return False
        if attempt and attempt.step and not passes and self.updater.takes_closures:
            passes = partial(self.run_passes, attempt.step)
        if attempt and not (passes or self.plan.halves or function_mode_count()):  # an fp32 step has nothing to lift
            return self.supervisor.update(names, None)
        with self.auditor.unrecorded(), self.context.lifted() as lifted, self.context.computing_in(torch.float32):
            again = passes and partial(self._repeat, passes, lifted.was_on)
            return self.supervisor.update(names, again) if attempt else self._own_step(names, again, count)

    def _own_step(self, names: list[str], again: Callable[[], object] | None, count: Callable[[bool], int]) -> Any:
        own = self.own_loop
        if (correction := own.close(names)) is None:
            return False
        counts = next(iter(self.updates)) in names
        attempt = Attempt(count(counts), start=own.start or (), loss=own.loss)
        own.start, own.loss, own.steps = None, None, own.steps + counts
        moved = self.supervisor.take_own(names, again, correction, attempt)
        if counts:
            self.auditor.after_step(attempt.number, self.supervisor.applied)
        self.supervisor.poll()
        return moved

    def _closure_passes(
        self, closure: Callable[[], object], optimizer: Optimizer | str | None, names: list[str]
    ) -> Callable[[], object]:
        """Return a function for the forward and backward passes of the user's closure, which has run if need be."""
        if self.settings.accumulate > 1:
            raise PrectrainError(
                f"step at {user_line()} was given a closure, which covers one batch, but accumulate is "
                f"{self.settings.accumulate}. Use fit without a closure, which evaluates the whole step again."
            )
        for name in names:
            self.updates[name].evaluates_again = self.updates[name].takes_closure

        def has_gradients() -> bool:
            return self._collector.has_gradients() if self._collector else self.updater.has_gradients(names)

        def passes() -> object:
            with torch.enable_grad(), self.runner.forward():
                loss = closure()
            if loss is not None and not has_gradients():
                self.backward(loss, optimizer, False, lambda _: 1.0)
            return loss

        if not has_gradients() and (loss := passes()) is not None and not self._collector:
            self.updater.note_loss(names, loss)
        return passes

    def _repeat(self, passes: Callable[[], object], mode: AbstractContextManager[object] | None) -> object:
        """Run passes from inside an optimizer's step as they ran outside it, with no update or log of their own."""
        during = [(self, "_place", Place(1.0, last=True)), (self, "logged", {}), (self, "_is_repeating", True)]
        with patched(during), torch.enable_grad(), mode or NOTHING:
            return passes()

    def true_gradients(self) -> dict[str, Tensor]:
        with self.auditor.unrecorded(), self.context.lifted():
            if self._collector:
                return self._collector.current()
            grads = self.updater.true_gradients(self.own_loop.correction)
            whole_grads = {param: whole(self.strategy.spread(grad, param)) for param, grad in grads.items()}
        return {name: whole_grads[param] for name, param in self.weights.params.items() if param in grads}

    # Changes in mid-run, and checkpoints.

    def change(self, **changes: Any) -> None:
        if self._collector:  # the real step is about to make the same change
            return
        self.synchronize()
        super().change(**changes)
        self.own_loop.accumulate, self._survey_at = self.settings.accumulate, 0
        self.runner.settings_changed()
        if "memory" in changes:
            self.memory.reset()

    def rebuild(self, plan: Plan, settings: Settings | None = None) -> None:
        self.synchronize()
        super().rebuild(plan, settings)
        self.runner, self._survey_at = self._make_runner(self.settings, self.context, self.weights), 0
        self.memory.reset()
        if settings:  # the user's own choice, and no cure
            self.auditor.start()

    def set_savings(self, savings: Savings) -> None:
        self._set_plan(replace(self.plan, savings=savings))
        self.runner.settings_changed()

    def state_dict(self, trainable_only: bool = False) -> StateDict:
        self.synchronize()
        own = {"audit": self.auditor.state_dict(), "memory": self.memory.state_dict()}
        return super().state_dict(trainable_only) | own

    def load_state_dict(self, state: StateDict) -> None:
        self.supervisor.reset()
        self.adopt_additions()
        if (policy := self.auditor.policy_for(state)) != self.plan.policy:
            self.rebuild(self.plan.under(policy))
        self.auditor.load_state_dict(state)
        self.memory.load_state_dict(state.get("memory", {}))
        self.own_loop, self._survey_at = OwnLoop(self.settings.accumulate), 0
        super().load_state_dict(state)


def _logged(logged: dict[str, Any], result: object) -> dict[str, Any]:
    """Add what a step method has returned to what it has logged."""
    if isinstance(result, Tensor | float | int):
        logged["loss"] = result
    elif isinstance(result, Mapping):
        logged.update(result)
    elif result is not None:
        logged.update(objective.loss_terms(result)[1])
    return logged
