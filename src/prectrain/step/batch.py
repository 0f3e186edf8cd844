"""A batch's way to the device, and which part of it goes to the model, and which to the loss and the metrics."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, default_collate

from prectrain.base.device import held_dtype, move
from prectrain.base.errors import PrectrainError, did_you_mean, require, user_line, warn
from prectrain.base.modules import patched
from prectrain.base.tensors import describe, map_tensors
from prectrain.base.types import Batch

_WORTH_A_STREAM = 2**20  # bytes. Changing streams takes the host longer than a smaller copy takes the GPU.
Key = str | int  # a name, or an index into a tuple
_PLAIN = (list, tuple)
LABELS = "labels"  # Hugging Face's name for the targets
_LAYOUT = (
    "By default a batch is (inputs, *targets), a mapping of inputs is passed as keywords, and the loss is "
    "loss_fn(output, *targets). Name the parts with inputs= and targets=, or override "
    "Trainer.forward(batch) or compute_loss(batch)."
)


class DeviceTransfer:
    """Moves tensors, and objects that have a `to`. NumPy arrays of numbers become tensors.

    The host runs ahead of a GPU, so a batch is pinned and copied while the step before it is computed.

    No batch is fetched early for that, which would change what a checkpoint has to restore.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_cpu = device, device.type == "cpu"
        self._warned = False
        self._stream: torch.cuda.Stream | None = None

    def pinning_ahead(self, loader: object) -> AbstractContextManager[None]:
        """Return a context in which a loader with workers starts a thread that pins its batches as they arrive."""
        # torch's pinning may change the containers of another collate function.
        has_workers = isinstance(loader, DataLoader) and loader.num_workers and loader.collate_fn is default_collate
        return patched([(loader, "pin_memory", True)] if has_workers and self.device.type == "cuda" else [])

    def move(self, batch: object) -> Any:
        if type(batch) is list or type(batch) is tuple:  # the usual batch, which should cost a small model nothing
            for part in batch:
                if type(part) is not Tensor or not (part.is_cpu if self._is_cpu else part.device == self.device):
                    break
            else:
                return batch
        return map_tensors(self._move_tensor, batch, self._move_object)

    def _move_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        if held_dtype(tensor.dtype, self.device) != tensor.dtype and not self._warned:
            self._warned = True
            warn(f"{self.device.type} has no double precision, so such tensors in batches become 32-bit.")
        is_plain = self.device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided
        if is_plain and not tensor.is_nested and not tensor.requires_grad and tensor.nbytes >= _WORTH_A_STREAM:
            return self._copy_beside_compute(tensor)
        return move(tensor, self.device)

    def _copy_beside_compute(self, tensor: Tensor) -> Tensor:
        if self._stream is None:
            self._stream = torch.cuda.Stream(self.device)
        with torch.cuda.stream(self._stream):
            moved = move(tensor, self.device)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._stream)
        moved.record_stream(compute)  # or its memory could take the next batch while this one is still read
        return moved

    def _move_object(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return self._move_tensor(torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C")))
        # Batch classes of other libraries, such as graphs, know how to move themselves.
        return value.to(self.device) if callable(getattr(value, "to", None)) else value


class BatchSpec:
    """Without `inputs` and `targets`, a batch is (inputs, *targets), or a mapping of the model's keywords."""

    def __init__(self, inputs: object, targets: object, move: Callable[[object], object]) -> None:
        self.input_keys, self.target_keys = _keys("inputs", inputs), _keys("targets", targets)
        self.is_named = self.input_keys is not None or self.target_keys is not None
        self._move = move

    def call(self, model: nn.Module, batch: Batch, own_loss: bool) -> Any:
        """Call `model` on a batch. One that computes its `own_loss` gets the targets too, if it takes them."""
        if not self.is_named:
            if type(batch) in _PLAIN and batch and type(batch[0]) is Tensor:
                return call_checked(model, batch[0])
            return call_model(model, batch[0] if _is_sequence(batch) else batch)
        signature = signature_of(model)
        labels = self.target_keys or ([LABELS] if _has(batch, LABELS) else [])
        passed: dict[Any, Any] = {key: _part(batch, key, "targets") for key in labels if own_loss and _has(batch, key)}
        passed = {key: part for key, part in passed.items() if _binds(signature, {key: part}, partly=True)}
        if self.input_keys is None:
            if not isinstance(batch, Mapping):
                return call_model(model, batch[0] if _is_sequence(batch) else batch)
            return call_checked(model, **{key: batch[key] for key in batch if key not in labels}, **passed)
        parts: dict[Any, Any] = {key: self._placed(batch, key, "inputs") for key in self.input_keys}
        named = signature is not None and parts.keys() <= signature.parameters.keys()
        if (named or len(parts) > 1) and _binds(signature, parts | passed):
            return call_checked(model, **parts | passed)
        passed = {key: part for key, part in passed.items() if key not in parts}
        if len(parts) == 1 and not passed:
            return call_model(model, *parts.values())
        return call_checked(model, *parts.values(), **passed)

    def targets(self, batch: Batch, taker: Any = None, placed: bool = True) -> tuple[Any, ...]:
        """Return the targets. A mapping's "labels" count unasked, if `taker`, a loss or a metric, needs them."""
        if not self.is_named and type(batch) in _PLAIN:
            return tuple(batch[1:])
        if self.target_keys is not None:
            return tuple((self._placed if placed else _part)(batch, key, "targets") for key in self.target_keys)
        if _is_sequence(batch):
            if not self.input_keys:
                return tuple(batch[1:])
            return tuple(part for index, part in enumerate(batch) if index not in self.input_keys)
        return (batch[LABELS],) if _has(batch, LABELS) and isinstance(batch, Mapping) and _needs_target(taker) else ()

    def named_parts(self, batch: Batch) -> list[Any]:
        """Return the parts that `targets` and `inputs` name, where they are."""
        return [
            _part(batch, key, "") for key in (*(self.target_keys or ()), *(self.input_keys or ())) if _has(batch, key)
        ]

    def _placed(self, batch: Batch, key: Key, argument: str) -> Any:
        part = _part(batch, key, argument)
        return part if isinstance(batch, Mapping | Sequence) else self._move(part)  # an object may have no `to`


def _keys(argument: str, given: Any) -> list[Key] | None:
    keys = [given] if isinstance(given, str | int) else given
    is_list = isinstance(keys, Sequence) and all(isinstance(key, str | int) for key in keys)
    require(keys is None or is_list, argument, given, "a key or an attribute of a batch, or a list of those")
    return None if keys is None else list(keys)


def _is_sequence(batch: object) -> bool:
    return isinstance(batch, (tuple, list)) and len(batch) > 0 and not isinstance(batch, PackedSequence)


def _has(batch: Batch, key: Key) -> bool:
    if isinstance(batch, Mapping):
        return key in batch
    if isinstance(key, int):
        return _is_sequence(batch) and -len(batch) <= key < len(batch)
    return getattr(batch, key, None) is not None


def _part(batch: Batch, key: Any, argument: str) -> Any:
    if _has(batch, key):
        return batch[key] if isinstance(batch, Mapping) or isinstance(key, int) else getattr(batch, key)
    if hasattr(batch, "keys"):
        known = list(map(str, batch.keys()))
    elif _is_sequence(batch):
        known = list(getattr(batch, "_fields", map(str, range(len(batch)))))
    else:
        known = [name for name in getattr(batch, "__dict__", ()) if name[0] != "_"]
    raise PrectrainError(
        f"{argument} names {key!r}, which the batch at {user_line()} does not have.{did_you_mean(key, known)} "
        f"It is a {type(batch).__name__} with {', '.join(known) or 'no named parts'}."
    )


def _binds(signature: inspect.Signature | None, keywords: Mapping[Any, Any], partly: bool = False) -> bool:
    if signature is None:
        return False
    try:
        (signature.bind_partial if partly else signature.bind)(**keywords)
    except TypeError:
        return False
    return True


def _needs_target(taker: Any) -> bool:
    signature = signature_of(taker) if taker is not None else None
    if signature is None:
        return True
    kinds = [each.kind for each in signature.parameters.values() if each.default is each.empty]
    return (
        kinds[:1] == [inspect.Parameter.VAR_POSITIONAL] or sum(k < inspect.Parameter.VAR_POSITIONAL for k in kinds) > 1
    )


def call_model(model: nn.Module, inputs: Any) -> Any:
    """A mapping is passed as keywords, and a tuple is spread if `forward` cannot take it whole."""
    if isinstance(inputs, Tensor):
        return call_checked(model, inputs)
    if isinstance(inputs, Mapping):
        return call_checked(model, **inputs)
    is_sequence = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    if is_sequence and _mismatch(model, (inputs,), {}):
        return call_checked(model, *inputs)
    return call_checked(model, inputs)


def call_checked(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`, and explain it if the arguments do not fit its signature."""
    try:
        return fn(*args, **kwargs)
    except TypeError as error:
        if not (mismatch := _mismatch(fn, args, kwargs)):
            raise
        name = f"{type(fn).__name__}.forward" if isinstance(fn, nn.Module) else getattr(fn, "__qualname__", repr(fn))
        given = f"the keywords {', '.join(kwargs)}" if kwargs else f"{len(args)} arguments ({describe(args, 'args')})"
        raise PrectrainError(
            f"The batch at {user_line()} does not fit {name}, which was given {given}: {mismatch}.\n{_LAYOUT}"
        ) from error


def signature_of(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
    except (TypeError, ValueError):
        return None


def _mismatch(fn: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    if (signature := signature_of(fn)) is None:
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return f"{error} (it takes {', '.join(signature.parameters) or 'nothing'})"
    return None
