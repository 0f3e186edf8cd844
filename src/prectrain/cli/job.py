"""One job: what a task is given, and the summary that it leaves."""

import json
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prectrain import Callback, Trainer
from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.base.files import atomic_write
from prectrain.callbacks.monitor import Monitor, direction
from prectrain.callbacks.trackers import Tracker
from prectrain.cli.assemble import Data, assemble, class_names, seed_everything
from prectrain.cli.config import TASK_NAMES
from prectrain.cli.earlier import EarlierRun
from prectrain.cli.goal import Goal
from prectrain.cli.meter import reset_peak_memory
from prectrain.parallel.world import World
from prectrain.trainer import engine_of

_SAMPLE = "a sample of 5,000 real MNIST digits, 1,000 of them held out. For all 70,000, add data=mnist."
_BETTER = {"min": "lower is better", "max": "higher is better"}


@dataclass
class Job:
    """What every task needs.

    Attributes:
        folder: the run folder, which is rank 0's on every rank.
        siblings: a glob for the folders that earlier runs of the same command had.
        identity: a digest of the settings that shape the weights.
        earlier: what an earlier run left in the folder.
        queue_id: the launcher's id for this job, if it is one that may be requeued.
    """

    folder: Path
    is_main: bool
    world: World = field(init=False)
    settings: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    siblings: str = ""
    identity: str = ""
    earlier: EarlierRun = field(init=False)
    goal: Goal = field(init=False)
    queue_id: str | None = None

    def start(self, *callbacks: Callback) -> tuple[Trainer, Data]:
        """Build the Trainer and the data, and show the start-up summary."""
        trainer, data = assemble(self.settings, callbacks)
        if not self.is_main:  # the weights and the data are alike by now; dropout and noise should not be
            seed_everything((self.settings["seed"] + 7919 * self.world.rank) % 2**32)
        self.goal.choose_mode(trainer.metrics)
        for tracker in (each for each in trainer.callbacks if isinstance(each, Tracker)):
            settings = self.summary["settings"].items()  # not its own, which may hold a password
            tracker.config = {k: v for k, v in settings if not k.startswith("callbacks.")} | tracker.config
        reset_peak_memory(trainer.device)
        name = str(self.settings["data"]["_target_"]).removeprefix("prectrain.data.")
        self.summary |= {
            "device": str(trainer.device),
            "world_size": trainer.world_size,
            "loss_scaling": trainer.plan.loss_scaling,
            "kernels": trainer.plan.kernels,
            "data": name,
        }
        self.write_summary()
        self._show_start(trainer, data, name)
        return trainer, data

    def _show_start(self, trainer: Trainer, data: Data, name: str) -> None:
        size = sum(param.numel() for param in trainer.model.parameters())
        trained = sum(param.numel() for param in trainer.model.parameters() if param.requires_grad)
        share = f", {trained:,} of them trained" * (trained < size)
        default = type(trainer.policy)(trainer.policy.name).to_dict()
        options = [f"{key}={value}" for key, value in trainer.policy.to_dict().items() if value != default[key]]
        scaling = f"loss scaling {'on' if trainer.plan.loss_scaling else 'off'}"
        self.show("model", f"{type(trainer.model).__name__}, {size:,} parameters{share}")
        self.show("precision", ", ".join([trainer.policy.name, *options, scaling]))
        self.show("device", f"{trainer.device}" + f", {trainer.world_size} ranks" * (trainer.world_size > 1))
        self.show("kernels", trainer.plan.kernels)
        self.show("data", f"{name}: {_SAMPLE}" if name == "mnist_sample" else name)
        if classes := class_names(data):
            self.summary["classes"] = classes
            self.show("classes", textwrap.shorten(f"{len(classes)}: {', '.join(map(str, classes))}", 100))
        if self.settings["task"] == "train":
            for watched, names in _monitored(trainer, has_val="val" in data).items():
                self.show("monitor", f"{watched} ({', '.join(names)})")
        if self.goal.metric:
            self.show("sweep", f"{self.goal.metric}, {_BETTER[self.goal.mode]}")
        self.show("folder", self.folder)

    def options(self, section: str, *keys: str) -> dict[str, Any]:
        """Return the settings under `section`, which may be any of `keys`."""
        given = self.settings[section] or {}
        if not isinstance(given, dict):
            hint = f"task={section}" if section in TASK_NAMES else f"{section}.{keys[0]}={given}"
            raise PrectrainError(f"{section} holds settings, but is {given!r}. Did you mean {hint}?")
        for key in given.keys() - set(keys):
            raise PrectrainError(
                f"Unknown key '{section}.{key}'.{did_you_mean(key, keys)} The keys are {', '.join(keys)}."
            )
        return given

    def checkpoint(self) -> Path:
        """Return the checkpoint that a task other than training works on."""
        if self.settings["resume"] in (None, "auto"):
            raise PrectrainError(f"task={self.settings['task']} needs trained weights. Add resume=PATH.")
        return Path(self.settings["resume"])

    def show(self, label: str, text: object) -> None:
        if self.is_main:
            print(f"{label:<11}{text}", flush=True)

    def note_directions(self, trainer: Trainer) -> None:
        """Record which way each result is better, as a report cannot ask the metrics."""
        found = {name: direction(name, trainer.metrics) for name in self.summary["metrics"]}
        found |= {self.goal.metric: self.goal.mode} if self.goal.metric else {}
        self.summary["directions"] = {name: mode for name, mode in found.items() if mode}

    def write(self, name: str, text: str) -> None:
        if self.is_main:
            with atomic_write(self.folder / name) as file:
                file.write(text.encode(errors="backslashreplace"))

    def write_summary(self) -> None:
        self.write("summary.json", json.dumps(_finite(self.summary), indent=2, default=str) + "\n")


def _monitored(trainer: Trainer, has_val: bool) -> dict[str, list[str]]:
    """Return the callbacks that follow each value, by its name and direction."""
    found: dict[str, list[str]] = {}
    for each in trainer.callbacks:
        if not isinstance(each, Monitor) or not each.follows_a_value():
            continue
        if has_val or each.monitor.startswith("train/"):
            watched = f"{each.monitor}, {_BETTER[each.direction(trainer)]}"
            found.setdefault(watched, []).append(type(each).__name__)
    return found


def findings_of(trainer: Trainer) -> list[dict[str, Any]]:
    return [finding.to_dict() for finding in engine_of(trainer).auditor.ledger.findings]


def split(data: Data, *names: str) -> Iterable[Any]:
    """Return the first of the splits `names` that the data has. Of several named sets, the first."""
    for name in names:
        if name in data:
            return next(iter(named_sets(data[name]).values()))
    raise PrectrainError(f"data._target_ returned no {names[0]!r} batches, and this task needs them.")


def named_sets(split: Any) -> Mapping[str, Iterable[Any]]:
    """Return a split's sets by name. One that has no name is under ""."""
    return split if isinstance(split, Mapping) else {"": split}


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
