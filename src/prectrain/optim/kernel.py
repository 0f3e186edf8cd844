"""The Triton kernel of the fused update. Importing this needs Triton; `fused.py` prepares its arguments.

One program updates one block of one weight: it widens, steps in fp32 and rounds as `rounding.py` does.
bf16 is handled as 16-bit integers, which Triton's interpreter and every card convert alike.
"""

# mypy: ignore-errors
# ruff: noqa: SIM108
import triton
import triton.language as tl

BLOCK, WARPS = 2048, 4
_GOLDEN = tl.constexpr(40503)
_LARGEST = tl.constexpr(3.3895313892515355e38)  # in bf16


@triton.jit
def _pointer(address, at, KIND: tl.constexpr, ALIGNED: tl.constexpr):
    if KIND == "fp32":
        pointer = address.to(tl.pointer_type(tl.float32))
    elif KIND == "fp16":
        pointer = address.to(tl.pointer_type(tl.float16))
    else:
        pointer = address.to(tl.pointer_type(tl.int16))
    if ALIGNED:  # without the promise, every load is scalar
        pointer = tl.multiple_of(pointer, 16)
    return pointer + at


@triton.jit
def _bits(wide):
    return wide.to(tl.int32, bitcast=True)


@triton.jit
def _widen(narrow, KIND: tl.constexpr):
    if KIND == "bf16":
        wide = (narrow.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = narrow.to(tl.float32)
    return wide


@triton.jit
def _truncate(wide, noise):
    """To bf16. Adding to a NaN's bits could carry into the sign and leave a zero."""
    return tl.where(wide == wide, (_bits(wide) + noise) >> 16, 0x7FC0).to(tl.int16)


@triton.jit
def _nearest(wide, KIND: tl.constexpr):
    if KIND == "bf16":
        narrow = _truncate(wide, 0x7FFF + ((_bits(wide) >> 16) & 1))
    elif KIND == "fp16":
        narrow = wide.to(tl.float16)
    else:
        narrow = wide
    return narrow


@triton.jit
def _stochastic(wide, noise, KIND: tl.constexpr):
    if KIND == "bf16":
        narrow = _truncate(wide, noise)
    else:
        unit = tl.maximum((_bits(wide) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-10, 2.0**-24)
        below = tl.floor(wide / unit)
        up = wide / unit - below + noise.to(tl.float32) * 2.0**-16 >= 1
        narrow = ((below + up.to(tl.float32)) * unit).to(tl.float16)
    return narrow


@triton.jit
def _load(address, at, mask, KIND: tl.constexpr, ALIGNED: tl.constexpr):
    return _widen(tl.load(_pointer(address, at, KIND, ALIGNED), mask), KIND)


@triton.jit
def _store_moment(address, at, mask, moment, dither, KIND: tl.constexpr, ALIGNED: tl.constexpr):
    if KIND == "bf16":
        tl.store(_pointer(address, at, KIND, ALIGNED), ((_bits(moment) + dither) >> 16).to(tl.int16), mask)
    else:
        tl.store(_pointer(address, at, KIND, ALIGNED), moment, mask)


@triton.jit
def _load_weight(weight, extra, at, mask, KIND: tl.constexpr, MODE: tl.constexpr, ALIGNED: tl.constexpr):
    wide = _load(weight, at, mask, KIND, ALIGNED)
    if MODE == "kahan":
        residual = tl.load(_pointer(extra, at, "int16", ALIGNED), mask).to(tl.int32)
        joined = (_bits(wide) + residual).to(tl.float32, bitcast=True)
        wide = tl.where(tl.abs(joined) <= _LARGEST, joined, wide)  # as `rounding.join` explains
    elif MODE == "master":  # a weight that the user has changed overrules its master
        master = _load(extra, at, mask, "fp32", ALIGNED)
        wide = tl.where(_bits(_widen(_nearest(master, KIND), KIND)) == _bits(wide), master, wide)
    return wide


@triton.jit
def _store_weight(weight, extra, at, mask, wide, noise, KIND: tl.constexpr, MODE: tl.constexpr, ALIGNED: tl.constexpr):
    if MODE == "stochastic":
        narrow = _stochastic(wide, (at.to(tl.int32) * _GOLDEN + noise) & 0xFFFF, KIND)
    else:
        narrow = _nearest(wide, KIND)
    tl.store(_pointer(weight, at, KIND, ALIGNED), narrow, mask)
    if MODE == "kahan":
        residual = tl.minimum(tl.maximum(_bits(wide) - _bits(_widen(narrow, KIND)), -32768), 32767)
        tl.store(_pointer(extra, at, "int16", ALIGNED), residual.to(tl.int16), mask)
    elif MODE == "master":
        tl.store(_pointer(extra, at, "fp32", ALIGNED), wide, mask)


@triton.jit
def _rate(rates, FIELD: tl.constexpr):
    """A field of `Rates`, by its position."""
    return tl.load(rates + FIELD).to(tl.float32)


@triton.jit
def _bias_correction(step, log_beta):
    """1 - beta**step. Near zero the difference would cancel, so it is a series there."""
    x = step * log_beta
    near = tl.maximum(x, -0.125)
    series = -near * (1 + near / 2 * (1 + near / 3 * (1 + near / 4 * (1 + near / 5))))
    return tl.where(x > -0.125, series, 1 - tl.exp(x))


@triton.jit
def _step_block(
    row, grad, at, mask, rates, factor, step, dither, noise,
    RULE: tl.constexpr, MODE: tl.constexpr, WEIGHT: tl.constexpr, GRAD: tl.constexpr, STATE: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    weight, extra = tl.load(row), tl.load(row + 1)
    first, second, third = tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    lr, sign, l2, decay = _rate(rates, 0), _rate(rates, 1), _rate(rates, 2), _rate(rates, 3)

    # All loads come before the first store, which might alias them and would hold them up.
    w = _load_weight(weight, extra, at, mask, WEIGHT, MODE, ALIGNED)
    g = _load(grad, at, mask, GRAD, ALIGNED) * (factor * sign) + l2 * w
    if RULE == "sgd":
        w -= lr * g
    else:
        m = _load(first, at, mask, STATE, ALIGNED) * _rate(rates, 4) + g * _rate(rates, 5)
        if RULE == "momentum":
            w -= lr * m
        elif RULE == "nesterov":
            w -= lr * (g + m * _rate(rates, 4))
        else:
            v = _load(second, at, mask, STATE, ALIGNED) * _rate(rates, 6) + g * _rate(rates, 7) * g
            largest = v
            if RULE == "amsgrad":
                largest = tl.maximum(v, _load(third, at, mask, STATE, ALIGNED))
                _store_moment(third, at, mask, largest, dither, STATE, ALIGNED)
            _store_moment(second, at, mask, v, dither, STATE, ALIGNED)
            size = lr / _bias_correction(step, _rate(rates, 9))
            spread = tl.sqrt(largest) * (1 / tl.sqrt(_bias_correction(step, _rate(rates, 10))))
            w = w * decay - size * (m / (spread + _rate(rates, 8)))
        _store_moment(first, at, mask, m, dither, STATE, ALIGNED)
    _store_weight(weight, extra, at, mask, w, noise, WEIGHT, MODE, ALIGNED)


@triton.jit(do_not_specialize=["seed"], do_not_specialize_on_alignment=["rates", "factor", "finite", "count"])
def update(
    table, grads, owners, steps, rates, factor, finite, count, seed,
    RULE: tl.constexpr, MODE: tl.constexpr, WEIGHT: tl.constexpr, GRAD: tl.constexpr, STATE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Update every weight of `table`, unless `finite` is false.

    Args:
        table: a row for each weight: the addresses of the weight, of its residual or master and of three
            moments, then its number of elements and the number of its first block.
        grads: the address of each weight's gradient.
        owners: for each block, the row of its weight.
        steps: for each weight, the optimizer's count of its steps, this one included.
        rates: the group's `Rates`.
        factor: what gradients are multiplied by, to unscale and clip them.
        count: the number of this update, which with `seed` decides the rounding noise.
    """
    if tl.load(finite):
        block = tl.program_id(0)
        owner = tl.load(owners + block)
        row, grad = table + owner * 7, tl.load(grads + owner)
        size, start = tl.load(row + 5), (block - tl.load(row + 6)) * BLOCK
        number, times, step = tl.load(count).to(tl.int32), tl.load(factor), tl.load(steps + owner)
        dither = (number * _GOLDEN) & 0xFFFF
        noise = (number + seed) * 0x2C1B3C6D + block
        noise = ((noise ^ (noise >> 15)) * 0x297A2D39) >> 15
        addresses = grad | tl.load(row) | tl.load(row + 1) | tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4)
        if (start + BLOCK <= size) & (addresses % 16 == 0):  # a mask too would make every load scalar
            whole = start + tl.arange(0, BLOCK)
            _step_block(
                row, grad, whole, None, rates, times, step, dither, noise, RULE, MODE, WEIGHT, GRAD, STATE, True
            )  # fmt: skip
        else:  # in parts, or its scalar addresses would set the registers, and so the occupancy, of both branches
            end = tl.minimum(start + BLOCK, size)
            while start < end:
                at = start + tl.arange(0, BLOCK // 8)
                _step_block(
                    row, grad, at, at < size, rates, times, step, dither, noise, RULE, MODE, WEIGHT, GRAD, STATE, False
                )  # fmt: skip
                start += BLOCK // 8
