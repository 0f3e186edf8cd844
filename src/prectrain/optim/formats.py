"""The formats in which weights and optimizer state are stored. Each decodes to fp32, and encodes from it.

They work on bit patterns: among floats of one sign, the order of the values is the order of their bits.
Both kernels repeat this arithmetic, under each format's `name`.
"""

import hashlib
import math
from collections.abc import Collection, Container, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, optim

from prectrain.base.errors import PrectrainError
from prectrain.base.types import StateDict
from prectrain.optim.flat import BLOCK, Piece, count_blocks, is_dense, laid_out_like, pieces_of
from prectrain.precision import originals
from prectrain.precision.policy import HALF

GOLDEN = 40503  # 65536 / the golden ratio: its multiples spread evenly over 16 bits
LARGEST_BF16 = torch.finfo(torch.bfloat16).max
SCALAR_STATE = ("step", "mu_product", "eta", "mu")  # of torch's optimizers


class Noise(NamedTuple):
    """Two 16-bit numbers that decide all the rounding in one step."""

    random: int  # independent from step to step
    dither: int  # spread evenly over successive steps, so that a slow drift is followed closely

    @classmethod
    def of(cls, seed: int, step: int) -> "Noise":
        digest = hashlib.blake2b(f"{seed}/{step}".encode(), digest_size=2).digest()
        return cls(int.from_bytes(digest), step * GOLDEN & 0xFFFF)


def _per_element(offset: int, like: Tensor) -> Tensor:
    """Return 16 bits of noise for each element, which is uniform if `offset` is."""
    positions = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)
    return positions.mul_(GOLDEN).add_(offset).bitwise_and_(0xFFFF)


def _truncate(value: Tensor, noise: int | Tensor, out: Tensor) -> None:
    """Round to bf16, upward where `noise` carries into the upper half of the bits. Overwrites `value`."""
    out.view(torch.int16).copy_(value.view(torch.int32).add_(noise).bitwise_right_shift_(16))


# Weights.


class Nearest:
    """The weight alone, rounded to nearest. An update of less than half a unit is lost."""

    name = "nearest"
    extra_dtype: torch.dtype | None = None  # of the tensor that is kept beside each weight

    def decode(self, weight: Tensor, extra: Any) -> Tensor:
        return weight.float()

    def encode(self, value: Tensor, weight: Tensor, extra: Any, noise: Noise | None = None) -> None:
        """Write `value` into `weight` and `extra`. With `noise`, this may overwrite `value`."""
        weight.copy_(value)


class Stochastic(Nearest):
    """The weight alone, rounded up with a probability equal to its distance from the value below."""

    name = "stochastic"

    def encode(self, value: Tensor, weight: Tensor, extra: Any, noise: Noise | None = None) -> None:
        if noise is None:
            weight.copy_(value)
        elif weight.dtype == torch.bfloat16:
            _truncate(value, _per_element(noise.random, value), weight)
        else:  # fp16's unit is 2**-10 of the value's power of two, and constant among the subnormals
            unit = (value.view(torch.int32) & 0x7F800000).view(torch.float32).mul_(2.0**-10).clamp_(min=2.0**-24)
            weight.copy_(value.div_(unit).add_(_per_element(noise.random, value), alpha=2.0**-16).floor_().mul_(unit))


class Residual(Nearest):
    """The weight and its rounding error, as an int16 count of fp32's units: together, the fp32 value.

    A residual in half precision would itself round away updates below 1/256 of a unit.
    """

    name, extra_dtype = "kahan", torch.int16

    def decode(self, weight: Tensor, extra: Any) -> Tensor:
        value = weight.float()
        value.view(torch.int32).add_(extra)
        if value.is_cpu and math.isfinite(torch.linalg.vector_norm(value)):  # `where` is slow on a CPU
            return value
        # A weight that the user has set to zero, an infinity or NaN must stay so. Under a stale residual, a zero
        # can wrap round to NaN, and an infinity can come down to the largest floats.
        return torch.where(value.abs() <= LARGEST_BF16, value, weight)

    def encode(self, value: Tensor, weight: Tensor, extra: Any, noise: Noise | None = None) -> None:
        rounded = weight.copy_(value).float().view(torch.int32)
        extra.copy_(torch.sub(value.view(torch.int32), rounded, out=rounded).clamp_(-32768, 32767))


class Master(Nearest):
    """The weight and an fp32 master copy. A weight that the user has changed, as clipping does, overrules it."""

    name, extra_dtype = "master", torch.float32

    def decode(self, weight: Tensor, extra: Any) -> Tensor:
        changed = extra.to(weight.dtype).view(torch.int16).bitwise_xor_(weight.view(torch.int16))
        if extra.is_cpu and changed.numel() and not any(changed.aminmax()):  # `where` is slow on a CPU
            return extra.clone()
        return torch.where(changed == 0, extra, weight.float())

    def encode(self, value: Tensor, weight: Tensor, extra: Any, noise: Noise | None = None) -> None:
        weight.copy_(value)
        extra.copy_(value)


# Optimizer state. The methods take flat tensors, by their keys in the optimizer's state.


class Fp32Moments:
    name, dtype = "fp32", torch.float32  # of each moment
    in_blocks = False  # whether a weight's moments must be encoded apart from its neighbours'

    def zeros(self, param: Tensor, keys: Collection[str]) -> dict[str, Tensor]:
        return {key: torch.zeros_like(param, dtype=self.dtype) for key in keys}

    def decode(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: moment.float() for key, moment in stored.items()}

    def encode(self, values: Mapping[str, Tensor], stored: Mapping[str, Tensor], noise: Noise) -> None:
        for key, value in values.items():
            stored[key].copy_(value)

    def convert(self, state: StateDict, param: Tensor) -> None:
        """Bring a weight's state, in whichever format it is, into this one and into the weight's layout."""
        state.update({key: laid_out_like(each, param, self.dtype) for key, each in moments_in(unpack(state)).items()})


class Bf16Moments(Fp32Moments):
    """Rounded with a dither. Rounded to nearest, a moment could never decay by 0.999, which is under half a unit."""

    name, dtype = "bf16", torch.bfloat16

    def encode(self, values: Mapping[str, Tensor], stored: Mapping[str, Tensor], noise: Noise) -> None:
        for key, value in values.items():
            _truncate(value, noise.dither, stored[key])


MEAN, SQUARE, SCALE = "exp_avg", "exp_avg_sq", "exp_avg_sq_scale"
LEAST_EXPONENT, LARGEST_SCALE = 48, 206  # keep every code a normal, finite float
RATIO_UNIT = 8 / 127**2  # Adam's first moment stays within 7.3 times the root of its second, at the default betas


class ByteMoments(Fp32Moments):
    """Adam's moments in one byte each, with no weight's step blown up or starved by its neighbours'.

    The second moment is a float with three bits of fraction, which spans the 32 octaves below a power of two that
    its block shares. The first is stored as its ratio to the root of the second, which needs no scale; the code is
    the ratio's signed root. Both are rounded stochastically, since a moment moves by less than one code in a step.
    """

    name, dtype, in_blocks = "8bit", torch.uint8, True

    def zeros(self, param: Tensor, keys: Collection[str]) -> dict[str, Tensor]:
        codes = {key: torch.zeros_like(param, dtype=torch.int8 if key == MEAN else self.dtype) for key in keys}
        return codes | {SCALE: param.new_zeros(count_blocks(param.numel()), dtype=torch.uint8)}

    def decode(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        base, root = self._base(stored), stored[MEAN].float()
        squares = {key: self._square(code, base) for key, code in stored.items() if key not in (MEAN, SCALE)}
        return {MEAN: root * root.abs() * RATIO_UNIT * squares[SQUARE].sqrt()} | squares

    def encode(self, values: Mapping[str, Tensor], stored: Mapping[str, Tensor], noise: Noise | None) -> None:
        """Without `noise`, round to nearest, which gives back the values that `decode` returned."""
        mean, largest = values[MEAN], values.get("max_exp_avg_sq", values[SQUARE])
        random, dither = (_per_element(offset, mean) for offset in noise) if noise else (0x8000, 0x8000)
        largest = F.pad(largest, (0, -len(largest) % BLOCK)).view(-1, BLOCK).amax(1).view(torch.int32)
        stored[SCALE].copy_((((largest + 0x7FFFFF) >> 23) - LEAST_EXPONENT).clamp_(0, LARGEST_SCALE))
        base = self._base(stored)
        for key in values.keys() - {MEAN}:
            stored[key].copy_((((values[key].view(torch.int32) + (dither << 4)) >> 20) - base).clamp_(0, 255))
        root = (mean.abs() / (self._square(stored[SQUARE], base).sqrt() * RATIO_UNIT)).sqrt_()
        stored[MEAN].copy_(root.add_(random * 2.0**-16).floor_().clamp_(max=127).mul_(mean.sign()))

    def convert(self, state: StateDict, param: Tensor) -> None:
        if (held := moments_in(state)) and not self._holds(held, param):
            values = {key: laid_out_like(each, param, torch.float32) for key, each in moments_in(unpack(state)).items()}
            stored = self.zeros(param, values)
            for piece in pieces_of(param):
                self.encode(_part(values, piece), _part(stored, piece), None)
            state.update(stored)

    def _holds(self, moments: Mapping[str, Tensor], param: Tensor) -> bool:
        def fits(key: str, each: Tensor) -> bool:
            layout = ((count_blocks(param.numel()),), (1,)) if key == SCALE else (param.shape, param.stride())
            return each.itemsize == 1 and each.device == param.device and (each.shape, each.stride()) == layout

        return SCALE in moments and all(fits(key, each) for key, each in moments.items())

    def _base(self, stored: Mapping[str, Tensor]) -> Tensor:
        """Return for each element the exponent and fraction that code 0 stands for."""
        by_block = (stored[SCALE].int() + LEAST_EXPONENT) * 8 - 255
        return by_block[:, None].expand(-1, BLOCK).reshape(-1)[: len(stored[MEAN])]

    def _square(self, code: Tensor, base: Tensor) -> Tensor:
        return ((code.int() + base) << 20).view(torch.float32)


def _part(tensors: Mapping[str, Tensor], piece: Piece) -> dict[str, Tensor]:
    return {key: piece.of(tensor) for key, tensor in tensors.items()}


def moments_in(state: StateDict) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if key not in SCALAR_STATE and isinstance(value, Tensor)}


def is_packed(state: object) -> bool:
    """Whether a weight's state is in a format that the optimizer cannot read, and that depends on the layout."""
    return isinstance(state, dict) and SCALE in state


def unpack(state: StateDict, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    """Decode a weight's packed state in place, and return it. Even from bf16, `convert` gives back the same values."""
    if is_packed(state):
        stored = moments_in(state)
        values = {key: torch.empty_like(stored[MEAN], dtype=dtype) for key in stored if key != SCALE}
        for piece in pieces_of(stored[MEAN]):
            for key, value in ByteMoments().decode(_part(stored, piece)).items():
                piece.of(values[key]).copy_(value)
        del state[SCALE]
        state.update(values)
    return state


_WEIGHTS = {each.name: each for each in (Nearest(), Stochastic(), Residual(), Master())}
_FP32, _BF16, _BYTES = Fp32Moments(), Bf16Moments(), ByteMoments()


class Storage:
    """The formats that a policy's `update` and `state` choose for each dtype of weight.

    Attributes:
        extra: by half-precision weight, its residual or master copy.
    """

    def __init__(self, update: str, state: str) -> None:
        self.update, self.state = update, state
        self.extra: dict[Tensor, Tensor] = {}

    @property
    def packs_moments(self) -> bool:
        return self.state == _BYTES.name

    def check(self, optimizer: optim.Optimizer) -> None:
        if self.packs_moments and type(optimizer) not in (optim.Adam, optim.AdamW):
            kind = type(optimizer)
            raise PrectrainError(
                f"state={self.state!r} stores the moments of torch.optim.Adam and AdamW, but the optimizer is "
                f"{kind.__module__}.{kind.__name__}. Use one of those two, or state='auto'."
            )

    def weights(self, dtype: torch.dtype) -> Nearest:
        if dtype not in HALF:
            return _WEIGHTS["nearest"]
        return _WEIGHTS.get(self.update) or _WEIGHTS["kahan" if dtype == torch.bfloat16 else "master"]

    def moments(self, dtype: torch.dtype) -> Fp32Moments:
        """bf16 for fp16 weights too: a squared gradient is below fp16's range."""
        if self.packs_moments:
            return _BYTES
        return _FP32 if dtype not in HALF or isinstance(self.weights(dtype), Master) else _BF16

    def encodes(self, dtype: torch.dtype) -> bool:
        """Whether a weight of this dtype, or its state, must be decoded for the optimizer."""
        return dtype in HALF or (self.packs_moments and dtype == torch.float32)

    def extra_of(self, param: Tensor) -> Tensor | None:
        """Return a trained weight's residual or master copy, laid out like it, or None if its format has none."""
        if (dtype := self.weights(param.dtype).extra_dtype) is None:
            self.extra.pop(param, None)  # a weight may have been upcast in place
            return None
        if param not in self.extra or self.extra[param].shape != param.shape:  # as after resize_token_embeddings
            original = originals.of(param)  # of a weight that was frozen until now
            self._start_extra(param, param.detach() if original is None else original)
        self.extra[param] = laid_out_like(self.extra[param], param, dtype)
        return self.extra[param]

    def _start_extra(self, param: Tensor, value: Tensor) -> None:
        weights, weight = self.weights(param.dtype), param.data  # whose values stay as they are
        extra = self.extra[param] = torch.empty_like(weight, dtype=weights.extra_dtype)
        value = laid_out_like(value, param, value.dtype)
        if not is_dense(param):
            weights.encode(value.float(), weight, extra)
            return
        for piece in pieces_of(param):
            weights.encode(piece.of(value).float(), piece.of(weight), piece.of(extra))

    def holds_more(self, param: Tensor) -> bool:
        """Whether `read` may give more precision than the weight itself has."""
        return param.dtype in HALF and (param in self.extra or originals.has(param))

    @torch.no_grad()
    def read(self, param: Tensor) -> Tensor:
        """Return a weight at the best precision held. It may share the weight's memory."""
        if not self.holds_more(param):
            return param.detach()
        if param in self.extra:
            return self.weights(param.dtype).decode(param.detach(), self.extra_of(param))
        original = originals.of(param)
        return param.detach() if original is None else original

    @torch.no_grad()
    def write(self, values: Mapping[Tensor, Tensor], trained: Container[Tensor] = ()) -> None:
        """Set weights. What their dtype cannot hold is kept in the format of a `trained` one, and else on disk."""
        untrained = {}
        for param, value in values.items():
            self.extra.pop(param, None)
            param.copy_(value)
            if param.dtype not in HALF or value.dtype == param.dtype:
                continue
            if param not in trained or not param.requires_grad:
                untrained[param] = value
            elif self.weights(param.dtype).extra_dtype:
                self._start_extra(param, value.detach())
        originals.keep(untrained)
