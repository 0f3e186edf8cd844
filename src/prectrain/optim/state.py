"""An optimizer's state on its way to another device or dtype, and to and from a checkpoint."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError
from prectrain.base.tensors import map_tensors
from prectrain.base.types import StateDict
from prectrain.optim.formats import SCALAR_STATE, is_packed, unpack
from prectrain.optim.undo import wraps_tensors
from prectrain.optim.weights import Weights
from prectrain.parallel.strategy import Strategy
from prectrain.precision.policy import HALF


def placed(
    state: StateDict, param: Tensor, group: Mapping[str, Any], weights: Weights, half_keys: Collection[Any]
) -> dict[str, Any]:
    """Return a copy of one parameter's state where it belongs. What a step stores in bf16, the next step converts."""

    def place(key: Any, tensor: Tensor) -> Tensor:
        if wraps_tensors(tensor, type(param)) and not hasattr(tensor, "to_local"):  # but not a saved shard
            return _from_plain(_to_plain(tensor, type(param)), param.device)
        if key in SCALAR_STATE and not tensor.dim():
            on_device = group.get("fused") or group.get("capturable")
            return tensor.to(tensor.device if key != "step" else param.device if on_device else "cpu", copy=True)
        tensor = weights.strategy.local(tensor, param)
        follows = tensor.is_floating_point() and param.is_floating_point() and param.dtype not in HALF
        dtype = param.dtype if follows and not (tensor.dtype in HALF and key in half_keys) else tensor.dtype
        if tensor.shape == param.shape and not tensor.is_sparse:  # fused kernels need the parameter's layout
            return torch.empty_like(param, dtype=dtype).copy_(tensor)
        return tensor.to(param.device, dtype, copy=True)

    state = {key: map_tensors(partial(place, key), value) for key, value in unpack(dict(state)).items()}
    if weights.storage.packs_moments and weights.storage.encodes(param.dtype):
        weights.storage.moments(param.dtype).convert(state, param)
    return state


def saved(optimizer: Optimizer, params: Sequence[Tensor], strategy: Strategy) -> dict[str, Any]:
    """Return the optimizer's state_dict in plain tensors, and shards as DTensors."""

    def save(key: Any, values: Any) -> Any:
        if not isinstance(key, int) or key >= len(params):
            return values
        param = params[key]
        if is_packed(values) and (param in strategy.global_of or not param.is_contiguous()):
            values = unpack(dict(values), torch.bfloat16)  # its blocks would mean nothing in another layout
        if param in strategy.global_of:
            return map_tensors(lambda tensor: strategy.spread(tensor, param), values)
        return map_tensors(partial(_to_plain, plain=type(param)), values)

    contents = dict(optimizer.state_dict())
    if "state" in contents:  # in one order, whichever had a gradient first
        contents["state"] = {key: save(key, contents["state"][key]) for key in sorted(contents["state"], key=str)}
    return contents


def reordered(contents: StateDict, before: list[str], now: list[str]) -> StateDict:
    """Return a state_dict of the parameters named `before` for those named `now`, if only their order differs."""
    if before == now or sorted(before) != sorted(now) or "state" not in contents:
        return contents
    positions = {name: index for index, name in enumerate(now)}
    moved = {index: positions[name] for index, name in enumerate(before)}
    return {**contents, "state": {moved.get(key, key): value for key, value in contents["state"].items()}}


def load(contents: StateDict, optimizer: Optimizer, params: Sequence[Tensor], strategy: Strategy) -> None:
    """Undo `saved`. Each parameter's state has yet to be `placed`."""
    contents = dict(contents)
    own = {
        index: {key: _from_plain(value, param.device) for key, value in contents["state"][index].items()}
        for index, param in enumerate(params)
        if index in contents.get("state", ())
    }
    if own:
        contents["state"] = {} if strategy.shards or any(map(is_packed, own.values())) else contents["state"] | own
    optimizer.load_state_dict(map_tensors(lambda t: t if wraps_tensors(t, Tensor) else t.clone(), contents))
    # load_state_dict has cast the state to each weight's dtype, which would round a master copy's fp32 state.
    for index, values in own.items():
        loaded = optimizer.state[params[index]]
        loaded.update({key: value for key, value in values.items() if key in loaded or not loaded})


# State that is a tensor subclass, such as torchao's quantized moments. A checkpoint holds the plain tensors inside, so
# that loading it runs no code from the file. They are reached through the protocol that torch.compile asks of it.

_TAG = "tensor_subclass"


def _to_plain(value: Any, plain: type) -> Any:
    if not wraps_tensors(value, plain):
        return value
    names, context = value.__tensor_flatten__()
    return {
        _TAG: _name(type(value)),
        "tensors": {name: _to_plain(getattr(value, name), plain) for name in names},
        "context": context,
        "shape": tuple(value.shape),
        "stride": value.stride(),
    }


def _from_plain(value: Any, device: torch.device) -> Any:
    """Undo `_to_plain`, with copies on `device`. The class is looked up among those imported already."""
    if not isinstance(value, dict) or _TAG not in value:
        return value
    kinds = {_name(kind): kind for kind in _subclasses(Tensor) if hasattr(kind, "__tensor_unflatten__")}
    if value[_TAG] not in kinds:
        raise PrectrainError(
            f"The checkpoint's optimizer state is a {value[_TAG]}, which this program has not imported. "
            "Install the release of that library that wrote the file, or load it with another optimizer."
        )
    tensors = {
        name: inner.to(device, copy=True) if isinstance(inner, Tensor) else _from_plain(inner, device)
        for name, inner in value["tensors"].items()
    }
    return kinds[value[_TAG]].__tensor_unflatten__(tensors, value["context"], value["shape"], value["stride"])


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
