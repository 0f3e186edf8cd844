"""The operations of one pass, in a form that is equal for two passes when one graph can stand for both."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from prectrain.base.errors import user_line
from prectrain.base.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    no_torch_function,
    tree_leaves,
    written_arguments,
)

aten = torch.ops.aten
WAITS = "makes the host wait for the device"
_COPIES = (aten._to_copy, aten.copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_COLLECTIVES = ("c10d", "_c10d_functional")


class Uncapturable(Exception):
    """Ends a capture before the device sees what it could not record."""


class TensorRef(NamedTuple):
    """A tensor on the device: one from the pass by its `Origin`, and an older one by its storage."""

    source: object
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Origin:
    """Where the memory of a tensor comes from."""

    kind: str  # "device" or "host" for an operation's result, "input" or "gradient"
    index: object = None
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class Op:
    name: str
    arguments: tuple[TensorRef | str, ...]  # all but a tensor on the device stands by its repr
    where: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.name} at {self.where}"


def difference(before: list[Op], now: list[Op]) -> str | None:
    """Describe the first operation that has changed, if any has."""
    for old, new in zip_longest(before, now):
        if old == new:
            continue
        if old is None or new is None or old.name != new.name or len(old.arguments) != len(new.arguments):
            return f"{new or 'nothing'} ran in place of {old or 'nothing'}"
        was, value = next(pair for pair in zip(old.arguments, new.arguments, strict=True) if pair[0] != pair[1])
        if isinstance(was, str) and isinstance(value, str):
            return f"{new} got {value} in place of {was}"
        return f"{new} got another tensor"
    return None


class Tracer(TorchDispatchMode):
    """Notes each operation on the device, and the first capture `blocker`: what a graph could not hold.

    Attributes:
        paused: whether operations are those of the host's part of a step, which is never recorded.
        in_operator: whether one of torch's own operators is running.
        busy: whether there has been more than views since this was last cleared.
        expects_work: whether there may be more than views. A segment without work is not captured.
        held: the memory from before the pass that it uses. While this is kept, a graph cannot read freed memory.
        written: the tensors from before the pass that it changes.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, on_stream: Callable[[], bool], strict: bool) -> None:
        """If `strict`, a capture blocker is raised in place of running its operation."""
        super().__init__()
        self.device, self.on_stream, self.strict = device, on_stream, strict
        self.ops: list[Op] = []
        self.blocker: str | None = None
        self.paused, self.busy, self.expects_work = True, False, True
        self.in_operator = False
        self.held: dict[int, UntypedStorage] = {}
        self.written: list[Tensor] = []
        self._origins: WeakKeyDictionary[UntypedStorage, Origin] = WeakKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a function that the user has compiled would be recorded uncompiled

    def block(self, blocker: str) -> None:
        self.blocker = self.blocker or blocker
        if self.strict:
            raise Uncapturable(blocker)

    def mark(self, tensors: Iterable[Tensor], kind: str) -> None:
        for index, tensor in enumerate(_leaves(list(tensors))):
            if _is_plain(tensor):
                self._origins[tensor.untyped_storage()] = Origin(kind, (len(self.ops), index))

    def note(self, name: str, arguments: object, where: str | None = None) -> None:
        """Add an operation, or anything else that two passes must have in common."""
        where = where or user_line()
        described = [self._describe(each, name, where) for each in _leaves(arguments)]
        self.ops.append(Op(name, tuple(described), where))

    def survivor(self, expected: Iterable[Tensor]) -> Origin | None:
        """Return the origin of a tensor from this pass that is still alive, other than those `expected`."""
        known = {id(tensor.untyped_storage()) for tensor in expected if _is_plain(tensor)}
        alive = (origin for storage, origin in self._origins.items() if id(storage) not in known and len(storage))
        return next((origin for origin in alive if origin.kind == "device"), None)

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        self.in_operator = func.namespace in ("aten", "prim")
        try:
            if self.paused or self.blocker or func.namespace == "profiler":
                return func(*args, **kwargs)
            with no_torch_function():  # in a backward pass, the policy's mode is still on here
                return self._traced(func, args, kwargs)
        finally:
            self.in_operator = False

    def _traced(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        leaves, name, where = _leaves((args, kwargs)), func.__name__.partition(".")[0], user_line()
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        target = kwargs.get("device")
        on_device = any(not tensor.is_cpu for tensor in tensors) or bool(target and target.type != "cpu")
        if problem := self._problem(func, args, kwargs, tensors, on_device):
            self.block(f"{name} at {where} {problem}")
            return func(*args, **kwargs)
        if on_device and not func.is_view:  # a view shows in the strides of what uses it
            self.note(name, leaves, where)
            self.busy = True
            self.written += [each.detach() for each in _written(func, args, kwargs) if self._is_old(each)]
        given = {id(tensor.untyped_storage()) for tensor in tensors if func is not aten.lift_fresh.default}
        given |= {id(leaf) for leaf in leaves if isinstance(leaf, UntypedStorage)}
        result = func(*args, **kwargs)
        for index, part in enumerate(_leaves(result)):
            if isinstance(part, Tensor) and not _is_plain(part):
                self.block(f"{name} at {where} makes a sparse or nested tensor, whose size can vary")
            elif isinstance(part, Tensor) and id(storage := part.untyped_storage()) not in given:
                self._origins[storage] = Origin("device" if on_device else "host", (len(self.ops), index), where)
        return result

    def _problem(
        self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor], on_device: bool
    ) -> str | None:
        if not hasattr(func, "overloadpacket"):
            return "runs Python of its own"
        if not all(map(_is_plain, tensors)):
            return "takes a sparse or nested tensor, whose size can vary"
        if func.namespace in _COLLECTIVES:
            return "communicates with other ranks"
        if not on_device:
            if torch.Tag.nondeterministic_seeded in func.tags:
                return "draws random numbers on the CPU"
            return "changes a tensor on the CPU" if any(map(self._is_old, _written(func, args, kwargs))) else None
        if _waits(func, args, kwargs):
            return WAITS
        if func is aten.lift_fresh.default and args[0].numel():
            return "makes a tensor on the device from Python values"
        for tensor in tensors:
            by_value = tensor.is_cpu and not tensor.dim() and func.overloadpacket not in (*_COPIES, *_INDEXING)
            if tensor.device != self.device and not by_value and not self._is_from_device(tensor):
                return f"takes a tensor that is on {tensor.device}"
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return "draws from a generator of its own"
        if not self.expects_work and not func.is_view:
            return "runs only in some steps"
        return None if self.on_stream() else "runs on another stream"

    def _is_old(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() not in self._origins

    def _is_from_device(self, tensor: Tensor) -> bool:
        """Attention returns its dropout seed on the CPU in an eager pass, and on the device in a capture."""
        origin = self._origins.get(tensor.untyped_storage())
        return origin is not None and origin.kind == "device"

    def _describe(self, value: object, name: str, where: str) -> TensorRef | str:
        if isinstance(value, UntypedStorage):  # from cuDNN's RNNs. Its repr would read it byte by byte.
            return TensorRef(self._source(value, torch.uint8), (value.nbytes(),), (1,), 0)
        if not isinstance(value, Tensor):
            return repr(value)
        if not _is_plain(value):
            return "a sparse or nested tensor"
        if not value.numel():
            return f"an empty tensor of shape {tuple(value.shape)}"
        if value.is_cpu and not self._is_from_device(value):
            return repr(value.tolist())
        source = self._source(value.untyped_storage(), value.dtype)
        if isinstance(source, Origin) and source.kind == "gradient":
            self.block(f"{name} at {where} uses a gradient, which clip_norm or on_before_step can do instead")
        return TensorRef(source, tuple(value.shape), value.stride(), int(value.storage_offset()))

    def _source(self, storage: UntypedStorage, dtype: torch.dtype) -> object:
        if origin := self._origins.get(storage):
            return origin
        self.held[id(storage)] = storage
        return id(storage), dtype


def _written(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values an operation changes."""
    if torch.Tag.inplace_view in func.tags:
        return []
    written = _leaves([args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(func)])
    return [leaf for leaf in written if isinstance(leaf, Tensor)]


def _leaves(value: object) -> list[Any]:
    """A tensor subclass that wraps others, as torchao's for fp8 does, stands for those."""
    leaves = []
    for leaf in tree_leaves(value):
        names = leaf.__tensor_flatten__()[0] if hasattr(leaf, "__tensor_flatten__") else ()
        parts = [getattr(leaf, name) for name in names]
        leaves += _leaves(parts) if parts and parts[0].device == leaf.device else [leaf]
    return leaves


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _waits(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an operation on the device gives the host a value, or a tensor whose shape depends on values."""
    packet = func.overloadpacket
    if packet in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if packet in _COPIES:
        return args[0].is_cpu if packet is aten.copy_ else kwargs.get("device") == torch.device("cpu")
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
