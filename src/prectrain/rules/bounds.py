"""Ids and labels out of range. The CPU raises for them, but CUDA aborts the process and MPS returns zeros."""

import traceback
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prectrain.base.errors import PrectrainError
from prectrain.base.torch_internals import is_functorch_active
from prectrain.precision.calls import Call, Run, size
from prectrain.precision.plan import Plan
from prectrain.rules import losses
from prectrain.rules.reporter import Reporter, probing
from prectrain.rules.rule import RuleSet, Stage, repairs, rule

_LOOKUPS = ("embedding", "embedding_bag")
_SELECTIONS = ("gather", "index_select")
_LABELLED = (*losses.BY_CLASS, "ctc_loss", "multilabel_margin_loss", "binary_cross_entropy")
GUARDED = frozenset((*_LOOKUPS, *_SELECTIONS, *_LABELLED, "one_hot"))
_SLOTS = 64
_MOST_SELECTED = 2**17  # more indices than this are no labels, and a clamped copy would be saved for backward
_WRAPPED = (
    "A negative id usually comes from an integer overflow, as when ids above 32767 are stored as int16. "
    "Store them in a wider dtype. If it marks padding, use a valid id with padding_idx."
)


class Bound(NamedTuple):
    """A tensor whose values must lie from `least` to `most`, or equal `ignored`."""

    tensor: Tensor
    most: int
    noun: str
    fix: str  # may name the number of valid values as {size}
    ignored: int | None = None
    least: int | None = 0

    def clamped(self) -> Tensor:
        inside = self.tensor.clamp(self.least, self.most)
        return inside if self.ignored is None else self.tensor.where(self.tensor == self.ignored, inside)


def _bounds(call: Call) -> list[Bound]:
    if call.name in losses.PARAMETERS:
        return _label_bounds(call) if call.func is getattr(F, call.name) else []
    if call.name in _LOOKUPS:
        ids, table = call.get(0, "input"), call.get(1, "weight", "indices")
        ids, table = (table, ids) if call.func in (torch.embedding, torch.embedding_bag) else (ids, table)
        fix = "The table has {size} rows. Raise num_embeddings, or check the vocabulary and padding id."
        if isinstance(ids, Tensor) and isinstance(table, Tensor) and table.is_floating_point() and table.dim():
            return [Bound(ids, table.shape[0] - 1, "ids", fix)]
    elif call.name in _SELECTIONS:
        source, dim, index = call.get(0, "input"), call.get(1, "dim"), call.get(2, "index")
        if isinstance(index, Tensor) and isinstance(dim, int) and -source.dim() <= dim < source.dim():
            fix = "Check the labels or ids that they come from, and replace padding such as -100 first."
            return [Bound(index, source.shape[dim] - 1, "indices", fix)]
    elif call.name == "one_hot":
        labels, classes = call.get(0, "tensor"), call.get(1, "num_classes") or -1
        most = classes - 1 if classes > 0 else torch.iinfo(torch.int32).max
        return [Bound(labels, most, "labels", "Number them from 0, or raise num_classes.")]
    return []


def _label_bounds(call: Call) -> list[Bound]:
    op, named = call.name, losses.by_name(call)
    target = named.get("target", named.get("targets"))
    if not isinstance(target, Tensor):
        return []
    if op in losses.BY_CLASS:
        shape = losses.score_shape(op, named)
        if not shape or (target.is_floating_point() and tuple(target.shape) == shape):
            return []
        fix = "The model has {size} outputs. Give it one for each class, and number the labels from 0."
        ignored = named.get("ignore_index")
        ignored = -100 if ignored is None and op != "multi_margin_loss" else ignored
        return [Bound(target, shape[1 if len(shape) > 1 else 0] - 1, "labels", fix, ignored)]
    if op in ("ctc_loss", "multilabel_margin_loss"):  # negative labels are padding
        classes = named[losses.PARAMETERS[op][0]].shape[-1]
        return [Bound(target, classes - 1, "labels", "Give the model an output for each.", least=None)]
    if op == "binary_cross_entropy":
        return [
            Bound(target, 1, "targets", "Scale the labels."),
            Bound(named["input"], 1, "inputs", "For logits, use BCEWithLogitsLoss."),
        ]
    return []


def _describe(noun: str, fix: str, most: int | None, negative: bool) -> tuple[str, str]:
    """Return what was found and what to do."""
    found = f"{noun} out of range" if most is None else f"{noun} out of the range 0 to {most}"
    if negative and noun == "ids":
        return found, _WRAPPED
    fix = fix.format(size=(most or 0) + 1)
    wrapped = " A negative label may also come from an integer overflow, or be padding that needs ignore_index."
    return found, fix + wrapped if negative and noun == "labels" else fix


def check(call: Call, report: Reporter) -> None:
    """Raise for ids or labels that are out of range. This makes the host wait."""
    for bound in _bounds(call):
        tensor = bound.tensor.detach()
        tensor = tensor if tensor.is_floating_point() else tensor.long()
        with probing():
            holds = (bound._replace(tensor=tensor).clamped() == tensor) | tensor.isnan()
            if not holds.all():
                found, fix = _describe(bound.noun, bound.fix, bound.most, bool((~holds & (tensor < 0)).any()))
                report.require(holds, tensor, call.name, found, fix)
    if call.name == "binary_cross_entropy_with_logits" and call.func is F.binary_cross_entropy_with_logits:
        target, fix = (call.get(1, "target"), "Scale the labels: divide a 0/255 mask by 255, and turn -1/1 into 0/1.")
        with probing():  # smoothed or noisy labels may stray a little
            holds = ~((target < -0.5) | (target > 1.5))
            report.require(holds, target, call.name, "labels out of the range 0 to 1", fix)


def explain(error: BaseException, report: Reporter) -> None:
    """Raise for the ids or labels that caused `error` in a pass with no function mode. The traceback has the call."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name = frame.f_code.co_name
        if name in GUARDED and frame.f_globals is vars(F):
            report.failure = error
            try:
                check(Call(name, getattr(F, name), (), dict(frame.f_locals)), report)
            finally:
                report.failure = None


class _Slot(NamedTuple):
    column: int
    where: str
    fix: str


class Bounds(RuleSet):
    """Clamps ids and labels on the device, and records there how far out they were, so the host need not wait."""

    def __init__(self, plan: Plan, report: Reporter) -> None:
        super().__init__(plan, report)
        self.device, self.on_cpu = plan.device, plan.device.type == "cpu"
        self.slots: dict[tuple[str, str, int | None], _Slot] = {}  # by operation, noun and largest valid value
        # How far below and above its range each slot has seen a value. Graphs hold its address.
        with torch.inference_mode(False):
            self.excess = torch.zeros(2, _SLOTS, dtype=torch.float32, device=plan.device)
        self.records = not self.on_cpu

    @rule(*GUARDED, *losses.PARAMETERS, when=repairs, stage=Stage.BOUNDS)
    def ids_in_range(self, run_next: Run, call: Call) -> object:
        if not torch.compiler.is_compiling():
            if self.report.careful:
                check(call, self.report)
            elif self.on_cpu:
                return run_next(call)
        if self.records and call.name in GUARDED and not torch.compiler.is_exporting():
            for bound in _bounds(call):
                call = self._clamped(call, bound)
        return run_next(call)

    def _clamped(self, call: Call, bound: Bound) -> Call:
        tensor = bound.tensor
        fractional = call.name == "binary_cross_entropy"
        if tensor.dtype not in ((torch.float32,) if fractional else (torch.int64, torch.int32)):
            return call  # it fails on its dtype, and comes here again once repaired
        if tensor.device != self.device or tensor.is_nested or not tensor.numel() or _is_batched(tensor):
            return call
        if call.name in _SELECTIONS and size(tensor) > _MOST_SELECTED:
            return call
        key = (call.name, bound.noun, None if call.name in _SELECTIONS else bound.most)
        if key not in self.slots:
            if torch.compiler.is_compiling():
                return call
            if len(self.slots) == _SLOTS:  # an output whose size keeps changing
                key = (call.name, bound.noun, None)
            self.slots.setdefault(key, _Slot(len(self.slots) % _SLOTS, self.report.where(), bound.fix))
        safe, column = bound.clamped(), self.slots[key].column
        excess = (tensor - safe).detach()
        # CUDA asserts on a NaN probability too. That one is left for the non-finite step to explain.
        safe, excess = (safe.nan_to_num(), excess.nan_to_num()) if fractional else (safe, excess)
        below, above = excess.aminmax()
        self.excess[0, column].clamp_(max=below)
        self.excess[1, column].clamp_(min=above)
        return call.map(lambda operand: safe if operand is tensor else operand)

    def poison(self, gradient: Tensor) -> Tensor:
        """Return `gradient`, or NaN if a value has been out of range, so that no step is applied from then on."""
        return gradient.masked_fill(self.excess.any(), torch.nan)

    def raise_recorded(self) -> None:
        """Wait for the device, and raise if it has seen a value out of range."""
        if not self.slots:
            return
        below, above = self.excess.tolist()
        for (op, noun, most), slot in self.slots.items():
            if below[slot.column] or above[slot.column]:
                self.excess.zero_()
                found, fix = _describe(noun, slot.fix, most, below[slot.column] < 0)
                if below[slot.column] or most is not None:
                    found += f" ({below[slot.column] or (most or 0) + above[slot.column]:.7g}, ...)"
                raise PrectrainError(f"{op} at {slot.where} got {found}. No weight has changed since.\n{fix}")


def _is_batched(tensor: Tensor) -> bool:
    """A value inside vmap cannot be written to a tensor outside it."""
    return not torch.compiler.is_compiling() and is_functorch_active()
