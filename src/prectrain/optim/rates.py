"""Adam, AdamW and SGD with their hyperparameters and step counts on the device.

torch's own steps take both from the host, which therefore has to know whether every earlier step was applied.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from prectrain.base.device import move

KINDS = (optim.Adam, optim.AdamW, optim.SGD)
# By rule, the tensors that torch keeps for each weight.
MOMENTS = {
    "sgd": (),
    "momentum": ("momentum_buffer",),
    "nesterov": ("momentum_buffer",),
    "adam": ("exp_avg", "exp_avg_sq"),
    "amsgrad": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
}
_SLOTS = 512  # more than the updates that the host may be ahead


class Rates(NamedTuple):
    """A group's hyperparameters, as numbers or as scalar tensors. The kernel reads them by position."""

    lr: Any
    sign: Any  # of the gradient: -1 to maximize
    l2: Any  # weight decay that joins the gradient
    decay: Any  # what decoupled weight decay multiplies by
    beta1: Any  # or SGD's momentum
    rest1: Any  # the gradient's share in the first moment
    beta2: Any = 0.0
    rest2: Any = 0.0
    eps: Any = 0.0
    log_beta1: Any = 0.0
    log_beta2: Any = 0.0


def rule_of(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> str | None:
    """Return the key in MOMENTS that steps `group`, or None if only the optimizer itself can."""
    if type(optimizer) not in KINDS or group["differentiable"]:
        return None
    values = group["lr"], group["weight_decay"], *group.get("betas", ())
    if any(isinstance(value, Tensor) and not value.is_cpu for value in values):
        return None
    if isinstance(optimizer, optim.SGD):
        return "sgd" if not group["momentum"] else "nesterov" if group["nesterov"] else "momentum"
    return "amsgrad" if group["amsgrad"] else "adam"


def rates_of(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> Rates:
    lr, decay, sign = float(group["lr"]), float(group["weight_decay"]), -1.0 if group["maximize"] else 1.0
    if isinstance(optimizer, optim.SGD):
        return Rates(lr, sign, decay, 1.0, group["momentum"], 1 - group["dampening"])
    beta1, beta2 = map(float, group["betas"])
    decays = (0.0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    logs = (math.log(beta or 1e-300) for beta in (beta1, beta2))
    return Rates(lr, sign, *decays, beta1, 1 - beta1, beta2, 1 - beta2, group["eps"], *logs)


def starts_from_zero(group: Mapping[str, Any]) -> bool:
    """Whether zeros can stand for state that is yet to be made. SGD's first step alone is not dampened."""
    return not (group.get("momentum") and group.get("dampening"))


class RateTable:
    """Takes an optimizer's `Rates` to the device, a row for each group."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._rows: list[Rates] = []
        self._current = self._slots = torch.empty(0, device="cpu")

    def current(self, rows: list[Rates]) -> Tensor:
        if rows != self._rows:
            self._rows = rows
            self._current = move(torch.tensor(rows, dtype=torch.float64, device="cpu"), self.device)
        return self._current

    def pick(self, rows: list[Rates], planned: int, applied: Tensor) -> Tensor:
        """File `rows` as those of update number `planned`, and return those of number `applied`.

        The two differ by the updates that the device has skipped and the host has not yet heard of.
        """
        current = self.current(rows)
        if self._slots.shape[1:] != current.shape:
            self._slots = current.new_zeros(_SLOTS, *current.shape)
        self._slots[planned % _SLOTS].copy_(current)
        return self._slots.index_select(0, (applied % _SLOTS).view(1))[0]


def step_on_device(
    rule: str, group: Mapping[str, Any], row: Tensor, weights: Sequence[Tensor], state: Mapping[Tensor, Any]
) -> None:
    """Do what the optimizer's step does, in its order of operations, with `row` for the group's `Rates`."""
    weights, count = list(weights), len(weights)
    grads: Any = [weight.grad for weight in weights]
    moments = [[state[weight][key] for weight in weights] for key in MOMENTS[rule]]
    rates = Rates(*row.to(weights[0].dtype))
    if group["maximize"]:
        grads = torch._foreach_neg(grads)
    if group["weight_decay"] and group.get("decoupled_weight_decay"):
        torch._foreach_mul_(weights, rates.decay)
    elif group["weight_decay"]:
        grads = torch._foreach_addcmul(grads, weights, [rates.l2] * count)

    if len(moments) < 2:
        if moments:
            torch._foreach_mul_(moments[0], rates.beta1)
            torch._foreach_addcmul_(moments[0], grads, [rates.rest1] * count)
            ahead = rule == "nesterov"
            grads = torch._foreach_addcmul(grads, moments[0], [rates.beta1] * count) if ahead else moments[0]
        torch._foreach_addcmul_(weights, grads, [-rates.lr] * count)
        return

    torch._foreach_lerp_(moments[0], grads, [rates.rest1] * count)
    torch._foreach_mul_(moments[1], rates.beta2)
    torch._foreach_addcmul_(moments[1], torch._foreach_mul(grads, rates.rest2), grads)
    if rule == "amsgrad":
        torch._foreach_maximum_(moments[2], moments[1])
    steps = [state[weight]["step"] for weight in weights]
    torch._foreach_add_(steps, 1)
    exact, numbers = Rates(*row), torch.stack(steps).to(row.dtype)
    sizes = (exact.lr / torch.expm1(numbers * exact.log_beta1)).to(weights[0].dtype)
    corrections = torch.expm1(numbers * exact.log_beta2).neg().sqrt().to(weights[0].dtype)
    spreads = torch._foreach_sqrt(moments[-1])
    torch._foreach_div_(spreads, corrections.unbind())
    torch._foreach_add_(spreads, [rates.eps] * count)
    torch._foreach_addcdiv_(weights, torch._foreach_mul(moments[0], sizes.unbind()), spreads)
