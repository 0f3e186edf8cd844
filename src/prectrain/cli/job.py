"""One job: what a task is given, and the records that it leaves."""

import json
import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn

from prectrain import Callback, Trainer
from prectrain.base.errors import PrectrainError, did_you_mean, one_of
from prectrain.base.files import atomic_write, move_aside
from prectrain.base.tensors import map_tensors
from prectrain.callbacks.checkpoint import Metadata
from prectrain.callbacks.monitor import Monitor, direction
from prectrain.callbacks.trackers import Tracker
from prectrain.cli.assemble import Data, fitted_of, make_data, make_trainer, seed_everything
from prectrain.cli.config import Secrets, Settings
from prectrain.cli.folders import EarlierRun, checkpoint_at, read_mark, training_run
from prectrain.cli.meter import reset_peak_memory
from prectrain.data.batches import Fitted
from prectrain.models.metrics import for_problem
from prectrain.parallel.world import World

_SAMPLE = "a sample of 5,000 real MNIST digits, 1,000 of them held out. For all 70,000, add data=mnist."
_BETTER = {"min": "lower is better", "max": "higher is better"}
# Where the Optuna, Nevergrad and Ax sweepers are told to maximise.
_MAXIMISING = {"direction": "maximize", "optim.maximize": True, "ax_config.experiment.minimize": False}


@dataclass
class Job:
    """What every task needs.

    Attributes:
        folder: the run folder, which is rank 0's on every rank.
        queue_id: the launcher's id for this job, if it is one that may be requeued.
        siblings: a glob for the folders that earlier runs of the same command had.
        identity: a digest of the settings that shape the weights.
        earlier: what an earlier run left in the folder.
    """

    folder: Path
    is_main: bool
    secrets: Secrets
    earlier: EarlierRun
    queue_id: str | None = None
    world: World = field(init=False)
    goal: "Goal" = field(init=False)
    settings: Settings = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    siblings: str = ""
    identity: str = ""

    @cached_property
    def checkpoint(self) -> Path | None:
        """The checkpoint that `resume` names, by itself or by its run's folder."""
        if self.settings["resume"] in (None, "auto"):
            return None
        return checkpoint_at(Path(self.settings["resume"]), to_train=self.settings["task"] == "train")

    @cached_property
    def training_summary(self) -> dict[str, Any]:
        """The summary of the run that wrote the checkpoint, if that still lies where the run put it."""
        run = training_run(self.checkpoint) if self.checkpoint and read_mark(self.checkpoint.parent) else None
        return run.summary if run else {}

    @cached_property
    def saved(self) -> Fitted:
        """What the training data decided, as the checkpoint says. Release 0.1.0 had the classes in the summary."""
        if self.checkpoint and (saved := Metadata.read(self.checkpoint)):
            return cast(Fitted, saved)
        return {"classes": classes} if (classes := self.training_summary.get("classes")) else {}

    @cached_property
    def data(self) -> Data:
        return make_data(self.settings, self.saved)

    @property
    def fitted(self) -> Fitted:
        return self.saved or fitted_of(self.data)

    def start(self, *callbacks: Callback, with_data: bool = True) -> Trainer:
        """Build the Trainer, and the data if it is needed, and show the start-up summary."""
        trainer = self.make_trainer(self.settings, *callbacks)
        fitted = self.saved
        if with_data:
            fitted = fitted_of(self.data) | fitted
            trainer.metrics = for_problem(trainer.metrics, fitted.get("problem"))
            trainer.callbacks.append(Metadata(fitted))
        if not self.is_main:  # the weights and the data are alike by now; dropout and noise should not be
            seed_everything((self.settings["seed"] + 7919 * self.world.rank) % 2**32)
        self.goal.choose_mode(trainer.metrics)
        for tracker in (each for each in trainer.callbacks if isinstance(each, Tracker)):
            settings = self.summary["settings"].items()  # not its own, which may hold a password
            tracker.config = {k: v for k, v in settings if not k.startswith("callbacks.")} | tracker.config
        reset_peak_memory(trainer.device)
        self.summary |= {
            "device": str(trainer.device),
            "world_size": trainer.world_size,
            "loss_scaling": trainer.plan.loss_scaling,
            "kernels": trainer.plan.kernels,
            "data": str(self.settings["data"].get("_target_")).removeprefix("prectrain.data."),
            **({"classes": fitted["classes"]} if fitted.get("classes") else {}),
        }
        self.write_summary()
        self._show_start(trainer)
        return trainer

    def start_trained(self, with_data: bool = True) -> Trainer:
        """Start, and load the checkpoint, for a task that needs trained weights."""
        if self.checkpoint is None:
            raise PrectrainError(
                f"task={self.settings['task']} needs trained weights. Add resume=PATH, a run folder or a checkpoint."
            )
        trainer = self.start(with_data=with_data)
        self.show("weights", self.checkpoint)
        self.summary["resumed_from"] = self.secrets.hide(self.checkpoint)
        trainer.load(self.checkpoint)
        return trainer

    def make_trainer(self, settings: Settings, *callbacks: Callback) -> Trainer:
        return make_trainer(settings, callbacks, self.fitted if "auto" in settings["model"].values() else {})

    def _show_start(self, trainer: Trainer) -> None:
        default = type(trainer.policy)(trainer.policy.name).to_dict()
        options = [f"{key}={value}" for key, value in trainer.policy.to_dict().items() if value != default[key]]
        scaling = f"loss scaling {'on' if trainer.plan.loss_scaling else 'off'}"
        ranks = f", {trainer.world_size} ranks" if trainer.world_size > 1 else ""
        data = self.summary["data"]
        self.show("model", _describe(trainer.model))
        self.show("precision", ", ".join([trainer.policy.name, *options, scaling]))
        self.show("device", f"{trainer.device}{ranks}")
        self.show("kernels", trainer.plan.kernels)
        self.show("data", f"{data}: {_SAMPLE}" if data == "mnist_sample" else data)
        if classes := self.summary.get("classes"):
            self.show("classes", textwrap.shorten(f"{len(classes)}: {', '.join(map(str, classes))}", 100))
        if self.settings["task"] == "train":
            for watched, names in _monitored(trainer, has_val="val" in self.data).items():
                self.show("monitor", f"{watched} ({', '.join(names)})")
        if self.goal.metric:
            self.show("sweep", f"{self.goal.metric}, {_BETTER[self.goal.mode]}")
        self.show("folder", self.folder)

    def show(self, label: str, text: object) -> None:
        if self.is_main:
            print(f"{label:<11}{self.secrets.hide(text)}", flush=True)

    def note_directions(self, trainer: Trainer) -> None:
        """Record which way each result is better, as a report cannot ask the metrics."""
        found = {name: direction(name, trainer.metrics) for name in self.summary["metrics"]}
        found |= {self.goal.metric: self.goal.mode} if self.goal.metric else {}
        self.summary["directions"] = {name: mode for name, mode in found.items() if mode}

    def make_room(self, *patterns: str) -> None:
        """Move aside what an earlier job wrote under the names that this one is about to use."""
        if self.is_main:
            found = [path for pattern in patterns for path in self.folder.glob(pattern)]
            move_aside(found, f"{self.folder} held the results of an earlier task={self.settings['task']}")

    def note_files(self, *paths: Path) -> None:
        self.summary["files"] = [self.secrets.hide(path) for path in paths]
        self.show("wrote", ", ".join(self.summary["files"]))

    def write(self, name: str, text: str) -> Path:
        if self.is_main:
            with atomic_write(self.folder / name) as file:
                file.write(text.encode(errors="backslashreplace"))
        return self.folder / name

    def write_summary(self) -> None:
        self.write("summary.json", as_json(self.summary, indent=2) + "\n")


class Goal(Callback):
    """`sweep.metric` and `sweep.mode`. As a callback, it ends a run at the first row that lacks the metric."""

    def __init__(self, hydra: DictConfig, metric: str | None = None, mode: str = "auto") -> None:
        self.metric = None if metric is None else str(metric)
        self.mode = one_of("sweep.mode", mode, ("auto", "min", "max"))
        found = {key: OmegaConf.select(hydra, f"sweeper.{key}") for key in _MAXIMISING}
        is_maximising = any(getattr(found[key], "name", found[key]) == _MAXIMISING[key] for key in found)
        self._sweepers_mode = "max" if is_maximising else "min"

    def choose_mode(self, metrics: Mapping[str, object]) -> None:
        if self.metric and self.mode == "auto":
            if not (mode := direction(self.metric, metrics)) and self._sweepers_mode == "min":
                raise PrectrainError(
                    f"Is a lower or a higher {self.metric} better? Add sweep.mode=min or sweep.mode=max."
                )
            self.mode = mode or "max"

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if self.metric and not self.metric.startswith("train/"):
            self._find(logs)

    def result(self, row: Mapping[str, float]) -> float | None:
        """Return what the sweeper gets: the metric, negated if the sweeper would seek its worst value."""
        if not self.metric or not row:
            return row.get("val/loss")
        value = self._find(row)
        if math.isnan(value):  # a run that diverged is a bad trial, and should not end the search
            value = math.inf if self.mode == "min" else -math.inf
        return value if self.mode == self._sweepers_mode else -value

    def _find(self, row: Mapping[str, float]) -> float:
        if self.metric not in row:
            raise PrectrainError(
                f"sweep.metric is {self.metric!r}, which is not logged.{did_you_mean(self.metric, row)} "
                f"Choose from {', '.join(row)}."
            )
        return row[str(self.metric)]


def _describe(model: nn.Module) -> str:
    """A lazy module has no sizes until its first batch."""
    sized = [param for param in model.parameters() if not nn.parameter.is_lazy(param)]
    size, trained = sum(param.numel() for param in sized), sum(param.numel() for param in sized if param.requires_grad)
    text = f"{type(model).__name__}, {size:,} parameters"
    if trained < size:
        text += f", {trained:,} of them trained"
    return text if len(sized) == len(list(model.parameters())) else f"{text}, and those of its lazy modules"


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


def as_json(value: object, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""

    def finite(leaf: object) -> object:
        return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf

    return json.dumps(map_tensors(Tensor.tolist, value, finite), indent=indent, default=str)
