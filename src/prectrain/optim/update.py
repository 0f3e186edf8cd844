"""One optimizer's step and state. Subclasses differ in how they step half-precision weights, and skip a step."""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.errors import notice
from prectrain.base.tensors import map_tensors
from prectrain.optim import rounding
from prectrain.optim.modes import Modes
from prectrain.optim.rates import Rates, RateTable, rates_of, rule_of
from prectrain.optim.subclasses import packed, unpacked, wraps_tensors
from prectrain.optim.undo import Snapshot
from prectrain.optim.weights import Weights
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, dtype_name

SCALAR_STATE = ("step", "mu_product", "eta", "mu")
_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # these go with the machine, not with the run
_NOT_OPTIONS = ("params", "param_names", *_KERNEL_CHOICES)


class NotFinite(Exception):
    """Ends an optimizer's step from within its closure."""


class Closure(NamedTuple):
    """The loss of the gradients in hand, and a function for a new loss, with its gradients and their factor."""

    loss: Tensor | None
    evaluate: Callable[[], tuple[Any, Mapping[Tensor, Tensor], Tensor | float]]


class Step(NamedTuple):
    """What one step of an optimizer is made from."""

    grads: Mapping[Tensor, Tensor]
    factor: Tensor | float  # that the gradients of half-precision weights have still to be multiplied by
    finite: Tensor | None  # the flag on the device that masks the step, unless the host knows it to be true
    number: int | Tensor  # among the applied updates
    noise: Callable[[], int | Tensor]  # a new offset for stochastic rounding
    rates: Callable[[], Tensor]  # each group's `Rates`, on the device
    closure: Closure | None


class Update(ABC):
    """Steps `optimizer` as if all its weights were fp32.

    Attributes:
        steps: updates so far that were more than a call of the optimizer's own `step`, counting those whose outcome
            is unread. With `seed`, it decides the noise of rounding.
        configured: each group's options as the user gave them, before any scheduler or checkpoint.
        scheduled: whether a scheduler steps after each applied update.
        evaluates_again: whether `step` gets a closure. None until the first step has shown whether it needs one.
    """

    takes_closure = needs_closure = False
    evaluates_again: bool | None = False
    modes: Modes | None = None

    def __init__(self, optimizer: Optimizer, weights: Weights, seed: int, plan: Plan) -> None:
        self.optimizer, self.weights, self.seed, self.plan = optimizer, weights, seed, plan
        self.steps = 0
        self.configured = [options_of(group) for group in optimizer.param_groups]
        self.scheduled = False
        self._applied: Tensor | None = None  # under loss scaling, what `steps` will be once all is read
        self._rates = RateTable(plan.device)
        self._snapshot: Snapshot | None = None
        self._half_keys: set[Any] = set()  # of the state that the optimizer itself chooses to keep in half precision

    @abstractmethod
    def _path(self) -> str:
        """How half-precision weights are stepped, for the plan."""

    @abstractmethod
    def why_wait(self) -> str | None:
        """Why, off the CPU, the host has to know before each step whether the gradients are finite."""

    @abstractmethod
    def _steps_by_itself(self, grads: Mapping[Tensor, Tensor]) -> bool:
        """Whether a step that is known to be finite is just a call of the optimizer's own."""

    @abstractmethod
    def _step(self, step: Step) -> None: ...

    @property
    def params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def describe(self) -> str | None:
        """How this optimizer is stepped, or None if just as in a plain loop."""
        kind, dtypes = (type(self.optimizer).__name__, {param.dtype for param in self.params if param.requires_grad})
        modes = [f"{self.weights.mode(dtype)} for {dtype_name(dtype)} weights" for dtype in HALF if dtype in dtypes]
        parts = [", ".join(modes), f"{kind} steps {self._path()}"] if modes else []
        if self.plan.device.type != "cpu" and (reason := self.why_wait()):
            parts.append(f"{kind} waits for the device once a step, as {reason}")
        return "; ".join(parts) or None

    def waits(self, grads: Mapping[Tensor, Tensor]) -> bool:
        """Whether a step with `grads` cannot be masked on the device."""
        return self.why_wait() is not None or any(grad.is_sparse for grad in grads.values())

    def step(
        self,
        grads: Mapping[Tensor, Tensor],
        factor: Tensor | float,
        finite: Tensor | None = None,
        closure: Closure | None = None,
    ) -> Snapshot | None:
        """Apply `grads` times `factor`, unless `finite` turns out false. Return what `take_back` will then need."""
        multiply_plain(grads, factor)
        if finite is None and self._steps_by_itself(grads):
            self._applied = None
            self.optimizer.step()
            return None
        number = self._count(finite)
        generator = cache(partial(random.Random, f"{self.seed}/{self.steps if isinstance(number, int) else ''}"))

        def noise() -> int | Tensor:
            offset = generator().getrandbits(16)
            return offset if isinstance(number, int) else rounding.scrambled(number, offset)

        self._snapshot = None
        try:
            self._step(Step(grads, factor, finite, number, noise, cache(partial(self._rates_for, number)), closure))
        except NotFinite:
            self.steps -= 1
            raise
        return self._snapshot

    def _count(self, finite: Tensor | None) -> int | Tensor:
        """Return this update's number. Only under loss scaling can it depend on what the host has not read."""
        self.steps += 1
        if finite is None or not self.plan.loss_scaling:
            self._applied = None
            return self.steps
        if self._applied is None:
            self._applied = torch.full((), self.steps - 1, dtype=torch.int32, device=finite.device)
        return self._applied.add_(finite)

    def _rates_for(self, number: int | Tensor) -> Tensor:
        optimizer, unused = self.optimizer, Rates(*[0.0] * 6)
        rows = [rates_of(optimizer, each) if rule_of(optimizer, each) else unused for each in optimizer.param_groups]
        if self.scheduled and isinstance(number, Tensor):
            return self._rates.pick(rows, self.steps, number)
        return self._rates.current(rows)

    def take_back(self, snapshot: Snapshot | None) -> None:
        """Undo on the host a step that the device has masked."""
        self.steps -= 1
        if snapshot:
            snapshot.restore()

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

        def placed(key: Any, tensor: Tensor) -> Tensor:
            if wraps_tensors(tensor, type(param)) and not hasattr(tensor, "to_local"):  # but not a saved shard
                return unpacked(packed(tensor, type(param)), param.device)
            if key in SCALAR_STATE and not tensor.dim():
                on_device = group.get("fused") or group.get("capturable")
                return tensor.to(tensor.device if key != "step" else param.device if on_device else "cpu", copy=True)
            tensor = self.weights.strategy.local(tensor, param)
            follows = tensor.is_floating_point() and param.is_floating_point() and param.dtype not in HALF
            dtype = param.dtype if follows and not (tensor.dtype in HALF and key in self._half_keys) else tensor.dtype
            if tensor.shape == param.shape and not tensor.is_sparse:  # fused kernels need the parameter's layout
                return torch.empty_like(param, dtype=dtype).copy_(tensor)
            return tensor.to(param.device, dtype, copy=True)

        return {key: map_tensors(partial(placed, key), value) for key, value in state.items()}

    def state_dict(self) -> dict[str, Any]:
        params, strategy, state = self.params, self.weights.strategy, dict(self.optimizer.state_dict())

        def saved(key: Any, values: Any) -> Any:
            if not isinstance(key, int) or key >= len(params):
                return values
            if params[key] not in strategy.global_of:
                return map_tensors(partial(packed, plain=type(params[key])), values)
            return map_tensors(lambda tensor: strategy.spread(tensor, params[key]), values)

        if "state" in state:  # in one order, whichever had a gradient first
            state["state"] = {key: saved(key, state["state"][key]) for key in sorted(state["state"], key=str)}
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
        kept = [{key: group[key] for key in _KERNEL_CHOICES if key in group} for group in optimizer.param_groups]
        changes = []
        for options, before, now in zip(kept, saved["configured"], self.configured, strict=False):
            changed = {key: now[key] for key in now if key in before and _differ(before[key], now[key])}
            changes += [f"{key}={value} (it was {before[key]})" for key, value in changed.items()]
            options.update(copy.deepcopy(changed))
        self._load(saved)
        for group, options in zip(optimizer.param_groups, kept, strict=True):
            group.update(options)
        self.rebind({})
        if changes:
            notice(f"{kind} goes on from the checkpoint with {', '.join(dict.fromkeys(changes))}.")
        return bool(changes)

    def _load(self, saved: Mapping[str, Any]) -> None:
        optimizer, state, params = self.optimizer, dict(saved["state_dict"]), self.params
        own = {
            index: {key: unpacked(value, param.device) for key, value in state["state"][index].items()}
            for index, param in enumerate(params)
            if index in state.get("state", ())
        }
        if own:
            state["state"] = {} if self.weights.strategy.shards else state["state"] | own
        optimizer.load_state_dict(map_tensors(lambda t: t if wraps_tensors(t, Tensor) else t.clone(), state))
        # load_state_dict has cast the state to each weight's dtype, which would round a master's fp32 state.
        for index, values in own.items():
            loaded = optimizer.state[params[index]]
            loaded.update({key: value for key, value in values.items() if key in loaded or not loaded})
        self.steps, self.seed, self._applied = saved["steps"], saved["seed"], None


def multiply_plain(grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
    """Leave out the gradients of half-precision weights, which would underflow until they are widened."""
    if not is_one(factor) and (plain := [grad for param, grad in grads.items() if param.dtype not in HALF]):
        torch._foreach_mul_(plain, factor)


def is_one(factor: Tensor | float) -> bool:
    """Whether the host knows that multiplying by `factor` can be left out."""
    return not isinstance(factor, Tensor) and factor == 1


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key not in _NOT_OPTIONS})


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) != len(second) or any(map(_differ, first, second))
    return bool(first != second)
