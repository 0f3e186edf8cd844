"""One step of `fit`: its micro-batches, its logs and its hooks."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from prectrain.run.averages import Averages, LazyLogs, as_numbers
from prectrain.run.callback import Stage
from prectrain.run.hooks import Hooks
from prectrain.run.state import RunState
from prectrain.run.steps import Steps
from prectrain.run.windows import Weighted
from prectrain.step.engine import Engine, MicroBatch


class Stepper:
    def __init__(self, trainer: Steps, engine: Engine, state: RunState, hooks: Hooks) -> None:
        self.trainer, self.engine, self.state, self.hooks = trainer, engine, state, hooks

    @contextmanager
    def training(self) -> Iterator[None]:
        engine = self.engine
        engine.guard.replay, self._first = self.dry_run, self.state.global_step
        try:
            yield
        except BaseException:
            engine.gradients.discard()
            engine.strategy.abandon_step()
            engine.weights.swap_back()
            raise
        finally:
            engine.guard.replay = engine.gradients.before_update = engine.repeat = None

    def finish(self) -> None:
        self.engine.guard.finish(max(self.state.global_step - self._first, 0))
        self.engine.optimizer_modes.eval()

    def step(self, window: list[Weighted]) -> None:
        engine, state, hooks = self.engine, self.state, self.hooks
        engine.weights.swap_back()
        engine.optimizer_modes.train()
        engine.guard.before_step()
        engine.repeat = partial(self._passes, window)
        engine.gradients.before_update = None
        if watched := hooks.listeners("on_before_step"):
            engine.gradients.before_update = partial(hooks.emit, "on_before_step")
            engine.gradients.unscale_first = any(callback._runs_at == Stage.USER for callback in watched)
        try:
            averages = self._passes(window)
        finally:
            engine.strategy.release()
        state.global_step += 1
        if engine.guard.after_step(state.global_step, [each.batch for each in window], averages.mean("loss")):
            state.global_step -= 1
            return self.step(window)
        late: dict[str, float] = {}
        engine.outcomes.readback.add(None, partial(self._account, averages, late))
        engine.strategy.after_step(engine.weights.buffers)
        if hooks.listeners("on_step_end"):
            hooks.emit("on_step_end", self._step_logs(averages.means("train/"), late))
        hooks.refresh()

    def _passes(self, window: list[Weighted]) -> Averages:
        trainer, averages = self.trainer, Averages()
        for index, (batch, weight, examples, share, part) in enumerate(window, start=1):
            micro_batch = MicroBatch(share, index == len(window))
            values = self.engine.run(trainer.train_step, trainer.to_device(batch), micro_batch)
            if weight.loss:
                averages.add(as_numbers(values, examples), weight, part)
        return averages

    def _account(self, averages: Averages, late: dict[str, float], _: None) -> None:
        """Take in a step once its outcome is on the host, and put in `late` the values that depend on that."""
        engine, outcomes, row = self.engine, self.engine.outcomes, self.state.averages
        is_spoilt = engine.guard.skipped_last and not all(map(math.isfinite, averages.means().values()))
        if counts := not (outcomes.failed or is_spoilt):
            row.merge(averages)
        norms, outcomes.grad_norms = outcomes.grad_norms, {}
        for name, norm in norms.items():
            late[key := self._norm_key(name)] = norm
            if counts and math.isfinite(norm):
                row.add_sum("/" + key, norm, 1.0)
        if outcomes.late and engine.step_state.scaling:
            late |= engine.step_state.logs() | engine.schedules.rates()

    def _norm_key(self, optimizer: str) -> str:
        return "grad_norm" if len(self.engine.updates) == 1 else f"grad_norm/{optimizer}"

    def _step_logs(self, logs: dict[str, Any], late: dict[str, float]) -> Mapping[str, float]:
        engine = self.engine
        if not engine.outcomes.late:
            return self.counters() | logs | late

        def awaited(key: str) -> float:
            if key not in late:
                engine.outcomes.readback.wait()
            return late.get(key, math.nan)

        keys = [*engine.step_state.logs(), *map(self._norm_key, sorted(engine.outcomes.stepped))]
        if engine.step_state.scaling and any(update.scheduled for update in engine.updates.values()):
            keys += engine.schedules.rates()
        return LazyLogs(self.counters() | logs | {key: partial(awaited, key) for key in keys})

    def dry_run(self, batch: Any) -> dict[str, Any]:
        return self.engine.dry_run(self.trainer.train_step, self.trainer.to_device(batch))

    def counters(self) -> dict[str, float]:
        counters: dict[str, float] = {"epoch": self.state.epoch + 1, "step": self.state.global_step}
        return counters | self.engine.schedules.rates() | self.engine.step_state.logs()
