"""How far from fp32 a value may be. Errors are relative: the norm of the difference over fp32's norm."""

from typing import NamedTuple

import torch


class Limits(NamedTuple):
    """A pass is held to the loosest limits among the dtypes that it has used so far.

    Attributes:
        jump: a value is damaged when its error exceeds this, plus `growth` times its drift. The drift is the
            error of the layers before it, which a healthy network gathers a little at a time.
        growth: see `jump`.
        lasting: damage lasts in the values computed from it while their error exceeds this share of that limit.
        gradient: the error of the whole gradient at which damage in the loss or the backward pass counts.
        lost: the error at which one weight's gradient counts as lost, and the share of an fp8 operand's elements.
        stall: the share of a step's updates that rounding may lose.
        noise: the share of a prediction's spread that its rounding may amount to.
    """

    jump: float
    growth: float
    lasting: float
    gradient: float
    lost: float
    stall: float
    noise: float


_FP8 = Limits(jump=0.2, growth=3, lasting=0.5, gradient=0.5, lost=0.9, stall=0.5, noise=0.3)
# The dtypes that get a shadow. After changing a figure, run scripts/false_alarms.py.
LIMITS = {
    torch.float16: Limits(jump=0.05, growth=6, lasting=0.4, gradient=0.2, lost=0.9, stall=0.5, noise=0.1),
    torch.bfloat16: Limits(jump=0.06, growth=6, lasting=0.4, gradient=0.2, lost=0.9, stall=0.5, noise=0.1),
    torch.float8_e4m3fn: _FP8,
    torch.float8_e5m2: _FP8,
}

# Gradients that need a loss scale below this are too large for their dtype. The scale stops falling near here.
LOWEST_USEFUL_SCALE = 2.0**-8

# A search for a cure allows a smaller jump than the audit does, so that its result is well clear of the limit.
SEARCH_TOLERANCE = 0.5
