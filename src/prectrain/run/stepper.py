"""One step of `fit`, as the loop sees it: its counter, its logs and its hooks."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial

from torch import Tensor

from prectrain.passes.outcome import MicroBatch, Step
from prectrain.run.accumulation import part_weight
from prectrain.run.averages import Averages, LazyLogs, WeightedBatch, as_numbers
from prectrain.run.callback import Stage
from prectrain.run.hooks import Hooks
from prectrain.run.state import RunState, Steps, is_default
from prectrain.step.engine import Engine
from prectrain.step.supervisor import Attempt

_BEFORE_SAVING = [stage for stage in Stage if stage < Stage.SAVE]


class Stepper:
    def __init__(self, trainer: Steps, engine: Engine, state: RunState, hooks: Hooks) -> None:
        self.trainer, self.engine, self.state, self.hooks = trainer, engine, state, hooks
        self._weigh = partial(part_weight, trainer, engine)
        self._is_overridden = not all(is_default(trainer, name) for name in ("train_step", "backward", "step"))

    def training(self) -> AbstractContextManager[None]:
        return self.engine.training()

    def step(self, batches: list[WeightedBatch]) -> None:
        micro_batches = [MicroBatch(each.batch, each.share) for each in batches]
        step = Step(self.trainer.train_step, micro_batches, weigh=self._weigh, logs=True)
        watchers = self.hooks.listeners["on_before_step"]
        visible = self._is_overridden or (bool(watchers) and any(each._runs_at == Stage.USER for each in watchers))
        self.engine.train(Attempt(self.state.global_step + 1, step, _Report(self, batches, bool(watchers))), visible)
        self.hooks.refresh()

    def finish(self) -> None:
        self.engine.finish()

    def counters(self) -> dict[str, float]:
        return {"epoch": self.state.epoch + 1, "step": self.state.global_step, **self.engine.logs()}


class _Report:
    """Hears from the engine how one step goes. See `supervisor.Listener`."""

    __slots__ = ("averages", "batches", "before_update", "has_ended", "stepper")

    def __init__(self, stepper: Stepper, batches: list[WeightedBatch], is_watched: bool) -> None:
        self.stepper, self.batches, self.has_ended = stepper, batches, False
        self.before_update: Callable[[], None] | None = None
        if is_watched:
            self.before_update = partial(stepper.hooks.emit, "on_before_step")

    def count_steps(self, count: int) -> None:
        self.stepper.state.global_step = count

    def record(self, results: list[Mapping[str, object]]) -> Tensor | float | None:
        self.averages = Averages()
        for values, each in zip(results, self.batches, strict=True):
            if each.loss_weight:
                self.averages.add(as_numbers(values, each.examples), each)
        return self.averages.mean("loss")

    def end(self, attempt: Attempt) -> None:
        stepper, is_again, self.has_ended = self.stepper, self.has_ended, True
        if stepper.hooks.listeners["on_step_end"]:
            logs = stepper.counters() | self.averages.means("train/") | self._norms(attempt)
            # The data has moved on since a step that is taken again, so nothing may be saved at it.
            stages = _BEFORE_SAVING if is_again else tuple(Stage)
            stepper.hooks.emit("on_step_end", logs if attempt.waits else LazyLogs(logs), stages=stages)

    def conclude(self, attempt: Attempt) -> None:
        row = self.stepper.state.averages
        if attempt.failed_at is None or all(map(math.isfinite, self.averages.means().values())):
            row.merge(self.averages.sums)
        for key, norm in self._norms(attempt).items():
            if math.isfinite(norm):
                row.merge({"/" + key: (norm, 1.0)})

    def _norms(self, attempt: Attempt) -> dict[str, float | Tensor]:
        is_sole = len(self.stepper.engine.updates) == 1
        return {"grad_norm" if is_sole else f"grad_norm/{each.name}": each.norm for each in attempt.updates}
