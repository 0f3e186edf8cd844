"""What a fault is called, and how it is told."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from prectrain.audit.flow import Damage
from prectrain.audit.sites import Site
from prectrain.precision.policy import PrecisionPolicy, dtype_name, override

UPDATE = "(update)"  # among a fault's suspects, this stands for the policy's update mode


class Fault(NamedTuple):
    """A fault of one pass, in plain values that can be sent to another rank.

    Attributes:
        site: where it shows.
        origin: where most of the rounding behind it began.
        what: a predicate, such as "is 67% off fp32".
        suspects: groups of layers. Widening the first should cure it, and each further one is a fallback.
        feeders: the layers whose narrow results the origin works on. Widening those may cure it too.
        is_range: whether a value is out of its dtype's range, and not just short of digits.
        needs_repeat: whether it counts only if a later step has it too.
        floor: if the loss is at its rounding floor, the prediction's rounding over its spread.
        can_replay: whether it shows in a replay of the step.
    """

    site: Site
    origin: Site
    what: str
    error: float
    suspects: list[list[str]]
    feeders: tuple[str, ...] = ()
    is_range: bool = False
    needs_repeat: bool = False
    floor: float = 0.0
    can_replay: bool = True

    def describe(self, with_layer: bool = True) -> str:
        site, origin = self.site, self.origin
        text = f"{'the gradient of ' * site.backward}{_place(site, with_layer)} {self.what}"
        if origin[:4] != site[:4]:
            text += f", from rounding that began in {_place(origin, origin.layer != site.layer)}"
        if self.floor:
            text += f". That puts a floor under the loss, as it amounts to {percent(self.floor)} of the data's spread"
        return text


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

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "policy": self.policy.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Finding":
        return cls(**{**values, "policy": PrecisionPolicy(**values["policy"])})


def finding(fault: Fault, step: int, old: PrecisionPolicy, new: PrecisionPolicy, applied: bool = False) -> Finding:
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
    return Finding(step, site.op, site.where, site.layer, error, _place(fault.origin), fix, new, message)


def faults_of(damages: Iterable[Damage]) -> list[Fault]:
    return [
        _fault(each)._replace(needs_repeat=damage.needs_repeat)
        for damage in damages
        for each in (damage, *damage.sequels)
    ]


def merged(faults: Sequence[Fault]) -> list[Fault]:
    """One line of code is one fault, however many layers or ranks run it."""
    by_line: dict[tuple[Any, ...], Fault] = {}
    for fault in faults:
        first = by_line.setdefault(key := fault.origin[:3], fault)
        groups = [list(dict.fromkeys(a + b)) for a, b in zip(first.suspects, fault.suspects, strict=True)]
        by_line[key] = first._replace(suspects=groups, needs_repeat=first.needs_repeat and fault.needs_repeat)
    return list(by_line.values())


def _fault(damage: Damage) -> Fault:
    value, (origin, suspects) = damage.value, damage.origins()
    name, off = dtype_name(value.dtype), percent(value.error)
    if damage.kind == "overflow":
        what = f"overflows: its values reach {damage.largest:.3g}{' with no loss scale' * value.site.backward}"
        what += f", and {name} ends at {torch.finfo(value.dtype).max:.5g}"
    elif damage.kind == "underflow":
        info = torch.finfo(value.dtype)
        what = f"underflows and is {off} off fp32: its values reach only {damage.largest:.3g}"
        what += f"{' with the loss scale' * value.site.backward}, and {name} ends at {info.tiny * info.eps:.1g}"
    elif damage.kind == "index":
        what = f"gives other whole numbers than fp32 would, in {off} of its elements"
    elif damage.kind == "flush":
        what = f"to fp8 turns {off} of a tensor into zeros, as one outlier sets the scale for all of it"
    elif damage.kind == "stall":
        what = f"changes a {name} tensor by less than it can hold, so {off} of the update is lost"
    elif value.error == math.inf:
        what = "is NaN or infinite where fp32 is finite"
    else:
        what = f"is {off} off fp32"
    is_range = damage.kind in ("overflow", "underflow")
    fault = Fault(value.site, origin.site, what, value.error, suspects, tuple(origin.feeders()), is_range)
    return fault._replace(floor=value.noise * damage.is_floor)


def _place(site: Site, with_layer: bool = False) -> str:
    return f"{site.op} at {site.where}" + f" (layer {site.layer!r})" * (
        with_layer and site.in_model and bool(site.layer)
    )


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return "-" if share is None else "not finite"
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}" if share >= 0.01 else f"{share:.2%}"
