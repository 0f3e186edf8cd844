"""Counting the bytes that tensors hold."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from prectrain.base.memory import format_bytes
from prectrain.base.tensors import local_part, tensors_in
from prectrain.base.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    no_torch_function,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from prectrain.optim.weights import Weights
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF

# Operators whose result can be far larger than their operands.
_EXPANDING = frozenset(("mm", "addmm", "bmm", "baddbmm", "convolution", "embedding", "empty", "zeros", "full"))


class Meter(TorchDispatchMode):
    """Follows the storages that operators make on a device inside its block. Every device gives the same count.

    A kernel's own workspace and the allocator's overhead are not seen.

    Attributes:
        live, peak: bytes now, and the most at any time.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, limit: int | None = None) -> None:
        """An operator that takes `live` past `limit` raises torch's OutOfMemoryError."""
        super().__init__()
        self.device, self.limit = device, limit
        self.live = self.peak = 0
        self._storages: dict[int, weakref.ref[UntypedStorage]] = {}

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        with no_torch_function():
            given = _storages(tree_leaves((args, kwargs)), self.device)
            if self.limit is not None:
                self._look_ahead(func, args, kwargs, sum(storage.nbytes() for storage in given.values()))
        result = func(*args, **kwargs)
        with no_torch_function():
            for key, storage in _storages(tree_leaves(result), self.device).items():
                if key not in given and key not in self._storages:
                    self._follow(key, storage)
        return result

    def _follow(self, key: int, storage: UntypedStorage) -> None:
        size = storage.nbytes()

        def freed(_: object) -> None:
            self.live -= size
            del self._storages[key]

        self._storages[key] = weakref.ref(storage, freed)
        self.live += size
        self.peak = max(self.peak, self.live)
        self._check(0)

    def _look_ahead(self, func: OpOverload, args: Any, kwargs: Mapping[str, object], given: int) -> None:
        """Raise before an operator makes a result that is too large, since a CPU may not survive it."""
        if self.limit is None or func.namespace != "aten" or func.is_view or schema_of(func).is_mutable:
            return
        if func.overloadpacket.__name__ not in _EXPANDING and self.live + 2 * given <= self.limit:
            return
        try:
            args, kwargs = tree_map_only(Tensor, lambda t: torch.empty_like(t, device="meta"), (args, dict(kwargs)))
            if kwargs.get("device") is not None:
                if torch.device(kwargs["device"]).type != self.device.type:  # type: ignore[arg-type]
                    return
                kwargs = {**kwargs, "device": "meta"}
            elif not given:  # it would really run, and might draw random numbers
                return
            size = sum(leaf.nbytes for leaf in tree_leaves(func(*args, **kwargs)) if isinstance(leaf, Tensor))
        except (RuntimeError, TypeError, IndexError, ValueError, AssertionError):  # its size depends on the values
            return
        if func.overloadpacket.__name__ != "_unsafe_view":  # which does not declare that it is a view
            self._check(size)

    def _check(self, more: int) -> None:
        if self.limit is not None and self.live + more > self.limit:
            raise torch.OutOfMemoryError(f"The passes need more than the {format_bytes(self.limit)} left for them.")


def _storages(values: Iterable[object], device: torch.device) -> dict[int, UntypedStorage]:
    tensors = (value for value in values if isinstance(value, Tensor) and type(value) in (Tensor, torch.nn.Parameter))
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided and tensor.device.type == device.type)
    return {id(storage): storage for storage in map(Tensor.untyped_storage, dense)}


def tensor_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the bytes of this rank's part of `tensors`, of which each counts once."""
    parts = (local_part(tensor) for tensor in set(tensors) if not torch.nn.parameter.is_lazy(tensor))
    return sum(part.numel() * part.element_size() for part in parts)


def held_bytes(plan: Plan, weights: Weights) -> dict[str, int]:
    """Return what a run holds between its steps, by kind."""
    frozen = [param for name, root in plan.roots.items() if name for param in root.parameters()]
    buffers = [buffer for root in plan.roots.values() for buffer in root.buffers()]
    states = [dict(optimizer.state) for optimizer in weights.optimizers]
    return {
        "weights": tensor_bytes([*weights.params.values(), *frozen, *buffers]),
        "optimizer state": tensor_bytes(tensors_in(states)),
        "compensation or master weights": tensor_bytes(weights.extra.values()),
    }


class Footprint(NamedTuple):
    """The bytes that a real step holds and a trial does not. A trial allocates them, and never touches them.

    Attributes:
        held: what is there already, so that it needs no allocating.
        coming: what later steps will find there too, such as the state that an optimizer's first update makes.
        gradients, summed: by parameter, from the time that it has a gradient; `summed` if that is accumulated.
        update: the optimizer's temporaries, which come once the activations have gone.
    """

    held: int
    coming: int
    gradients: Mapping[str, int]
    summed: Mapping[str, int]
    update: int


def footprint_of(plan: Plan, weights: Weights, training: bool) -> Footprint:
    held = sum(held_bytes(plan, weights).values())
    if not training:
        return Footprint(held, 0, {}, {}, 0)
    trained = {name: param for name, param in weights.params.items() if param.requires_grad}
    gradients = {name: tensor_bytes([param]) for name, param in trained.items()}
    # Half-precision gradients are added up with a residual.
    summed = {name: size * (2 if trained[name].dtype in HALF else 1) for name, size in gradients.items()}
    coming = coming_bytes(weights)
    if weights.strategy.world.size > 1 and not weights.strategy.shards:
        coming += tensor_bytes(trained.values())  # the buckets of the all-reduce
    groups = [group for optimizer in weights.optimizers for group in optimizer.param_groups]
    update = 0  # as in our kernels, which step the weights of a half-precision policy
    if not plan.halves and any("betas" in group and not group.get("fused") for group in groups):
        # torch's Adam makes its denominator twice for each weight in turn on a CPU, and once for all on a GPU.
        update = 2 * max(gradients.values(), default=0) if plan.device.type == "cpu" else sum(gradients.values())
    return Footprint(held, coming, gradients, summed, update)


def coming_bytes(weights: Weights) -> int:
    """Estimate what the optimizers' first update will add to `held_bytes`, from the names of their options."""
    total = 0
    for optimizer in weights.optimizers:
        for group in optimizer.param_groups:
            moments = 2 * ("betas" in group) + sum(bool(group.get(key)) for key in ("amsgrad", "momentum", "alpha"))
            for param in group["params"]:
                if param.requires_grad and not optimizer.state.get(param) and not torch.nn.parameter.is_lazy(param):
                    moment = weights.storage.moments(param.dtype).dtype.itemsize
                    extra = getattr(weights.storage.weights(param.dtype).extra_dtype, "itemsize", 0)
                    total += param.numel() * (moments * moment + (0 if param in weights.extra else extra))
    return total
