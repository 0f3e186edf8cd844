"""What a run has done so far, and what it needs of the Trainer."""

import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from prectrain.base.randomness import random_state, set_random_state
from prectrain.base.tensors import copied
from prectrain.base.types import StateDict
from prectrain.checkpoint.file import RowPickler
from prectrain.parallel.world import World
from prectrain.run.averages import Averages
from prectrain.run.callback import Callback
from prectrain.run.loader import Fingerprint, Position, ResumableLoader
from prectrain.run.metrics import Metrics
from prectrain.run.running_values import RunningValues


class Steps(Protocol):
    """The Trainer, as a run sees it: above all the methods that subclasses override."""

    model: nn.Module
    callbacks: list[Callback]
    metrics: dict[str, Any]
    _run: "RunState"

    def to_device(self, batch: object) -> Any: ...
    def batch_weight(self, batch: object) -> float: ...
    def compute_loss(self, batch: object) -> Any: ...
    def forward(self, batch: object) -> Any: ...
    def train_step(self, batch: object) -> Any: ...
    def eval_step(self, batch: object) -> Any: ...
    def load(self, path: str | os.PathLike[str]) -> None: ...


def is_default(steps: Steps, method: str) -> bool:
    """Whether a method is the Trainer's own."""
    return getattr(getattr(steps, method), "__module__", None) == "prectrain.trainer"


@dataclass
class RunState:
    """The counters, the history, the place in the data and the random state."""

    epoch: int = 0
    global_step: int = 0
    examples_seen: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    position: Position = field(default_factory=Position)
    averages: Averages = field(default_factory=Averages)  # of the steps since the last row
    validated_at: int = 0
    provisional: bool = False  # the last row exists only because a run stopped there
    random: dict[str, Any] | None = None  # from a checkpoint, until training goes on
    val_generators: list[Tensor] | None = None  # the validation loaders' own, after their last pass
    val_data: dict[str, Fingerprint] = field(default_factory=dict)  # by validation set
    running_values: RunningValues = field(default_factory=RunningValues)

    # These are not saved.
    total_steps: int | None = None
    row_pickler: RowPickler = field(default_factory=RowPickler)
    should_stop: bool = False
    metrics: Metrics = field(default_factory=Metrics)  # of the evaluation in progress
    loads: int = 0  # checkpoints loaded, by which the loop sees a rollback
    loader: ResumableLoader | None = None  # of the latest `fit`
    val_loaders: dict[str, ResumableLoader] = field(default_factory=dict)
    ended_on: tuple[int, list[int]] | None = None  # that fit's last step, and the checksums of its weights

    def count_step(self, counts: bool) -> int:
        self.global_step += counts
        return self.global_step

    @property
    def has_row(self) -> bool:
        """Whether the history has a row for the latest step."""
        return bool(self.history) and self.history[-1]["step"] == self.global_step

    def restore_randomness(self, device: torch.device) -> None:
        """Take up a loaded run's random numbers. Loading alone leaves the user's generators as they are."""
        if self.random:
            set_random_state(self.random, device)
            self.random = None

    def state_dict(self, world: World, device: torch.device) -> StateDict:
        position = vars(self.position) | {"data": asdict(self.position.data)}
        if self.loader and self.position.generators is None:
            position |= self.loader.snapshot()
        own = {
            "random": self.random or random_state(device),
            "position": position,
            "val_generators": self.val_generators,
            "val_data": {name: asdict(each) for name, each in self.val_data.items()},
        }
        return {
            "epoch": self.epoch,
            "global_step": self.global_step,
            "examples_seen": self.examples_seen,
            "history": self.history,
            "averages": world.gather(self.averages.state_dict()),
            "validated_at": self.validated_at,
            "provisional": self.provisional,
            "ranks": world.gather(own),
        }

    def load_state_dict(self, state: StateDict, world: World) -> None:
        self.epoch, self.global_step = state["epoch"], state["global_step"]
        self.examples_seen = state["examples_seen"]
        self.history = [dict(row) for row in state["history"]]
        self.validated_at, self.provisional = state["validated_at"], state["provisional"]
        self.averages = Averages()
        for sums in state["averages"][world.rank :: world.size]:
            self.averages.merge(sums)
        ranks = len(state["ranks"])
        own = copied(state["ranks"][world.rank % ranks])
        self.random, self.val_generators = own["random"], own["val_generators"]
        self.val_data = {name: Fingerprint(**each) for name, each in own.get("val_data", {}).items()}
        data = Fingerprint(**own["position"].get("data", {}))
        position = self.position = Position(**{**own["position"], "data": data})
        position.generators, position.draws = position.generators or [], dict(position.draws)
        if ranks != world.size:
            position.taken, position.draws = position.taken * ranks // world.size, {}
            # No batch has this size, so the place is found by examples where the checkpoint has counted them.
            position.data = replace(data, size=None, batch_size=data.batch_size and -1)
        self.loader, self.val_loaders, self.ended_on = None, {}, None
        self.loads += 1
