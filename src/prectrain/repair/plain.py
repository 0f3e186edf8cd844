"""Recognising calls to which no repair can apply, in fp32 on a CPU.

They run without the function mode, which costs a very small model several percent of its step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

# Each takes one fp32 tensor and gives another. Subclasses may do anything, so only these very types count.
_LAYERS = frozenset(
    getattr(nn, name)
    for names in (
        "Sequential Identity Flatten Dropout Linear Conv1d Conv2d LayerNorm BatchNorm1d BatchNorm2d",
        "ReLU LeakyReLU GELU SiLU Tanh Sigmoid MaxPool1d MaxPool2d AvgPool1d AvgPool2d",
    )
    for name in names.split()
)
_LOSSES = {
    nn.CrossEntropyLoss: "cross_entropy",
    nn.MSELoss: "mse_loss",
    nn.L1Loss: "l1_loss",
    nn.SmoothL1Loss: "smooth_l1_loss",
    nn.HuberLoss: "huber_loss",
}


def is_plain(fn: Any, args: tuple[Any, ...]) -> bool:
    """Whether `fn(*args)` is a common loss or a stack of simple layers, with the arguments that it needs.

    This is asked at every step, as layers and hooks can be added at any time.
    """
    if type(args[0]) is not Tensor or args[0].dtype != torch.float32:
        return False
    if not isinstance(fn, nn.Module):
        name = getattr(fn, "__name__", "")
        return fn is getattr(F, name, None) and is_plain_loss(name, args, {})
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return False
    if type(fn) in _LOSSES:
        return _is_unchanged(fn) and is_plain_loss(_LOSSES[type(fn)], args, fn._buffers)
    return _is_plain_layer(fn)


def _is_plain_layer(layer: Any) -> bool:
    return (
        type(layer) in _LAYERS and _is_unchanged(layer) and all(map(_is_plain_layer, layer._modules.values()))
    )


def _is_unchanged(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_plain_loss(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is one of the commonest losses, with arguments that are right as they stand."""
    if len(args) != 2 or name not in _LOSSES.values() or kwargs.get("weight") is not None:
        return False
    scores, target = args
    if not isinstance(target, Tensor) or scores.dtype != torch.float32:
        return False
    if name == "cross_entropy":
        return target.dtype == torch.int64 and target.ndim == scores.ndim - 1
    return target.dtype == torch.float32 and target.shape == scores.shape
