"""Ways from fp32 to half precision that keep small updates, and the ways back.

They work on bit patterns: among floats of one sign, the order of the values is the order of their bits.
"""

import math

import torch
from torch import Tensor

_LOW_BITS = 0xFFFF
_GOLDEN = 40503  # 65536 / the golden ratio: its multiples spread evenly over 16 bits
_ROW = 512


def split(wide: Tensor, narrow: Tensor, residual: Tensor) -> None:
    """Round `wide` into `narrow`, and put the error, in units of fp32's last place, into int16 `residual`.

    A half-precision compensation would itself round away updates below 1/256 of a unit. This one is exact.
    """
    narrow.copy_(wide)
    rows, rest = divmod(wide.numel(), _ROW)
    if not (wide.is_cpu and narrow.dtype == torch.bfloat16 and wide.dim() == 1 and rows >= 64 and not rest):
        residual.copy_(_error(wide, narrow))
        return
    # bf16's error is the low half of the bits, except at a tie that was rounded down. Ties are rare, so
    # finding their rows moves a quarter of the bytes that subtracting everywhere does.
    low = residual.copy_(wide.view(torch.int32)).view(rows, _ROW)
    tied = (low.amin(1) == -32768).nonzero().view(-1)
    if len(tied):
        low[tied] = _error(wide.view(rows, _ROW)[tied], narrow.view(rows, _ROW)[tied]).short()


def _error(wide: Tensor, narrow: Tensor) -> Tensor:
    error = narrow.float().view(torch.int32)
    return torch.sub(wide.view(torch.int32), error, out=error).clamp_(-32768, 32767)


def join(narrow: Tensor, residual: Tensor) -> Tensor:
    """Undo `split`. A weight that the user has since set to zero, an infinity or NaN is what it says it is."""
    wide = narrow.float()
    wide.view(torch.int32).add_(residual)
    # Under a residual, a zero can wrap round to NaN, and an infinity can come down to the largest floats.
    if wide.is_cpu and math.isfinite(torch.linalg.vector_norm(wide)):  # `where` is slow on a CPU
        return wide
    return torch.where(wide.abs() <= torch.finfo(torch.bfloat16).max, wide, narrow)


def current_master(narrow: Tensor, master: Tensor) -> Tensor:
    """Return a copy of `master`, but with the weight itself where the user has changed that, as clipping does."""
    changed = master.to(narrow.dtype).view(torch.int16).bitwise_xor_(narrow.view(torch.int16))
    if master.is_cpu and changed.numel() and not any(changed.aminmax()):  # `where` is slow on a CPU
        return master.clone()
    return torch.where(changed == 0, master, narrow.float())


def round_stochastic(wide: Tensor, narrow: Tensor, offset: int | Tensor) -> None:
    """Round up with a probability equal to the distance from below. Overwrites `wide`.

    Each element's noise is uniform if `offset` is, so one random number serves a whole tensor.
    """
    noise = torch.arange(wide.numel(), dtype=torch.int32, device=wide.device).view(wide.shape)
    noise.mul_(_GOLDEN).add_(offset).bitwise_and_(_LOW_BITS)
    if narrow.dtype == torch.bfloat16:
        _truncate(wide.view(torch.int32).add_(noise), narrow)
        return
    # fp16's unit is 2**-10 of the value's power of two, and constant among the subnormals.
    unit = (wide.view(torch.int32) & 0x7F800000).view(torch.float32).mul_(2.0**-10).clamp_(min=2.0**-24)
    narrow.copy_(wide.div_(unit).add_(noise, alpha=2.0**-16).floor_().mul_(unit))


def scrambled(count: Tensor, salt: int) -> Tensor:
    """Return an `offset` for `round_stochastic` that an int32 count on the device decides."""
    mixed = (count + salt) * 0x2C1B3C6D
    return ((mixed ^ (mixed >> 15)) * 0x297A2D39 >> 15) & _LOW_BITS


def round_dithered(wide: Tensor, narrow: Tensor, step: int | Tensor) -> None:
    """Round optimizer state to bf16, without bias over successive steps. Overwrites `wide`.

    Rounded to nearest, a second moment could never decay by 0.999, which is less than half a unit.
    """
    _truncate(wide.view(torch.int32).add_(step * _GOLDEN & _LOW_BITS), narrow)


def _truncate(bits: Tensor, narrow: Tensor) -> None:
    narrow.view(torch.int16).copy_(bits.bitwise_right_shift_(16))
