"""One optimizer's step: its own where nothing is in half precision, else a kernel's, or else the general path."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from prectrain.base.errors import warn
from prectrain.base.modules import overlapping
from prectrain.base.torch_internals import mark_stepped
from prectrain.base.types import StateDict
from prectrain.optim import state
from prectrain.optim.formats import Noise
from prectrain.optim.fused import Fused
from prectrain.optim.general import ELEMENTWISE, TENSORWISE, General, Step, skips_by_itself
from prectrain.optim.modes import Modes, has_modes
from prectrain.optim.norms import norms_of
from prectrain.optim.opaque import Closure, Opaque, multiply_plain
from prectrain.optim.undo import Snapshot
from prectrain.optim.weights import Weights
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, dtype_name

_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # these go with the machine, not with the run
_NOT_OPTIONS = ("params", "param_names", *_KERNEL_CHOICES)
# Parameters. With fewer, all in fp32, a short run on a CPU would not win back the time to load the kernel.
SMALLEST_FUSED = 2**17

Undo = list[Callable[[], None]]  # what puts the host's side of a masked step back, last first


class NotFinite(Exception):
    """Ends an optimizer's step from within its closure."""


class Update:
    """Steps `optimizer` as if all its weights and state were fp32. Call `follow` before the first step.

    Attributes:
        steps: updates so far that were more than a call of the optimizer's own `step`, counting those whose outcome
            is unread. With `seed`, it decides the noise of rounding.
        configured: each group's options as the user gave them, before any scheduler or checkpoint.
        evaluates_again: whether `step` gets a closure. None until the first step has shown whether it needs one.
    """

    def __init__(self, optimizer: Optimizer, weights: Weights, seed: int) -> None:
        self.optimizer, self.weights, self.seed, self.steps = optimizer, weights, seed, 0
        self.configured = [options_of(group) for group in optimizer.param_groups]
        self._fused = Fused(optimizer, weights.storage, weights.device, weights.strategy.world)
        self._general = General(optimizer, weights.storage)
        is_torchs = type(optimizer) in ELEMENTWISE + TENSORWISE
        self._opaque = opaque = None if is_torchs else Opaque(optimizer, weights.storage)
        self.takes_closure = opaque is not None and opaque.takes_closure
        self.needs_closure = opaque is not None and opaque.needs_closure
        self.evaluates_again = True if self.needs_closure else None if self.takes_closure else False
        self.modes = Modes(optimizer, weights, opaque.decoded) if opaque and has_modes(optimizer) else None
        self._is_plain = False  # whether a step that is known to be finite is just a call of the optimizer's own
        self._is_small_adam = False  # on a CPU, where Python's own time then counts
        self._kernels: list[bool] = []  # for each kind of weight, whether the kernel steps it
        self._shared: set[Tensor] = set()  # the weights that overlap in memory, which must take turns

    @property
    def params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def follow(self, plan: Plan) -> None:
        """Choose the paths for the weights as they now are. Call it on every rank, as they must choose alike."""
        storage, fused = self.weights.storage, self._fused
        storage.check(self.optimizer)
        encoded = any(storage.encodes(param.dtype) for param in (*self.params, *self.weights.params.values()))
        whole = self.weights.strategy.global_of
        size = sum(whole.get(param, param).numel() for param in self.params if not nn.parameter.is_lazy(param))
        # An fp32 run keeps torch's own arithmetic.
        fused.takes_fp32 = bool(plan.halves) and (encoded or size >= SMALLEST_FUSED or plan.device.type != "cpu")
        self._kernels = [
            fused.variant(group, dtype, dtype) is not None
            for group in self.optimizer.param_groups
            for dtype in dict.fromkeys(param.dtype for param in group["params"] if param.requires_grad)
        ]
        shared = {param for alike in overlapping(self.params) for param in alike}
        self._shared = shared if plan.halves else set()
        is_ordinary = len({p for p in self.params if type(p) is nn.Parameter and p.is_cpu} - shared) == len(self.params)
        self._is_small_adam = type(self.optimizer) in (Adam, AdamW) and is_ordinary and size < SMALLEST_FUSED
        self._is_plain = not (encoded or any(self._kernels) or self.modes)

    def describe(self) -> str | None:
        """How this optimizer is stepped, or None if just as in a plain loop."""
        kind, storage = type(self.optimizer).__name__, self.weights.storage
        dtypes = {param.dtype for param in self.params if param.requires_grad}
        formats = [
            f"{storage.weights(dtype).name} for {dtype_name(dtype)} weights" for dtype in HALF if dtype in dtypes
        ]
        if storage.packs_moments:
            formats.append(f"{storage.state} state")
        parts = [", ".join(formats)] if formats else []
        if formats or any(self._kernels):
            parts.append(f"{kind} steps {self._path()}")
        if self.weights.device.type != "cpu" and (reason := self._why_wait()):
            parts.append(f"{kind} waits for the device once a step, as {reason}")
        return "; ".join(parts) or None

    def _path(self) -> str:
        if any(self._kernels):
            return f"in a {self._fused.name}" + ("" if all(self._kernels) else ", in part")
        if self._opaque:
            return "on whole fp32 copies of all weights, with fp32 state, as it is not known to be safe in chunks"
        return "in chunks" if type(self.optimizer) in ELEMENTWISE else "one whole tensor at a time, with fp32 state"

    def _why_wait(self) -> str | None:
        if self.evaluates_again:
            return "it evaluates the loss again"
        if self._opaque and not self._opaque.is_small():
            return "undoing a non-finite step on the device would take a copy of its state"
        return None

    def waits(self, grads: Mapping[Tensor, Tensor]) -> bool:
        """Whether a step with `grads` cannot be masked on the device, so that the host must know them to be finite."""
        return self.evaluates_again is None or bool(self._why_wait()) or any(grad.is_sparse for grad in grads.values())

    def norms(self, grads: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """Return each gradient's norm, in fp32 at least. Where the step is the optimizer's own, so are the bits."""
        values = list(grads.values())
        return (any(self._kernels) and self._fused.norms(values)) or norms_of(values)

    def step(
        self,
        grads: Mapping[Tensor, Tensor],
        factor: Tensor | float,
        finite: Tensor | None = None,
        closure: Closure | None = None,
    ) -> Undo | None:
        """Apply `grads` times `factor`, unless `finite` turns out false. Return what `take_back` will then need."""
        multiply_plain(grads, factor)
        if self._is_plain and finite is None and self.evaluates_again is False:
            listed = list(filter(_may_take_foreach, self.optimizer.param_groups)) if self._is_small_adam else ()
            for group in listed:
                group["foreach"] = True
            try:
                self.optimizer.step()
            finally:
                for group in listed:
                    group["foreach"] = None
            return None
        if self.modes:
            self.modes.train()
        step, undo = Step(grads, factor, finite, Noise.of(self.seed, self.steps + 1)), Undo()
        if self._opaque:
            if finite is not None:
                undo.append(Snapshot([self.optimizer], Optimizer).restore)
            self.evaluates_again = self._opaque.step(step, closure, self.evaluates_again)
        else:
            with torch.no_grad():  # torch's own wrapper fires the step hooks, once
                Optimizer.profile_hook_step(lambda _: self._step_groups(step, undo))(self.optimizer)
            mark_stepped(self.optimizer)
        self.steps += 1
        return undo

    def _step_groups(self, step: Step, undo: Undo) -> None:
        rests = []
        for index, group in enumerate(self.optimizer.param_groups):
            params = [param for param in dict.fromkeys(group["params"]) if param in step.grads]
            if self._shared:
                rests += [(group, [param]) for param in params if param in self._shared]
                params = [param for param in params if param not in self._shared]
            rest = self._fused.step(index, params, step) if any(self._kernels) else params
            if step.finite is not None and len(rest) < len(params):
                undo.append(partial(self._count_back, set(params).difference(rest)))
            if rest:
                rests.append((group, rest))
        if step.finite is not None and not all(self._counts_on_device(*each) for each in rests):
            undo.append(Snapshot([self.optimizer], Optimizer).restore)
        for group, rest in rests:
            self._general.step(group, rest, step)

    def _counts_on_device(self, group: dict[str, Any], params: list[Tensor]) -> bool:
        plain = not any(self.weights.storage.encodes(param.dtype) for param in params)
        return plain and skips_by_itself(self.optimizer, group, self.weights.device)

    def _count_back(self, params: set[Tensor]) -> None:
        for param in params:
            if "step" in (own := self.optimizer.state[param]):
                own["step"] -= 1

    def take_back(self, undo: Undo | None) -> None:
        """Undo on the host a step that the device has masked."""
        self.steps -= 1
        for action in reversed(undo or ()):
            action()

    # The optimizer's state.

    def rebind(self, new: Mapping[Tensor, Tensor]) -> None:
        """Point the optimizer at the parameters as they now are, and bring its state along."""
        held, opaque = self.optimizer.state, self._opaque
        self._fused.launches.clear()
        if opaque:
            opaque.note_half_keys(held, beside_fp32=True)
        for group in self.optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                param = group["params"][index] = new.get(old, old)
                if old in held:
                    held[param] = state.placed(
                        held.pop(old), param, group, self.weights, opaque.half_keys if opaque else ()
                    )
                    if opaque:
                        opaque.upcast_state(param)

    def _names(self) -> list[str]:
        names = {param: name for name, param in reversed(self.weights.params.items())}
        return [names.get(param, f"#{index}") for index, param in enumerate(self.params)]

    def _loose(self) -> dict[str, Tensor]:
        """Return the parameters that only the optimizer holds."""
        named = zip(self._names(), self.params, strict=True)
        return {name: param for name, param in named if name not in self.weights.params}

    def state_dict(self) -> StateDict:
        return {
            "class": type(self.optimizer).__name__,
            "state_dict": state.saved(self.optimizer, self.params, self.weights.strategy),
            "names": self._names(),
            "params": {name: self.weights.precise(param) for name, param in self._loose().items()},
            "steps": self.steps,
            "seed": self.seed,
            "configured": self.configured,
            **(self.modes.state_dict() if self.modes else {}),
        }

    def load_state_dict(self, saved: StateDict | None) -> bool:
        """Take back the state, but not options that the user has changed since. Return whether there are such."""
        optimizer, kind = self.optimizer, type(self.optimizer).__name__
        for name, param in self._loose().items():
            if (value := (saved or {}).get("params", {}).get(name)) is not None and value.shape == param.shape:
                self.weights.storage.write({param: value}, trained={param})
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        groups = saved["state_dict"].get("param_groups") if saved else None
        fits = groups is None or [len(group["params"]) for group in groups] == sizes
        if not saved or saved["class"] != kind or not fits:
            was = f"is for {saved['class']}, or for other parameter groups" if saved else "is missing"
            warn(f"the checkpoint's optimizer state {was}, so {kind} starts afresh.")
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
            warn(f"{kind} goes on from the checkpoint with {', '.join(dict.fromkeys(changes))}.")
        return bool(changes)

    def _load(self, saved: StateDict) -> None:
        contents = state.reordered(saved["state_dict"], saved.get("names", []), self._names())
        if self._opaque:
            self._opaque.note_half_keys(contents.get("state", {}))
        # Decoded, or an optimizer inside this one would round its state to the weights' dtype.
        with self._opaque.decoded() if self._opaque else nullcontext():
            state.load(contents, self.optimizer, self.params, self.weights.strategy)
        self.steps, self.seed = saved["steps"], saved["seed"]
        if self.modes:
            self.modes.load_state_dict(saved)


def _may_take_foreach(group: Mapping[str, Any]) -> bool:
    """On a CPU, Adam's foreach path makes the same calls in C++ as its default does in Python, to the same bits."""
    is_unchosen = group["foreach"] is None and group["fused"] is None and not group["differentiable"]
    return is_unchosen and Tensor not in map(type, (group["lr"], *group["betas"]))


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key not in _NOT_OPTIONS})


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) != len(second) or any(map(_differ, first, second))
    return bool(first != second)
