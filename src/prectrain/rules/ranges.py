"""Repairs for values that half precision cannot hold. Most of these would not raise, but turn into NaN later."""

import torch
from torch import Tensor

from prectrain.base.torch_internals import is_functorch_tensor
from prectrain.precision.calls import Call, Run, among, with_in_place
from prectrain.precision.policy import HALF, dtype_name
from prectrain.rules.casts import ATTENTION
from prectrain.rules.reporter import Reporter, probing
from prectrain.rules.rule import RuleSet, Stage, repairs_fp16, repairs_half, rule

_FILLS = ("masked_fill", "fill", "index_fill", "scatter", "where", "pad", "full", "full_like", "new_full")
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "threshold", "nan_to_num", "logit")
_EXTREMES = ("maximum", "minimum", "max", "min")
_SHIFTS = ("add", "sub", "rsub", "normalize", "cosine_similarity", "pairwise_distance")
_LITERALS = ("tensor", "as_tensor", "new_tensor", "scalar_tensor", "indexed assignment")
_WITH_CONSTANTS = (*_FILLS, *_CLAMPS, *_SHIFTS, *_LITERALS, *_EXTREMES, "mul")

FP16_MAX = 65504.0
_FP16_TINY = 2.0**-24
_FP16_COARSE = 5e-6  # below this, fp16 is off by about 1% or more, and the reciprocal overflows by far
_LARGEST = {torch.float16: FP16_MAX, torch.bfloat16: torch.finfo(torch.bfloat16).max}
_ROUNDS_TO_ONE = {torch.float16: 1 - 2.0**-12, torch.bfloat16: 1 - 2.0**-9}


class Ranges(RuleSet):
    @rule("add_", "baddbmm", *ATTENTION, when=repairs_fp16, stage=Stage.RANGE, by_value=True)
    def mask_in_range(self, run_next: Run, call: Call) -> object:
        """An fp32 mask of -1e9 becomes -inf in fp16, and a row that is all masked then gives NaN."""
        if call.name == "add_":
            is_fp16, masks = call.args[0].dtype == torch.float16, [call.get(1, "other")]
        else:
            is_fp16 = call.compute() == torch.float16
            position = {"baddbmm": 0, "scaled_dot_product_attention": 3}.get(call.name, len(call.args))
            masks = [call.get(position, "attn_mask"), call.kwargs.get("key_padding_mask")]

        def in_range(tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.float32 or not among(tensor, masks):
                return tensor
            beyond = (tensor < -FP16_MAX) & tensor.isfinite()
            if self.report.may_read and beyond.any():
                self.report.repaired(
                    call.name, "raised a mask's fill value into fp16's range", "use a bool mask, or -1e4"
                )
            return tensor.masked_fill(beyond, -FP16_MAX / 4)  # with room for a second mask, and the scores

        return run_next(call.map(in_range) if is_fp16 else call)

    @rule("normalize", "cosine_similarity", when=repairs_fp16, stage=Stage.RANGE, by_value=True)
    def zero_vectors(self, run_next: Run, call: Call) -> object:
        """A zero vector, such as padding, has no direction, and 1 / eps as its gradient, which is infinite in fp16.

        Scaling such vectors by eps changes no value, and gives them the gradient of a vector of length 1.
        """
        similarity = call.name == "cosine_similarity"
        dim, eps = call.get(2, "dim"), call.get(3, "eps")
        dim, eps = 1 if dim is None else dim, 1e-8 if eps is None else eps
        vectors = [tensor for tensor in call.tensors() if tensor.dtype == torch.float16 and tensor.requires_grad]
        if not vectors or (similarity and len({tensor.dim() for tensor in call.tensors()}) > 1) or not 0 < eps < 1e-5:
            return run_next(call)

        def scaled(tensor: Tensor) -> Tensor:
            if not among(tensor, vectors):
                return tensor
            nonzero = tensor.any(dim, keepdim=True)
            if self.report.may_read:
                with probing():
                    if not nonzero.all():
                        what = "gave zero vectors the gradient of unit vectors, as fp16 cannot hold 1 / eps"
                        self.report.repaired(call.name, what, "pass eps=1e-3, or leave the zero vectors out")
            return tensor * torch.where(nonzero, 1.0, eps)  # in fp32, where the gradient still fits

        return run_next(call.map(scaled))

    @rule(*with_in_place(_WITH_CONSTANTS), when=repairs_half, stage=Stage.RANGE, by_value=True)
    def constants(self, run_next: Run, call: Call) -> object:
        for arg in (*call.args, *call.kwargs.values()):  # most calls are on tensors alone, and should cost little
            if not isinstance(arg, Tensor) or not arg.ndim:
                return run_next(_with_constants_in_range(call, self.report))
        return run_next(_with_constants_in_range(call, self.report) if call.name == "cosine_similarity" else call)

    @rule("view_as_complex", "complex", "polar", when=repairs_half, stage=Stage.RANGE)
    def complex_in_fp32(self, run_next: Run, call: Call) -> object:
        """Upcast the inputs, since complex32 has almost no kernels."""
        if call.tensors()[0].dtype not in HALF:
            return run_next(call)
        what = "ran it in fp32, as complex numbers have no usable half precision"
        self.report.repaired(call.name, what, "call .float() on its input")
        return run_next(call.in_fp32())


def _with_constants_in_range(call: Call, report: Reporter) -> Call:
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


def _is_constant(value: object) -> bool:
    """Such as torch.tensor(1e-8), which takes the dtype of the other operand as a Python number does."""
    if type(value) is not Tensor or value.dim() or not value.is_cpu or value.requires_grad:
        return False
    return value.dtype == torch.float32 and not is_functorch_tensor(value)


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
