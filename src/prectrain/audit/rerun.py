"""Running one operation again, in fp32."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from prectrain.audit.limits import LIMITS
from prectrain.audit.operators import Operator, tensors_in
from prectrain.base.tensors import widen

aten = torch.ops.aten
_MASKED = -9984.0  # -1e4 in bf16, the mildest of the usual attention masks


def rerun(func: Any, op: Operator, args: Any, kwargs: Any, result: Any, exact: Mapping[int, Tensor]) -> Any:
    """Return the fp32 result of a call, given the shadows of its operands by their ids."""
    wide = [_widened(arg, exact) for arg in args]
    if op.is_step:
        real = tensors_in([result])[0]
        return exact[id(real)].copy_(real) if op.written else widen(real).clone()
    if func is aten.native_dropout.default:
        _, rate, training = args
        return (wide[0] * result[1]).div_(1 if training is False or rate == 1 else 1 - rate)
    if func is aten._scaled_mm.default:
        bias = wide[4] if len(wide) > 4 else _widened(kwargs.get("bias"), exact)
        return (wide[0] * wide[2]) @ (wide[1] * wide[3]) + (0 if bias is None else bias)
    if func in (aten._softmax.default, aten._log_softmax.default):
        wide[2] = False  # CUDA's half-to-float kernel
    if op.name in ("softmax", "safe_softmax") and float(args[0].amin()) <= _MASKED:
        # Padding can mask a whole row. Its scores then round away, as they would beside fp32's lowest value.
        wide[0] = torch.where((args[0] <= _MASKED) & args[0].isfinite(), args[0], wide[0])
    elif op.is_kink:
        wide[1] = args[1].to(wide[0].dtype)
    return func(*wide, **{key: _widened(value, exact) for key, value in kwargs.items()})


def _widened(value: Any, exact: Mapping[int, Tensor]) -> Any:
    if isinstance(value, Tensor):
        return exact.get(id(value), value)
    if isinstance(value, list | tuple):
        return [_widened(item, exact) for item in value]
    return torch.float32 if isinstance(value, torch.dtype) and value in LIMITS else value
