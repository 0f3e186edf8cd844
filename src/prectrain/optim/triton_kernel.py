"""The update on a GPU, in Triton: one program decodes, steps in fp32 and encodes one tile, as `formats.py` does.

bf16 is handled as 16-bit integers, which Triton's interpreter and every card convert alike.
"""

# mypy: ignore-errors
# ruff: noqa: SIM108
import torch
import triton
import triton.language as tl

from prectrain.base.device import move
from prectrain.optim import flat, formats
from prectrain.optim.variants import Hyperparameters, Row
from prectrain.precision.policy import dtype_name

NAME = "fused Triton kernel"
TILE = 2048
# The noise and the bit patterns wrap round on purpose, and TRITON_DEBUG=1 would assert that they do not.
OPTIONS = {"num_warps": 4, "sanitize_overflow": False}

_TILE, _BLOCK, _GOLDEN = tl.constexpr(TILE), tl.constexpr(flat.BLOCK), tl.constexpr(formats.GOLDEN)
_LARGEST_BF16, _RATIO_UNIT = tl.constexpr(formats.LARGEST_BF16), tl.constexpr(formats.RATIO_UNIT)
_LEAST_EXPONENT, _LARGEST_SCALE = tl.constexpr(formats.LEAST_EXPONENT), tl.constexpr(formats.LARGEST_SCALE)
_ROW, _HYPERPARAMETERS = tl.constexpr(len(Row._fields) + 1), tl.constexpr(len(Hyperparameters._fields))


@triton.jit
def _pointer(address, at, KIND: tl.constexpr, ALIGNED: tl.constexpr):
    if KIND == "fp32":
        pointer = address.to(tl.pointer_type(tl.float32))
    elif KIND == "fp16":
        pointer = address.to(tl.pointer_type(tl.float16))
    elif KIND == "8bit":
        pointer = address.to(tl.pointer_type(tl.int8))
    else:
        pointer = address.to(tl.pointer_type(tl.int16))
    if ALIGNED:  # without the promise, every load is scalar
        pointer = tl.multiple_of(pointer, 16)
    return pointer + at


@triton.jit
def _bits(value):
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _per_element(offset, at):
    return (at.to(tl.int32) * _GOLDEN + offset) & 0xFFFF


@triton.jit
def _clamp(value, least, most):
    return tl.minimum(tl.maximum(value, least), most)


@triton.jit
def _upcast(stored, KIND: tl.constexpr):
    if KIND == "bf16":
        value = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def _truncate(value, noise):
    """To bf16. Adding to a NaN's bits could carry into the sign and leave a zero."""
    return tl.where(value == value, (_bits(value) + noise) >> 16, 0x7FC0).to(tl.int16)


@triton.jit
def _nearest(value, KIND: tl.constexpr):
    if KIND == "bf16":
        stored = _truncate(value, 0x7FFF + ((_bits(value) >> 16) & 1))
    elif KIND == "fp16":
        stored = value.to(tl.float16)
    else:
        stored = value
    return stored


@triton.jit
def _stochastic(value, noise, KIND: tl.constexpr):
    if KIND == "bf16":
        stored = _truncate(value, noise)
    else:
        unit = tl.maximum((_bits(value) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-10, 2.0**-24)
        below = tl.floor(value / unit)
        up = value / unit - below + noise.to(tl.float32) * 2.0**-16 >= 1
        stored = ((below + up.to(tl.float32)) * unit).to(tl.float16)
    return stored


@triton.jit
def _load(address, at, mask, KIND: tl.constexpr, ALIGNED: tl.constexpr):
    return _upcast(tl.load(_pointer(address, at, KIND, ALIGNED), mask), KIND)


@triton.jit
def _store_moment(address, at, mask, moment, dither, KIND: tl.constexpr, ALIGNED: tl.constexpr):
    if KIND == "bf16":
        tl.store(_pointer(address, at, KIND, ALIGNED), ((_bits(moment) + dither) >> 16).to(tl.int16), mask)
    else:
        tl.store(_pointer(address, at, KIND, ALIGNED), moment, mask)


@triton.jit
def _load_weight(weight, extra, at, mask, KIND: tl.constexpr, MODE: tl.constexpr, ALIGNED: tl.constexpr):
    value = _load(weight, at, mask, KIND, ALIGNED)
    if MODE == "kahan":
        residual = tl.load(_pointer(extra, at, "int16", ALIGNED), mask).to(tl.int32)
        joined = (_bits(value) + residual).to(tl.float32, bitcast=True)
        value = tl.where(tl.abs(joined) <= _LARGEST_BF16, joined, value)
    elif MODE == "master":  # a weight that the user has changed overrules its master
        master = _load(extra, at, mask, "fp32", ALIGNED)
        value = tl.where(_bits(_upcast(_nearest(master, KIND), KIND)) == _bits(value), master, value)
    return value


@triton.jit
def _store_weight(weight, extra, at, mask, value, noise, KIND: tl.constexpr, MODE: tl.constexpr, ALIGNED: tl.constexpr):
    if MODE == "stochastic":
        stored = _stochastic(value, _per_element(noise, at), KIND)
    else:
        stored = _nearest(value, KIND)
    tl.store(_pointer(weight, at, KIND, ALIGNED), stored, mask)
    if MODE == "kahan":
        residual = _clamp(_bits(value) - _bits(_upcast(stored, KIND)), -32768, 32767)
        tl.store(_pointer(extra, at, "int16", ALIGNED), residual.to(tl.int16), mask)
    elif MODE == "master":
        tl.store(_pointer(extra, at, "fp32", ALIGNED), value, mask)


@triton.jit
def _base(scale):
    return (scale + _LEAST_EXPONENT) * 8 - 255


@triton.jit
def _square(code, base):
    return (((code.to(tl.int32) & 0xFF) + base) << 20).to(tl.float32, bitcast=True)


@triton.jit
def _store_square(address, at, mask, square, base, dither, ALIGNED: tl.constexpr):
    code = _clamp(((_bits(square) + (_per_element(dither, at) << 4)) >> 20) - base, 0, 255)
    tl.store(_pointer(address, at, "8bit", ALIGNED), code.to(tl.int8), mask)
    return _square(code, base)


@triton.jit
def _step_blocks(
    row, grad, blocks, size, h, factor, random, dither,
    RULE: tl.constexpr, MODE: tl.constexpr, STATE: tl.constexpr, WEIGHT: tl.constexpr, GRAD: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    """Step the blocks with these numbers. `row` is a `Row`, and `h` the `Hyperparameters`."""
    at = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    if ALIGNED:  # a mask too would make every load scalar
        mask: tl.constexpr = None
    else:
        mask = at < size
    weight, extra = tl.load(row + 1), tl.load(row + 2)
    first, second, third = tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)
    lr, gain, l2, decay = tl.load(h), tl.load(h + 1), tl.load(h + 2), tl.load(h + 3)
    beta1, rest1, beta2, rest2 = tl.load(h + 4), tl.load(h + 5), tl.load(h + 6), tl.load(h + 7)
    eps, correction = tl.load(h + 8), tl.load(h + 9)

    # All loads come before the first store, which might alias them and would hold them up.
    w = _load_weight(weight, extra, at, mask, WEIGHT, MODE, ALIGNED)
    g = _load(grad, at, mask, GRAD, ALIGNED) * (gain * factor) + l2 * w
    if RULE == "sgd":
        w -= lr * g
    elif RULE == "momentum" or RULE == "nesterov":
        m = _load(first, at, mask, STATE, ALIGNED) * beta1 + g * rest1
        if RULE == "momentum":
            w -= lr * m
        else:
            w -= lr * (g + m * beta1)
        _store_moment(first, at, mask, m, dither, STATE, ALIGNED)
    else:
        m, v = _load(first, at, mask, STATE, ALIGNED), _load(second, at, mask, STATE, ALIGNED)
        largest = v
        if RULE == "amsgrad":
            largest = _load(third, at, mask, STATE, ALIGNED)
        if STATE == "8bit":
            scales = _pointer(tl.load(row + 6), blocks, "8bit", False)
            base = _base(tl.load(scales).to(tl.int32) & 0xFF)[:, None]
            v, largest = _square(v, base), _square(largest, base)
            m = m * tl.abs(m) * _RATIO_UNIT * tl.sqrt(v)

        m, v = m * beta1 + g * rest1, v * beta2 + g * rest2 * g
        if RULE == "amsgrad":
            largest = tl.maximum(v, largest)
        else:
            largest = v
        w = w * decay - m * lr / (tl.sqrt(largest) * correction + eps)

        if STATE == "8bit":
            top = _bits(tl.max(tl.where(at < size, largest, 0.0), 1))
            scale = _clamp(((top + 0x7FFFFF) >> 23) - _LEAST_EXPONENT, 0, _LARGEST_SCALE)
            base = _base(scale)[:, None]
            tl.debug_barrier()  # every thread has read the old scales
            tl.store(scales, scale.to(tl.int8))
            if RULE == "amsgrad":
                _store_square(third, at, mask, largest, base, dither, ALIGNED)
            v = _store_square(second, at, mask, v, base, dither, ALIGNED)
            root = tl.sqrt(tl.abs(m) / (tl.sqrt(v) * _RATIO_UNIT))
            code = tl.minimum(root + _per_element(random, at).to(tl.float32) * 2.0**-16, 127.0).to(tl.int32)
            tl.store(_pointer(first, at, "8bit", ALIGNED), tl.where(m > 0, code, -code).to(tl.int8), mask)
        else:
            if RULE == "amsgrad":
                _store_moment(third, at, mask, largest, dither, STATE, ALIGNED)
            _store_moment(second, at, mask, v, dither, STATE, ALIGNED)
            _store_moment(first, at, mask, m, dither, STATE, ALIGNED)
    _store_weight(weight, extra, at, mask, w, random, WEIGHT, MODE, ALIGNED)


@triton.jit(do_not_specialize=["random", "dither"], do_not_specialize_on_alignment=["factor", "finite"])
def update(
    rows, owners, grads, hyperparameters, factor, finite, random, dither,
    RULE: tl.constexpr, MODE: tl.constexpr, STATE: tl.constexpr, WEIGHT: tl.constexpr, GRAD: tl.constexpr,
):  # fmt: skip
    """Step one tile, unless `finite` is false. See `Table` and `launch`, and `Variant` for the constants."""
    if tl.load(finite):
        tile = tl.program_id(0)
        owner = tl.load(owners + tile)
        row, grad, h = rows + owner * _ROW, tl.load(grads + owner), hyperparameters + owner * _HYPERPARAMETERS
        size, start, times = tl.load(row), (tile - tl.load(row + _ROW - 1)) * _TILE, tl.load(factor)
        addresses = grad | tl.load(row + 1) | tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4) | tl.load(row + 5)
        if (start + _TILE <= size) & (addresses % 16 == 0):
            blocks = start // _BLOCK + tl.arange(0, _TILE // _BLOCK)
            _step_blocks(row, grad, blocks, size, h, times, random, dither, RULE, MODE, STATE, WEIGHT, GRAD, True)
        else:  # in parts, or its scalar addresses would set the registers, and so the occupancy, of both branches
            end = tl.minimum(start + _TILE, size)
            while start < end:
                block = start // _BLOCK + tl.arange(0, 1)
                _step_blocks(row, grad, block, size, h, times, random, dither, RULE, MODE, STATE, WEIGHT, GRAD, False)
                start += _BLOCK


def constants(variant):
    return variant.rule, variant.weights, variant.moments, dtype_name(variant.weight), dtype_name(variant.grad)


class Table:
    """The kernel's arguments that stay the same from step to step, on the device.

    Attributes:
        rows: each weight's `Row`, followed by the number of its first tile.
        owners: for each tile, the number of its weight.
    """

    def __init__(self, variant, rows, device):
        self.variant, self.device = variant, device
        rows = torch.tensor(rows, device="cpu")
        tiles = (rows[:, 0] + TILE - 1) // TILE
        self.rows = move(torch.column_stack([rows, tiles.cumsum(0) - tiles]), device)
        self.owners = move(torch.repeat_interleave(tiles).int(), device)
        self.one, self.true = (torch.ones((), dtype=dtype, device=device) for dtype in (torch.float32, torch.bool))
        self.addresses, self.grads = [], None  # the allocator often puts the gradients where they were before


def launch(table, grads, hyperparameters, factor, finite, noise):
    """Update every weight of `table`, given the address of its gradient, unless `finite` is false."""
    if not len(table.owners):
        return
    device = table.device
    if grads != table.addresses:
        table.addresses, table.grads = grads, move(torch.tensor(grads, device="cpu"), device)
    with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton launches on the current one
        update[(len(table.owners),)](
            table.rows,
            table.owners,
            table.grads,
            move(torch.from_numpy(hyperparameters), device),
            table.one if factor is None else factor.float(),
            table.true if finite is None else finite,
            *noise,
            *constants(table.variant),
            **OPTIONS,
        )
