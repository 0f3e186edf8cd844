"""Faults and non-finite values, and the sentences that tell the user of them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from prectrain.audit.flow import Damage, NonFinite
from prectrain.audit.operators import LOW_PRECISION
from prectrain.audit.sites import Site
from prectrain.base.tensors import named_tensors
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy, dtype_name, override

FP8_OF = "fp8 of "  # before a suspect's name: it may be enough to take that layer back to bf16
_GENERAL = "lower the learning rate, set clip_norm, or guard any division, log or root at zero"


class Fault(NamedTuple):
    """A fault of one step, in plain values that can be sent to another rank.

    Attributes:
        site: where it shows.
        origin: where most of the rounding behind it began.
        what: a predicate, such as "is 67% off fp32".
        suspects: the layers to upcast first, the likeliest first.
        effect: what it does to the outcome, where `what` does not show that it matters.
        needs_no_scale: whether the cause is the loss scale, so that no override of a layer cures it.
    """

    site: Site
    origin: Site
    what: str
    error: float
    suspects: tuple[str, ...]
    effect: str = ""
    needs_no_scale: bool = False

    @classmethod
    def at(cls, site: Site, what: str, error: float = math.inf) -> "Fault":
        return cls(site, site, what, error, (site.layer,))

    @classmethod
    def of(cls, damage: Damage) -> "Fault":
        trail = list(damage.value.trail())[::-1]
        rounded = [value for value in trail if value.dtype in LOW_PRECISION and value.site.in_model]
        suspects = [value.site.layer for value in rounded]
        if in_fp8 := [FP8_OF + value.site.layer for value in rounded if value.dtype.itemsize == 1]:
            suspects = in_fp8
        feeder = trail[0]
        while feeder.source and not (feeder.site.layer and feeder.site.in_model):
            feeder = feeder.source  # code outside the submodules follows the dtype that they give it
        if feeder is not trail[0]:
            suspects.append(feeder.site.layer)
        site, error = damage.value.site, damage.value.error
        return cls(site, trail[0].site, _predicate(damage), error, tuple(dict.fromkeys(suspects or [site.layer])))

    def describe(self, with_layer: bool = True) -> str:
        site, origin = self.site, self.origin
        text = f"{site.label(with_layer)}{', in the backward pass,' if site.backward else ''} {self.what}"
        if origin[:4] != site[:4]:
            text += f", from rounding that began in {origin.label(origin.layer != site.layer)}"
        return f"{text}, and {self.effect}" if self.effect else text


@dataclass(frozen=True)
class Finding:
    """Something that the policy computes much worse than fp32 would.

    Attributes:
        step: the step that showed it.
        op, where, layer: the operation, its file and line, and the module that ran it. The model's own is "".
        error: relative to fp32's norm. A value that is not finite counts as 1.
        origin: the operation and line at which the rounding began.
        fix: the command-line override that cures it.
        policy: the policy with that override.
    """

    step: int
    op: str
    where: str
    layer: str
    error: float
    origin: str
    fix: str
    policy: PrecisionPolicy
    message: str

    def __str__(self) -> str:
        return self.message

    @classmethod
    def of(cls, fault: Fault, step: int, old: PrecisionPolicy, new: PrecisionPolicy, applied: bool) -> "Finding":
        """`new` is the policy that cures the fault, and `applied` says that the run goes on under it."""
        site, fix = fault.site, override(old, new)
        message = f"At step {step}, {fault.describe()}. {remedy(old, new, applied)}"
        error = fault.error if fault.error < math.inf else 1.0
        return cls(step, site.op, site.where, site.layer, error, fault.origin.label(), fix, new, message)

    def to_dict(self) -> dict[str, object]:
        return {**vars(self), "policy": self.policy.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Finding":
        return cls(**{**values, "policy": PrecisionPolicy(**values["policy"])})


def remedy(old: PrecisionPolicy, new: PrecisionPolicy, applied: bool = False) -> str:
    if new == old:
        return "No policy cures that: the code itself asks for half precision, so change it there."
    if applied:
        return f"The run goes on with precision={new!r}."
    return f"To cure it, pass precision={new!r}, or on the command line {override(old, new)}."


def one_per_line(faults: Iterable[Fault]) -> list[Fault]:
    """One line of code is one fault, however many layers or ranks run it."""
    by_line: dict[tuple[str, int], Fault] = {}
    for fault in faults:
        by_line.setdefault((fault.origin.file, fault.origin.line), fault)
    return list(by_line.values())


def _predicate(damage: Damage) -> str:
    value, off = damage.value, percent(damage.value.error)
    if damage.kind == "choice":
        return f"gives other {'results' if value.dtype == torch.bool else 'whole numbers'} than fp32 in {off} of cases"
    if damage.kind == "flush":
        return f"to fp8 turns {off} of a tensor into zeros, as one outlier sets the scale for all of it"
    name, info = dtype_name(value.dtype), torch.finfo(value.dtype)
    if damage.kind == "overflow":
        return f"overflows: its values reach {damage.largest:.3g}, and {name} ends at {info.max:.5g}"
    if damage.kind == "underflow":
        ends = f"{name} ends at {info.tiny * info.eps:.1g}"
        return f"underflows and is {off} off fp32: its values reach only {damage.largest:.3g}, and {ends}"
    return "is NaN or infinite where fp32 is finite" if value.error == math.inf else f"is {off} off fp32"


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return "-" if share is None else "not finite"
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}" if share >= 0.01 else f"{share:.2%}"


# Non-finite values.


def input_fault(batch: object, plan: Plan, range_only: bool = False) -> str | None:
    """Say which tensor of `batch` is not finite, or is too large for a plan that uses fp16."""
    for name, tensor in named_tensors(batch):
        if not tensor.is_floating_point() or not tensor.numel() or tensor.is_sparse:
            continue
        # -inf is how a float attention mask says "ignore".
        if not range_only and bool((tensor.isnan() | tensor.isposinf()).any()):
            return f"The input {name} holds NaN or infinity. Clean the data, as with torch.nan_to_num."
        size = float(tensor.detach().nan_to_num(0.0, 0.0, 0.0).abs().max())
        if torch.float16 in plan.halves and size > torch.finfo(torch.float16).max:
            return (
                f"The input {name} reaches {size:.3g}, beyond the range of fp16 (65504), and overflows. "
                "Normalise the inputs, or use precision=bf16-amp, which has fp32's range."
            )
    return None


def first_non_finite(cause: NonFinite, modules: Mapping[str, nn.Module]) -> str:
    site, dtype = cause.value.site, cause.value.dtype
    text = (
        f"The first non-finite value appears in the {'backward' if site.backward else 'forward'} pass of "
        f"{_module_at(site, modules)}, in {site.op} at {site.where}"
    )
    if cause.operand:
        text += f", where {cause.operand} is not finite"
    elif cause.after:
        limit = f"{dtype_name(dtype)} ({torch.finfo(dtype).max:.5g})"
        text += f", after {_module_at(cause.after, modules)} went beyond the range of {limit}"
    return text + "."


def _module_at(site: Site, modules: Mapping[str, nn.Module]) -> str:
    if not site.in_module:
        return "the loss, or other code around the model"
    kind = type(modules[site.layer]).__name__
    return f"module {site.layer!r} ({kind})" if site.layer else f"the model's own forward ({kind})"


def advice(plan: Plan, in_fp32: bool = False) -> str:
    """Say what to try for non-finite values that have no known cure. `in_fp32` says that fp32 has them too."""
    if plan.halves and in_fp32:
        return f"It is not finite in fp32 either, so {_GENERAL}."
    if not plan.halves:
        return f"Precision is not the cause under fp32: {_GENERAL}."
    return f"Try precision={'bf16-amp' if torch.float16 in plan.halves else 'fp32'}. If that fails too, {_GENERAL}."
