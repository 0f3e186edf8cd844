"""One FSDP unit, made safe for code that skips it, or calls only a part of it.

FSDP's collectives carry no names. Ranks that call different units would gather each other's weights, and ranks with
gradients for different parameters would add those up, with no error if the sizes happen to match. Nor does it gather
for a call that bypasses the unit's `forward`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from zlib import crc32

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from prectrain.base import torch_internals as internals
from prectrain.parallel.link import Place
from prectrain.parallel.world import World

_POLICY_OFF = internals.no_torch_function  # FSDP's own casts are not the model's, and no rule may change them
_SAME_UNITS = (
    "Under fsdp, all ranks must run the same children of a ModuleList or Sequential, in the same order, and take "
    "the same ones into the loss, since each is gathered from all of them. Choose alike on every rank, or use ddp."
)


class Unit:
    """A module that has been through `fully_shard`.

    Attributes:
        is_open: whether this step has used the weights outside the unit's `forward`, where FSDP cannot see it.
    """

    def __init__(self, module: Any, name: str, parts: Iterable[nn.Module], world: World) -> None:
        """`parts` are those of its modules that are in no other unit."""
        self.module, self.world = module, world
        group = self._group = internals.fsdp_group(module)
        self._gathering = Place(f"the gathering of {name}", _SAME_UNITS)
        self._reducing = Place(f"the gradients of {name}", _SAME_UNITS)
        self._fsdp_unshard, self._fsdp_post_backward = group.unshard, group.post_backward
        group.unshard, group.post_backward = self._unshard, self._post_backward
        self.is_open = self._reduced = False
        hookable = (part for part in parts if not isinstance(part, torch.jit.ScriptModule))
        self.hooks = [part.register_forward_pre_hook(self._before_part, prepend=True) for part in hookable]

    def _unshard(self, *args: object, **kwargs: object) -> None:
        if not self._group.is_unsharded and not internals.fsdp_is_gathering(self._group):
            self.world.exchange((), self._gathering)
        with _POLICY_OFF():
            self._fsdp_unshard(*args, **kwargs)

    def _post_backward(self, *unused: object) -> None:
        self._reduced = True
        if internals.fsdp_has_gathered(self._group.fsdp_params[0]):  # or else it has never been called
            with _POLICY_OFF():
                if self._group.reduce_grads:
                    self._match_gradients()
                self._fsdp_post_backward()

    def _match_gradients(self) -> None:
        """Give a zero gradient to each parameter that only other ranks used, and all gradients one dtype."""
        params = self._group.fsdp_params
        summed = [each.unsharded_accumulated_grad is not None for each in params]
        used = [has or each.unsharded_param.grad is not None for each, has in zip(params, summed, strict=True)]
        if len({digest for (digest,) in self.world.exchange([crc32(bytes(used))], self._reducing)}) > 1:
            anywhere = map(any, zip(*self.world.exchange(used, self._reducing), strict=True))
            for each, here, elsewhere in zip(params, used, anywhere, strict=True):
                if elsewhere and not here:
                    each.unsharded_param.grad = torch.zeros_like(each.unsharded_param)
        if any(summed):
            for each, has in zip(params, summed, strict=True):
                if not has:
                    each.to_accumulated_grad_if_needed()

    def _before_part(self, part: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and internals.fsdp_is_idle(self._group):
            self.open()

    def open(self) -> None:
        """Gather the weights, and keep them until `reshard`, as no hook says when a pass is done with them."""
        if not self.is_open:
            self.module.set_reshard_after_forward(False, recurse=False)
            self.module.set_reshard_after_backward(False, recurse=False)
            self.is_open = True
        if not self._group.is_unsharded:
            self.module.unshard()

    def before_backward(self, exchange: bool) -> None:
        self.module.set_requires_gradient_sync(exchange, recurse=False)
        self._reduced = False
        if self.is_open:
            self.open()

    def after_backward(self) -> None:
        """Reduce the gradients that FSDP's own hooks have not seen."""
        if self.is_open or not self._reduced:
            self._post_backward()
            self._group.finalize_backward()
        self.reshard()

    def forget_passes(self) -> None:
        """Drop what passes that were cut short have left."""
        internals.forget_fsdp_passes(self.module)
        for each in self._group.fsdp_params:
            each.sharded_param.grad = each.unsharded_accumulated_grad = None
            if internals.fsdp_has_gathered(each):
                each.unsharded_param.grad = None

    def reshard(self) -> None:
        """Drop the gathered weights, even where an exception has cut a pass short."""
        group = self._group
        internals.set_fsdp_idle(self.module)
        if group.is_unsharded:
            for each in group.fsdp_params:  # the user's code may have frozen what it found in the model
                each.sharded_param.requires_grad_(each.unsharded_param.requires_grad)
            group.reshard()


class Traces:
    """What `fully_shard` leaves on a model's modules, since torch has no way to take it off again."""

    def __init__(self, model: nn.Module) -> None:
        """Make this before sharding, and call `collect` after."""
        self._classes = {module: type(module) for module in model.modules()}
        owners = [each for module in self._classes for each in (vars(module), *vars(module).values())]
        self._keys = [(owner, set(owner)) for owner in owners if isinstance(owner, dict)]

    def collect(self) -> None:
        self._keys = [(owner, owner.keys() - before) for owner, before in self._keys]

    def remove(self) -> None:
        for owner, added in self._keys:
            for key in added:
                owner.pop(key, None)
        for module, kind in self._classes.items():
            module.__class__ = kind
            internals.forget_fsdp_state(module)


@contextmanager
def silenced(hooks: Iterable[RemovableHandle]) -> Iterator[None]:
    """Have modules' hooks do nothing for the block, and keep their order."""
    places: list[tuple[Any, int]] = [(hook.hooks_dict_ref(), hook.id) for hook in hooks]
    functions = [owner[key] for owner, key in places]
    try:
        for owner, key in places:
            owner[key] = lambda *args: None
        yield
    finally:
        for (owner, key), function in zip(places, functions, strict=True):
            owner[key] = function
