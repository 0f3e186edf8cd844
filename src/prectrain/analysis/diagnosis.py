"""Which operation breaks under a policy, and the smallest change that mends it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from prectrain.analysis.layers import HARMLESS, Figures, Layer, lost_updates, table
from prectrain.analysis.scratch import first_batches, steps_on
from prectrain.analysis.tables import aligned
from prectrain.audit.check import Check, History
from prectrain.audit.findings import FP8_OF, Fault, percent, remedy
from prectrain.audit.search import Search
from prectrain.audit.sites import Locator
from prectrain.base.errors import PrectrainError
from prectrain.passes.outcome import Step
from prectrain.passes.verification import in_fp32
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy, override
from prectrain.step.engine import Engine
from prectrain.trainer import Trainer, engine_of

_MOST_LOST = 0.25  # the share of all updates that update=nearest may lose
_ROWS = 8


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it.

    Attributes:
        policy: the policy to use, which has been tried. For a healthy model, the trainer's own.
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
        return [*self._findings, *fix] if self.override else self._findings

    def __repr__(self) -> str:
        def badness(layer: Layer) -> tuple[bool, float, float]:
            errors = layer.activation_error or 0, layer.gradient_error or 0
            return layer.role == "cause", max(errors), errors[0]

        worst = sorted(self.layers.values(), key=badness, reverse=True)[: max(_ROWS, len(self.causes))]
        title = f"The worst {len(worst)} of {len(self.layers)} layers:"
        return "\n".join([self._heading, title, "", *aligned(table(worst)), "", *self._verdict()])


def diagnose(trainer: Trainer, batches: Iterable[object], *, limit: int = 8) -> Diagnosis:
    """Check the first `limit` batches against fp32, and search for the policy that cures what is found."""
    taken = first_batches(trainer, batches, limit)
    engine = engine_of(trainer)
    plan, trains = engine.plan, bool(engine.optimizers)
    with steps_on(trainer, taken) as steps:
        checks = _Checks(engine, steps)
        faults, scale = checks.faults(plan), checks.scale
        figures = Figures() if checks.raised else Figures.of(engine, steps, plan, scale)
        search = Search(plan, faults, checks.called, checks.faults)
        causes: dict[str, str] = {}
        for fault in search.faults:
            causes.setdefault(fault.site.layer, fault.describe(with_layer=False))
        findings = [f"Cause: in {_label(name)}, {what}." for name, what in causes.items()]
        findings += _on_fix(engine, search, checks) if causes else _on_rounding(figures.error)
        lost, total = lost_updates(engine, steps[0]) if trains else ({}, 0.0)
    policy = search.policy
    if policy.update == "nearest" and total > _MOST_LOST:
        policy = replace(policy, update="auto")
        findings.append(f"update=nearest loses {percent(total)} of the updates to rounding. update=auto keeps them.")
    elif total > 0.01 and policy.update != "nearest":
        findings.append(f"Plain rounding would lose {percent(total)} of the updates. This policy keeps them.")
    parts = [
        f"{plan.policy.name}{' with its layers' if plan.policy.layers else ''} against fp32 on {plan.device}",
        "1 batch" if len(steps) == 1 else f"{len(steps)} batches",
        *([f"loss scale {scale:g}"] if plan.loss_scaling and trains else []),
    ]
    heading = f"{', '.join(parts)}. {'Gradient' if trains else 'Output'} error: {percent(figures.error)}."
    layers, loss_scale = figures.layers(plan, trains, causes, lost), scale if plan.loss_scaling else None
    return Diagnosis(policy, causes, layers, figures.error, loss_scale, plan.policy, heading, findings)


class _Checks:
    """The audit's check of each batch, with the stricter limits of a cure.

    Attributes:
        called: the modules that run.
        raised, scale: whether the last plan raised an error, and the loss scale at which its gradients were finite.
    """

    def __init__(self, engine: Engine, steps: Sequence[Step]) -> None:
        self.steps, self.raised, self.scale = steps, False, 1.0
        if Check(engine, steps[0], History(), engine.world).exact is None:
            engine.memory.save_in_trials(steps[0])
        self._checks = [Check(engine, step, History(stride=1), engine.world, thorough=True) for step in steps]
        self._locator = Locator(engine.plan.roots)
        for check in self._checks:
            if check.exact is None and check.error and not isinstance(check.error, NotImplementedError):
                raise check.error
            if check.exact and any(engine.world.gather(not check.exact.is_finite())):
                found = engine.auditor.cause(check.step)
                what = "These batches give NaN or infinity in fp32 too, so precision is not the cause."
                raise PrectrainError(f"{what} {found.text}" if found else what)
        self._checks[0].shadow(in_fp32(engine.plan))

    @property
    def called(self) -> list[str]:
        return list(dict.fromkeys(name for check in self._checks for name in check.called))

    def faults(self, plan: Plan) -> list[Fault]:
        """Return the faults of the first batch that has any."""
        scales, faults = [], None
        for check in self._checks:
            faults = check.faults_left(plan)
            scales.append(check.scale)
            if faults != []:
                break
        self.raised, self.scale = faults is None, min(scales)
        if faults is not None:
            return faults
        if check.is_out_of_memory:
            raise PrectrainError("Checking these batches against fp32 ran out of memory. Pass smaller ones.")
        error = check.error or PrectrainError("on another rank")
        message = str(error).partition("\n")[0].rstrip(".")  # fp32 ran, so precision is the cause
        return [Fault.at(self._locator.site_of(error), f"raises an error: {message}")]


def _label(name: str) -> str:
    return f"layer {name!r}" if name else "the model's own code"


def _on_fix(engine: Engine, search: Search, checks: _Checks) -> list[str]:
    plan, cured = engine.plan, engine.plan.under(search.policy)
    if search.policy == plan.policy:
        return [remedy(plan.policy, search.policy)]
    lines, change = [], f"{len(search.layers)} of {len(checks.called)} layers in fp32"
    others = [name for name in search.layers if all(name != fault.site.layer for fault in search.faults)]
    if search.layers and all(name.startswith(FP8_OF) for name in search.layers):
        change = f"{len(search.layers)} of {len(plan.fp8_layers)} fp8 layers in bf16"
    elif not search.layers:
        change = "bf16, as no weight can stay in fp16"
    elif not cured.halves:
        change = "fp32, as no layer can stay in half precision"
    elif others:
        named = ", ".join([*map(_label, others[:3]), *(["..."] if others[3:] else [])])
        lines.append(f"The values involved also pass through {named}, which must be in fp32 to hold them.")
    checks.faults(cured)  # for its loss scale
    error = Figures.of(engine, checks.steps, cured, checks.scale).error
    rest = ", which is this model's ordinary rounding" if error > HARMLESS else ""
    return [*lines, f"Fix, tried on the same batches: with {change}, the error is {percent(error)}{rest}."]


def _on_rounding(error: float) -> list[str]:
    if error > 1:
        return [
            "No layer stands out, but the model magnifies any rounding until the gradient is unlike fp32's, "
            "as BatchNorm does over a tiny batch. That can hide a fault, so try again with a larger batch."
        ]
    return ["No layer stands out: this is the model's ordinary rounding."] if error > HARMLESS else []
