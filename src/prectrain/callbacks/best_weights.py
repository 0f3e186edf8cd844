"""Keeping the best weights in memory."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from prectrain.base.tensors import map_tensors, whole
from prectrain.callbacks.monitor import Monitor
from prectrain.trainer import Trainer


class BestWeights(Monitor):
    """Copies the model's state when `monitor` improves, but for frozen weights. With `restore`, `fit` ends on it.

    A later `fit` goes on from the latest weights, unless the model has been changed in between.
    """

    def __init__(self, monitor: str = "val/loss", mode: str = "auto", restore: bool = True) -> None:
        super().__init__(monitor, mode)
        self.restore = restore
        self._copies: dict[str, Any] = {}
        self._frozen: dict[str, Tensor] = {}  # the model's own parameters
        self._compared = False  # whether this fit has had a score
        self._first_step = 0

    @property
    def weights(self) -> dict[str, Any]:
        """The best state_dict. Its frozen weights are the model's own tensors."""
        return {name: whole(param.detach()) for name, param in self._frozen.items()} | self._copies

    def forget(self) -> None:
        super().forget()
        self._copies, self._frozen = {}, {}

    def on_fit_start(self, trainer: Trainer) -> None:
        super().on_fit_start(trainer)
        self._compared, self._first_step = False, trainer.global_step
        self._find_frozen(trainer.model)

    def on_before_step(self, trainer: Trainer) -> None:
        for name in [name for name, param in self._frozen.items() if param.requires_grad]:
            self._copies[name] = _copy(self._frozen.pop(name))  # it was unfrozen, and is about to change

    def observe(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._compared = True
        if self.improved(logs):
            self._copies = {}
            changing = trainer.weights(trainable_only=True)
            for name, value in trainer.model.state_dict(keep_vars=True).items():
                if name in changing or not isinstance(value, nn.Parameter):
                    self._copies[name] = map_tensors(_copy, changing.pop(name, value))
            self._find_frozen(trainer.model)

    def _find_frozen(self, model: nn.Module) -> None:
        params = model.named_parameters(remove_duplicate=False) if self._copies else ()
        self._frozen = {name: param for name, param in params if name not in self._copies}

    def on_fit_end(self, trainer: Trainer) -> None:
        super().on_fit_end(trainer)
        # Weights that were trained and never scored are not given up for an earlier fit's.
        if self.restore and self._copies and (self._compared or trainer.global_step == self._first_step):
            trainer.swap_weights(self._copies)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"weights": self._copies}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._copies = state["weights"]


def _copy(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).to("cpu", copy=True)
