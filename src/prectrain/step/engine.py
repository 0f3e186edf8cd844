"""A model set up for a policy, a device and a strategy, with everything that one training step needs."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.audit.auditor import Auditor
from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.modules import patched
from prectrain.base.tensors import map_tensors, whole, widen
from prectrain.graphs.selection import check_graphs, runner_for
from prectrain.memory import errors as memory
from prectrain.memory.measure import Meter
from prectrain.optim.modes import OptimizerModes
from prectrain.optim.scale import step_state
from prectrain.optim.schedules import Schedules
from prectrain.optim.weights import LOSS, Weights, named_parameters
from prectrain.parallel.world import World
from prectrain.passes import outcome
from prectrain.passes.context import Scope
from prectrain.passes.runner import Runner
from prectrain.passes.settings import Settings
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF
from prectrain.rules.mode import Lifted
from prectrain.rules.reporter import Reporter
from prectrain.step import agreement, convert, objective, trial
from prectrain.step.gradients import Gradients
from prectrain.step.groups import Groups
from prectrain.step.guard import Guard
from prectrain.step.layout import Layout
from prectrain.step.mover import Mover
from prectrain.step.optimizers import adopt_loss_parameters, make_updates, optimizers_by_name
from prectrain.step.own_loop import OwnLoop
from prectrain.step.weighting import Weighting


class MicroBatch(NamedTuple):
    """A batch's place in its accumulation window."""

    share: float  # of the step's gradient
    last: bool


class Engine:
    """Owns the plan, the weights, an update for each optimizer, the step state, the strategy and the runner.

    Attributes:
        micro_batch: that of the training pass in progress. None in a loop of the user's own.
        logged: what the pass in progress has logged.
        repeat: inside `fit`, runs the passes of the step in progress again.
    """

    plan: Plan
    scope: Scope
    runner: Runner

    def __init__(self, settings: Settings, device: torch.device, world: World) -> None:
        self.settings, self.device, self.world = settings, device, world
        check_graphs(settings, device)
        trained = convert.trained_modules(settings)
        trains = bool(optimizers_by_name(settings.optimizer, trained))
        self.mover = Mover(device)
        self.layout = Layout(settings.inputs, settings.targets, self.mover.move)
        groups = Groups(settings.param_groups, trained)
        groups.freeze()
        convert.freeze(settings)
        if world.size > 1:
            world.agree("the Trainer", agreement.setup(settings, trained, device.type))
        plan = Plan.of(settings.policy, {"": settings.model, **settings.frozen}, device)
        old_names = {param: name for name, param in named_parameters(trained).items()}
        unrounded = convert.to_be_rounded(plan) if trains else {}
        with memory.placing(plan):
            convert.place_all(plan, trained)
        if world.size > 1:
            unrounded = {name: value.to(device) for name, value in unrounded.items()}
            buffers = [buffer for module in trained.values() for buffer in module.buffers()]
            world.copy_from_main([*unrounded.values(), *named_parameters(trained).values(), *buffers])
        self.strategy = convert.strategy_for(settings.strategy, plan, world)
        self.weights = Weights(trained, plan.policy.update, self.strategy)
        self.updates = make_updates(settings.optimizer, self.weights, old_names, groups, plan)
        self.optimizers = {name: update.optimizer for name, update in self.updates.items()}
        if world.size > 1:
            world.agree("the optimizer", agreement.optimizers(self.updates))
        self.weights.assign(unrounded)
        self.weights.note_frozen(self.weights.params)
        self.schedules = Schedules(groups.scheduler_for(settings.scheduler), settings.scheduler_interval, self.updates)
        self.step_state = step_state(plan.loss_scaling, device)
        self.gradients = Gradients(self.weights, self.schedules, self.step_state, device)
        self.outcomes = self.gradients.outcomes
        # A cycle would keep the model's memory until a collection.
        self.auditor = Auditor(weakref.proxy(self))
        self.guard = Guard(self.gradients, plan, self.auditor)
        self.report = Reporter(plan.policy.repair == "strict", plan.roots)
        self.own_loop = OwnLoop(settings.accumulate)
        self.micro_batch: MicroBatch | None = None
        self.logged: dict[str, Any] = {}
        self.repeat: Callable[[], Any] | None = None
        self._repeating = False
        self.owner: Callable[[], Any] = lambda: None
        self.collector: trial.Collector | None = None
        self._written: set[Tensor] = set()
        self.optimizer_modes = OptimizerModes([each.modes for each in self.updates.values() if each.modes])
        self._follow(plan)
        self.auditor.start()
        convert.advise_on_fp8(plan, bool(settings.compile))

    # One pass, and one update.

    def to_device(self, batch: Any) -> Any:
        if self.micro_batch is None and self.settings.accumulate > 1:
            self.own_loop.batch = batch
        return self.mover.move(batch)

    def scored(self, output: Any, batch: Any, taker: Any) -> tuple[Any, ...]:
        """Return the arguments of `taker`, which is a loss or a metric."""
        scored = (output, *self.layout.targets(batch, taker))
        return map_tensors(widen, scored) if self.plan.halves else scored

    def run(self, method: Callable[[Any], Any], batch: Any, micro_batch: MicroBatch | None = None) -> dict[str, Any]:
        """Call a step method under the policy on a batch on the device. Return what it logged and returned."""
        self.micro_batch, self.logged = micro_batch, {}
        try:
            result = self.call(method, batch)
        finally:
            self.micro_batch = None
        if isinstance(result, (Tensor, float, int)):
            self.logged["loss"] = result
        elif isinstance(result, Mapping):
            self.logged.update(result)
        elif result is not None:
            self.logged.update(objective.loss_terms(result)[1])
        return self.logged

    def call(self, method: Callable[[Any], Any], batch: Any) -> Any:
        method = self.strategy.gathering(method)
        try:
            return self._audited_pass(method, batch)
        except (TypeError, AttributeError) as error:
            # Code that converts NumPy arrays by itself, as with torch.from_numpy or astype, gets them.
            if "Tensor" not in str(error) or (batch := self.mover.with_arrays(batch)) is None:
                raise
        return self._audited_pass(method, batch)

    def _audited_pass(self, method: Callable[[Any], Any], batch: Any) -> Any:
        training = self.micro_batch is not None
        try:
            if self.auditor.is_due(training):
                return self.auditor.run(partial(self._pass, method, batch), training)
            return self._pass(method, batch)
        except RuntimeError as error:
            if not memory.is_out_of_memory(error):
                raise
            raise memory.explained(error, self.plan, self.settings, self.weights, training) from error

    def _pass(self, method: Callable[[Any], Any], batch: Any) -> Any:
        if self.micro_batch is None:
            return self.runner.run(method, batch)
        return self.runner.train(method, batch, self.micro_batch.last, self.logged)

    def trial(
        self,
        step: outcome.Step,
        plan: Plan,
        *,
        scale: float | None = None,
        keep: trial.Keep | None = None,
        around: AbstractContextManager[object] | None = None,
        compiled: bool = False,
        measure: bool = False,
    ) -> outcome.Outcome:
        """See `outcome.Trial`."""
        if scale is None:
            scale = self.step_state.scale.value if plan.loss_scaling else 1.0
        roots = [getattr(self.owner(), "__dict__", None), self.settings.loss_fn]
        with trial.Sandbox(roots, self.weights, plan) as sandbox, ExitStack() as stack:
            collector, results = trial.Collector(sandbox, scale, keep), []
            if compiled and plan is self.plan:
                runner = self.runner
                sandbox.watch.save(self._written)
                watch: list[AbstractContextManager[object]] = []
            else:
                runner = Runner(Scope(plan, trial.QuietReporter(self.report), self.weights.modules.get(LOSS)))
                runner.scope.load_state_dict(self.scope.state_dict())
                watch = [trial.eager(), sandbox.watch]
            during = {"plan": plan, "scope": runner.scope, "runner": runner, "collector": collector, "logged": {}}
            stack.enter_context(patched([(self, *each) for each in (during | {"micro_batch": None}).items()]))
            for context in (runner.scope.session(), torch.set_grad_enabled(step.training), *watch):
                stack.enter_context(context)
            with around or nullcontext(), Meter(self.device) if measure else nullcontext() as meter:
                for index, (batch, share) in enumerate(step.micro_batches, start=1):
                    self.micro_batch = MicroBatch(share, index == len(step.micro_batches))
                    result = runner.run(step.method, trial.own_copy(self.move(batch)))
                    results.append(map_tensors(Tensor.detach, result))
                    if not step.training and isinstance(result, Mapping) and isinstance(result.get("loss"), Tensor):
                        collector.add_loss(result["loss"], share)
                    del result
            collector.step()
            stack.close()
            written = sandbox.written()
            self._written |= set(written.values()) - set(sandbox.stand_ins.values())
            grads = {name: widen(collector.grads.pop(name)) for name in list(collector.grads)}
            return outcome.Outcome(
                collector.loss, grads, sandbox.buffers(), results, list(written), meter and meter.peak
            )

    def synchronize(self) -> None:
        self.guard.synchronize()

    def session(self) -> AbstractContextManager[None]:
        return self.scope.session()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self.world.size == 1:  # in the user's own loop, nothing else may report a step that the device has masked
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

    def evaluate(self, step: outcome.Step, before: Callable[[], object] = lambda: None) -> dict[str, Any]:
        before()
        return self.run(step.method, self.move(step.micro_batches[0].batch))

    def predict(self, step: outcome.Step) -> object:
        return self.call(step.method, self.move(step.micro_batches[0].batch))

    def move(self, batch: Any) -> Any:
        owner = self.owner()
        return self.to_device(batch) if owner is None else owner.to_device(batch)

    def dry_run(self, train_step: Callable[[Any], Any], batch: Any) -> dict[str, Any]:
        """Run a checked training pass that changes nothing, so that a shadow can watch it."""
        buffers = [(buffer, buffer.clone()) for buffer in self.weights.buffers()]
        self.runner.check_next()
        try:
            with torch.enable_grad():
                return self.run(train_step, batch, MicroBatch(1.0, last=False))
        finally:
            self.strategy.release()
            self.gradients.discard()
            for buffer, saved in buffers:
                buffer.copy_(saved)

    def backward(
        self, loss: Any, optimizer: Optimizer | str | None, retain: bool, weigh: Callable[[Any], float | None]
    ) -> None:
        with Lifted(self.scope.mode), self.auditor.backward():
            total = objective.loss_terms(loss)[0]
            self.runner.around_backward(partial(self._backward, optimizer, retain, weigh), total)

    def _backward(
        self, optimizer: Optimizer | str | None, retain: bool, weigh: Callable[[Any], float | None], total: Tensor
    ) -> None:
        name = self.gradients.names(optimizer)[0]
        if self.collector and self.micro_batch:
            params = None if optimizer is None or len(self.updates) == 1 else self.updates[name].params
            return self.collector.backward(
                partial(self.runner.backward, retain=retain), total, params, *self.micro_batch
            )
        share, last = self.micro_batch or self._own_micro_batch(name, weigh)
        if self.scope.saw_fp16_gradient and not self.plan.loss_scaling:
            self._start_scaling()
        run = partial(self.runner.backward, retain=retain)
        self.gradients.backward(run, total, None if optimizer is None else name, share, last)

    def step(
        self, optimizer: Optimizer | str | None, count: Callable[[bool], int], closure: Callable[[], Any] | None = None
    ) -> bool | Tensor:
        """Update if a window has ended. In the user's own loop, `count` keeps the number of the step."""
        if self._repeating:
            return False
        if self.collector and self.micro_batch:
            if closure and (loss := closure()) is not None and self.collector.loss is None:
                self.backward(loss, optimizer, False, lambda _: 1.0)
            for name in self.gradients.names(optimizer) if self.micro_batch.last else ():
                self.collector.step(self.updates[name].params)
            return False
        again = self.repeat if self.micro_batch else None
        if closure:
            again = self._started(closure, optimizer)
        lifted = Lifted(self.scope.mode)
        with lifted, self.scope.computing_in(torch.float32):
            names = self.gradients.names(optimizer)
            evaluate = again and partial(self._evaluate, again, lifted)
            if self.micro_batch:
                return self.micro_batch.last and self.auditor.update(self.gradients.step, names, 1.0, evaluate)
            if (correction := self.own_loop.close(names)) is None:
                return False
            moved = self.auditor.update(self.gradients.step, names, correction, evaluate)
            self.guard.after_step(count(next(iter(self.updates)) in names), (), None)
            self.guard.before_step()
            return moved

    def _started(self, closure: Callable[[], Any], optimizer: Optimizer | str | None) -> Callable[[], Any]:
        """Return a function for the forward and backward passes of the user's closure, which has run if need be."""
        if self.settings.accumulate > 1:
            raise PrectrainError(
                f"step at {user_line()} was given a closure, which covers one batch, but accumulate is "
                f"{self.settings.accumulate}. Use fit without a closure, which evaluates the whole window again."
            )
        names = self.gradients.names(optimizer)
        for name in names:
            self.updates[name].evaluates_again = self.updates[name].takes_closure

        def passes() -> Any:
            with torch.enable_grad(), self.runner.forward():
                loss = closure()
            if loss is not None and not self.gradients.exist(names):
                self.backward(loss, optimizer, False, lambda _: 1.0)
            return loss

        if not self.gradients.exist(names):
            self.gradients.note_loss(names, passes())
        return passes

    def _evaluate(self, passes: Callable[[], Any], lifted: Lifted) -> Any:
        """Run passes from inside an optimizer's step as they ran outside it, with no update or log of their own."""
        micro_batch, logged = self.micro_batch, self.logged
        self.micro_batch, self.logged, self._repeating = MicroBatch(1.0, last=True), {}, True
        try:
            with torch.enable_grad(), self.scope.mode if lifted.was_on else nullcontext():
                return passes()
        finally:
            self.micro_batch, self.logged, self._repeating = micro_batch, logged, False

    def true_gradients(self) -> dict[str, Tensor]:
        if self.collector:
            return self.collector.current()
        with Lifted(self.scope.mode):
            grads = self.gradients.true(self.own_loop.correction)
            whole_grads = {param: whole(self.strategy.spread(grad, param)) for param, grad in grads.items()}
        return {name: whole_grads[param] for name, param in self.weights.params.items() if param in grads}

    def _own_micro_batch(self, name: str, weigh: Callable[[Any], float | None]) -> tuple[float, bool]:
        batch = self.own_loop.batch
        return self.own_loop.share(name, 1.0 if batch is None else weigh(batch))

    def _start_scaling(self) -> None:
        self.gradients.start_scaling()
        self._set_plan(replace(self.plan, loss_scaling=True))

    # Changes in mid-run.

    def current_plan(self) -> Plan:
        """Return the plan with the frozen weights that a repair has widened since it was made."""
        return self.scope.rulebook.frozen.amended(self.plan)

    def change(self, **changes: Any) -> None:
        """Go on with other settings."""
        old, new = self.settings, replace(self.settings, **changes)
        losses = [each.loss_fn for each in (old, new) if isinstance(each.loss_fn, nn.Module)]
        if new.policy != old.policy or "frozen" in changes or (losses and new.loss_fn is not old.loss_fn):
            convert.freeze(new)
            self.rebuild(Plan.of(new.policy, {"": new.model, **new.frozen}, self.device), new)
            self.auditor.start()
        else:
            self.settings = new
            self.runner.settings_changed()
            self._follow_settings()

    def rebuild(self, plan: Plan, settings: Settings | None = None) -> None:
        """Go on under another plan, from the same weights at the best precision held and the same optimizer state."""
        if self.strategy.shards:
            raise PrectrainError(
                "Under fsdp a model's layout is fixed. Save a checkpoint, and load it in a new Trainer."
            )
        self.guard.synchronize()
        self.gradients.discard()
        self.settings = replace(settings or self.settings, policy=plan.policy)
        weights, trained = self.weights, convert.trained_modules(self.settings)
        plan, remembered = self.scope.rulebook.frozen.amended(plan), self.scope.state_dict()
        precise = weights.values(name for name, param in weights.params.items() if param in weights.extra)
        precise, frozen = convert.to_be_rounded(plan) | precise, weights.frozen()
        convert.place_all(plan, trained, quiet=True)
        weights.modules, weights.params, weights.update = (trained, named_parameters(trained), plan.policy.update)
        weights.extra.clear()
        weights.assign(precise)
        weights.note_frozen(frozen & weights.params.keys())
        for update in self.updates.values():
            update.rebind({})
        adopt_loss_parameters(self.updates, weights)
        self.step_state.set_scaling(plan.loss_scaling)
        self._follow(plan)
        self.scope.load_state_dict(remembered)

    def _set_plan(self, plan: Plan) -> None:
        for update in self.updates.values():
            update.plan = plan
        described = {name: how for name, update in self.updates.items() if (how := update.describe())}
        self.plan = self.guard.plan = replace(plan, updates=described)

    def _follow(self, plan: Plan) -> None:
        self._set_plan(plan)
        self.report.strict, self.report.roots = plan.policy.repair == "strict", plan.roots
        self.scope = Scope(self.plan, self.report, self.weights.modules.get(LOSS))
        self.guard.on_non_finite = self.scope.after_non_finite
        self.guard.revision = partial(getattr, self.scope, "revision")
        self.runner = runner_for(self.settings, self.scope, self.weights)
        self._follow_settings()

    def _follow_settings(self) -> None:
        self.own_loop.accumulate, self.gradients.clip_norm = self.settings.accumulate, self.settings.clip_norm
        self.weighting = Weighting(self.settings.model, self.settings.loss_fn, self.layout)
        self.gradients.sum_in_fp32 = self.settings.accumulate > 1 and any(
            param.dtype in HALF for update in self.updates.values() for param in update.params
        )

    # Checkpoints.

    def state_dict(self, trainable_only: bool = False) -> dict[str, Any]:
        self.guard.synchronize()
        return {
            "policy": self.plan.policy.to_dict(),
            "device": self.device.type,
            "rules": self.scope.state_dict(),
            **self.weights.state_dict(trainable_only),
            "optimizers": {name: update.state_dict() for name, update in self.updates.items()},
            "schedulers": self.schedules.state_dict(),
            **self.step_state.state_dict(),
            "audit": self.auditor.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.guard.reset()
        if (policy := self.auditor.policy_for(state)) != self.plan.policy:
            self.rebuild(Plan.of(policy, self.plan.roots, self.device))
        self.auditor.load_state_dict(state)
        self.scope.load_state_dict(state.get("rules", {}))  # first, since it may widen weights
        self.weights.load_state_dict(state)
        self.gradients.discard()
        self.own_loop = OwnLoop(self.settings.accumulate)
        changed = [name for name, each in self.updates.items() if each.load_state_dict(state["optimizers"].get(name))]
        by_step = self.schedules.interval == "step"
        done = state["global_step"] - state["skipped_steps"] if by_step else state["epoch"]
        self.schedules.load_state_dict(state["schedulers"], changed, done)
        if torch.float16 in self.plan.halves and state["loss_scale"] and not self.plan.loss_scaling:
            self._start_scaling()
        self.step_state.load_state_dict(state)
