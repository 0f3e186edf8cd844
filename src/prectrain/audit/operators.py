"""What the shadow has to know about an ATen operator. Schemas are private to torch, and read only here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

# A layer's main work. Damage that reaches one of these has become the model's.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "linear", "matmul", "trilinear"}
_PRODUCT_FAMILIES = ("convolution", "conv2d", "attention", "rnn", "scaled_mm", "grouped_mm")
# Errors add up in absolute terms here, and in relative terms elsewhere.
_SUMS = {"add", "sub", "rsub", "cat", "stack", "where", "lerp", "index_add", "scatter_add", "index_put"}
# These only select or move elements, so they round nothing.
_SELECTIONS = {
    *("clone", "cat", "stack", "where", "index", "index_select", "gather", "embedding", "repeat", "roll"),
    *("flip", "masked_fill", "masked_select", "relu", "abs", "neg", "max", "min", "amax", "amin", "topk"),
    *("sort", "maximum", "minimum", "constant_pad_nd", "max_pool2d_with_indices", "tril", "triu"),
}
# Which side of a step or a kink a value is on is a decision, like a comparison. The shadow follows the real one.
_STEPS = {"sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside", "floor_divide"}
_KINKS = {"threshold", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink"}
# Under any dispatch mode, torch differentiates these by another formula, which gives other bits.
_OTHER_DERIVATIVE = {
    *("prod", "cumprod", "linalg_det", "linalg_slogdet"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
_OPAQUE = {"workspace", "reserve", "reserveSpace", "weight_buf"}  # laid out for the real dtype
_STATISTICS = {"running_mean", "running_var"}  # written, although most schemas do not say so
_SPOKEN = {"to_copy": "cast", "addmm": "linear", "mm": "matmul", "bmm": "matmul", "scaled_mm": "matmul", "rsub": "sub"}


@dataclass(frozen=True, slots=True)
class Operator:
    """Arguments are known by position and name, as either may be used in a call.

    Attributes:
        name: as a user would know it.
        computes: false for views and allocations, which make no new values.
        repeatable: whether it can run again in fp32, with no effect on the real pass.
        dropout: the argument that makes it random if it is not zero.
        operands: how many leading tensors are data. Attention's others are masks.
    """

    name: str
    computes: bool
    repeatable: bool
    dropout: tuple[tuple[int, str], ...]
    written: tuple[tuple[int, str], ...]
    statistics: tuple[tuple[int, str], ...]
    is_product: bool
    operands: int | None
    is_sum: bool
    is_selection: bool
    is_step: bool
    is_kink: bool
    has_other_derivative: bool


@cache
def operator(op: Any) -> Operator:
    name = op.overloadpacket.__name__.strip("_")
    arguments = list(enumerate(op._schema.arguments))

    def find(test: Callable[[Any], object]) -> tuple[tuple[int, str], ...]:
        return tuple((position, each.name) for position, each in arguments if test(each))

    is_random = torch.Tag.nondeterministic_seeded in op.tags
    dropout = find(lambda each: each.name == "dropout_p") if is_random else ()
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name == "unsafe_view"
    return Operator(
        name="attention" if "attention" in name else _SPOKEN.get(name, name.removeprefix("native_")),
        computes=not is_view and "empty" not in name and name != "record_stream",
        # Another library's operator may be a collective, or the user's own code.
        repeatable=op.namespace == "aten"
        and (not is_random or bool(dropout) or name == "native_dropout")
        and not find(lambda each: each.name in _OPAQUE),
        dropout=dropout,
        written=find(lambda each: each.alias_info and each.alias_info.is_write and each.name not in _STATISTICS),
        statistics=find(lambda each: each.name in _STATISTICS),
        is_product=name in _PRODUCTS or any(family in name for family in _PRODUCT_FAMILIES),
        operands=3 if "attention" in name and "backward" not in name else None,
        is_sum=name in _SUMS,
        is_selection=name in _SELECTIONS,
        is_step=name in _STEPS or name.startswith("fake_quantize"),
        is_kink=name.endswith("_backward") and name.removesuffix("_backward") in _KINKS,
        has_other_derivative=name in _OTHER_DERIVATIVE,
    )


def chosen(places: Iterable[tuple[int, str]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [args[position] if position < len(args) else kwargs.get(name) for position, name in places]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """An operator's arguments and results nest one level at most."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
