"""Which layer breaks under a policy, and the smallest change that mends it."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from prectrain.analysis.faults import HARMLESS, find_fault, overall_error, percent
from prectrain.analysis.probes import Reference, Stats, Trial, take_sample, values_at
from prectrain.analysis.tables import aligned
from prectrain.analysis.twin import Twin, replaying
from prectrain.analysis.widening import Search
from prectrain.base.errors import PrectrainError
from prectrain.precision.policy import HALF, PrecisionPolicy, layers_override
from prectrain.trainer import Trainer

_MOST_LOST = 0.25  # the share of all updates that update=nearest may lose
_ROWS = 8


@dataclass(frozen=True)
class Layer:
    """One module under the trainer's policy. Errors are relative to fp32's norm; None is "does not apply".

    Attributes:
        role: "cause", "inherits", or "" where there is no fault to have a part in.
        gradient_error: of its weights' gradients, or if it has none, of the gradient at its output.
        headroom: how many times its largest output fits into the dtype that holds it. Below 1 it overflows.
        underflow: the share of gradient elements that become zero, at its weights or output if that is more.
        lost_updates: the share of the next step's updates that plain rounding to its stored dtype would lose.
        activations: the first percentile and the maximum of its outputs' magnitudes, in fp32.
        gradients: the same of its gradients, times the loss scale.
    """

    name: str
    kind: str
    role: str
    activation_error: float | None
    gradient_error: float | None
    headroom: float | None
    underflow: float | None
    lost_updates: float | None
    activations: tuple[float, float] | None
    gradients: tuple[float, float] | None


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
        old, new = self._original, self.policy
        words = [f"precision.name={new.name}"] * (new.name != old.name)
        if old.layers.keys() - new.layers.keys():
            words.append("precision.layers=null")
        if new.layers and new.layers != old.layers:
            words.append(layers_override(new.layers))
        return " ".join(words + [f"precision.update={new.update}"] * (new.update != old.update))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page of each layer's magnitudes against the limits of fp16 and bf16."""
        from prectrain.analysis.diagnosis_page import write_diagnosis  # matplotlib is slow to import

        write_diagnosis(self, Path(path))

    def _table(self, layers: Iterable[Layer]) -> list[list[str]]:
        rows = [
            [
                "layer",
                "type",
                "activation error",
                "gradient error",
                "headroom",
                "underflow",
                "lost updates",
                "",
            ]
        ]
        for layer in layers:
            errors = map(percent, (layer.activation_error, layer.gradient_error))
            headroom = "-" if layer.headroom is None else f"{layer.headroom:.3g}x"
            shares = map(percent, (layer.underflow, layer.lost_updates))
            rows.append([layer.name or "(model)", layer.kind, *errors, headroom, *shares, layer.role])
        return rows

    def _verdict(self) -> list[str]:
        if self.healthy:
            return [*self._findings, "Verdict: nothing to change."]
        fix = [
            f"  in Python:            precision={self.policy!r}",
            f"  on the command line:  {self.override}",
        ]
        return self._findings + fix * bool(self.override)

    def __repr__(self) -> str:
        def badness(layer: Layer) -> tuple[bool, float, float]:
            errors = layer.activation_error or 0, layer.gradient_error or 0
            return layer.role == "cause", max(errors), errors[0]

        worst = sorted(self.layers.values(), key=badness, reverse=True)[: max(_ROWS, len(self.causes))]
        title = f"The worst {len(worst)} of {len(self.layers)} layers:"
        return "\n".join([self._heading, title, "", *aligned(self._table(worst)), "", *self._verdict()])


def diagnose(trainer: Trainer, batches: Iterable[Any], *, limit: int = 8) -> Diagnosis:
    """Replay the first `limit` batches on copies, under the trainer's policy and in fp32, and compare."""
    with replaying(trainer, batches, limit) as taken:
        reference = Reference(trainer, taken)
        if not reference.finite:
            raise PrectrainError(_broken_in_fp32(reference))
        trial = reference.attempt(trainer.policy)
        policy, causes, findings = _mend(reference, trial)
        lost, total = _lost_updates(reference, trainer.policy, trial)
        if policy.update == "nearest" and total > _MOST_LOST:
            policy = replace(policy, update="auto")
            after = _unmoved(reference, policy, trial.scale)
            findings.append(
                f"update=nearest loses {percent(total)} of the updates to rounding. "
                f"Fix, tried for one step: with update=auto, {percent(after)} are lost."
            )
        elif total > 0.01 and policy.update != "nearest":
            findings.append(
                f"Plain rounding would lose {percent(total)} of the updates. This policy keeps them."
            )
    error, scale = overall_error(reference, trial), trial.scale if trial.plan.loss_scaling else None
    heading = (
        trainer.policy.name
        + " with its layers" * bool(trainer.policy.layers)
        + f" against fp32 on {trainer.device}, {len(taken)} batch{'es' * (len(taken) > 1)}"
        + (f", loss scale {scale:g}" if scale and reference.trains else "")
        + f". {'Gradient' if reference.trains else 'Output'} error: {percent(error)}."
    )
    layers = _layers(reference, trial, causes, lost)
    return Diagnosis(policy, causes, layers, error, scale, trainer.policy, heading, findings)


def _broken_in_fp32(reference: Reference) -> str:
    broken = [tap for tap in reference.callers if reference.ranges[tap].largest == math.inf]
    where = f", first in the {broken[0].side}put of {_label(broken[0].layer)}" if broken else ""
    return (
        f"These batches give NaN or infinity in fp32 too{where}, so precision is not the cause. "
        "Check the data and the weights, and guard any division, log or root at zero."
    )


def _label(name: str) -> str:
    return f"layer {name!r}" if name else "the model's own code"


def _mend(reference: Reference, trial: Trial) -> tuple[PrecisionPolicy, dict[str, str], list[str]]:
    """Return a policy that has been tried, the causes, and the sentences that tell of both."""
    original = trial.plan.policy
    fault = find_fault(reference, trial)
    if fault is None:
        return original, {}, _on_rounding(overall_error(reference, trial))
    search = Search(reference, trial, fault)
    causes = {each.layer: each.what for each in search.faults}
    findings = [f"Cause: {_label(name)} {what}." for name, what in causes.items()]
    if not search.cured:
        raise PrectrainError(
            f"Two replays in fp32 differ, first in {_label(fault.layer)}, so no policy can be judged. "
            "Draw random numbers from torch's, NumPy's or Python's global generator, or from an attribute."
        )
    fixed, change = search.trial, f"{len(search.widened)} of {len(search.layers)} layers in fp32"
    if not fixed.plan.halves:
        change = "fp32, as no layer can stay in half precision"
    if original.name.startswith("fp16") and all(e.compute not in HALF for e in fixed.plan.entries.values()):
        other = reference.attempt(replace(original, name=original.name.replace("fp16", "bf16")))
        if not find_fault(reference, other):
            fixed, change = other, "bf16, as no weight can stay in fp16"
    others = [name for name in search.widened if name not in causes]
    if others and fixed is search.trial and fixed.plan.halves:
        named = ", ".join(map(_label, others[:3])) + ", ..." * (len(others) > 3)
        findings.append(f"The values involved also pass through {named}, which must be wide to hold them.")
    error = overall_error(reference, fixed)
    rest = ", which is this model's ordinary rounding" * (error > HARMLESS)
    findings.append(f"Fix, tried on the same batches: with {change}, the error is {percent(error)}{rest}.")
    return fixed.plan.policy, causes, findings


def _on_rounding(error: float) -> list[str]:
    if error > 1:
        return [
            "No layer stands out, but the model magnifies any rounding until the gradient is unlike fp32's, "
            "as BatchNorm does over a tiny batch. That can hide a fault, so try again with a larger batch."
        ]
    return ["No layer stands out: this is the model's ordinary rounding."] * (error > HARMLESS)


def _step(reference: Reference, policy: PrecisionPolicy, scale: float = 1.0) -> dict[str, Any]:
    """Take a real step on a copy. Return by name a sample of each weight before and after, and its size."""
    twin = Twin(reference.trainer, policy)
    twin.scale = scale
    if any(map(torch.nn.parameter.is_lazy, twin.params.values())):
        twin.replay(reference.batches[0])
    names = {param: name for name, param in reversed(twin.params.items())}.values()
    weights = twin.weights()
    before = {
        n: take_sample(weights[n]) for n in names if weights[n].is_floating_point() and weights[n].numel()
    }
    twin.replay(reference.batches[0], step=True)
    weights = twin.weights()
    return {n: (s.values, values_at(weights[n], s.places).float(), s.stands_for) for n, s in before.items()}


def _lost_updates(
    reference: Reference, policy: PrecisionPolicy, trial: Trial
) -> tuple[dict[str, float], float]:
    """Return by layer, and of all, the share of fp32's updates that are too small for the stored dtype."""
    if not reference.trains:
        return {}, 0.0
    counts: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2))
    for name, (before, after, weight) in _step(reference, PrecisionPolicy(repair=policy.repair)).items():
        if entry := trial.plan.entries.get(name):
            stored, moved = before.to(entry.stored), after != before
            lost = moved & ((stored.float() + (after - before)).to(entry.stored) == stored)
            counts[entry.layer] += torch.stack([lost.sum(), moved.sum()]) * weight
    total = sum(counts.values(), torch.zeros(2))
    shares = {layer: float(lost / moved) for layer, (lost, moved) in counts.items() if moved}
    return shares, float(total[0] / total[1].clamp(min=1))


def _unmoved(reference: Reference, policy: PrecisionPolicy, scale: float) -> float:
    """Return the share of the weights that move in fp32, but not under `policy`."""
    exact, ours = _step(reference, PrecisionPolicy(repair=policy.repair)), _step(reference, policy, scale)
    moved = [sum(float((a != b).sum()) * n for a, b, n in each.values()) for each in (exact, ours)]
    return max(1 - moved[1] / moved[0], 0.0)


def _layers(
    reference: Reference, trial: Trial, causes: dict[str, str], lost: dict[str, float]
) -> dict[str, Layer]:
    pooled: dict[tuple[str, str, bool], Stats] = defaultdict(Stats)
    for tap, ranges in reference.ranges.items():
        pooled[tap.layer, tap.side, tap.gradient] += trial.stats.get(tap, ranges)
    names = [tap.layer for tap in reference.callers if tap.side == "out"]
    layers = {}
    for name in dict.fromkeys([*names, *(layer for layer, _, _ in pooled), *causes]):
        output = pooled.get((name, "out", False))
        grads = [pooled[key] for side in ("weight", "out") if (key := (name, side, True)) in pooled]
        errors = [
            None if trial.crash or s is None else s.error for s in (output, grads[0] if grads else None)
        ]
        inherits = causes and max(error or 0 for error in errors) > HARMLESS
        layers[name] = Layer(
            name,
            reference.kinds.get(name, "loss"),
            "cause" if name in causes else "inherits" if inherits else "",
            errors[0],
            errors[1],
            torch.finfo(output.dtype).max / output.largest if output and output.largest else None,
            max((each.flushed / each.nonzero for each in grads if each.nonzero), default=None),
            lost.get(name),
            _span(output, 1.0),
            _span(sum(grads, Stats()), trial.scale),
        )
    return layers


def _span(stats: Stats | None, scale: float) -> tuple[float, float] | None:
    return (
        (stats.smallest * scale, stats.largest * scale) if stats and stats.smallest <= stats.largest else None
    )
