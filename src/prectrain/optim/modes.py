"""Optimizers with `train()` and `eval()`, such as schedulefree's, which evaluate other weights than they train."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.types import StateDict
from prectrain.optim.weights import Weights


def has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(type(optimizer), name, None)) for name in ("train", "eval"))


class Modes:
    """Takes over both methods, so that they act on fp32 weights whoever calls them, and the mode is known.

    Attributes:
        training: None until the first call.
    """

    def __init__(self, optimizer: Any, weights: Weights, decoded: Callable[[], AbstractContextManager[Any]]) -> None:
        self.optimizer, self.weights, self._decoded = optimizer, weights, decoded
        self.training: bool | None = None
        self._kept: dict[str, Tensor] = {}  # the weights before `eval`, which `train` gives back only nearly
        self._checksums: list[int] = []
        optimizer.train, optimizer.eval = partial(self._switch, "train"), partial(self._switch, "eval")

    def train(self) -> None:
        if not self.training:
            self._switch("train")

    def eval(self, exact: bool) -> None:
        """With `exact`, `train` will leave no trace of this. Without, it rounds as it does in a plain loop."""
        if self.training is not False:
            self._switch("eval", exact=exact)

    def _switch(self, method: str, *args: Any, exact: bool = False) -> None:
        training, weights = method == "train" and all(args), self.weights
        if self.training and not training and (exact or not weights.storage.weights(torch.bfloat16).extra_dtype):
            held = {param for group in self.optimizer.param_groups for param in group["params"]}
            self._kept = {
                name: weights.precise(param).to("cpu", copy=True)
                for name, param in weights.params.items()
                if param in held and param.requires_grad and not torch.nn.parameter.is_lazy(param)
            }
        restore = training and self._kept and weights.checksums(self._kept) == self._checksums
        with self._decoded():
            getattr(type(self.optimizer), method)(self.optimizer, *args)
        if restore:
            weights.assign(self._kept)
        if training:
            self._kept = {}
        elif self.training:
            self._checksums = weights.checksums(self._kept)
        self.training = training

    def state_dict(self) -> StateDict:
        unchanged = self.weights.checksums(self._kept) == self._checksums
        return {"training_weights": self._kept if unchanged else {}}

    def load_state_dict(self, state: StateDict) -> None:
        """Call this once the weights are loaded."""
        kept = state.get("training_weights", {})
        self._kept = {name: value.clone() for name, value in kept.items() if name in self.weights.params}
        self.training, self._checksums = None, self.weights.checksums(self._kept)


class OptimizerModes:
    """Switches all the optimizers that have modes."""

    def __init__(self, modes: Sequence[Modes]) -> None:
        self._modes = modes

    def train(self) -> None:
        for modes in self._modes:
            modes.train()

    def eval(self, exact: bool = True) -> None:
        for modes in self._modes:
            modes.eval(exact)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Have the weights that the optimizers evaluate in the model for the block, and leave no trace of it."""
        training = [modes for modes in self._modes if modes.training and not modes.weights.set_aside]
        try:
            for modes in training:
                modes.eval(exact=True)
            yield
        finally:
            for modes in training:
                modes.train()
