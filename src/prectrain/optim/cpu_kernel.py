"""The update on a CPU, in one pass over memory: decode, step in fp32, and encode as `formats.py` does.

One call covers all the weights of a table. Importing this loads LLVM, so `fused.py` does it only when it must.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from operator import add

import numpy as np
import torch
from torch import Tensor

from prectrain.optim.flat import BLOCK
from prectrain.optim.formats import GOLDEN, LARGEST_BF16, LARGEST_SCALE, LEAST_EXPONENT, RATIO_UNIT, Noise
from prectrain.optim.jit import Function, Index, Value
from prectrain.optim.variants import MOMENTS, Hyperparameters, Row, Variant

NAME = "one-pass kernel"
_GRAIN = 2**19  # the fewest elements that pay for starting a thread
_STRETCH = 2**12  # elements taken at a time, where blocks do not matter
_MOMENT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


# Weights.


def _nearest(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return _truncated(value, ((value.bits() >> 16) & 1) + 0x7FFF)
    return value.through_fp16() if dtype == torch.float16 else value


def _truncated(value: Value, noise: Value) -> Value:
    """To bf16. Adding to a NaN's bits could carry into the sign and leave a zero."""
    return ((value.bits() + noise) & -0x10000).where(value.equals(value), 0x7FC00000).from_bits()


def _stochastic(value: Value, dtype: torch.dtype, noise: Value) -> Value:
    if dtype == torch.bfloat16:
        return _truncated(value, noise)
    # Adding up to one unit to the magnitude, and dropping what is below a unit, needs no `floor`.
    unit = ((value.bits() & 0x7F800000).from_bits() * 2.0**-10).at_least(2.0**-24)
    units = ((value.abs() / unit * 2.0**16).to_int() + noise) >> 16
    rounded = ((units.to_float() * unit).bits() | (value.bits() & -(2**31))).from_bits()
    return rounded.where(value.abs() <= LARGEST_BF16, value)


def _load_weight(variant: Variant, row: Row, at: Index) -> Value:
    weight = at.load(row.weight, variant.weight)
    if variant.weights == "kahan":
        joined = (weight.bits() + at.load(row.extra, torch.int16)).from_bits()
        return joined.where(joined.abs() <= LARGEST_BF16, weight)
    if variant.weights == "master":
        master = at.load(row.extra, torch.float32)
        return master.where(_nearest(master, variant.weight).bits().equals(weight.bits()), weight)
    return weight


def _store_weight(variant: Variant, row: Row, at: Index, value: Value, noise: Value) -> None:
    if variant.weights == "stochastic":
        at.store(row.weight, variant.weight, _stochastic(value, variant.weight, noise))
        return
    rounded = _nearest(value, variant.weight)
    at.store(row.weight, variant.weight, rounded)
    if variant.weights == "kahan":
        at.store(row.extra, torch.int16, (value.bits() - rounded.bits()).at_least(-32768).at_most(32767))
    elif variant.weights == "master":
        at.store(row.extra, torch.float32, value)


# Moments. `base` is that of the block, for 8-bit state, and otherwise None.


def _base(scale: Value) -> Value:
    return (scale + LEAST_EXPONENT) * 8 - 255


def _load_moments(variant: Variant, row: Row, at: Index, base: Value | None) -> list[Value]:
    addresses = (row.first, row.second, row.third)[: len(MOMENTS[variant.rule])]
    if base is None:
        return [at.load(address, _MOMENT_DTYPES[variant.moments]) for address in addresses]
    squares = [((at.load(address, torch.uint8) + base) << 20).from_bits() for address in addresses[1:]]
    root = at.load(row.first, torch.int8).to_float()
    return [root * root.abs() * RATIO_UNIT * squares[0].sqrt(), *squares]


def _store_floats(variant: Variant, row: Row, at: Index, moments: list[Value], dither: Value) -> None:
    for address, moment in zip((row.first, row.second, row.third), moments, strict=False):
        rounded = (moment.bits() + dither).from_bits() if variant.moments == "bf16" else moment
        at.store(address, _MOMENT_DTYPES[variant.moments], rounded)


def _store_bytes(row: Row, at: Index, moments: list[Value], base: Value, random: Value, dither: Value) -> None:
    mean, *squares = moments
    codes = [(((square.bits() + (dither << 4)) >> 20) - base).at_least(0).at_most(255) for square in squares]
    for address, code in zip((row.second, row.third), codes, strict=False):
        at.store(address, torch.uint8, code)
    root = (mean.abs() / (((codes[0] + base) << 20).from_bits().sqrt() * RATIO_UNIT)).sqrt()
    code = (root + random.to_float() * 2.0**-16).at_most(127.0).to_int()
    at.store(row.first, torch.int8, code.where(mean > 0.0, code * -1))


# The step.


def _stepped(rule: str, weight: Value, grad: Value, moments: list[Value], h: Hyperparameters) -> list[Value]:
    """Return the new weight, followed by the new moments."""
    grad = grad * h.gain + weight * h.l2
    if rule == "sgd":
        return [weight - grad * h.lr]
    mean = moments[0] * h.beta1 + grad * h.rest1
    if rule in ("momentum", "nesterov"):
        return [weight - (mean if rule == "momentum" else grad + mean * h.beta1) * h.lr, mean]
    squares = [moments[1] * h.beta2 + grad * h.rest2 * grad]
    if rule == "amsgrad":
        squares.append(squares[0].at_least(moments[2]))
    return [weight * h.decay - mean * h.lr / (squares[-1].sqrt() * h.correction + h.eps), mean, *squares]


def _fields(table: Value, number: Value, count: int, dtype: torch.dtype) -> list[Value]:
    return [Index(number * count + field).load(table, dtype) for field in range(count)]


def _stretches(function: Function, size: Value, part: Value, parts: Value, length: int) -> Iterator[list[Value]]:
    """Go through one thread's part of a tensor, and yield the start and stop of each stretch."""
    count = (size + (length - 1)) / length
    for number in function.range(count * part / parts, count * (part + 1) / parts):
        yield [number * length, size.at_most((number + 1) * length)]


@cache
def _update(variant: Variant) -> Callable[..., None]:
    function = Function(8)
    part, parts, count, table, grads, hyperparameters, *offsets = function.arguments
    random, dither = (offset.low_bits() for offset in offsets)
    in_bytes = variant.moments == "8bit"

    def stepped(at: Index) -> list[Value]:
        weight, moments = _load_weight(variant, row, at), _load_moments(variant, row, at, base)
        return _stepped(variant.rule, weight, at.load(grad, variant.grad), moments, h)

    def noise(at: Index, offset: Value) -> Value:
        return (at.positions() * GOLDEN + offset) & 0xFFFF

    for number in function.range(count * 0, count):
        row, grad = Row(*_fields(table, number, len(Row._fields), torch.int64)), Index(number).load(grads, torch.int64)
        h = Hyperparameters(*_fields(hyperparameters, number, len(Hyperparameters._fields), torch.float32))
        for start, stop in _stretches(function, row.size, part, parts, BLOCK if in_bytes else _STRETCH):
            base = None
            if in_bytes:  # a first look at the block, which then lies in the cache, finds its new scale
                block = Index(start / BLOCK)
                base = _base(block.load(row.scale, torch.uint8))
                largest = function.reduce(start, stop, lambda at: stepped(at)[-1], Value.at_least)
                scale = (((largest.bits() + 0x7FFFFF) >> 23) - LEAST_EXPONENT).at_least(0).at_most(LARGEST_SCALE)
                block.store(row.scale, torch.uint8, scale)
            for at in function.elements(start, stop):
                weight, *moments = stepped(at)
                _store_weight(variant, row, at, weight, noise(at, random))
                if in_bytes:
                    _store_bytes(row, at, moments, _base(scale), noise(at, random), noise(at, dither))
                else:
                    _store_floats(variant, row, at, moments, dither)
    return function.compile()


@cache
def _add_squares(dtype: torch.dtype) -> Callable[..., None]:
    function = Function(5)
    part, parts, count, table, sums = function.arguments

    def square(at: Index) -> Value:
        value = at.load(address, dtype)
        return value * value

    for number in function.range(count * 0, count):
        (size, address), slot = _fields(table, number, 2, torch.int64), Index(part * count + number)
        for start, stop in _stretches(function, size, part, parts, _STRETCH):
            total = slot.load(sums, torch.float64) + function.reduce(start, stop, square, add).to_double()
            slot.store(sums, torch.float64, total)
    return function.compile()


def _count_parts(elements: int) -> int:
    return max(min(torch.get_num_threads(), elements // _GRAIN), 1)


def _run(kernel: Callable[..., None], parts: int, *arguments: int) -> None:
    """The threads end with the call, so a loader worker that is forked later inherits none."""
    if parts == 1:
        kernel(0, 1, *arguments)
        return
    with ThreadPoolExecutor(parts - 1) as pool:
        for part in range(1, parts):
            pool.submit(kernel, part, parts, *arguments)
        kernel(0, parts, *arguments)


class Table:
    """The kernel's arguments that stay the same from step to step."""

    def __init__(self, variant: Variant, rows: Sequence[Row], device: torch.device) -> None:
        self.kernel, self.rows, self.elements = _update(variant), np.array(rows, np.int64), sum(r.size for r in rows)


def launch(
    table: Table,
    grads: list[int],
    hyperparameters: np.ndarray,
    factor: Tensor | None,
    finite: Tensor | None,
    noise: Noise,
) -> None:
    """Update every weight of `table`, given the address of its gradient, unless `finite` is false."""
    if finite is None or finite:
        if factor is not None:
            hyperparameters[:, Hyperparameters._fields.index("gain")] *= factor.item()
        arrays = table.rows, np.array(grads, np.int64), hyperparameters
        _run(table.kernel, _count_parts(table.elements), len(grads), *(each.ctypes.data for each in arrays), *noise)


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return the norm in fp32 of each dense tensor, of which all have one dtype."""
    rows = [(tensor.numel(), tensor.data_ptr()) for tensor in tensors]
    table, sums = np.array(rows, np.int64), np.zeros((_count_parts(sum(size for size, _ in rows)), len(rows)))
    _run(_add_squares(tensors[0].dtype), len(sums), len(rows), table.ctypes.data, sums.ctypes.data)
    return torch.from_numpy(np.sqrt(sums.sum(0)).astype(np.float32))
