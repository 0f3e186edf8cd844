"""Figures of a tensor, and of its distance from fp32's."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from prectrain.base.tensors import local_part

_MASK = 1e30  # "very negative", as attention masks hold it
_SKETCH = 509  # columns: a prime, so that a row of a weight spreads over all of them


def sketch(tensor: Tensor) -> Tensor:
    """Return a short vector, linear in `tensor`, that keeps norms and distances to within a few percent.

    It is a count sketch. Unlike a sample, it sees the few rows of an embedding that have a gradient.
    """
    tensor = local_part(tensor.detach()).to_dense()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1).float()
    rows = len(flat) // _SKETCH
    if rows <= 4:
        return flat.clone()
    signs = np.random.default_rng(0).integers(2, size=(4, rows)).astype(np.float32) - 0.5
    with torch.autocast(flat.device.type, enabled=False):
        folded = torch.from_numpy(signs).to(flat.device) @ flat[: rows * _SKETCH].view(rows, _SKETCH)
    return torch.cat([folded.view(-1), flat[rows * _SKETCH :]])


def sample(tensor: Tensor, count: int = 4096) -> Tensor:
    """Return an fp32 copy of up to `count` elements, which are the same ones for any tensor of this shape."""
    flat = tensor.detach().reshape(-1)
    step = -(-len(flat) // count)
    return flat[:: step | 1].to(torch.float32, copy=True)  # an even step would keep to a few columns


def unmasked(tensor: Tensor) -> Tensor:
    """Return a tensor with zeros for its masks, and for what is not finite."""
    return tensor.where(tensor.abs() < _MASK, 0)


def compare(real: Tensor, exact: Tensor) -> tuple[float, float, float]:
    """Return the norms of `exact`, of its difference from `real`, and of its rounding to the dtype of `real`.

    Masks, and what is not finite in fp32 either, are left out.
    """

    def norms(ours: Tensor, wanted: Tensor) -> list[float]:
        difference = vector_norm(ours.to(wanted.dtype, copy=True).sub_(wanted))
        rounding = vector_norm(wanted.to(real.dtype).to(wanted.dtype, copy=True).sub_(wanted))
        return torch.stack([vector_norm(wanted), difference, rounding]).tolist()

    size, difference, rounding = norms(real, exact)
    if not math.isfinite(size + difference):
        size, difference, rounding = norms(real.to(exact.dtype).where(exact.abs() < _MASK, 0), unmasked(exact))
    return size, difference, rounding


def relative(difference: float, size: float) -> float:
    if not math.isfinite(difference):
        return math.inf if math.isfinite(size) else 0.0
    return difference / size if size else float(difference > 0)


def extremes(tensor: Tensor) -> tuple[float, float]:
    """Return the lowest and the highest element. Both are NaN if any is."""
    low, high = torch.stack(_computable(tensor).aminmax()).tolist() if tensor.numel() else (0.0, 0.0)
    return low, high


def largest(tensor: Tensor) -> float:
    """Return the largest magnitude, leaving out masks and what is not finite."""
    return max(map(abs, extremes(unmasked(_computable(tensor)))))


def flushed(real: Tensor, exact: Tensor) -> float:
    """Return the share of the elements that are not zero in fp32, and are zero in `real`."""
    nonzero = sample(exact) != 0
    return float((nonzero & (sample(real) == 0)).sum() / nonzero.sum().clamp(min=1))


def spread(tensor: Tensor) -> float:
    """Return the root mean square of the variation from one example to the next."""
    tensor = tensor.squeeze()
    return float(tensor.var(0, correction=0).mean().sqrt()) if tensor.dim() else 0.0


def _computable(tensor: Tensor) -> Tensor:
    return tensor.to(torch.bfloat16) if tensor.element_size() == 1 else tensor  # fp8 has hardly any kernels
