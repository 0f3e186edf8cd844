"""One job: what a task is given, and the summary that it leaves."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prectrain import Callback, Trainer
from prectrain.base.errors import PrectrainError
from prectrain.base.files import atomic_write
from prectrain.cli.assemble import Data, make_data, make_trainer, seed_everything
from prectrain.cli.meter import reset_peak_memory
from prectrain.parallel.world import World

_SAMPLE = "a sample of 5,000 real MNIST digits, 1,000 of them held out. For all 70,000, add data=mnist."


@dataclass
class Job:
    """What every task needs.

    Attributes:
        folder: the run folder, which is rank 0's on every rank.
        siblings: a glob for the folders that earlier runs of the same command had.
        identity: a digest of the settings that shape the weights.
    """

    folder: Path
    is_main: bool
    world: World = field(init=False)
    settings: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    siblings: str = ""
    identity: str = ""

    def start(self, *callbacks: Callback) -> tuple[Trainer, Data]:
        """Build the Trainer and the data, and show the start-up summary."""
        trainer, data = make_trainer(self.settings, callbacks), make_data(self.settings)
        if not self.is_main:  # the weights and the data are alike by now; dropout and noise should not be
            seed_everything((self.settings["seed"] + 7919 * self.world.rank) % 2**32)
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
        size = sum(param.numel() for param in trainer.model.parameters())
        default = type(trainer.policy)(trainer.policy.name).to_dict()
        options = [
            f"{key}={value}" for key, value in trainer.policy.to_dict().items() if value != default[key]
        ]
        scaling = f"loss scaling {'on' if trainer.plan.loss_scaling else 'off'}"
        self.show("model", f"{type(trainer.model).__name__}, {size:,} parameters")
        self.show("precision", ", ".join([trainer.policy.name, *options, scaling]))
        self.show("device", f"{trainer.device}" + f", {trainer.world_size} ranks" * (trainer.world_size > 1))
        self.show("kernels", trainer.plan.kernels)
        self.show("data", f"{name}: {_SAMPLE}" if name == "mnist_sample" else name)
        self.show("folder", self.folder)
        return trainer, data

    def checkpoint(self) -> Path:
        """Return the checkpoint that a task other than training works on."""
        if self.settings["resume"] in (None, "auto"):
            raise PrectrainError(f"task={self.settings['task']} needs trained weights. Add resume=PATH.")
        return Path(self.settings["resume"])

    def show(self, label: str, text: object) -> None:
        if self.is_main:
            print(f"{label:<11}{text}", flush=True)

    def write(self, name: str, text: str) -> None:
        if self.is_main:
            with atomic_write(self.folder / name) as file:
                file.write(text.encode(errors="backslashreplace"))

    def write_summary(self) -> None:
        self.write("summary.json", json.dumps(_finite(self.summary), indent=2, default=str) + "\n")


def split(data: Data, *names: str) -> Iterable[Any]:
    """Return the first of the splits `names` that the data has."""
    for name in names:
        if name in data:
            return data[name]
    raise PrectrainError(f"data._target_ returned no {names[0]!r} batches, and this task needs them.")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
