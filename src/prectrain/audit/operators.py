"""What the audit has to know about ATen's operators, and how to run one again in fp32."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.tensors import tensors_in, upcast_half
from prectrain.base.torch_internals import OpOverload, has_storage, schema_of

aten = torch.ops.aten
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Places = tuple[tuple[int, str], ...]  # arguments by position and name, as either may be used in a call

NARROW = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
_MASKED = -9984.0  # -1e4 in bf16, the mildest of the usual attention masks

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "linear", "matmul", "trilinear"}
_PRODUCT_FAMILIES = ("convolution", "conv2d", "attention", "rnn", "scaled_mm", "grouped_mm")
_SUMS = {"add", "sub", "rsub", "cat", "stack", "where", "lerp", "index_add", "scatter_add", "index_put"}
_SELECTIONS = {
    *("clone", "cat", "stack", "where", "index", "index_select", "gather", "embedding", "repeat", "roll"),
    *("flip", "masked_fill", "masked_select", "relu", "abs", "neg", "max", "min", "amax", "amin", "topk"),
    *("sort", "maximum", "minimum", "constant_pad_nd", "max_pool2d_with_indices", "tril", "triu"),
}
_STEPS = {"sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside", "floor_divide"}
_KINKS = {"threshold", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink"}
_OPAQUE = {"workspace", "reserve", "reserveSpace", "weight_buf"}  # laid out for the real dtype
_STATISTICS = {"running_mean", "running_var"}  # written, although most schemas do not say so
_SPOKEN = {"to_copy": "cast", "addmm": "linear", "mm": "matmul", "bmm": "matmul", "scaled_mm": "matmul", "rsub": "sub"}


@dataclass(frozen=True, slots=True)
class Operator:
    """An operator's traits.

    Attributes:
        name: as a user would know it.
        computes: false for views and allocations, which make no new values.
        is_half_only: whether it has no fp32 form. cuDNN's attention reads fp32 as fp16 without complaint.
        repeatable: whether it can run again in fp32, with no effect on the real pass.
        dropout: the argument that makes it random if it is not zero.
        is_product: whether it is a layer's main work.
        is_sum: whether its operands' errors add up in absolute terms.
        is_selection: whether it only picks or moves elements, and so rounds nothing.
        is_step, is_kink: whether it, or its derivative, jumps. The side that a value is on is a decision.
    """

    name: str
    computes: bool
    is_half_only: bool
    is_random: bool
    repeatable: bool
    dropout: Places
    written: Places
    statistics: Places
    is_product: bool
    is_sum: bool
    is_selection: bool
    is_step: bool
    is_kink: bool

    def draws(self, args: Args, kwargs: Kwargs) -> bool:
        return self.is_random and (not self.dropout or any(chosen(self.dropout, args, kwargs)))


@cache
def operator(op: OpOverload) -> Operator:
    name = op.overloadpacket.__name__.strip("_")

    def find(test: Callable[[torch.Argument], object]) -> Places:
        return tuple((position, each.name) for position, each in enumerate(schema_of(op).arguments) if test(each))

    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name == "unsafe_view"
    is_half_only = "attention" in name and ("cudnn" in name or ("flash" in name and "for_cpu" not in name))
    return Operator(
        name="attention" if "attention" in name else _SPOKEN.get(name, name.removeprefix("native_")),
        computes=not is_view and "empty" not in name and name != "record_stream",
        is_half_only=is_half_only,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        # Another library's operator may be a collective, or the user's own code.
        repeatable=op.namespace == "aten" and not is_half_only and not find(lambda each: each.name in _OPAQUE),
        dropout=find(lambda each: each.name in ("dropout_p", "dropout")),
        written=find(lambda each: each.alias_info and each.alias_info.is_write and each.name not in _STATISTICS),
        statistics=find(lambda each: each.name in _STATISTICS),
        is_product=name in _PRODUCTS or any(family in name for family in _PRODUCT_FAMILIES),
        is_sum=name in _SUMS,
        is_selection=name in _SELECTIONS,
        is_step=name in _STEPS or name.startswith("fake_quantize"),
        is_kink=name.endswith("_backward") and name.removesuffix("_backward") in _KINKS,
    )


def chosen(places: Places, args: Args, kwargs: Kwargs) -> list[object]:
    return [args[position] if position < len(args) else kwargs.get(name) for position, name in places]


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are simply those of its storage."""
    return (
        not nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and (tensor.dtype in NARROW or tensor.element_size() > 1 or not tensor.is_floating_point())
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_nested or tensor.is_meta or tensor.is_neg())
        and has_storage(tensor)  # false for the zeros of forward-mode autograd
    )


def unwrapped(tensor: Tensor) -> Tensor | None:
    """Return the plain tensor that holds a tensor's values, such as a DTensor's shard."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor if is_plain(tensor) else None


def rerun(func: OpOverload, args: Args, kwargs: Kwargs, result: object, exact: Mapping[int, Tensor]) -> object:
    """Return a call's fp32 result, given its operands in fp32 by their ids. It takes the real call's decisions."""
    op, wide, real = operator(func), _upcast(args, exact), tensors_in([result])
    if op.is_step:
        return exact[id(real[0])].copy_(real[0]) if op.written else upcast_half(real[0]).clone()
    if func is aten.native_dropout.default:
        _, rate, training = args
        return (wide[0] * real[1]).div_(1 if training is False or rate == 1 else 1 - rate)
    if func is aten._scaled_mm.default:
        bias = wide[4] if len(wide) > 4 else _upcast(kwargs.get("bias"), exact)
        return (wide[0] * wide[2]) @ (wide[1] * wide[3]) + (0 if bias is None else bias)
    if func in (aten._softmax.default, aten._log_softmax.default):
        wide[2] = False  # CUDA's half-to-float kernel
    if op.name in ("softmax", "safe_softmax") and float(args[0].amin()) <= _MASKED:
        # Padding can mask a whole row. Its scores then round away, as they would beside fp32's lowest value.
        wide[0] = torch.where((args[0] <= _MASKED) & args[0].isfinite(), args[0], wide[0])
    elif op.is_kink:
        wide[1] = args[1].to(wide[0].dtype)
    return func(*wide, **{key: _upcast(value, exact) for key, value in kwargs.items()})


def _upcast(value: Any, exact: Mapping[int, Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_upcast(item, exact) for item in value]
    if isinstance(value, torch.dtype):
        return torch.float32 if value in NARROW else value
    return exact.get(id(value), value)
