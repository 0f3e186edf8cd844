"""Ways from fp32 to half precision that keep small updates, and the ways back.

They work on bit patterns: among floats of one sign, the order of the values is the order of their bits.
"""

import torch
from torch import Tensor

_LOW_BITS = 0xFFFF
_GOLDEN = 40503  # 65536 / the golden ratio: its multiples spread evenly over 16 bits


def split(wide: Tensor, narrow: Tensor, residual: Tensor) -> None:
    """Round `wide` into `narrow`, and put the error, in units of fp32's last place, into int16 `residual`.

    A half-precision compensation would itself round away updates below 1/256 of a unit. This one is exact.
    """
    narrow.copy_(wide)
    error = narrow.float().view(torch.int32)
    torch.sub(wide.view(torch.int32), error, out=error)
    residual.copy_(error.clamp_(-32768, 32767))


def add_residual(wide: Tensor, residual: Tensor) -> Tensor:
    """Undo `split`, in place on the widened weights."""
    wide.view(torch.int32).add_(residual)
    # A weight that the user has set to zero, as pruning does, wraps round to NaN under a negative residual.
    return wide.nan_to_num_(0.0, float("inf"), float("-inf"))


def current_master(narrow: Tensor, master: Tensor) -> Tensor:
    """Return a copy of `master`, but with the weight itself where the user has changed that, as clipping does."""
    changed = master.to(narrow.dtype).view(torch.int16).bitwise_xor_(narrow.view(torch.int16))
    if master.is_cpu and changed.numel() and not any(changed.aminmax()):  # `where` is slow on a CPU
        return master.clone()
    return torch.where(changed == 0, master, narrow.float())


def round_stochastic(wide: Tensor, narrow: Tensor, offset: int) -> None:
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


def round_dithered(wide: Tensor, narrow: Tensor, step: int) -> None:
    """Round optimizer state to bf16, without bias over successive steps. Overwrites `wide`.

    Rounded to nearest, a second moment could never decay by 0.999, which is less than half a unit.
    """
    _truncate(wide.view(torch.int32).add_(step * _GOLDEN & _LOW_BITS), narrow)


def _truncate(bits: Tensor, narrow: Tensor) -> None:
    narrow.view(torch.int16).copy_(bits.bitwise_right_shift_(16))
