"""An exponential moving average of the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError, require
from prectrain.base.tensors import local_part, placed_like, upcast_half, whole
from prectrain.base.torch_internals import foreach_add_, foreach_lerp_, foreach_mul_, foreach_sub
from prectrain.base.types import StateDict
from prectrain.callbacks.monitor import Remembering
from prectrain.run.callback import Change, Stage
from prectrain.trainer import Trainer


class EMA(Remembering):
    """Averages the trainable weights after each update, and validates with the average.

    The average is in fp32 under every policy: in bf16, a thousandth of a difference would round away.
    With `warmup`, update n decays by at most n / (n + 9), so that the initial weights are soon forgotten.
    Without, they are 1/e of the average after 1 / (1 - decay) updates.
    """

    _runs_at = Stage.AVERAGE

    def __init__(self, decay: float = 0.999, warmup: bool = True) -> None:
        super().__init__()
        if not isinstance(decay, int | float) or not 0 <= decay < 1:
            raise PrectrainError(f"EMA's decay must be at least 0 and below 1, but is {decay!r}.")
        require(isinstance(warmup, bool), "EMA's warmup", warmup, "true or false")
        self.decay, self.warmup = decay, warmup
        self._averages: dict[str, Tensor] = {}  # inside `fit`, laid out like the parameters
        self._updates: int | Tensor = 0  # counted on the device, where that decides what is skipped
        self._trainer: Trainer | None = None  # inside `fit`

    @property
    def weights(self) -> dict[str, Tensor]:
        """The averages by parameter name, on the CPU. Under fsdp, read this on every rank."""
        self._update()
        return {name: whole(value).cpu() for name, value in self._averages.items()}

    def forget(self) -> None:
        self._averages, self._updates = {}, 0

    def on_fit_start(self, trainer: Trainer) -> None:
        super().on_fit_start(trainer)
        self._follow(trainer)

    def on_run_changed(self, trainer: Trainer, change: Change) -> None:
        super().on_run_changed(trainer, change)
        if change == "rollback":
            self._follow(trainer)

    def _follow(self, trainer: Trainer) -> None:
        self._trainer, self._step = trainer, trainer.global_step
        current = trainer.weights(trainable_only=True, live=True)
        self._add_new(current)
        self._averages |= {name: placed_like(self._averages[name], value) for name, value in current.items()}

    def _add_new(self, current: Mapping[str, Tensor]) -> None:
        self._averages |= {
            name: upcast_half(value).clone() for name, value in current.items() if name not in self._averages
        }

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._update()

    @torch.no_grad()
    def _update(self) -> None:
        """Take in the latest step, once. That is early if another callback saves or reads the average."""
        trainer = self._trainer
        if trainer is None or trainer.global_step == self._step:
            return
        self._step, applied = trainer.global_step, trainer.step_applied()
        if applied is False:
            return
        current = trainer.weights(trainable_only=True, live=True)
        self._add_new(current)
        count = self._updates = self._updates + applied
        averages = [local_part(self._averages[name]) for name in current]
        values = [upcast_half(local_part(value)) for value in current.values()]
        if not isinstance(count, Tensor):
            decay = min(self.decay, count / (count + 9)) if self.warmup else self.decay
            foreach_lerp_(averages, values, 1 - decay)
            return
        share = (9 / (count + 9)).clamp(min=1 - self.decay) if self.warmup else 1 - self.decay
        changes = foreach_sub(values, averages)  # lerp has no single kernel for a share on the device
        foreach_mul_(changes, share * applied)
        foreach_add_(averages, changes)

    def on_validation_start(self, trainer: Trainer) -> None:
        trainer.swap_weights(self._averages)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self.on_fit_end(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        super().on_fit_end(trainer)
        self._trainer = None

    def state_dict(self) -> StateDict:
        self._update()
        return {"weights": dict(self._averages), "updates": int(self._updates)}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._averages, self._updates, self._trainer = state["weights"], state.get("updates", 0), None
