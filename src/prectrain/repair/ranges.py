"""Repairs for values that half precision cannot hold. Most of these would not raise, but turn into NaN later."""

from typing import Any

import torch
from torch import Tensor

from prectrain.precision.calls import Call, current_compute
from prectrain.precision.policy import HALF, dtype_name
from prectrain.repair.reporter import Reporter

_FILLS = ("masked_fill", "fill", "index_fill", "scatter", "where", "pad", "full", "full_like", "new_full")
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "threshold", "nan_to_num", "logit")
_EXTREMES = ("maximum", "minimum", "max", "min")
_SHIFTS = ("add", "sub", "rsub", "normalize", "cosine_similarity", "pairwise_distance")
_LITERALS = ("tensor", "as_tensor", "new_tensor", "scalar_tensor", "indexed assignment")
WITH_CONSTANTS = (*_FILLS, *_CLAMPS, *_SHIFTS, *_LITERALS, *_EXTREMES, "mul")
WITH_MASKS = ("add_", "baddbmm", "scaled_dot_product_attention", "multi_head_attention_forward")
# CUDA's and MPS's autocast run these in fp32. The CPU's does not, but there a look at the result is free.
_TOTALS = ("sum", "nansum", "cumsum", "prod", "cumprod", "norm", "vector_norm", "var", "dist", "trace")
_PRODUCTS = ("dot", "inner", "einsum")  # totals only where the result is one number
OVERFLOWING = (*_TOTALS, *_PRODUCTS, "pow", "square", "exp", "expm1")
# In fp16 these give complex32, which has almost no kernels.
TO_COMPLEX = ("view_as_complex", "complex", "polar")

FP16_MAX = 65504.0
_FP16_TINY = 2.0**-24
_FP16_COARSE = 5e-6  # below this, fp16 is off by about 1% or more, and the reciprocal overflows by far
_LARGEST = {torch.float16: FP16_MAX, torch.bfloat16: torch.finfo(torch.bfloat16).max}
_ROUNDS_TO_ONE = {torch.float16: 1 - 2.0**-12, torch.bfloat16: 1 - 2.0**-9}


def hold_constants(call: Call, report: Reporter) -> Call:
    """Compute in fp32 where a constant does not fit. Where the dtype is fixed, take the nearest that does."""
    name = call.name.removesuffix("_")
    constants = _constants(call, name)
    if not constants:
        return call
    dtype = call.kwargs.get("dtype")
    fixed = dtype is not None or call.destination is not None
    if dtype is None:
        floats = [tensor for tensor in call.tensors() if tensor.is_floating_point()]
        dtypes = [tensor.dtype for tensor in floats if tensor.dim() or len(floats) == 1]  # as torch promotes
        dtype = dtypes[0] if dtypes else None
    if dtype not in HALF:
        return call
    unfit = [value for value in constants if not _fits(value, dtype, name)]
    if not unfit:
        return call
    short = dtype_name(dtype)
    fix = "take the constant from torch.finfo(x.dtype), or call .float() on the tensor first"
    if not fixed:
        report.repaired(call.name, f"ran it in fp32, as {short} cannot hold {_text(unfit[0])}", fix)
        return call.in_fp32()
    report.repaired(call.name, f"replaced {_text(unfit[0])} with the nearest value that {short} holds", fix)
    return call.map(lambda value: nearest(value, dtype) if value in unfit else value, (int, float))


def _text(value: float) -> str:
    return "" if torch.compiler.is_compiling() else f"{value:.9g}"


def _constants(call: Call, name: str) -> list[float]:
    if name == "indexed assignment":
        given = call.args[2:]
    elif name == "cosine_similarity" and call.get(3, "eps") is None:
        given = (1e-8,)  # its default, which is filled in below Python
    else:
        given = (*call.args, *call.kwargs.values())
    if not torch.compiler.is_compiling() and call.destination is None:
        given = tuple([value.item() if _is_constant(value) else value for value in given])
    # A large positive integer is more often a size than a value.
    return [v for v in given if isinstance(v, float) or (isinstance(v, int) and (v < 0 or name in _FILLS))]


def _is_constant(value: Any) -> bool:
    """Such as torch.tensor(1e-8), which takes the dtype of the other operand as a Python number does."""
    plain = type(value) is Tensor and not value.dim() and value.is_cpu and not value.requires_grad
    return (
        plain and value.dtype == torch.float32 and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def hold_masks(call: Call, report: Reporter) -> Call:
    """An fp32 mask of -1e9 becomes -inf in fp16, and a row that is all masked then gives NaN."""
    if call.name == "add_":
        narrowed, masks = call.args[0].dtype == torch.float16, [call.get(1, "other")]
    else:
        narrowed = current_compute(call.tensors()[0].device.type) == torch.float16
        position = {"baddbmm": 0, "scaled_dot_product_attention": 3}.get(call.name, len(call.args))
        masks = [call.get(position, "attn_mask"), call.kwargs.get("key_padding_mask")]

    def held(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32 or not any([tensor is mask for mask in masks]):  # noqa: C419
            return tensor
        beyond = (tensor < -FP16_MAX) & tensor.isfinite()
        if not torch.compiler.is_compiling() and report.careful and beyond.any():
            report.repaired(
                call.name, "raised a mask's fill value into fp16's range", "use a bool mask, or -1e4"
            )
        return tensor.masked_fill(beyond, -FP16_MAX / 4)  # with room for a second mask, and the scores

    return call.map(held) if narrowed else call


def _fits(value: float, dtype: torch.dtype, name: str) -> bool:
    if abs(value) == float("inf") or value != value:
        return True
    if name == "mul":  # the factor is applied in fp32, so only the mask idiom (1 - mask) * -1e9 is at risk
        return value >= -_LARGEST[dtype]
    if name in _CLAMPS and _ROUNDS_TO_ONE[dtype] <= abs(value) < 1:  # as in clamp(eps, 1 - eps)
        return False
    return abs(value) <= _LARGEST[dtype] and not (dtype == torch.float16 and 0 < abs(value) < _FP16_COARSE)


def nearest(value: float, dtype: torch.dtype) -> float:
    size = min(max(abs(value), _FP16_TINY), _LARGEST[dtype])
    if _ROUNDS_TO_ONE[dtype] <= size < 1:
        size = 2 * _ROUNDS_TO_ONE[dtype] - 1
    return size if value > 0 else -size


def overflowed(call: Call, result: Any) -> bool:
    """Whether an fp16 result on the CPU is infinite, or a total so large that adding two would be."""
    if not isinstance(result, Tensor) or result.dtype != torch.float16 or not result.is_cpu:
        return False
    if call.destination is not None or "dtype" in call.kwargs or not result.numel():
        return False
    if call.name in _PRODUCTS and result.dim():
        return False
    try:
        return float(result.detach().abs().max()) > (FP16_MAX / 4 if call.name in _TOTALS else FP16_MAX)
    except RuntimeError:  # sparse tensors, and those inside vmap, have no values to read
        return False


def widened(call: Call, report: Reporter, because: str) -> Call:
    report.repaired(call.name, f"ran it in fp32, as {because}", "call .float() on its input")
    return call.in_fp32()
