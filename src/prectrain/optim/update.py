"""One optimizer's step and state. Subclasses differ in how they step half-precision weights."""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.errors import notice
from prectrain.base.tensors import map_tensors, whole
from prectrain.optim.weights import Weights
from prectrain.precision.policy import HALF, dtype_name

SCALAR_STATE = ("step", "mu_product", "eta", "mu")
_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # these go with the machine, not with the run
_NOT_OPTIONS = ("params", "param_names", *_KERNEL_CHOICES)


class Update(ABC):
    """Steps `optimizer` as if all its weights were fp32.

    Attributes:
        steps: updates of half-precision weights so far. With `seed`, it decides the noise of their rounding.
        configured: each group's options as the user gave them, before any scheduler or checkpoint.
    """

    def __init__(self, optimizer: Optimizer, weights: Weights, seed: int) -> None:
        self.optimizer, self.weights, self.seed = optimizer, weights, seed
        self.steps = 0
        self.configured = [options_of(group) for group in optimizer.param_groups]

    @property
    @abstractmethod
    def path(self) -> str:
        """How half-precision weights are stepped, for the plan."""

    @abstractmethod
    def _step_half(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
        """Step all weights, of which some are half. Only their gradients have still to be multiplied by `factor`."""

    @property
    def params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def describe(self) -> str | None:
        """How this optimizer is stepped, or None if it has no half-precision weights."""
        dtypes = {param.dtype for param in self.params if param.requires_grad}
        modes = [
            f"{self.weights.mode(dtype)} for {dtype_name(dtype)} weights" for dtype in HALF if dtype in dtypes
        ]
        return f"{', '.join(modes)}; {type(self.optimizer).__name__} steps {self.path}" if modes else None

    def step(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
        """Apply `grads` times `factor`. Half gradients are multiplied only once widened, or they underflow."""
        plain = [grad for param, grad in grads.items() if param.dtype not in HALF]
        if plain and (isinstance(factor, Tensor) or factor != 1):
            torch._foreach_mul_(plain, factor)
        if len(plain) == len(grads):
            self.optimizer.step()
            return
        self.steps += 1
        self._noise = random.Random(f"{self.seed}/{self.steps}")
        self._step_half(grads, factor)

    def rebind(self, new: Mapping[Tensor, Tensor]) -> None:
        """Point the optimizer at the parameters as they now are, and bring its state along."""
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                param = group["params"][index] = new.get(old, old)
                if old in state:
                    state[param] = self._placed(state.pop(old), param, group)

    def _placed(self, state: Mapping[str, Any], param: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return one parameter's optimizer state where it belongs. A step narrows what it narrows."""

        def placed(tensor: Tensor) -> Tensor:
            tensor = self.weights.strategy.local(tensor, param)
            follows = tensor.is_floating_point() and param.is_floating_point() and param.dtype not in HALF
            dtype = param.dtype if follows else tensor.dtype
            if (
                tensor.shape == param.shape and not tensor.is_sparse
            ):  # fused kernels need the parameter's layout
                return torch.empty_like(param, dtype=dtype).copy_(tensor)
            return tensor.to(param.device, dtype, copy=True)

        counts_on = param.device if group.get("fused") or group.get("capturable") else "cpu"
        return {
            key: value.to(counts_on if key == "step" else value.device, copy=True)
            if key in SCALAR_STATE and isinstance(value, Tensor) and not value.dim()
            else map_tensors(placed, value)
            for key, value in state.items()
        }

    def state_dict(self) -> dict[str, Any]:
        params, strategy, state = self.params, self.weights.strategy, dict(self.optimizer.state_dict())

        def gathered(key: Any, values: Any) -> Any:
            if not isinstance(key, int) or key >= len(params) or params[key] not in strategy.global_of:
                return values
            return map_tensors(lambda tensor: whole(strategy.spread(tensor, params[key])).cpu(), values)

        if "state" in state:  # sorted, as every rank must gather in the same order
            state["state"] = {
                key: gathered(key, state["state"][key]) for key in sorted(state["state"], key=str)
            }
        return {
            "class": type(self.optimizer).__name__,
            "state_dict": state,
            "steps": self.steps,
            "seed": self.seed,
            "configured": self.configured,
        }

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> bool:
        """Take back the state, but not options that the user has changed since. Return whether there are such."""
        optimizer, kind = self.optimizer, type(self.optimizer).__name__
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        groups = saved["state_dict"].get("param_groups") if saved else None
        fits = groups is None or [len(group["params"]) for group in groups] == sizes
        if not saved or saved["class"] != kind or not fits:
            was = f"is for {saved['class']}, or for other parameter groups" if saved else "is missing"
            notice(f"the checkpoint's optimizer state {was}, so {kind} starts afresh.")
            return True
        kept = [
            {key: group[key] for key in _KERNEL_CHOICES if key in group} for group in optimizer.param_groups
        ]
        changes = []
        for options, before, now in zip(kept, saved["configured"], self.configured, strict=False):
            changed = {key: now[key] for key in now if key in before and _differ(before[key], now[key])}
            changes += [f"{key}={value} (it was {before[key]})" for key, value in changed.items()]
            options.update(copy.deepcopy(changed))
        state = saved["state_dict"]
        sharded = bool(self.weights.strategy.shards)
        optimizer.load_state_dict(map_tensors(Tensor.clone, {**state, "state": {}} if sharded else state))
        for group, options in zip(optimizer.param_groups, kept, strict=True):
            group.update(options)
        # load_state_dict has cast the state to each weight's dtype, which would round a master's fp32 state.
        places = [(param, group) for group in optimizer.param_groups for param in group["params"]]
        for index, (param, group) in enumerate(places):
            if index in state.get("state", ()):
                optimizer.state[param] = self._placed(state["state"][index], param, group)
        self.steps, self.seed = saved["steps"], saved["seed"]
        if changes:
            notice(f"{kind} goes on from the checkpoint with {', '.join(dict.fromkeys(changes))}.")
        return bool(changes)


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key not in _NOT_OPTIONS})


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) != len(second) or any(map(_differ, first, second))
    return bool(first != second)


def widen_state(state: dict[str, Any]) -> dict[str, Any]:
    for key, value in state.items():
        if isinstance(value, Tensor) and value.dtype in HALF:
            state[key] = value.float()
    return state
