"""A model and its optimizers, set up for a plan, a device and a strategy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError
from prectrain.base.modules import named_parameters
from prectrain.base.types import StateDict
from prectrain.graphs.selection import check_graphs
from prectrain.memory.errors import placing
from prectrain.optim.modes import OptimizerModes
from prectrain.optim.scale import LossScaler
from prectrain.optim.schedules import Schedules
from prectrain.optim.weights import LOSS, Weights
from prectrain.parallel.world import World
from prectrain.passes.context import PrecisionContext
from prectrain.passes.settings import Settings
from prectrain.precision import originals
from prectrain.precision.plan import Plan
from prectrain.rules.reporter import Reporter
from prectrain.step import checks, convert, optimizers
from prectrain.step.batch import BatchSpec, DeviceTransfer
from prectrain.step.groups import Groups
from prectrain.step.objective import Weighting
from prectrain.step.update import Updater


class Setup:
    """Owns the plan, the weights, the optimizers and the strategy. It runs none of the user's passes: `Engine` does."""

    plan: Plan

    def __init__(self, settings: Settings, device: torch.device, world: World) -> None:
        self.settings, self.device, self.world = settings, device, world
        check_graphs(settings, device)
        trained = convert.trained_modules(settings)
        trains = bool(optimizers.optimizers_by_name(settings.optimizer, trained))
        self.mover = DeviceTransfer(device)
        self.layout = BatchSpec(settings.inputs, settings.targets, self.mover.move)
        groups = Groups(settings.param_groups, trained)
        groups.freeze()
        convert.freeze(settings)
        if world.size > 1:
            world.agree("the Trainer", checks.settings_to_agree(settings, trained, device.type))
        plan = Plan.of(settings.policy, {"": settings.model, **settings.frozen}, device)
        old_names = {param: name for name, param in named_parameters(trained).items()}
        with placing(plan):
            unrounded = convert.convert(plan, trained, trains, world)
        try:
            self._build_optimizers(plan, trained, old_names, groups)
        except BaseException:  # a later Trainer starts from the user's own values
            params = named_parameters(trained)
            originals.keep({params[name]: value for name, value in unrounded.items()})
            raise
        self.weights.assign(unrounded)
        self.weights.note_frozen(self.weights.params)
        self.scaler = LossScaler(plan.loss_scaling)
        self.updater = Updater(self.weights, self.schedules, self.scaler)
        self.report = Reporter(plan.policy.repair == "strict", plan.roots)
        self.context = PrecisionContext(plan, self.report, trained.get(LOSS))
        self._follow(plan)
        convert.advise_on_fp8(plan, bool(settings.compile))

    def _build_optimizers(
        self, plan: Plan, trained: Mapping[str, nn.Module], old_names: Mapping[Tensor, str], groups: Groups
    ) -> None:
        settings = self.settings
        self.strategy = convert.strategy_for(settings.strategy, plan, self.world)
        self.weights = Weights(trained, plan, self.strategy)
        self.updates = optimizers.make_updates(settings.optimizer, self.weights, old_names, groups, plan)
        self.optimizers = {name: update.optimizer for name, update in self.updates.items()}
        if self.world.size > 1:
            self.world.agree("the optimizer", checks.optimizers_to_agree(self.updates))
        self.optimizer_modes = OptimizerModes([each.modes for each in self.updates.values() if each.modes])
        self.schedules = Schedules(groups.scheduler_for(settings.scheduler), settings.scheduler_interval, self.updates)

    def current_plan(self) -> Plan:
        """Return the plan with the frozen weights that a repair has upcast since it was made."""
        return self.context.amended(self.plan)

    def known_parameters(self) -> set[Tensor]:
        return {*self.weights.params.values(), *self.strategy.global_of.values(), *self.updater.params}

    def check_placed(self, device: torch.device | str) -> None:
        """Refuse a Trainer whose `device` or model has been changed in a way that it cannot follow."""
        if str(device) not in (str(self.device), self.device.type):
            raise PrectrainError(
                f"trainer.device was set to {device}, but this Trainer runs on {self.device}. "
                "Save a checkpoint, and load it in a new Trainer on that device."
            )
        checks.check_dtypes(self.current_plan(), self.weights.params)

    def logs(self) -> dict[str, float]:
        scaling = {"loss_scale": self.scaler.value, "skipped_steps": self.scaler.skipped}
        return self.schedules.rates() | (scaling if self.scaler.enabled else {})

    # Changes in mid-run.

    def change(self, **changes: Any) -> None:
        """Go on with other settings."""
        old, new = self.settings, replace(self.settings, **changes)
        has_loss_module = any(isinstance(each.loss_fn, nn.Module) for each in (old, new))
        if new.policy != old.policy or "frozen" in changes or (has_loss_module and new.loss_fn is not old.loss_fn):
            convert.freeze(new)
            plan = Plan.of(new.policy, {"": new.model, **new.frozen}, self.device)
            self.rebuild(replace(plan, savings=self.plan.savings), new)
        else:
            self.settings = new
            self._follow_settings()

    def rebuild(self, plan: Plan, settings: Settings | None = None) -> None:
        """Go on under another plan, from the same weights at the best precision held and the same optimizer state."""
        self.updater.discard()
        settings = replace(settings or self.settings, policy=plan.policy)
        trained, plan = convert.trained_modules(settings), self.context.amended(plan)
        with self.weights.converting(plan, trained), self.strategy.resharding(plan):
            convert.convert(plan, trained, trains=bool(self.updates))
        self.settings = settings
        optimizers.follow(self.updates, self.weights, plan)
        self.context.replan(plan, trained.get(LOSS))
        self._follow(plan)

    def adopt_additions(self) -> None:
        """Convert and train the parameters that the model has been given since."""
        if not self.known_parameters().issuperset(named_parameters(self.weights.modules).values()):
            self.rebuild(self.plan.under(self.plan.policy))

    def start_loss_scaling(self) -> None:
        self._set_plan(replace(self.plan, loss_scaling=True))

    def _set_plan(self, plan: Plan) -> None:
        self.plan = self.context.plan = plan
        self.scaler.enable(plan.loss_scaling)

    def _follow(self, plan: Plan) -> None:
        described = {name: how for name, update in self.updates.items() if (how := update.describe())}
        self.report.strict, self.report.roots = plan.policy.repair == "strict", plan.roots
        self._set_plan(replace(plan, updates=described))
        self._follow_settings()

    def _follow_settings(self) -> None:
        self.updater.clip_norm = self.settings.clip_norm
        self.weighting = Weighting(self.settings.model, self.settings.loss_fn, self.layout)

    # Checkpoints.

    def state_dict(self, trainable_only: bool = False) -> StateDict:
        return {
            "policy": self.plan.policy.to_dict(),
            "device": self.device.type,
            "rules": self.context.state_dict(),
            **self.weights.state_dict(trainable_only),
            "optimizers": {name: update.state_dict() for name, update in self.updates.items()},
            "schedulers": self.schedules.state_dict(),
            "loss_scale": self.scaler.state_dict(),
            "skipped_steps": self.scaler.skipped,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.context.load_state_dict(state.get("rules", {}))  # first, since it may upcast weights
        self.weights.load_state_dict(state)
        self.updater.discard()
        changed = [name for name, each in self.updates.items() if each.load_state_dict(state["optimizers"].get(name))]
        by_step = self.schedules.interval == "step"
        done = state["global_step"] - state["skipped_steps"] if by_step else state["epoch"]
        self.schedules.load_state_dict(state["schedulers"], changed, done)
        if torch.float16 in self.plan.halves and state["loss_scale"]:
            self.start_loss_scaling()
        self.scaler.load_state_dict(state["loss_scale"])
        self.scaler.skipped = state["skipped_steps"]
