"""Which operation breaks under a policy, and the smallest change that mends it."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from prectrain.analysis import lost_updates, trials
from prectrain.analysis.comparison import Deviation, compare
from prectrain.analysis.layers import HARMLESS, Layer, layers_of, table
from prectrain.analysis.probes import Probes
from prectrain.analysis.tables import aligned
from prectrain.analysis.twin import replaying
from prectrain.audit.cure import Search
from prectrain.audit.findings import percent
from prectrain.audit.flow import FP8_OF
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy, override
from prectrain.trainer import Trainer, engine_of

_MOST_LOST = 0.25  # the share of all updates that update=nearest may lose
_ROWS = 8


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it.

    Attributes:
        policy: the policy to use, which has been replayed. For a healthy model, the trainer's own.
        causes: what goes wrong, by the name of the layer that causes it. The model itself is "".
        layers: a `Layer` by name, in the order in which they finish.
        error: of the whole gradient under the trainer's policy, or with no optimizer, of the outputs.
    """

    policy: PrecisionPolicy
    causes: dict[str, str]
    layers: dict[str, Layer]
    error: float
    loss_scale: float | None
    _original: PrecisionPolicy
    _heading: str
    _findings: list[str] = field(default_factory=list)

    @property
    def healthy(self) -> bool:
        return self.policy == self._original and not self.causes

    @property
    def override(self) -> str:
        """The arguments that, added to a command line, turn the trainer's policy into `policy`."""
        return override(self._original, self.policy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page of each layer's magnitudes against the limits of fp16 and bf16."""
        from prectrain.analysis.diagnosis_page import write_diagnosis  # matplotlib is slow to import

        title, layers = f"Diagnosis of {self._original.name}", list(self.layers.values())
        write_diagnosis(Path(path), title, self._heading, self._verdict(), layers, self.loss_scale)

    def _verdict(self) -> list[str]:
        if self.healthy:
            return [*self._findings, "Verdict: nothing to change."]
        fix = [f"  in Python:            precision={self.policy!r}", f"  on the command line:  {self.override}"]
        return self._findings + fix * bool(self.override)

    def __repr__(self) -> str:
        def badness(layer: Layer) -> tuple[bool, float, float]:
            errors = layer.activation_error or 0, layer.gradient_error or 0
            return layer.role == "cause", max(errors), errors[0]

        worst = sorted(self.layers.values(), key=badness, reverse=True)[: max(_ROWS, len(self.causes))]
        title = f"The worst {len(worst)} of {len(self.layers)} layers:"
        return "\n".join([self._heading, title, "", *aligned(table(worst)), "", *self._verdict()])


def diagnose(trainer: Trainer, batches: Iterable[Any], *, limit: int = 8) -> Diagnosis:
    """Audit the first `limit` batches on copies, and search for the policy that cures what is found."""
    with replaying(trainer, batches, limit) as taken:
        plan, trains = engine_of(trainer).plan, bool(engine_of(trainer).optimizers)
        called = trials.check_fp32(trainer, taken)
        attempt = partial(trials.attempt, trainer, batches=taken)
        faults = attempt(plan.policy)
        search = Search(plan, faults, called, attempt)
        found, probes = Deviation(math.inf, 1.0, {}), Probes()
        if not any(fault.what.startswith(trials.RAISES) for fault in faults):
            found = compare(trainer, plan.policy, taken)
            probes = trials.probe(trainer, taken, found.scale)
        causes = {fault.site.layer: fault.describe(with_layer=False) for fault in reversed(search.faults)}
        causes, policy = dict(reversed(causes.items())), search.policy
        findings = [f"Cause: in {_label(name)}, {what}." for name, what in causes.items()]
        findings += _on_fix(trainer, search, called, taken) if causes else _on_rounding(found.error)
        lost, total = lost_updates.by_rounding(trainer, plan, taken[0]) if trains else ({}, 0.0)
        if policy.update == "nearest" and total > _MOST_LOST:
            policy = replace(policy, update="auto")
            after = lost_updates.under(trainer, policy, taken[0], found.scale)
            findings.append(
                f"update=nearest loses {percent(total)} of the updates to rounding. "
                f"Fix, tried for one step: with update=auto, {percent(after)} are lost."
            )
        elif total > 0.01 and policy.update != "nearest":
            findings.append(f"Plain rounding would lose {percent(total)} of the updates. This policy keeps them.")
    scale = found.scale if plan.loss_scaling else None
    heading = (
        plan.policy.name
        + " with its layers" * bool(plan.policy.layers)
        + f" against fp32 on {plan.device}, {len(taken)} batch{'es' * (len(taken) > 1)}"
        + (f", loss scale {scale:g}" if scale and trains else "")
        + f". {'Gradient' if trains else 'Output'} error: {percent(found.error)}."
    )
    layers = layers_of(plan, [*called, *causes], probes, found.tensors if trains else {}, causes, lost)
    return Diagnosis(policy, causes, layers, found.error, scale, plan.policy, heading, findings)


def _label(name: str) -> str:
    return f"layer {name!r}" if name else "the model's own code"


def _on_fix(trainer: Trainer, search: Search, called: list[str], batches: list[Any]) -> list[str]:
    plan = engine_of(trainer).plan
    if search.policy == plan.policy:
        return ["No policy cures this: the code itself asks for the narrow dtype, so change it there."]
    lines, change = [], f"{len(search.layers)} of {len(called)} layers in fp32"
    others = [name for name in search.layers if all(name != fault.site.layer for fault in search.faults)]
    if search.layers and all(name.startswith(FP8_OF) for name in search.layers):
        change = f"{len(search.layers)} of {len(plan.fp8_layers)} fp8 layers in bf16"
    elif not search.layers:
        change = "bf16, as no weight can stay in fp16"
    elif not Plan.of(search.policy, plan.roots, plan.device).halves:
        change = "fp32, as no layer can stay in half precision"
    elif others:
        named = ", ".join(map(_label, others[:3])) + ", ..." * (len(others) > 3)
        lines.append(f"The values involved also pass through {named}, which must be wide to hold them.")
    error = compare(trainer, search.policy, batches).error
    rest = ", which is this model's ordinary rounding" * (error > HARMLESS)
    return [*lines, f"Fix, tried on the same batches: with {change}, the error is {percent(error)}{rest}."]


def _on_rounding(error: float) -> list[str]:
    if error > 1:
        return [
            "No layer stands out, but the model magnifies any rounding until the gradient is unlike fp32's, "
            "as BatchNorm does over a tiny batch. That can hide a fault, so try again with a larger batch."
        ]
    return ["No layer stands out: this is the model's ordinary rounding."] * (error > HARMLESS)
