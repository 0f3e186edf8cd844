"""What a fault is called, and how it is told."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from prectrain.audit.flow import Damage
from prectrain.audit.operators import NARROW
from prectrain.audit.sites import Site
from prectrain.precision.policy import PrecisionPolicy, dtype_name, override

FP8_OF = "fp8 of "  # before a suspect's name: it may be enough to take that layer back to bf16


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
        narrow = [value for value in trail if value.dtype in NARROW and value.site.in_model]
        suspects = [value.site.layer for value in narrow]
        if in_fp8 := [FP8_OF + value.site.layer for value in narrow if value.dtype.itemsize == 1]:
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
        if new == old:
            advice = "No policy cures that: the code itself asks for the narrow dtype, so change it there."
        elif applied:
            advice = f"The run goes on with precision={new!r}."
        else:
            advice = f"To cure it, pass precision={new!r}, or on the command line {fix}."
        message = f"At step {step}, {fault.describe()}. {advice}"
        error = fault.error if fault.error < math.inf else 1.0
        return cls(step, site.op, site.where, site.layer, error, fault.origin.label(), fix, new, message)

    def to_dict(self) -> dict[str, object]:
        return {**vars(self), "policy": self.policy.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Finding":
        return cls(**{**values, "policy": PrecisionPolicy(**values["policy"])})


def one_per_line(faults: Iterable[Fault]) -> list[Fault]:
    """One line of code is one fault, however many layers or ranks run it."""
    by_line: dict[tuple[object, ...], Fault] = {}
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
