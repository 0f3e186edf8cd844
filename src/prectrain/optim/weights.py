"""The trained modules' parameters, each with what its half-precision dtype cannot hold of it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.base.modules import dotted
from prectrain.base.tensors import Deferred, checksum, map_tensors, whole
from prectrain.optim import rounding
from prectrain.optim.flat import chunks, is_dense, laid_out_like
from prectrain.parallel.strategy import Strategy
from prectrain.precision.policy import HALF

LOSS = "loss_fn"  # the prefix of a loss module's names
SECTIONS = {"": "model", LOSS: "loss_fn"}  # where a checkpoint keeps each module


class Weights:
    """Reads and writes weights at the best precision that the update mode keeps.

    Attributes:
        modules: those that are optimised and saved: the model under "", and the loss if it is one.
        params: their parameters by name, as the optimizers hold them. Under fsdp, these are local shards.
        extra: by half-precision weight, its int16 residual or its fp32 master.
        set_aside: by name, the values that training goes on from, while `swap_in` has others in the model.
        unstepped: the parameters that have had no gradient in any update so far.
    """

    def __init__(self, modules: Mapping[str, nn.Module], update: str, strategy: Strategy) -> None:
        self.modules, self.update, self.strategy = dict(modules), update, strategy
        self.params: dict[str, Any] = named_parameters(modules) | strategy.shards
        self.optimizers: list[Optimizer] = []
        self.extra: dict[Tensor, Tensor] = {}
        self.set_aside: dict[str, Any] = {}
        self.unstepped = {param for param in self.params.values() if param.requires_grad}
        self._swapped_in: list[int] = []  # checksums
        self._frozen: dict[str, int] = {}  # checksums

    def buffers(self) -> list[Tensor]:
        return [buffer for module in self.modules.values() for buffer in module.buffers()]

    # One tensor, or one chunk, as the updates see it.

    def mode(self, dtype: torch.dtype) -> str:
        if self.update != "auto":
            return self.update
        return "kahan" if dtype == torch.bfloat16 else "master"

    def extra_of(self, param: Tensor) -> Any:
        """Return a half-precision weight's residual or master, laid out like it, or None if its mode has none."""
        mode = self.mode(param.dtype)
        if mode in ("kahan", "master") and param not in self.extra:
            is_master = mode == "master"
            self.extra[param] = param.detach().float() if is_master else torch.zeros_like(param, dtype=torch.int16)
        if param in self.extra:
            self.extra[param] = laid_out_like(self.extra[param], param, self.extra[param].dtype)
        return self.extra.get(param)

    def widen(self, narrow: Tensor, extra: Tensor | None) -> Tensor:
        if extra is None:
            return narrow.float()
        if extra.dtype == torch.int16:
            return rounding.join(narrow, extra)
        return rounding.current_master(narrow, extra)

    def round(
        self, wide: Tensor, narrow: Tensor, extra: Tensor | None, noise: Callable[[], int | Tensor] | None = None
    ) -> None:
        mode = self.mode(narrow.dtype)
        if mode == "kahan" and extra is not None:
            rounding.split(wide, narrow, extra)
        elif mode == "stochastic" and noise:
            rounding.round_stochastic(wide, narrow, noise())
        else:
            narrow.copy_(wide)
            if extra is not None:
                extra.copy_(wide)

    @torch.no_grad()
    def precise(self, param: Tensor) -> Tensor:
        """Return this rank's part of a weight at the best precision held. It may share the weight's memory."""
        return self.widen(param, self.extra[param]) if param in self.extra else param.detach()

    def _compensate(self, param: Tensor, value: Tensor) -> None:
        if value.dtype == param.dtype or self.mode(param.dtype) not in ("kahan", "master"):
            return
        wide, extra = laid_out_like(value.to(param.device), param, torch.float32), self.extra_of(param)
        if not is_dense(param):
            self.round(wide, param, extra)
            return
        for (piece,) in chunks([param]):
            self.round(piece.of(wide), piece.of(param), piece.of(extra))

    # By name.

    def values(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return `precise` of each weight that has a shape, and a shard as a DTensor. Tied names share one."""
        params = {name: self.params[name] for name in names if not nn.parameter.is_lazy(self.params[name])}
        values = {p: self.strategy.spread(self.precise(p), p) for p in dict.fromkeys(params.values())}
        return {name: values[param] for name, param in params.items()}

    def copies(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return `values` as whole tensors of their own."""
        params = {name: self.params[name] for name in names if not nn.parameter.is_lazy(self.params[name])}
        values = {p: whole(self.strategy.spread(self.precise(p), p)) for p in dict.fromkeys(params.values())}
        values = {p: value if p in self.extra else value.clone() for p, value in values.items()}
        return {name: values[param] for name, param in params.items()}

    @torch.no_grad()
    def assign(self, values: Mapping[str, Any]) -> None:
        """Set parameters by name, keeping what precision the update mode can."""
        self.strategy.release()
        held = {p for each in self.optimizers for group in each.param_groups for p in group["params"]}
        for name, value in values.items():
            if (param := self.params.get(name)) is not None:
                value = self.strategy.local(value, param)
                self.extra.pop(param, None)
                param.copy_(value)
                if param.dtype in HALF and param in held:
                    self._compensate(param, value)

    def entries(self) -> dict[str, Any]:
        """Return the modules' state_dicts as one, uncopied, and with their parameters as such."""
        return {
            dotted(prefix, key): value
            for prefix, module in self.modules.items()
            for key, value in module.state_dict(keep_vars=True).items()
        }

    def put(self, values: Mapping[str, Any]) -> None:
        """Set any of `entries`: through the modules, so that their hooks run and lazy weights take their shapes."""
        for prefix, module in self.modules.items():
            state = module.state_dict()  # for its metadata
            for key in list(state):
                if dotted(prefix, key) in values and dotted(prefix, key) not in self.strategy.shards:
                    state[key] = map_tensors(whole, values[dotted(prefix, key)])
                else:
                    del state[key]
            module.load_state_dict(state, strict=False)
        self.assign(values)

    def module_state(self, prefix: str, leave_out: Collection[str] = ()) -> dict[str, Any]:
        """Return a module's state_dict with precise weights, and shards as DTensors. Costly ones are deferred."""
        state = self.modules[prefix].state_dict()
        made: dict[Tensor, Any] = {}  # tied weights are stored once
        for key in list(state):
            name = dotted(prefix, key)
            if name in leave_out:
                del state[key]
            elif (param := self.params.get(name)) is not None:
                if nn.parameter.is_lazy(param):
                    raise PrectrainError(f"{key!r} is lazy and has no shape yet. Run one batch before saving.")
                if param not in made:
                    made[param] = self._saved(param)
                state[key] = made[param]
        return state

    def _saved(self, param: Tensor) -> Any:
        if param in self.strategy.global_of:
            return self.strategy.spread(self.precise(param), param)
        if param in self.extra:
            return Deferred(partial(self.precise, param), param.shape, torch.float32)
        return param.detach()

    def state_dict(self, trainable_only: bool = False) -> dict[str, Any]:
        frozen = self.frozen() if trainable_only else set()
        return {
            **{SECTIONS[prefix]: self.module_state(prefix, frozen) for prefix in self.modules},
            "training_weights": self._training_values(),
            "left_out": {name: self.sample(name) for name in sorted(frozen)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        values = {
            dotted(prefix, key): value
            for prefix in self.modules
            for key, value in state.get(SECTIONS[prefix], {}).items()
        }
        frozen = self.frozen() - values.keys()
        self.set_aside = {}
        self.put(values)
        self.note_frozen(frozen if "policy" in state else self.params)
        if training := state.get("training_weights"):
            self._set_aside(training)
            self._swapped_in = self.checksums()

    def sample(self, name: str) -> Tensor:
        """The first few values of a weight, by which to recognise it in any dtype."""
        return self.params[name].detach().flatten()[:8].to("cpu", copy=True)

    def checksums(self, names: Iterable[str] | None = None) -> list[int]:
        params = self.params.values() if names is None else [self.params[name] for name in names]
        sums = [checksum(param) for param in params if not nn.parameter.is_lazy(param)]
        return torch.stack(sums).tolist() if sums else []

    def changed_since(self, checksums: list[int]) -> bool:
        """Whether any rank's parameters are others than those that gave `checksums`."""
        return any(self.strategy.world.gather(self.checksums() != checksums))

    # Frozen weights, which need not be copied or saved.

    def note_frozen(self, names: Iterable[str]) -> None:
        """Take those of `names` that need no gradient for weights that the user can make again as they are."""
        params = {name: self.params[name] for name in names}
        frozen = [name for name, p in params.items() if not p.requires_grad and not nn.parameter.is_lazy(p)]
        self._frozen = dict(zip(frozen, self.checksums(frozen), strict=True))

    def frozen(self) -> set[str]:
        """Return the noted weights that are still frozen and were never written to, as a momentum teacher is."""
        names = [name for name in self._frozen if not self.params[name].requires_grad]
        own = {name for name, now in zip(names, self.checksums(names), strict=True) if now == self._frozen[name]}
        return own.intersection(*self.strategy.world.gather(own))

    # Other weights in the model for a while: an average to validate, or the best ones at the end of a run.

    def swap_in(self, values: Mapping[str, Any]) -> None:
        """Put `values` in the model until `swap_back`."""
        entries = self.entries() | self.params
        for name in values.keys() - entries.keys():
            raise PrectrainError(f"The model has no weight or buffer {name!r}.{did_you_mean(name, entries)}")
        for name in values.keys() - self._training_values().keys():
            self._set_aside(self.values([name]) if name in self.params else {name: entries[name]})
        self._write(values)
        self._swapped_in = self.checksums()

    def swap_back(self) -> None:
        """Return to the weights that were set aside, unless the user has changed the model since: that stands."""
        if self.set_aside:
            self._write(self._training_values())
            self.set_aside = {}

    def _write(self, values: Mapping[str, Any]) -> None:
        (self.assign if values.keys() <= self.params.keys() else self.put)(values)

    def _set_aside(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            own = self.strategy.local(value, self.params[name]) if name in self.params else value
            self.set_aside[name] = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), own)

    def _training_values(self) -> dict[str, Any]:
        if self.set_aside and self.changed_since(self._swapped_in):
            self.set_aside = {}
        shards = self.strategy.shards
        return {
            name: self.strategy.spread(value.to(shards[name].device), shards[name]) if name in shards else value
            for name, value in self.set_aside.items()
        }


def named_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    return {
        name: param
        for prefix, module in modules.items()
        for name, param in module.named_parameters(prefix, remove_duplicate=False)
    }
