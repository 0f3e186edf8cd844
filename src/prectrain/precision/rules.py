"""The casts that a plan implies and autocast does not make. They are no repairs, so they are not reported."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from prectrain.base.device import pack_rnn_weights
from prectrain.base.tensors import map_tensors, widen
from prectrain.precision.calls import Call, Run, autocast, current_compute, size
from prectrain.precision.policy import HALF

NORMS = ("layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
WITH_WEIGHTS = (
    *("linear", "bilinear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "prelu"),
    *("embedding", "embedding_bag", "multi_head_attention_forward", *CONVOLUTIONS, *RECURRENT),
)
# A half-precision sigmoid reaches 1, where BCELoss stops learning. The others fail, or give NaN, under autocast.
ALWAYS_FP32 = ("sigmoid", "expit", "matrix_exp", "pinv", "pinverse", "_sparse_mm", "_sparse_addmm")
# What CUDA's autocast runs in fp32, by itself or as a part. The CPU's and MPS's lists are shorter.
CUDA_FP32_LIST = (
    *("softmax", "softmin", "log_softmax", "logsumexp", "softplus", "sum", "prod", "cumsum", "cumprod"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "square", "reciprocal", "rdiv", "rsqrt"),
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "cosine_similarity"),
    *("norm", "vector_norm", "matrix_norm", "renorm", "dist", "pdist", "cdist"),
)
# Totals like those, which no device's autocast has.
UNLISTED_TOTALS = ("var", "var_mean", "nansum", "trace", "logcumsumexp")
# In bf16, which has fp32's range, fp32 spares these one rounding, and doubles what they and later calls save.
LEAN = ("softmax", "pow", "square", "norm", "vector_norm", "var", "var_mean", "rsqrt", "reciprocal", "rdiv")
_LARGE = 2**14  # elements
# Stock layers that CPU autocast passes over, and whose weights then meet an input of another dtype.
UNCAST = ("bilinear", "embedding_bag")


def hand_over(value: Any, compute: torch.dtype) -> Any:
    """Prepare tensors for code that computes in `compute`: any other half dtype is widened.

    Nothing is narrowed here. The operation that consumes a tensor does that, so ids and timesteps stay exact.
    """
    return map_tensors(lambda t: t.float() if t.dtype in HALF and t.dtype != compute else t, value)


def in_region(fn: Callable[..., Any], device_type: str, compute: torch.dtype) -> Callable[..., Any]:
    """Return `fn` computing in `compute`, whatever its caller computes in."""

    def region(*args: Any, **kwargs: Any) -> Any:
        outer = current_compute(device_type)
        with autocast(device_type, compute):
            result = fn(*hand_over(args, compute), **hand_over(kwargs, compute))
        return hand_over(result, outer)

    return region


def _all_in(call: Call, dtype: torch.dtype) -> Call:
    return call.map(lambda t: t.to(dtype) if t.dtype in HALF or t.dtype == torch.float32 else t)


def run_in_fp32(then: Run, call: Call) -> Any:
    return then(call.in_fp32())


def run_listed(then: Run, call: Call) -> Any:
    """Run an operation of the fp32 list as CUDA's autocast does: an explicit dtype or `out` is respected."""
    if not any([isinstance(arg, Tensor) and arg.dtype in HALF for arg in call.args or call.tensors()]):  # noqa: C419
        return then(call)
    given = (*call.args, *call.kwargs.values())
    if call.kwargs.get("out") is not None or any([isinstance(arg, torch.dtype) for arg in given]):  # noqa: C419
        return then(call)
    return then(call if call.compute() == torch.float32 else call.map(widen))


def run_lean(then: Run, call: Call) -> Any:
    """Under bf16-pure, which is chosen for its memory, keep attention and hand-written norms and GELUs in bf16."""
    source = call.get(0, "input")
    if not isinstance(source, Tensor) or source.dtype != torch.bfloat16:
        return then(call)
    if call.name == "softmax":  # other probabilities have to sum to 1
        lean = source.dim() > 3 and size(source) > _LARGE
    else:
        lean = call.name in ("rsqrt", "reciprocal", "rdiv") or size(source) > _LARGE
    return then(call.computing_in(torch.float32) if lean else call)  # with autocast off, no list applies


def run_with_weight(planned: Mapping[int, torch.dtype], then: Run, call: Call) -> Any:
    """Run a call in the dtype that the plan gives its weight, by id. A bias alone keeps the caller's."""
    weights = [weight for weight in parameters_in(call) if id(weight) in planned]
    if not weights:
        return then(call)
    dtypes = [planned[id(weight)] for weight in weights if weight.dim() > 1]
    device_type = call.tensors()[0].device.type
    outer = current_compute(device_type)
    compute = dtypes[0] if dtypes else outer
    if call.name.startswith("embedding"):  # a look-up computes nothing, and a cast would copy the table
        return hand_over(then(call), outer)
    call = call.map(lambda tensor: hand_over(tensor, compute))
    with autocast(device_type, compute):
        return hand_over(then(call), outer)


def parameters_in(call: Call) -> list[Tensor]:
    """Return the parameters that a call takes, whole or as a view such as `weight.T`."""
    sources = [tensor if tensor._base is None else tensor._base for tensor in call.tensors()]
    return [source for source in sources if isinstance(source, torch.nn.Parameter)]


def run_uncast(then: Run, call: Call) -> Any:
    tensors = call.tensors()
    if len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) < 2:
        return then(call)
    return then(_all_in(call, call.compute()))


def run_norm(then: Run, call: Call) -> Any:
    """Only some devices accept an input and weights of different dtypes, and MPS returns garbage."""
    source = call.get(0, "input")
    if call.name == "batch_norm" and (source.is_cpu or source.is_cuda):
        return then(call)
    if all([tensor.dtype == source.dtype for tensor in call.tensors()]):  # noqa: C419
        return then(call)
    result = then(call.in_fp32())
    return result.to(source.dtype) if source.dtype in HALF else result


def run_recurrent(emulated: tuple[torch.dtype, ...], then: Run, call: Call) -> Any:
    """Autocast crashes on an RNN with fp32 input on the CPU, and stock half RNNs there are slow."""
    dtype = call.compute()
    if dtype == torch.float32:
        return then(call.in_fp32())
    narrowed = _all_in(call, dtype).computing_in(torch.float32)
    if dtype in emulated:
        return tuple([part.to(dtype) for part in then(narrowed.in_fp32())])
    at = 3 if isinstance(call.args[3], list | tuple) else 2  # a PackedSequence's batch sizes come first
    if all([weight.dtype != dtype for weight in call.args[at]]):  # noqa: C419
        copies, _, layers, _, _, bidirectional = narrowed.args[at : at + 6]
        pack_rnn_weights(copies, call.name.upper(), layers, bidirectional)
    return then(narrowed)
