"""The parameters of a run by name, read and written at the best precision that their formats hold."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean, warn
from prectrain.base.modules import dotted, named_parameters
from prectrain.base.tensors import Deferred, checksum, map_tensors, whole
from prectrain.base.types import StateDict
from prectrain.optim.formats import Storage, unpack
from prectrain.parallel.strategy import Strategy
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF

LOSS = "loss_fn"  # the prefix of a loss module's names
SECTIONS = {"": "model", LOSS: "loss_fn"}  # where a checkpoint keeps each module


class Weights:
    """Reads, writes, saves and swaps the weights.

    Attributes:
        modules: those that are optimised and saved: the model under "", and the loss if it is one.
        params: their parameters by name, as the optimizers hold them. Under fsdp, these are local shards.
        added: the parameters that no optimizer was built for, each with the one that it has replaced, if any.
        moved: those that `converting` has made anew, by the ones that the optimizers still hold.
        set_aside: by name, the values that training goes on from, while `swap_in` has others in the model.
    """

    def __init__(self, modules: Mapping[str, nn.Module], plan: Plan, strategy: Strategy) -> None:
        self.modules, self.device, self.strategy = dict(modules), plan.device, strategy
        self.params: dict[str, Any] = named_parameters(modules) | strategy.shards
        self.storage = Storage(plan.policy.update, plan.policy.state)
        self.optimizers: list[Optimizer] = []
        of_the_loss = (param for name, param in self.params.items() if name.startswith(LOSS + "."))
        self.added: dict[Tensor, Tensor | None] = dict.fromkeys(of_the_loss)
        self.moved: dict[Tensor, Tensor] = {}
        self.set_aside: dict[str, Any] = {}
        self._teachers = _frozen_modules(plan)
        self._swapped_in: list[int] = []  # checksums
        self._frozen: dict[str, int] = {}  # checksums
        self._teachers_at_start: dict[str, int] = {}  # checksums

    @property
    def extra(self) -> dict[Tensor, Tensor]:
        return self.storage.extra

    def buffers(self) -> list[Tensor]:
        return [buffer for module in self.modules.values() for buffer in module.buffers()]

    def precise(self, param: Tensor) -> Tensor:
        """Return this rank's part of a weight at the best precision held. It may share the weight's memory."""
        return self.storage.read(param)

    @contextmanager
    def converting(self, plan: Plan, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        """Follow a change of plan or of modules, which the block casts, moves and shards, and lose no precision."""
        storage, formats = self.storage, Storage(plan.policy.update, plan.policy.state)
        for optimizer in self.optimizers:
            formats.check(optimizer)
        before, now, teachers = self.params, named_parameters(modules) | self.strategy.shards, _frozen_modules(plan)
        frozen = {name for name in self.frozen() if now.get(name) is before[name]}
        taught = self._changed_in_teachers().keys() if teachers == self._teachers else set()
        aside = {name: each for name, each in self._training_values().items() if now.get(name) is before.get(name)}

        def is_recoded(name: str, param: Tensor) -> bool:
            stored = plan.entries[name].stored if name in plan.entries else torch.float32
            if param not in storage.extra or param.dtype not in HALF:
                return stored in HALF and param.dtype not in HALF and param.requires_grad
            same = (stored, formats.weights(stored)) == (param.dtype, storage.weights(param.dtype))
            return not same or bool(self.strategy.shards)

        self.params = now
        values = self.values(name for name, param in now.items() if is_recoded(name, param))
        self._spread_state()
        yield
        self.modules, self._teachers = dict(modules), teachers
        self.params = named_parameters(modules) | self.strategy.shards
        storage.update, storage.state = formats.update, formats.state
        known = set(before.values())
        self.added |= {self.params[name]: before.get(name) for name, param in now.items() if param not in known}
        self.moved |= {old: self.params[name] for name, old in now.items() if old is not self.params[name]}
        for old in self.moved.keys() | known.difference(now.values()):
            storage.extra.pop(old, None)
        self.assign(values)
        self.set_aside = {}
        self._set_aside(aside)
        self._swapped_in = self.checksums() if aside else []
        self.note_frozen(frozen, changed=taught)

    def _spread_state(self) -> None:
        """Turn the optimizers' state of each shard into DTensors, from which `Update.rebind` takes any other part."""
        for optimizer in self.optimizers:
            for param in [param for param in optimizer.state if param in self.strategy.global_of]:
                state = unpack(optimizer.state[param], torch.bfloat16)
                optimizer.state[param] = map_tensors(partial(self.strategy.spread, param=param), state)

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
        values = {p: value.clone() if value.dtype == p.dtype else value for p, value in values.items()}
        return {name: values[param] for name, param in params.items()}

    def assign(self, values: Mapping[str, Any]) -> None:
        """Set parameters by name, keeping what precision the update mode can."""
        self.strategy.release()
        held = {p for each in self.optimizers for group in each.param_groups for p in group["params"]}
        given = {self.params[name]: value for name, value in values.items() if name in self.params}
        self.storage.write(
            {p: self.strategy.local(value, p) for p, value in given.items()}, {*held, *self.added, *self.moved.values()}
        )

    def entries(self) -> dict[str, Any]:
        """Return the modules' state_dicts as one, uncopied, and with their parameters as such."""
        return _entries(self.modules)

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
        if self.storage.holds_more(param):
            return Deferred(lambda: self.precise(param).float(), param.shape, torch.float32)
        return param.detach()

    def state_dict(self, trainable_only: bool = False) -> StateDict:
        frozen = self.frozen() if trainable_only else set()
        return {
            **{SECTIONS[prefix]: self.module_state(prefix, frozen) for prefix in self.modules},
            "frozen": {name: self._saved(tensor) for name, tensor in self._changed_in_teachers().items()},
            "training_weights": self._training_values(),
            "left_out": {name: self.sample(name) for name in sorted(frozen)},
        }

    def load_state_dict(self, state: StateDict) -> None:
        """The model's and the loss's entries are known to fit."""
        values = _flattened({prefix: state.get(SECTIONS[prefix], {}) for prefix in self.modules})
        teachers = _entries(self._teachers)
        taught = _fitting(state.get("frozen", {}), teachers)
        frozen, changed = self.frozen() - values.keys(), self._changed_in_teachers().keys() | taught.keys()
        self.set_aside = {}
        self.put(values)
        self.storage.write({teachers[name]: value for name, value in taught.items()})
        self.note_frozen(frozen if "policy" in state else self.params, changed)
        if training := state.get("training_weights"):
            self._set_aside(training)
            self._swapped_in = self.checksums()

    def sample(self, name: str) -> Tensor:
        """The first few values of a weight, by which to recognise it in any dtype."""
        return self.params[name].detach().flatten()[:8].to("cpu", copy=True)

    def checksums(self, names: Iterable[str] | None = None) -> list[int]:
        return _checksums(self.params[name] for name in (self.params if names is None else names))

    def changed_since(self, checksums: list[int]) -> bool:
        """Whether any rank's parameters are others than those that gave `checksums`."""
        return any(self.strategy.world.gather(self.checksums() != checksums))

    # Frozen weights, which need not be copied or saved.

    def note_frozen(self, names: Iterable[str], changed: Collection[str] = ()) -> None:
        """Record a checksum of each frozen parameter in `names`, so that checkpoints can leave it out.

        The same goes for every tensor of the `frozen=` modules, but those that training has `changed` already.
        """
        params = {name: self.params[name] for name in names}
        frozen = [name for name, p in params.items() if not p.requires_grad and not nn.parameter.is_lazy(p)]
        self._frozen = dict(zip(frozen, self.checksums(frozen), strict=True))
        self._teachers_at_start = {name: now for name, now in self._teacher_checksums().items() if name not in changed}

    def frozen(self) -> set[str]:
        """Return the noted weights that are still frozen and were never written to, as a momentum teacher is."""
        names = [name for name in self._frozen if not self.params[name].requires_grad]
        own = {name for name, now in zip(names, self.checksums(names), strict=True) if now == self._frozen[name]}
        return own.intersection(*self.strategy.world.gather(own))

    def _teacher_checksums(self) -> dict[str, int]:
        entries = _entries(self._teachers).items()
        tensors = {name: each for name, each in entries if isinstance(each, Tensor) and not nn.parameter.is_lazy(each)}
        return dict(zip(tensors, _checksums(tensors.values()), strict=True))

    def _changed_in_teachers(self) -> dict[str, Tensor]:
        """Return the tensors of the `frozen=` modules that training has written to, as to a momentum teacher's."""
        entries, at_start = _entries(self._teachers), self._teachers_at_start
        return {name: entries[name] for name, now in self._teacher_checksums().items() if now != at_start.get(name)}

    # Other weights in the model for a while: an average to validate, or the best ones at the end of a run.

    def swap_in(self, values: Mapping[str, Any]) -> None:
        """Put `values` in the model until `swap_back`."""
        entries = self.entries() | self.params
        if unknown := [name for name in values if name not in entries]:
            raise PrectrainError(
                f"The model has no weight or buffer {unknown[0]!r}.{did_you_mean(unknown[0], entries)}"
            )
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


def _frozen_modules(plan: Plan) -> dict[str, nn.Module]:
    return {prefix: module for prefix, module in plan.roots.items() if prefix}


def _entries(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    return _flattened({prefix: module.state_dict(keep_vars=True) for prefix, module in modules.items()})


def _flattened(states: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {dotted(prefix, key): value for prefix, state in states.items() for key, value in state.items()}


def _fitting(saved: StateDict, entries: Mapping[str, Any]) -> dict[str, Any]:
    def fits(own: object, value: object) -> bool:
        return not isinstance(own, Tensor) or nn.parameter.is_lazy(own) or own.shape == getattr(value, "shape", None)

    fitting = {name: value for name, value in saved.items() if name in entries and fits(entries[name], value)}
    if unused := [name for name in saved if name not in fitting]:
        warn(f"this Trainer has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]!r}.")
    return fitting


def _checksums(tensors: Iterable[Tensor]) -> list[int]:
    sums = [checksum(tensor) for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    return torch.stack(sums).tolist() if sums else []
