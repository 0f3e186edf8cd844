"""An exponential moving average of the weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError
from prectrain.base.tensors import widen
from prectrain.run.callback import Callback
from prectrain.step.engine import Engine
from prectrain.trainer import Trainer


class EMA(Callback):
    """Averages the trainable weights after each update, and validates with the average.

    The average is in fp32 under every policy: in bf16, a thousandth of a difference would round away.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay < 1:
            raise PrectrainError(f"EMA's decay must be at least 0 and below 1, but is {decay!r}.")
        self.decay = decay
        self._engine: Engine | None = None
        self._averages: dict[str, Tensor] = {}  # laid out like this rank's parameters
        self._loaded: dict[str, Tensor] = {}
        self._set_aside: dict[str, Tensor] = {}
        self._skipped = 0

    @property
    def weights(self) -> dict[str, Tensor]:
        """The averages by parameter name, on the CPU. Under fsdp, read this on every rank."""
        engine = self._engine
        if engine is None or self._loaded:
            return self._loaded
        return {name: engine.whole(value, engine.params[name]) for name, value in self._averages.items()}

    def on_fit_start(self, trainer: Trainer) -> None:
        engine = self._engine = trainer._engine
        self._skipped = trainer.skipped_steps
        for name, value in self._loaded.items():
            is_shard = engine.sharding is not None and name in engine.sharding.locals
            self._averages[name] = (engine.sharding.cut(value) if is_shard else value).to(trainer.device)  # type: ignore[union-attr]
        self._loaded = {}
        self._current(engine)

    def _current(self, engine: Engine) -> dict[str, Tensor]:
        current = {
            name: widen(value)
            for name, value in engine.precise().items()
            if engine.params[name].requires_grad
        }
        for name in current.keys() - self._averages.keys():
            self._averages[name] = current[name].clone()
        self._averages = {name: self._averages[name] for name in engine.params if name in self._averages}
        return current

    @torch.no_grad()
    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if trainer.skipped_steps == self._skipped:
            current = self._current(trainer._engine)
            torch._foreach_lerp_(
                [self._averages[name] for name in current], list(current.values()), 1 - self.decay
            )
        self._skipped = trainer.skipped_steps

    def on_validation_start(self, trainer: Trainer) -> None:
        self._set_aside = {name: trainer._engine.params[name].detach().clone() for name in self._averages}
        _put(trainer, self._averages)

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        _put(trainer, self._set_aside)
        self._set_aside = {}

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self.on_validation_end(trainer, {})

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state["weights"]


@torch.no_grad()
def _put(trainer: Trainer, values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        trainer._engine.params[name].copy_(value)
