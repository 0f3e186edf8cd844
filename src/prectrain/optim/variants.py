"""What a kernel is told: which rule of Adam, AdamW or SGD it steps, in which formats, with which hyperparameters."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, optim

from prectrain.optim.general import Group

KINDS = (optim.Adam, optim.AdamW, optim.SGD)
# By rule, the tensors that torch keeps for each weight.
MOMENTS = {
    "sgd": (),
    "momentum": ("momentum_buffer",),
    "nesterov": ("momentum_buffer",),
    "adam": ("exp_avg", "exp_avg_sq"),
    "amsgrad": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
}
Field = Any  # a number on the host, and a `jit.Value` while the CPU kernel is being written


class Variant(NamedTuple):
    """What a kernel is compiled for. `weights` and `moments` are the names of formats."""

    rule: str
    weights: str
    moments: str
    weight: torch.dtype
    grad: torch.dtype


class Row(NamedTuple):
    """One weight in a kernel's table: its number of elements, and the addresses of its tensors, or zeros."""

    size: Field
    weight: Field
    extra: Field
    first: Field = 0
    second: Field = 0
    third: Field = 0
    scale: Field = 0


class Hyperparameters(NamedTuple):
    """Those of one weight in one step. The kernels read them by position."""

    lr: Field  # for Adam, divided by the first moment's bias correction
    gain: Field  # what the gradient is multiplied by. It is negative to maximize.
    l2: Field  # weight decay that joins the gradient
    decay: Field  # what decoupled weight decay multiplies by
    beta1: Field  # or SGD's momentum
    rest1: Field  # the gradient's share in the first moment
    beta2: Field = 0.0
    rest2: Field = 0.0
    eps: Field = 0.0
    correction: Field = 1.0  # what the root of the second moment is multiplied by


def rule_of(optimizer: optim.Optimizer, group: Group) -> str | None:
    """Return the key in MOMENTS that steps `group`, or None if only the optimizer itself can."""
    if type(optimizer) not in KINDS or group["differentiable"]:
        return None
    values = group["lr"], group["weight_decay"], *group.get("betas", ())
    if any(isinstance(value, Tensor) and not value.is_cpu for value in values):
        return None
    if isinstance(optimizer, optim.SGD):
        return "sgd" if not group["momentum"] else "nesterov" if group["nesterov"] else "momentum"
    return "amsgrad" if group["amsgrad"] else "adam"


def hyperparameters(group: Group, factor: float, counts: np.ndarray) -> np.ndarray:
    """Return a row of `Hyperparameters` in fp32 for each weight, given the number of its step."""
    lr, decay, gain = float(group["lr"]), float(group["weight_decay"]), -factor if group["maximize"] else factor
    rows = np.empty((len(counts), len(Hyperparameters._fields)), np.float32)
    if "betas" not in group:
        rows[:] = Hyperparameters(lr, gain, decay, 1.0, group["momentum"], 1 - group["dampening"])
        return rows
    (beta1, beta2), counts = map(float, group["betas"]), counts.astype(np.float64)
    decays = (0.0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    rows[:] = Hyperparameters(lr, gain, *decays, beta1, 1 - beta1, beta2, 1 - beta2, group["eps"])
    rows[:, 0], rows[:, -1] = lr / (1 - beta1**counts), (1 - beta2**counts) ** -0.5
    return rows
