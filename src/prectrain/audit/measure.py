"""Comparing a tensor with its shadow, without a temporary of its size."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vector_norm

_CHUNK = 2**16  # elements
_MASK = 1e30  # "very negative", as attention masks hold it


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching slices of tensors of one shape: at most 16, so that a GPU launches few kernels."""
    first = tensors[0]
    count = min(first.numel() // _CHUNK + 1, 16)
    if count == 1:
        yield tensors
    else:
        longest = max(range(first.dim()), key=lambda dim: (first.shape[dim] >= count, first.stride(dim)))
        yield from zip(*(tensor.chunk(count, longest) for tensor in tensors), strict=True)


def compare(real: Tensor, exact: Tensor, rounding: bool = False) -> tuple[float, float, float]:
    """Return the norms of `exact`, of its difference from `real`, and if asked, of its own rounding.

    Masks, and what is not finite in fp32 either, are left out.
    """
    norms = _norms(real, exact, rounding, masked=False)
    return norms if math.isfinite(sum(norms)) else _norms(real, exact, rounding, masked=True)


def _norms(real: Tensor, exact: Tensor, rounding: bool, masked: bool) -> tuple[float, float, float]:
    parts = []
    for ours, wanted in chunks(real, exact):
        ours = ours.to(wanted.dtype)
        if masked:
            kept = wanted.abs() < _MASK
            ours, wanted = ours.where(kept, 0), wanted.where(kept, 0)
        parts += [vector_norm(wanted), vector_norm(wanted - ours)]
        if rounding:
            parts.append(vector_norm(wanted - wanted.to(real.dtype).to(wanted.dtype)))
    values, stride = torch.stack(parts).tolist(), 2 + rounding  # one host sync
    size, difference = math.hypot(*values[::stride]), math.hypot(*values[1::stride])
    return size, difference, math.hypot(*values[2::stride]) if rounding else 0.0


def relative(difference: float, size: float) -> float:
    if not math.isfinite(difference):
        return math.inf if math.isfinite(size) else 0.0
    return difference / size if size else float(difference > 0)


def error_of(real: Tensor, exact: Tensor) -> float:
    size, difference, _ = compare(real, exact)
    return relative(difference, size)


def extremes(tensor: Tensor) -> tuple[float, float]:
    """Return the lowest and the highest element. Both are NaN if any is."""
    low, high = torch.stack(_computable(tensor).aminmax()).tolist()
    return low, high


def largest(tensor: Tensor) -> float:
    """Return the largest magnitude, leaving out masks and what is not finite."""
    sizes = (_computable(part).abs() for (part,) in chunks(tensor))
    return max(float(each.where(each < _MASK, 0).max()) for each in sizes)


def flushed(real: Tensor, exact: Tensor) -> float:
    """Return the share of the elements that are not zero in fp32, and are zero in `real`."""
    nonzero = sample(exact, _CHUNK) != 0
    return float((nonzero & (sample(real, _CHUNK) == 0)).sum() / nonzero.sum().clamp(min=1))


def _computable(tensor: Tensor) -> Tensor:
    return tensor.to(torch.bfloat16) if tensor.element_size() == 1 else tensor  # fp8 has hardly any kernels


def spread(tensor: Tensor) -> float:
    """Return the root mean square of the variation from one example to the next."""
    tensor = tensor.squeeze()
    return float(tensor.var(0, correction=0).mean().sqrt()) if tensor.dim() else 0.0


def sample(tensor: Tensor, count: int) -> Tensor:
    """Return an fp32 copy of up to `count` elements, which are the same ones for any tensor of this shape."""
    flat = tensor.detach().reshape(-1)
    step = -(-len(flat) // count)
    return flat[:: step | 1].to(torch.float32, copy=True)  # an even step would keep to a few columns
