"""Learning-rate schedulers: built once the length of the run is known, and stepped only after real updates."""

import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from prectrain.base.errors import PrectrainError, did_you_mean, one_of, warn
from prectrain.base.types import StateDict
from prectrain.optim.update import Update
from prectrain.optim.warmup import total_keyword

_SCHEDULED = ("lr", "initial_lr", "momentum", "betas")  # the options that torch's schedulers write


class Schedules:
    def __init__(self, given: Any, interval: str, updates: Mapping[str, Update]) -> None:
        self.interval = one_of("scheduler_interval", interval, ("step", "epoch"))
        self.updates = updates
        optimizers = {name: update.optimizer for name, update in updates.items()}
        if given is not None and not optimizers:
            raise PrectrainError("A scheduler was given, but no optimizer. Pass optimizer= too.")
        self._factories = dict(given) if isinstance(given, Mapping) else dict.fromkeys(optimizers, given)
        self._factories = {name: factory for name, factory in self._factories.items() if factory is not None}
        self.schedulers: dict[str, Any] = {}
        self._totals: dict[str, int | None] = {}
        self._fresh: dict[str, dict[str, Any]] = {}  # each one's state as it was built, which shows its settings
        self._saved: dict[str, dict[str, Any]] = {}  # loaded before its scheduler could be built
        for name, factory in self._factories.items():
            if name not in optimizers:
                hint = did_you_mean(name, optimizers)
                raise PrectrainError(f"scheduler names {name!r}, which is no optimizer's name.{hint}")
            if isinstance(factory, LRScheduler) and factory.optimizer is optimizers[name]:
                self._adopt(name, factory)
            elif not callable(factory):
                raise PrectrainError(
                    f"scheduler must be a function of the optimizer, such as partial(StepLR, step_size=10), "
                    f"or a scheduler built on the same optimizer, but is a {type(factory).__name__}."
                )
            elif not total_keyword(factory):
                self._adopt(name, factory(optimizers[name]))

    def _adopt(self, name: str, scheduler: Any) -> None:
        self.schedulers[name], self._fresh[name] = scheduler, copy.deepcopy(scheduler.state_dict())

    def start(self, steps: int | None, epochs: int | None) -> None:
        """Build the schedulers that need the length of the run, or stretch them to a new one."""
        total = steps if self.interval == "step" else epochs
        for name, factory in self._factories.items():
            keyword = total_keyword(factory)
            if not keyword or (name in self.schedulers and self._totals[name] == total):
                continue
            if total is None:
                raise PrectrainError(
                    f"The scheduler needs {keyword}, but the length of this run is not known. Give it "
                    f"{keyword}= yourself, or call fit with max_steps= or with data that has a len()."
                )
            saved = self._state_of(name) if name in self.schedulers else self._saved.pop(name, None)
            groups = self.updates[name].optimizer.param_groups
            before = [dict(group) for group in groups]
            self._build(name, {keyword: total}, afresh=saved is not None)
            self._totals[name] = total
            if saved is None:
                continue
            if saved["total"] not in (None, total):
                warn(f"the schedule was planned for {saved['total']} {self.interval}s, and now spans {total}.")
            elif self._continues(name, saved):
                self.schedulers[name].load_state_dict(copy.deepcopy(saved["state"]))
                for group, old in zip(groups, before, strict=True):
                    group.update(old)
                continue
            self._advance(name, min(saved["done"] if "done" in saved else saved["state"]["last_epoch"], total))

    def _build(self, name: str, length: dict[str, int], afresh: bool) -> None:
        """With `afresh`, start from the options that the user gave, whatever a schedule has made of them."""
        update, factory = self.updates[name], self._factories.get(name)
        for group in update.optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        if afresh:
            for group, options in zip(update.optimizer.param_groups, update.configured, strict=False):
                group.pop("initial_lr", None)
                group.update(copy.deepcopy({key: options[key] for key in _SCHEDULED if key in options}))
        if isinstance(factory, LRScheduler):
            factory.load_state_dict(copy.deepcopy(self._fresh[name]))
        elif factory is not None:
            self._adopt(name, factory(update.optimizer, **length))

    def _continues(self, name: str, saved: StateDict) -> bool:
        """Whether `saved` is the state of a scheduler with this one's settings. If not, say so."""
        if saved["class"] is None:  # `load_state_dict` has said why
            return False
        kind, now, was = type(self.schedulers[name]).__name__, self._settings(name), saved["settings"]
        changes = [f"{key}={now[key]} (it was {was[key]})" for key in now if was.get(key, now[key]) != now[key]]
        if kind != saved["class"]:
            warn(f"{kind} takes over from the checkpoint's {saved['class']}, at the point that the run has reached.")
        elif changes:
            warn(f"{kind} goes on from the checkpoint with {', '.join(changes[:3])}.")
        return kind == saved["class"] and not changes

    def _settings(self, name: str) -> dict[str, str]:
        return {key: repr(value) for key, value in self._fresh[name].items()}

    def _advance(self, name: str, steps: int) -> None:
        for _ in range(0 if isinstance(self.schedulers[name], ReduceLROnPlateau) else steps):
            _step_quietly(self.schedulers[name])

    def after_update(self, name: str) -> None:
        if self.interval != "step" or name not in self._factories:
            return
        if name not in self.schedulers:
            self.start(None, None)
        scheduler, total = self.schedulers[name], self._totals.get(name)
        # The length of the data is an estimate, and past its total a schedule rises again, or raises.
        if not isinstance(scheduler, ReduceLROnPlateau) and (total is None or scheduler.last_epoch < total):
            scheduler.step()

    def rates(self) -> dict[str, float]:
        """Return the learning rates, under the names that they are logged by."""
        rates: dict[str, float] = {}
        for name, update in self.updates.items():
            key = "lr" if len(self.updates) == 1 else f"lr/{name}"
            for index, group in enumerate(update.optimizer.param_groups):
                if (rate := group.get("lr")) is not None:
                    rates.setdefault(key, float(rate))
                    if index or "name" in group:
                        rates[f"{key}/{group.get('name', index)}"] = float(rate)
        return rates

    def after_validation(self, row: Mapping[str, float]) -> None:
        for scheduler in self.plateaus:
            if "val/loss" not in row:
                raise PrectrainError("ReduceLROnPlateau follows val/loss, but eval_step returned no 'loss'.")
            scheduler.step(row["val/loss"])

    def after_epoch(self) -> None:
        for scheduler in self.schedulers.values():
            if self.interval == "epoch" and not isinstance(scheduler, ReduceLROnPlateau):
                _step_quietly(scheduler)

    @property
    def plateaus(self) -> list[ReduceLROnPlateau]:
        return [scheduler for scheduler in self.schedulers.values() if isinstance(scheduler, ReduceLROnPlateau)]

    def _state_of(self, name: str) -> StateDict:
        scheduler = self.schedulers[name]
        return {
            "class": type(scheduler).__name__,
            "total": self._totals.get(name),
            "settings": self._settings(name),
            "state": scheduler.state_dict(),
        }

    def state_dict(self) -> StateDict:
        return self._saved | {name: self._state_of(name) for name in self.schedulers}

    def load_state_dict(self, state: StateDict, reconfigured: Collection[str], done: int) -> None:
        """Go on as saved, or with new settings from where they would have led in the `done` steps or epochs.

        The optimizers are loaded first. `reconfigured` names those whose options the user has changed.
        """
        for name in self.updates:
            saved, factory = state.get(name), self._factories.get(name)
            if factory is None:
                if saved:
                    warn(f"the checkpoint's {saved['class']} is not in this run, so its learning rate is constant.")
                    self._build(name, {}, afresh=True)
                continue
            if saved is None and done:
                warn("the checkpoint has no scheduler, so this one starts at the point that the run has reached.")
            if saved is None or name in reconfigured:
                saved = {"class": None, "total": None}
            if total_keyword(factory):
                self.schedulers.pop(name, None)
                self._saved[name] = {**saved, "done": done}
            elif self._continues(name, saved):
                self.schedulers[name].load_state_dict(copy.deepcopy(saved["state"]))
            else:
                self._build(name, {}, afresh=True)
                self._advance(name, done)


def _step_quietly(scheduler: LRScheduler) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*before `optimizer.step")
        scheduler.step()
