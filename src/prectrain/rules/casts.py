"""The casts that a plan implies and autocast does not make. They are no repairs, so they are not reported."""

from typing import Any

import torch
from torch import Tensor

from prectrain.base.device import pack_rnn_weights
from prectrain.base.tensors import map_tensors, upcast_half
from prectrain.base.torch_internals import view_base
from prectrain.precision.calls import (
    Call,
    Function,
    Run,
    autocast,
    current_compute,
    size,
    with_in_place,
)
from prectrain.precision.plan import Plan
from prectrain.precision.policy import FORMATS, HALF
from prectrain.rules.reporter import Reporter
from prectrain.rules.rule import RuleSet, Stage, always, rule, uses_half

NORMS = ("layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
WITH_WEIGHTS = (
    *("linear", "bilinear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "prelu"),
    *("embedding", "embedding_bag", "multi_head_attention_forward", *CONVOLUTIONS, *RECURRENT),
)
# A half-precision sigmoid reaches 1, where BCELoss stops learning. The others fail, or give NaN, under autocast.
ALWAYS_FP32 = ("sigmoid", "expit", "matrix_exp", "pinv", "pinverse", "_sparse_mm", "_sparse_addmm")
# What CUDA's autocast runs in fp32, by itself or as a part. The CPU's and MPS's lists are shorter.
_CUDA_FP32_LIST = (
    *("softmax", "softmin", "log_softmax", "logsumexp", "softplus", "sum", "prod", "cumsum", "cumprod"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "square", "reciprocal", "rdiv", "rsqrt"),
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "cosine_similarity"),
    *("norm", "vector_norm", "matrix_norm", "renorm", "dist", "pdist", "cdist"),
)
# Totals like those, which no device's autocast has.
_UNLISTED_TOTALS = ("var", "var_mean", "nansum", "trace", "logcumsumexp")
FP32_LIST = (*_CUDA_FP32_LIST, *_UNLISTED_TOTALS)
# In bf16, which has fp32's range, fp32 spares these one rounding, and doubles what they and later calls save.
_LEAN = ("softmax", "pow", "square", "norm", "vector_norm", "var", "var_mean", "rsqrt", "reciprocal", "rdiv")
_LARGE = 2**14  # elements


def _with_weights(plan: Plan) -> set[str]:
    return set(WITH_WEIGHTS) - set(plan.policy.fp32_ops)


def _missing_from_autocast(plan: Plan) -> tuple[str, ...]:
    return _UNLISTED_TOTALS if plan.device.type == "cuda" else FP32_LIST


class Casts(RuleSet):
    def __init__(self, plan: Plan, report: Reporter) -> None:
        super().__init__(plan, report)
        self.emulated = plan.emulated
        self.weights = {  # the dtypes of the weights that have one of their own, by id
            id(param): plan.weight_dtypes[name]
            for prefix, root in (plan.roots.items() if plan.weight_dtypes else ())
            for name, param in root.named_parameters(prefix)
            if name in plan.weight_dtypes
        }

    @rule(lambda plan: with_in_place(plan.policy.fp32_ops), when=always, stage=Stage.OVERRIDES)
    def fp32_ops(self, run_next: Run, call: Call) -> object:
        return run_next(call.in_fp32())

    @rule(_with_weights, when=lambda plan: bool(plan.weight_dtypes), stage=Stage.OVERRIDES)
    def with_planned_weight(self, run_next: Run, call: Call) -> object:
        """Run a call in the dtype that the plan gives its weight. A bias alone keeps the caller's."""
        weights = [weight for weight in parameters_in(call) if id(weight) in self.weights]
        if not weights:
            return run_next(call)
        dtypes = [self.weights[id(weight)] for weight in weights if weight.dim() > 1]
        device_type = call.tensors()[0].device.type
        outer = current_compute(device_type)
        compute = dtypes[0] if dtypes else outer
        if call.name.startswith("embedding"):  # a look-up computes nothing, and a cast would copy the table
            return hand_over(run_next(call), outer)
        call = call.map(lambda tensor: hand_over(tensor, compute))
        with autocast(device_type, compute):
            return hand_over(run_next(call), outer)

    @rule(*ALWAYS_FP32, when=uses_half, stage=Stage.UPCAST)
    def always_fp32(self, run_next: Run, call: Call) -> object:
        return run_next(call.in_fp32())

    @rule(*NORMS, when=uses_half, stage=Stage.UPCAST)
    def norm(self, run_next: Run, call: Call) -> object:
        """Only some devices accept an input and weights of different dtypes, and MPS returns garbage."""
        source = call.get(0, "input")
        if call.name == "batch_norm" and (source.is_cpu or source.is_cuda):
            return run_next(call)
        if all([tensor.dtype == source.dtype for tensor in call.tensors()]):  # noqa: C419
            return run_next(call)
        result = run_next(call.in_fp32())
        return result.to(source.dtype) if source.dtype in HALF else result

    @rule(*RECURRENT, when=uses_half, stage=Stage.UPCAST)
    def recurrent(self, run_next: Run, call: Call) -> object:
        """Autocast crashes on an RNN with fp32 input on the CPU, and stock half RNNs there are slow."""
        dtype = call.compute()
        if dtype == torch.float32:
            return run_next(call.in_fp32())
        half = _all_in(call, dtype).computing_in(torch.float32)
        if dtype in self.emulated:
            return tuple([part.to(dtype) for part in run_next(half.in_fp32())])
        at = 3 if isinstance(call.args[3], list | tuple) else 2  # a PackedSequence's batch sizes come first
        if all([weight.dtype != dtype for weight in call.args[at]]):  # noqa: C419
            copies, _, layers, _, _, bidirectional = half.args[at : at + 6]
            pack_rnn_weights(copies, call.name.upper(), layers, bidirectional)
        return run_next(half)

    @rule("bilinear", "embedding_bag", when=uses_half, stage=Stage.UPCAST)
    def without_autocast(self, run_next: Run, call: Call) -> object:
        """CPU autocast passes over these stock layers, whose weights then meet an input of another dtype."""
        tensors = call.tensors()
        if len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) < 2:
            return run_next(call)
        return run_next(_all_in(call, call.compute()))

    @rule(*_LEAN, when=lambda plan: FORMATS[plan.policy.name].stored == torch.bfloat16, stage=Stage.FP32_LIST)
    def lean(self, run_next: Run, call: Call) -> object:
        """Under bf16-pure, which is chosen for its memory, keep attention and hand-written norms and GELUs in bf16."""
        source = call.get(0, "input")
        if not isinstance(source, Tensor) or source.dtype != torch.bfloat16:
            return run_next(call)
        if call.name == "softmax":  # other probabilities have to sum to 1
            lean = source.dim() > 3 and size(source) > _LARGE
        else:
            lean = call.name in ("rsqrt", "reciprocal", "rdiv") or size(source) > _LARGE
        return run_next(call.computing_in(torch.float32) if lean else call)  # with autocast off, no list applies

    @rule(_missing_from_autocast, when=uses_half, stage=Stage.FP32_LIST)
    def listed(self, run_next: Run, call: Call) -> object:
        """Run an operation of the fp32 list as CUDA's autocast does: an explicit dtype or `out` is respected."""
        if not any([isinstance(arg, Tensor) and arg.dtype in HALF for arg in call.args or call.tensors()]):  # noqa: C419
            return run_next(call)
        given = (*call.args, *call.kwargs.values())
        if call.kwargs.get("out") is not None or any([isinstance(arg, torch.dtype) for arg in given]):  # noqa: C419
            return run_next(call)
        return run_next(call if call.compute() == torch.float32 else call.map(upcast_half))


def hand_over(value: Any, compute: torch.dtype) -> Any:
    """Prepare tensors for code that computes in `compute`: any other half dtype is upcast.

    Nothing is downcast here. The operation that consumes a tensor does that, so ids and timesteps stay exact.
    """
    return map_tensors(lambda t: t.float() if t.dtype in HALF and t.dtype != compute else t, value)


def in_region(fn: Function, device_type: str, compute: torch.dtype) -> Function:
    """Return `fn` computing in `compute`, whatever its caller computes in."""

    def region(*args: object, **kwargs: object) -> object:
        outer = current_compute(device_type)
        with autocast(device_type, compute):
            result = fn(*hand_over(args, compute), **hand_over(kwargs, compute))
        return hand_over(result, outer)

    return region


def _all_in(call: Call, dtype: torch.dtype) -> Call:
    return call.map(lambda t: t.to(dtype) if t.dtype in HALF or t.dtype == torch.float32 else t)


def parameters_in(call: Call) -> list[Tensor]:
    """Return the parameters that a call takes, whole or as a view such as `weight.T`."""
    sources = [view_base(tensor) for tensor in call.tensors()]
    return [source for source in sources if isinstance(source, torch.nn.Parameter)]
