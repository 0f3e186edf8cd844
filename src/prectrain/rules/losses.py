"""What each stock loss needs of its arguments: fp32 predictions, and targets of the right dtype and shape."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor

from prectrain.base.tensors import upcast_half
from prectrain.precision.calls import Call, Kwargs, Run
from prectrain.precision.plan import Plan
from prectrain.precision.policy import dtype_name
from prectrain.rules.reporter import Reporter
from prectrain.rules.rule import RuleSet, Stage, always, repairs, rule

BY_CLASS = ("cross_entropy", "nll_loss", "multi_margin_loss", "linear_cross_entropy")
_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_BY_ELEMENT = (*_BINARY, "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "gaussian_nll_loss")
# Their targets are signs, flags or counts by nature, so an integer dtype is no mistake.
_BY_WHOLE_ELEMENT = (
    "poisson_nll_loss",
    "soft_margin_loss",
    "multilabel_soft_margin_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "cosine_embedding_loss",
)
_OTHERS = ("multilabel_margin_loss", "ctc_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss")
_COMMONEST = ("cross_entropy", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_COUNTS = ("target", "targets", "input_lengths", "target_lengths")

PARAMETERS = {
    name: tuple(inspect.signature(getattr(F, name)).parameters)
    for name in (*BY_CLASS, *_BY_ELEMENT, *_BY_WHOLE_ELEMENT, *_OTHERS)
    if hasattr(F, name)
}


class Losses(RuleSet):
    def __init__(self, plan: Plan, report: Reporter) -> None:
        super().__init__(plan, report)
        self.repairs = repairs(plan)

    @rule(*PARAMETERS, when=always, stage=Stage.LOSS)
    def loss_in_fp32(self, run_next: Run, call: Call) -> object:
        if call.func is not getattr(F, call.name):  # a namesake, such as torch.ctc_loss, with other arguments
            return run_next(call.in_fp32())
        if _needs_nothing(call):
            return run_next(call)
        named = {
            key: upcast_half(value) if isinstance(value, Tensor) else value for key, value in by_name(call).items()
        }
        if self.repairs:
            _repair(call.name, named, self.report)
        return run_next(call.with_arguments((), named).computing_in(torch.float32))


def by_name(call: Call) -> Kwargs:
    return {**dict(zip(PARAMETERS[call.name], call.args, strict=False)), **call.kwargs}


def _needs_nothing(call: Call) -> bool:
    """Whether this is one of the commonest losses, with arguments that are right as they stand."""
    if call.name not in _COMMONEST or len(call.args) != 2 or call.kwargs.get("weight") is not None:
        return False
    scores, target = call.args
    if not isinstance(target, Tensor) or scores.dtype != torch.float32:
        return False
    if call.name == "cross_entropy":
        return target.dtype == torch.int64 and target.ndim == scores.ndim - 1
    return target.dtype == torch.float32 and target.shape == scores.shape


def _repair(op: str, named: Kwargs, report: Reporter) -> None:
    first = PARAMETERS[op][0]
    # Double-precision scores are the user's choice. Integer ones have no gradient, which backward explains.
    if not named[first].is_floating_point() and not named[first].is_complex():
        named[first] = named[first].float()
    scores = named[first]
    for key in PARAMETERS[op][1:]:
        if key not in _COUNTS and isinstance(named.get(key), Tensor):
            named[key] = _as_float(op, key, named[key], scores.dtype, report)
    if op in ("ctc_loss", "multilabel_margin_loss"):
        for key in _COUNTS:
            if isinstance(named.get(key), Tensor) and (op, named[key].dtype) != ("ctc_loss", torch.int32):
                named[key] = _as_long(op, key, named[key], report, "They must be whole numbers.")
    elif not isinstance(named.get("target"), Tensor):
        return
    elif op in BY_CLASS:
        named["target"] = _class_target(op, named["target"], score_shape(op, named), scores.dtype, report)
    else:
        _element_target(op, named, scores, report)


def _as_float(op: str, key: str, tensor: Tensor, dtype: torch.dtype, report: Reporter) -> Tensor:
    if tensor.dtype == dtype or tensor.is_complex():
        return tensor
    natural = op in _BY_WHOLE_ELEMENT and not tensor.is_floating_point() and tensor.dtype != torch.bool
    if not natural and dtype == torch.float32:
        what = f"cast the {key} from {dtype_name(tensor.dtype)} to fp32"
        report.repaired(op, what, f"pass {key}.float()")
    return tensor.to(dtype)


def _as_long(op: str, key: str, tensor: Tensor, report: Reporter, advice: str) -> Tensor:
    if tensor.dtype == torch.int64:
        return tensor
    report.require_whole(tensor, op, "class targets" if key == "target" else key, advice)
    report.repaired(op, f"cast the {key} from {dtype_name(tensor.dtype)} to int64", f"pass {key}.long()")
    return tensor.long()


def score_shape(op: str, named: Kwargs) -> tuple[int, ...]:
    if op == "linear_cross_entropy":
        return (*named["input"].shape[:-1], *named["linear_weight"].shape[:-1])
    return tuple(named["input"].shape)


def _class_target(op: str, target: Tensor, scores: tuple[int, ...], dtype: torch.dtype, report: Reporter) -> Tensor:
    axis = 1 if len(scores) > 1 else 0
    labels = scores[:axis] + scores[axis + 1 :]
    takes_soft = op.endswith("cross_entropy")
    if tuple(target.shape) == scores:
        if scores[axis] == 1:
            report.fail(op, "scores for only one class", "For one logit and 0/1 labels, use BCEWithLogitsLoss.")
        if takes_soft and target.is_floating_point():
            return _as_float(op, "target", target, dtype, report)
        advice = f"Pass class indices of shape {labels}, or use cross_entropy with float probabilities."
        report.require_binary(target, op, "a target of the scores' own shape", advice)
        if takes_soft:
            return _as_float(op, "target", target, dtype, report)
        ones = target.sum(axis)
        report.require(ones == 1, ones, op, "one-hot rows that do not sum to 1", advice)
        report.repaired(op, "turned one-hot targets into class indices", f"pass target.argmax({axis})")
        return target.long().argmax(axis)
    if labels and _differ_by_ones(tuple(target.shape), labels):
        report.repaired(op, "dropped the target's axis of length 1", "squeeze that axis out of the target")
        target = target.reshape(labels)
    soft = f"; for soft labels, pass shape {scores}" if takes_soft and not torch.compiler.is_compiling() else ""
    return _as_long(op, "target", target, report, f"Class indices must be whole numbers{soft}.")


def _element_target(op: str, named: Kwargs, scores: Tensor, report: Reporter) -> None:
    target = named["target"]
    if op in _BINARY and not target.is_floating_point() and target.dtype != torch.bool:
        advice = "Binary labels are out of range otherwise: divide a 0/255 mask by 255, or use cross_entropy."
        report.require_binary(target, op, "integer labels", advice)
    named["target"] = _as_float(op, "target", target, scores.dtype, report)
    given = tuple(target.shape)
    wanted = tuple(scores.shape[:-1] if op == "cosine_embedding_loss" else scores.shape)
    # Leading ones broadcast harmlessly, except in the losses that refuse to broadcast at all.
    shorter, longer = (given, wanted) if len(given) < len(wanted) else (wanted, given)
    harmless = longer[len(longer) - len(shorter) :] == shorter and op not in _BINARY
    if _differ_by_ones(given, wanted) and not harmless:
        what = "gave the target the prediction's shape, where broadcasting would pair every row with every other"
        report.repaired(op, what, "pass target.view_as(prediction)")
        for key in ("target", "weight", "var"):
            if isinstance(named.get(key), Tensor) and tuple(named[key].shape) == given:
                named[key] = named[key].reshape(wanted)


def _differ_by_ones(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """(N, 1) against (N,) does. Against (1, N) it does not: that broadcast is meant."""
    return len(first) != len(second) and [n for n in first if n != 1] == [n for n in second if n != 1]
