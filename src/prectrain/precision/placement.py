"""Moving and casting modules as a plan says."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.device import held_dtype, pack_rnn_weights
from prectrain.base.errors import notice
from prectrain.base.tensors import is_castable
from prectrain.precision.plan import STATISTICS_NORM
from prectrain.precision.policy import HALF, dtype_name


def place(module: nn.Module, stored: Mapping[str, torch.dtype], device: torch.device, quiet: bool = False) -> None:
    """Put `module` on `device`. Parameters take their dtype in `stored`, or fp32; buffers are never half."""
    places = list(module.named_parameters(remove_duplicate=False))
    dtypes = {id(param): stored.get(name, torch.float32) for name, param in places if is_castable(param)}
    if not quiet:
        _announce_casts([(name, param.dtype, dtypes.get(id(param), param.dtype)) for name, param in places])
    for owner in module.modules():
        for buffer in owner.buffers(recurse=False):
            if buffer.dtype in HALF or (isinstance(owner, STATISTICS_NORM) and buffer.is_floating_point()):
                dtypes[id(buffer)] = torch.float32
    first_names = {id(param): name for name, param in reversed(places)}
    ties = [(name, first_names[id(param)]) for name, param in places if first_names[id(param)] != name]
    module.zero_grad()

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtypes.get(id(tensor), held_dtype(tensor.dtype, device))).to(device)

    # The private method behind Module.to: unlike `to`, it takes a dtype for each tensor.
    module._apply(convert)
    for name, first in ties:  # a move between unlike backends makes new parameters, and so unties them
        owner_name, _, key = name.rpartition(".")
        setattr(module.get_submodule(owner_name), key, module.get_parameter(first))
    for rnn in module.modules():
        if isinstance(rnn, nn.RNNBase):
            weights: list[Any] = rnn._flat_weights  # private: the weights in the order that cuDNN takes them
            if {getattr(weight, "dtype", None) for weight in weights} == {torch.bfloat16}:
                pack_rnn_weights(weights, rnn.mode, rnn.num_layers, rnn.bidirectional)


def _announce_casts(casts: list[tuple[str, torch.dtype, torch.dtype]]) -> None:
    odd = [(name, old, new) for name, old, new in casts if old not in (torch.float32, new)]
    if odd:
        name, old, new = odd[0]
        notice(
            f"{len(odd)} parameters arrived in a dtype that the policy does not store, and were cast: "
            f"{name!r} from {dtype_name(old)} to {dtype_name(new)}, for one. Set precision= to choose the dtype."
        )
