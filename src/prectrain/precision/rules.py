"""The casts that a plan implies and autocast does not make. They are no repairs, so they are not reported."""

from collections.abc import Callable
from typing import Any

import torch

from prectrain.base.tensors import map_tensors
from prectrain.precision.calls import Call, autocast, current_compute
from prectrain.precision.policy import HALF

NORMS = ("layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
WITH_WEIGHTS = (
    *("linear", "bilinear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "prelu"),
    *("embedding", "embedding_bag", "multi_head_attention_forward", *_CONVOLUTIONS, *RECURRENT),
)
# A half-precision sigmoid reaches 1, where BCELoss stops learning. The others fail, or give NaN, under autocast.
ALWAYS_FP32 = ("sigmoid", "expit", "matrix_exp", "pinv", "pinverse", "_sparse_mm", "_sparse_addmm")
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


def run_with_weight(call: Call, compute: torch.dtype | None, run: Callable[[Call], Any]) -> Any:
    """Run a call in the dtype that the plan gives its weight. None, for a bias alone, keeps the caller's."""
    device_type = call.tensors()[0].device.type
    outer = current_compute(device_type)
    compute = compute or outer
    if call.name.startswith("embedding"):  # a look-up computes nothing, and a cast would copy the table
        return hand_over(run(call), outer)
    call = call.map(lambda tensor: hand_over(tensor, compute))
    with autocast(device_type, compute):
        return hand_over(run(call), outer)


def run_uncast(call: Call) -> Any:
    tensors = call.tensors()
    if len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) < 2:
        return call.run()
    return _all_in(call, current_compute(tensors[0].device.type)).run()


def run_norm(call: Call) -> Any:
    """Only some devices accept an input and weights of different dtypes, and MPS returns garbage."""
    tensors = call.tensors()
    source = call.get(0, "input")
    if all([tensor.dtype == source.dtype for tensor in tensors]):  # noqa: C419
        return call.run()
    if call.name == "batch_norm" and source.device.type in ("cpu", "cuda"):
        return call.run()
    result = call.in_fp32().run()
    return result.to(source.dtype) if source.dtype in HALF else result


def run_recurrent(call: Call, emulated: tuple[torch.dtype, ...]) -> Any:
    """Autocast crashes on an RNN with fp32 input on the CPU, and stock half RNNs there are slow."""
    dtype = current_compute(call.args[0].device.type)
    if dtype == torch.float32:
        return call.in_fp32().run()
    call = _all_in(call, dtype).computing_in(torch.float32)
    if dtype not in emulated:
        return call.run()
    return tuple([part.to(dtype) for part in call.in_fp32().run()])
