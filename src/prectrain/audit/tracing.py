"""Saying which input or operation made a pass non-finite, and what to try."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from prectrain.audit.flow import NonFinite
from prectrain.audit.sites import Site
from prectrain.base.tensors import named_tensors
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy, dtype_name, layers_override, override

_FP16_MAX = torch.finfo(torch.float16).max
_GENERAL = "lower the learning rate, set clip_norm, or guard any division, log or root at zero"


def input_fault(batch: Any, plan: Plan, range_only: bool = False) -> str | None:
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


def remedy(cause: NonFinite, plan: Plan, cure: PrecisionPolicy) -> str:
    """`cure` is the policy that the shadow's faults call for, which is the plan's own if there were none."""
    site = cause.value.site
    if site.op.startswith("nll_loss") and cause.in_fp32:
        return (
            "A mean over no labels is NaN, so look for a batch in which every label is ignored. Leave it out, "
            "or have batch_weight return the number of labels that count."
        )
    if cure == plan.policy:
        return advice(plan, [site.layer], cause.in_fp32)
    other = ", or precision=bf16-amp" * (torch.float16 in plan.halves and "bf16" not in cure.name)
    return f"Try precision={cure!r} (on the command line, {override(plan.policy, cure)}){other}."


def advice(plan: Plan, layers: list[str], in_fp32: bool = False) -> str:
    """Say what to try for non-finite values in `layers`."""
    if not plan.halves:
        return f"Precision is not the cause under fp32: {_GENERAL}."
    other = f"precision={'bf16-amp' if torch.float16 in plan.halves else 'fp32'}"
    widened = {**plan.policy.layers, **{name: "fp32" for name in layers if name != "loss_fn"}}
    if "" not in widened and widened != dict(plan.policy.layers):
        other = f"layers={widened} (on the command line, {layers_override(widened)}) or {other}"
    if in_fp32:
        return f"It is not finite in fp32 either, so {_GENERAL}. If that fails, try {other}."
    return f"Try {other}. If that fails too, {_GENERAL}."
