"""Which part of a batch goes to the model, and which to the loss and the metrics."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from prectrain.base.errors import PrectrainError, did_you_mean, require, user_line
from prectrain.step.objective import call_checked, call_model, signature_of

Key = Any  # a name, or an index into a tuple
LABELS = "labels"  # Hugging Face's name for the targets


class Layout:
    """Without `inputs` and `targets`, a batch is (inputs, *targets), or a mapping of the model's keywords."""

    def __init__(self, inputs: Any, targets: Any, move: Callable[[Any], Any]) -> None:
        self.input_keys, self.target_keys = _keys("inputs", inputs), _keys("targets", targets)
        self.is_named = self.input_keys is not None or self.target_keys is not None
        self._move = move

    def call(self, model: nn.Module, batch: Any, own_loss: bool) -> Any:
        """Call `model` on a batch. One that computes its `own_loss` gets the targets too, if it takes them."""
        if not self.is_named:
            return call_model(model, batch[0] if _is_sequence(batch) else batch)
        signature = signature_of(model)
        labels = self.target_keys or ([LABELS] if _has(batch, LABELS) else [])
        passed = {key: _part(batch, key, "targets") for key in labels if own_loss and _has(batch, key)}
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

    def targets(self, batch: Any, taker: Any = None, placed: bool = True) -> tuple[Any, ...]:
        """Return the targets. A mapping's "labels" count unasked, if `taker`, a loss or a metric, needs them."""
        if self.target_keys is not None:
            return tuple((self._placed if placed else _part)(batch, key, "targets") for key in self.target_keys)
        if _is_sequence(batch):
            if not self.input_keys:
                return tuple(batch[1:])
            return tuple(part for index, part in enumerate(batch) if index not in self.input_keys)
        return (batch[LABELS],) if _has(batch, LABELS) and isinstance(batch, Mapping) and _needs_target(taker) else ()

    def named_parts(self, batch: Any) -> list[Any]:
        """Return the parts that `targets` and `inputs` name, where they are."""
        return [
            _part(batch, key, "") for key in (*(self.target_keys or ()), *(self.input_keys or ())) if _has(batch, key)
        ]

    def _placed(self, batch: Any, key: Key, argument: str) -> Any:
        part = _part(batch, key, argument)
        return part if isinstance(batch, Mapping | Sequence) else self._move(part)  # an object may have no `to`


def _keys(argument: str, given: Any) -> list[Key] | None:
    keys = [given] if isinstance(given, str | int) else given
    is_list = isinstance(keys, Sequence) and all(isinstance(key, str | int) for key in keys)
    require(keys is None or is_list, argument, given, "a key or an attribute of a batch, or a list of those")
    return None if keys is None else list(keys)


def _is_sequence(batch: Any) -> bool:
    return isinstance(batch, (tuple, list)) and len(batch) > 0 and not isinstance(batch, PackedSequence)


def _has(batch: Any, key: Key) -> bool:
    if isinstance(batch, Mapping):
        return key in batch
    if isinstance(key, int):
        return _is_sequence(batch) and -len(batch) <= key < len(batch)
    return getattr(batch, key, None) is not None


def _part(batch: Any, key: Any, argument: str) -> Any:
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
