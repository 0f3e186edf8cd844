"""Repairs for a call that failed on a dtype or a device, and explanations where there is none.

A call that works is never touched. One that fails is rewritten by each fix in turn, and tried again.
Fixes look at dtypes and devices rather than at the function, so they hold for every function.
"""

import re
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from prectrain.base.device import held_dtype
from prectrain.base.errors import PrectrainError
from prectrain.base.memory import is_out_of_memory
from prectrain.precision.calls import Call, Run, among, with_in_place
from prectrain.precision.policy import HALF, dtype_name
from prectrain.rules import bounds, kept, losses
from prectrain.rules.casts import ATTENTION, CONVOLUTIONS, RECURRENT
from prectrain.rules.reporter import Reporter
from prectrain.rules.rule import RuleSet, Stage, rule

_Place = tuple[int, *tuple[str, ...]]
Fix = Callable[[Call, Reporter], Call]

FAILURES = (RuntimeError, TypeError, IndexError, ValueError, AssertionError)
_REPAIRABLE = re.compile(
    r"type|device|\bcpu\b|cuda|mps|not implemented|not support|unsupported|only support|half|float|double"
    r"|\bbool|\blong\b|\bint(eger|\d+)?\b|\bbyte\b|complex",
    re.IGNORECASE,
)

_NO_DOUBLES = re.compile(r"(doesn't|not) support (float64|double)", re.IGNORECASE)

# Where a function takes indices or a mask: (position, *keywords).
_INDICES: dict[str, tuple[_Place, ...]] = {
    **dict.fromkeys(("embedding", "one_hot", "bincount", "unravel_index"), ((0, "input", "indices", "tensor"),)),
    **dict.fromkeys(("take", "take_along_dim", "put", "repeat_interleave"), ((1, "index", "indices", "repeats"),)),
    **dict.fromkeys(("max_unpool1d", "max_unpool2d", "max_unpool3d", "tensor_split"), ((1, "indices"),)),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), ((2, "index"),)),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_fill", "index_reduce"), ((2, "index"),)),
    **dict.fromkeys(("indexing", "indexed assignment", "index_put"), ((1, "indices"),)),
    "embedding_bag": ((0, "input"), (2, "offsets")),
    "_pack_padded_sequence": ((1, "lengths"),),
}
_MASKS: dict[str, tuple[_Place, ...]] = {
    **dict.fromkeys(("masked_fill", "masked_select", "masked_scatter"), ((1, "mask"),)),
    **dict.fromkeys(("and", "or", "xor", "bitwise_and", "bitwise_or", "bitwise_xor"), ((0, "input"), (1, "other"))),
    "bitwise_not": ((0, "input"),),
    "where": ((0, "condition"),),
}
_ABORTING = with_in_place(
    ("linear", "bilinear", "matmul", "mm", "bmm", "mv", "dot", "einsum", "tensordot", *CONVOLUTIONS)
) | with_in_place(("addmm", "addmv", "addbmm", "baddbmm", ATTENTION[0]))
ATTENTION_MASK_ADVICE = (
    "An integer mask has no single meaning: a bool mask selects, a float mask is added to the scores, and True "
    "means keep in scaled_dot_product_attention but ignore in nn.MultiheadAttention and nn.Transformer. For a "
    "tokenizer's mask (1 = keep), pass mask.bool() to the first and mask == 0 to the others."
)


def _in_role(call: Call, table: dict[str, tuple[_Place, ...]]) -> list[Tensor]:
    roles = table.get(call.name.removesuffix("_"), ())
    if call.name == "where" and call.func is torch.Tensor.where and roles:
        roles = ((1, "condition"),)
    return call.with_arguments(tuple([call.get(*role) for role in roles]), {}).tensors()


def _operands(call: Call) -> list[Tensor]:
    """The tensors that the call computes with: not its indices or masks."""
    others = _in_role(call, _INDICES) + _in_role(call, _MASKS)
    keeps_bool = call.name in ATTENTION
    return [t for t in call.tensors() if not among(t, others) and not (keeps_bool and t.dtype == torch.bool)]


def _cast(call: Call, tensors: list[Tensor], dtype: torch.dtype) -> Call:
    """Cast `tensors`, but not the destination, nor integers that the call writes to and fp32 might round."""
    fixed = [t for t in call.written() if t is call.destination or not t.is_floating_point()]
    return call.map(lambda t: t.to(dtype) if among(t, tensors) and not among(t, fixed) else t)


def _as_asked(call: Call, report: Reporter) -> Call:
    """Give kept tensors the dtype that the code asked for, with which stock torch would have run the call."""
    return kept.as_asked(call)


def _single_precision(call: Call, report: Reporter) -> Call:
    """For MPS, which has no double precision, and raises a TypeError for any attempt at it."""
    single = {float: torch.float32, torch.float64: torch.float32, torch.complex128: torch.complex64}
    call = call.map(lambda dtype: single.get(dtype, dtype), (torch.dtype, type))
    call = call.map(lambda tensor: tensor.to(single.get(tensor.dtype, tensor.dtype)))
    call = call.map(lambda a: a.astype(np.float32) if a.dtype == np.float64 else a, (np.ndarray, np.float64))
    return Call(call.name, Tensor.float, call.args, call.kwargs) if call.name == "double" else call


def _one_device(call: Call, report: Reporter) -> Call:
    devices = [tensor.device for tensor in call.tensors() if not tensor.is_cpu]
    if not devices:
        return call
    if call.name == "numpy":
        return call.map(lambda tensor: tensor.cpu())
    if call.name == "_pack_padded_sequence":  # the lengths belong on the CPU
        return call.map(lambda tensor: tensor.cpu() if tensor is call.args[1] else tensor)
    device = devices[0] if call.destination is None else call.destination.device
    packed = call.args[1] if call.name in RECURRENT and len(call.args) > 1 else None

    def moved(tensor: Tensor) -> Tensor:
        if tensor.device == device or tensor is packed:  # a PackedSequence's batch sizes stay on the CPU
            return tensor
        return tensor.to(held_dtype(tensor.dtype, device)).to(device)

    return call.map(moved)


def _long_indices(call: Call, report: Reporter) -> Call:
    subscripts = call.name.startswith(("indexing", "indexed", "index_put"))
    fine = (torch.int64, torch.bool, torch.uint8) if subscripts else (torch.int64,)  # those two are masks there
    wrong = [tensor for tensor in _in_role(call, _INDICES) if tensor.dtype not in fine]
    for index in wrong:
        if subscripts and index.is_floating_point() and index.shape == call.args[0].shape[: index.dim()]:
            advice = "It could be a mask or indices. Pass .bool() for a mask, or .long() for indices."
            beyond = ((index != 0) & (index != 1)).any().expand(index.shape)
            report.require(beyond, index, call.name, "a float index of zeros and ones", advice)
        report.require_whole(
            index, call.name, "indices", "Indices must be whole numbers; keep them in an integer dtype."
        )
    return _cast(call, wrong, torch.int64)


def _bool_masks(call: Call, report: Reporter) -> Call:
    wrong = [tensor for tensor in _in_role(call, _MASKS) if tensor.dtype != torch.bool]
    for mask in wrong:
        report.require_binary(mask, call.name, "a mask", "Pass a bool mask, such as mask != 0.")
    return _cast(call, wrong, torch.bool)


def _one_dtype(call: Call, report: Reporter) -> Call:
    """Sources take the destination's dtype. Otherwise all meet in fp32, which every half dtype fits in."""
    operands, destination = _operands(call), call.destination
    dtypes = {tensor.dtype for tensor in operands}
    if len(dtypes) < 2 or call.name in losses.PARAMETERS:
        return call
    if destination is not None:
        if not destination.is_floating_point() and not destination.is_complex():
            advice = "The write would change them. Give the destination a floating-point dtype."
            for source in operands:
                fits = source.to(destination.dtype).to(source.dtype) == source
                report.require(fits, source, call.name, "values that its destination cannot hold", advice)
        sources = [tensor for tensor in operands if destination.is_complex() or not tensor.is_complex()]
        return _cast(call, sources, destination.dtype)
    if any([dtype.is_complex for dtype in dtypes]):  # noqa: C419
        return _cast(call, operands, torch.complex64)
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    if call.name in ATTENTION:  # an integer here is a mask
        operands = [tensor for tensor in operands if tensor.is_floating_point()]
    return _cast(call, operands, torch.float32 if floats else torch.int64)


def _fp32_kernel(call: Call, report: Reporter) -> Call:
    half = any([tensor.dtype in (*HALF, torch.complex32) for tensor in call.tensors()])  # noqa: C419
    return call.in_fp32() if half or call.compute() != torch.float32 else call


def _float_kernel(call: Call, report: Reporter) -> Call:
    """For a function with no integer kernel, such as the mean of a bool tensor."""
    if call.name in losses.PARAMETERS or call.name in ATTENTION:
        return call
    whole = [t for t in _operands(call) if not t.is_floating_point() and not t.is_complex()]
    return _cast(call, whole, torch.float32)


# Each with the edit that avoids it. The first only takes back a change of ours, so it is not reported.
_FIXES: dict[Fix, str] = {
    _as_asked: "",
    _single_precision: "use float32, or move the tensor to the CPU first",
    _one_device: "make the tensor with device=x.device, or register it as a buffer (for NumPy, call .cpu())",
    _long_indices: "pass the indices as .long()",
    _bool_masks: "pass the mask as .bool()",
    _one_dtype: "give the operands one dtype, as in b.to(a.dtype)",
    _fp32_kernel: "call .float() on its input",
    _float_kernel: "call .float() on its input",
}


class AbortingDevices(RuleSet):
    @rule(*_ABORTING, when=lambda plan: plan.device.type not in ("cpu", "cuda"), stage=Stage.DEVICE)
    def compare_dtypes(self, run_next: Run, call: Call) -> object:
        """Raise for mixed operands as the CPU and CUDA do. On MPS the call would abort the process."""
        # An fp8 operand goes by the dtype that it was cast from.
        dtypes = {tensor.dtype for tensor in _operands(call) if not type(tensor).__module__.startswith("torchao")}
        if len(dtypes) < 2 or torch.compiler.is_compiling():
            return run_next(call)
        if call.compute() in HALF and call.destination is None and dtypes <= {torch.float32, *HALF}:
            return run_next(_cast(call, _operands(call), call.compute()))  # as autocast does, if it lists the call
        found = " and ".join(sorted(map(dtype_name, dtypes)))
        raise RuntimeError(f"{call.name} expected operands of the same dtype, but got {found}")


def retry(call: Call, error: Exception, run: Run, report: Reporter) -> tuple[object, tuple[Fix, ...]]:
    """Return the result of a repaired `call`, which raised `error`, and the fixes that it took."""
    applied: list[tuple[Fix, str]] = []
    latest = error
    _raise_for_integer_mask(call, report)
    for fix in _FIXES:
        if is_out_of_memory(latest) or not _REPAIRABLE.search(str(latest)):
            break
        if fix is _single_precision and not _NO_DOUBLES.search(str(latest)):
            continue
        fixed = fix(call, report).writing_as(call)
        change = "used fp32, as the device has no fp64" if fix is _single_precision else _change(call, fixed)
        if not change:
            continue
        call = fixed
        applied.append((fix, change))
        try:
            result = run(call)
        except FAILURES as failure:
            latest = failure
            continue
        for done, what in applied:
            if _FIXES[done]:
                report.repaired(call.name, what, _FIXES[done])
        return result, tuple(done for done, _ in applied)
    try:
        bounds.check(call, report)
    except PrectrainError as explained:
        raise explained from latest
    # A fault that the dtype was hiding, such as a wrong shape, is the more useful one to show.
    raise error if _REPAIRABLE.search(str(latest)) else latest


def _change(before: Call, after: Call) -> str:
    changes = []
    for old, new in zip(before.tensors(), after.tensors(), strict=True):
        if old.device != new.device:
            changes.append(f"moved a tensor from {old.device} to {new.device}")
        if old.dtype != new.dtype:
            changes.append(f"cast {dtype_name(old.dtype)} to {dtype_name(new.dtype)}")
    if before.autocast != after.autocast:
        changes.append("ran it in fp32, as it has no half-precision kernel")
    return " and ".join(dict.fromkeys(changes))


def is_integer_mask_error(error: BaseException) -> bool:
    """nn.MultiheadAttention checks its masks before any call that the mode could see."""
    return isinstance(error, AssertionError) and "only bool and floating types of" in str(error)


def _raise_for_integer_mask(call: Call, report: Reporter) -> None:
    if call.name in ATTENTION:
        masks = [call.kwargs.get("key_padding_mask"), call.get(3 if call.name == ATTENTION[0] else 99, "attn_mask")]
        for mask in masks:
            if isinstance(mask, Tensor) and not mask.is_floating_point() and mask.dtype != torch.bool:
                report.fail(call.name, f"an attention mask of dtype {dtype_name(mask.dtype)}", ATTENTION_MASK_ADVICE)
