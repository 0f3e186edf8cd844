"""Learning-rate schedulers: built once the length of the run is known, and stepped only after real updates."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from prectrain.base.errors import PrectrainError, did_you_mean, notice, one_of

TOTAL_KEYWORDS = ("total_steps", "T_max", "num_training_steps")


class Schedules:
    def __init__(self, given: Any, interval: str, optimizers: Mapping[str, Optimizer]) -> None:
        self.interval = one_of("scheduler_interval", interval, ("step", "epoch"))
        self.optimizers = optimizers
        if given is not None and not optimizers:
            raise PrectrainError("A scheduler was given, but no optimizer. Pass optimizer= too.")
        self._factories = dict(given) if isinstance(given, Mapping) else dict.fromkeys(optimizers, given)
        self._factories = {name: factory for name, factory in self._factories.items() if factory is not None}
        self.schedulers: dict[str, Any] = {}
        self._totals: dict[str, int | None] = {}
        self._saved: dict[str, dict[str, Any]] = {}  # loaded before its scheduler could be built
        for name, factory in self._factories.items():
            if name not in optimizers:
                hint = did_you_mean(name, optimizers)
                raise PrectrainError(f"scheduler names {name!r}, which is no optimizer's name.{hint}")
            if isinstance(factory, LRScheduler) and factory.optimizer is optimizers[name]:
                self.schedulers[name] = factory
            elif not callable(factory):
                raise PrectrainError(
                    f"scheduler must be a function of the optimizer, such as partial(StepLR, step_size=10), "
                    f"or a scheduler built on the same optimizer, but is a {type(factory).__name__}."
                )
            elif not _total_keyword(factory):
                self.schedulers[name] = factory(optimizers[name])

    def start(self, steps: int | None, epochs: int | None) -> None:
        """Build the schedulers that need the length of the run, or stretch them to a new one."""
        total = steps if self.interval == "step" else epochs
        for name, factory in self._factories.items():
            keyword = _total_keyword(factory)
            if not keyword or (name in self.schedulers and self._totals[name] == total):
                continue
            if total is None:
                raise PrectrainError(
                    f"The scheduler needs {keyword}, but the length of this run is not known. Give it "
                    f"{keyword}= yourself, or call fit with max_steps= or with data that has a len()."
                )
            saved = self._state_of(name) if name in self.schedulers else self._saved.pop(name, None)
            self._build(name, {keyword: total}, saved)

    def _build(self, name: str, length: dict[str, int], saved: dict[str, Any] | None) -> None:
        groups, (total,) = self.optimizers[name].param_groups, length.values()
        before = [dict(group) for group in groups]
        for group in groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        scheduler = self.schedulers[name] = self._factories[name](self.optimizers[name], **length)
        self._totals[name] = total
        if saved and saved["total"] == total:
            scheduler.load_state_dict(saved["state"])
            for group, old in zip(groups, before, strict=True):
                group.update(old)
        elif saved:
            notice(f"the schedule was planned for {saved['total']} {self.interval}s, and now spans {total}.")
            for _ in range(min(saved["state"]["last_epoch"], total)):
                _step_quietly(scheduler)

    def after_update(self, name: str) -> None:
        if self.interval == "step" and name in self._factories:
            if name not in self.schedulers:
                self.start(None, None)
            if not isinstance(self.schedulers[name], ReduceLROnPlateau):
                self.schedulers[name].step()

    def after_epoch(self) -> None:
        for scheduler in self.schedulers.values() if self.interval == "epoch" else ():
            if not isinstance(scheduler, ReduceLROnPlateau):
                _step_quietly(scheduler)

    @property
    def plateaus(self) -> list[ReduceLROnPlateau]:
        return [
            scheduler for scheduler in self.schedulers.values() if isinstance(scheduler, ReduceLROnPlateau)
        ]

    def _state_of(self, name: str) -> dict[str, Any]:
        scheduler = self.schedulers[name]
        return {
            "class": type(scheduler).__name__,
            "total": self._totals.get(name),
            "state": scheduler.state_dict(),
        }

    def state_dict(self) -> dict[str, Any]:
        return self._saved | {name: self._state_of(name) for name in self.schedulers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, saved in state.items():
            if name in self._factories and _total_keyword(self._factories[name]):
                self.schedulers.pop(name, None)
                self._saved[name] = saved
            elif name in self.schedulers and type(self.schedulers[name]).__name__ == saved["class"]:
                self.schedulers[name].load_state_dict(saved["state"])
            elif self.optimizers:
                notice(
                    f"the checkpoint's {saved['class']} is not this run's scheduler, so its state is not used."
                )


def _total_keyword(factory: Any) -> str | None:
    """Return the name under which `factory` still wants the length of the run."""
    parameters = inspect.signature(factory).parameters if callable(factory) else {}
    unset = {name for name, spec in parameters.items() if spec.default in (None, inspect.Parameter.empty)}
    if "steps_per_epoch" in parameters and "steps_per_epoch" not in unset:  # OneCycleLR's other way to say it
        return None
    return next((name for name in TOTAL_KEYWORDS if name in unset), None)


def _step_quietly(scheduler: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*before `optimizer.step")
        scheduler.step()
