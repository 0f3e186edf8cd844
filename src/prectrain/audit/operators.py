"""What the audit has to know about ATen's operators, and how to run one again in fp32."""

from collections.abc import Iterable, Mapping
from functools import cache

import torch
from torch import Tensor, nn

from prectrain.base.tensors import map_tensors, tensors_in, upcast_half
from prectrain.base.torch_internals import OpOverload, has_storage, schema_of, written_arguments
from prectrain.precision.calls import Args, Kwargs

aten = torch.ops.aten

LOW_PRECISION = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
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
STATISTICS = ("running_mean", "running_var")  # written, although most schemas do not say so
_SPOKEN = {"to_copy": "cast", "addmm": "linear", "mm": "matmul", "bmm": "matmul", "scaled_mm": "matmul", "rsub": "sub"}


class Operator:
    """An operator's traits. Get it from `operator`.

    Attributes:
        name: as a user would know it.
        computes: false for views and allocations, which make no new values.
        is_half_only: whether it has no fp32 form. cuDNN's attention reads fp32 as fp16 without complaint.
        repeatable: whether it can run again in fp32, with no effect on the real pass.
        written: the arguments that hold its result.
        is_product: whether it is a layer's main work.
        is_sum: whether its operands' errors add up in absolute terms.
        is_selection: whether it only picks or moves elements, and so rounds nothing.
        is_step, is_kink: whether it, or its derivative, jumps. The side that a value is on is a decision.
    """

    def __init__(self, func: OpOverload) -> None:
        name = func.overloadpacket.__name__.strip("_")
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "unsafe_view"
        self._arguments = [each.name for each in schema_of(func).arguments]
        self._is_random = torch.Tag.nondeterministic_seeded in func.tags
        self.name = "attention" if "attention" in name else _SPOKEN.get(name, name.removeprefix("native_"))
        self.computes = not is_view and "empty" not in name and name != "record_stream"
        self.is_half_only = "attention" in name and ("cudnn" in name or ("flash" in name and "for_cpu" not in name))
        # Another library's operator may be a collective, or the user's own code.
        self.repeatable = func.namespace == "aten" and not self.is_half_only and _OPAQUE.isdisjoint(self._arguments)
        self.written = [key for _, key in written_arguments(func) if key not in STATISTICS]
        self.is_product = name in _PRODUCTS or any(family in name for family in _PRODUCT_FAMILIES)
        self.is_sum, self.is_selection = name in _SUMS, name in _SELECTIONS
        self.is_step = name in _STEPS or name.startswith("fake_quantize")
        self.is_kink = name.endswith("_backward") and name.removesuffix("_backward") in _KINKS

    def given(self, names: Iterable[str], args: Args, kwargs: Kwargs) -> list[object]:
        """Return a call's arguments of these names, for those that the operator has."""
        named = dict(zip(self._arguments, args, strict=False)) | kwargs
        return [named.get(name) for name in names if name in self._arguments]

    def draws(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call draws random numbers. Attention and RNNs do so only for dropout."""
        return self._is_random and all(self.given(("dropout_p", "dropout"), args, kwargs))


operator = cache(Operator)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are simply those of its storage."""
    return (
        not nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and (tensor.dtype in LOW_PRECISION or tensor.element_size() > 1 or not tensor.is_floating_point())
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

    def upcast_dtype(value: object) -> object:
        return torch.float32 if isinstance(value, torch.dtype) and value in LOW_PRECISION else value

    op, real = operator(func), tensors_in([result])
    upcast, options = map_tensors(lambda tensor: exact.get(id(tensor), tensor), (list(args), kwargs), upcast_dtype)
    if op.is_step:
        return exact[id(real[0])].copy_(real[0]) if op.written else upcast_half(real[0]).clone()
    if func is aten.native_dropout.default:
        _, rate, training = args
        return (upcast[0] * real[1]).div_(1 if training is False or rate == 1 else 1 - rate)
    if func is aten._scaled_mm.default:
        bias = upcast[4] if len(upcast) > 4 else options.get("bias")
        return (upcast[0] * upcast[2]) @ (upcast[1] * upcast[3]) + (0 if bias is None else bias)
    if func in (aten._softmax.default, aten._log_softmax.default):
        upcast[2] = False  # CUDA's half-to-float kernel
    if op.name in ("softmax", "safe_softmax") and float(args[0].amin()) <= _MASKED:
        # Padding can mask a whole row. Its scores then round away, as they would beside fp32's lowest value.
        upcast[0] = torch.where((args[0] <= _MASKED) & args[0].isfinite(), args[0], upcast[0])
    elif op.is_kink:
        upcast[1] = args[1].to(upcast[0].dtype)
    return func(*upcast, **options)
