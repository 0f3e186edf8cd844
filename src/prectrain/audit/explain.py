"""Saying which input or operation made a step non-finite, and what to try."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from prectrain.audit.check import CLEAR, Check, History
from prectrain.audit.flow import NonFinite
from prectrain.audit.readings import Audited
from prectrain.audit.search import Search
from prectrain.audit.sites import Site
from prectrain.base.tensors import named_tensors
from prectrain.parallel.world import World
from prectrain.passes.outcome import Step
from prectrain.precision.plan import Plan
from prectrain.precision.policy import dtype_name, override

_FP16_MAX = torch.finfo(torch.float16).max
_GENERAL = "lower the learning rate, set clip_norm, or guard any division, log or root at zero"


class Explanation(NamedTuple):
    text: str
    is_precision: bool  # whether fp32 would have been finite


def explain(engine: Audited, step: Step, world: World) -> Explanation | None:
    """Say where `step` goes non-finite, if it does again. Call this on every rank of `world`."""
    plan = engine.plan
    own = next(filter(None, (input_fault(each.batch, plan) for each in step.micro_batches)), None)
    if fault := next(filter(None, world.gather(own)), None):
        return Explanation(fault, is_precision=True)
    check = Check(engine, step, History(), world)
    check.scale = engine.scaler.value
    shadow = check.shadow(plan, trace=True)
    cause = shadow.flow.non_finite
    found = cause and (located(cause, shadow.locator.modules), cause.in_fp32, cause.value.site.op)
    if (found := next(filter(None, world.gather(found)), None)) is None:
        return None
    text, in_fp32, op = found
    if op.startswith("nll_loss") and in_fp32:
        remedy = (
            "A mean over no labels is NaN, so look for a batch in which every label is ignored. Leave it out, "
            "or have batch_weight return the number of labels that count."
        )
        return Explanation(f"{text} {remedy}", False)
    faults = check.faults(plan) if plan.halves else None
    cure = Search(plan, faults or [], check.called, lambda other: check.faults(other, CLEAR)).policy
    if cure != plan.policy:
        remedy = f"Try precision={cure!r} (on the command line, {override(plan.policy, cure)})."
    elif faults:
        remedy = "No policy cures that: the code itself asks for the narrow dtype, so change it there."
    else:
        remedy = f"It is not finite in fp32 either, so {_GENERAL}." if plan.halves else advice(plan)
    return Explanation(f"{text} {remedy}", bool(faults))


def input_fault(batch: object, plan: Plan, range_only: bool = False) -> str | None:
    """Say which tensor of `batch` is not finite, or is too large for a plan that uses fp16."""
    for name, tensor in named_tensors(batch):
        if not tensor.is_floating_point() or not tensor.numel() or tensor.is_sparse:
            continue
        # -inf is how a float attention mask says "ignore".
        if not range_only and bool((tensor.isnan() | tensor.isposinf()).any()):
            return f"The input {name} holds NaN or infinity. Clean the data, as with torch.nan_to_num."
        size = float(tensor.detach().nan_to_num(0.0, 0.0, 0.0).abs().max())
        if torch.float16 in plan.halves and size > _FP16_MAX:
            return (
                f"The input {name} reaches {size:.3g}, beyond the range of fp16 (65504), and overflows. "
                "Normalise the inputs, or use precision=bf16-amp, which has fp32's range."
            )
    return None


def located(cause: NonFinite, modules: Mapping[str, nn.Module]) -> str:
    site, dtype = cause.value.site, cause.value.dtype
    text = (
        f"The first non-finite value appears in the {'backward' if site.backward else 'forward'} pass of "
        f"{_label(site, modules)}, in {site.op} at {site.where}"
    )
    if cause.operand:
        text += f", where {cause.operand} is not finite"
    elif cause.after:
        limit = f"{dtype_name(dtype)} ({torch.finfo(dtype).max:.5g})"
        text += f", after {_label(cause.after, modules)} went beyond the range of {limit}"
    return text + "."


def _label(site: Site, modules: Mapping[str, nn.Module]) -> str:
    if not site.in_module:
        return "the loss, or other code around the model"
    kind = type(modules[site.layer]).__name__
    return f"module {site.layer!r} ({kind})" if site.layer else f"the model's own forward ({kind})"


def advice(plan: Plan) -> str:
    """Say what to try for non-finite values whose cause is not known."""
    if not plan.halves:
        return f"Precision is not the cause under fp32: {_GENERAL}."
    return f"Try precision={'bf16-amp' if torch.float16 in plan.halves else 'fp32'}. If that fails too, {_GENERAL}."
