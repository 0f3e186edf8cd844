"""Cutting tensors into flat chunks in the order in which their elements lie in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Elements widened at a time: what fits a CPU's cache, and what keeps a GPU's kernels few and large.
CPU_CHUNK, DEVICE_CHUNK = 2**18, 2**24


class Piece(NamedTuple):
    param: Tensor
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        """This piece of a tensor laid out like the parameter."""
        flat = _in_memory_order(tensor, self.param).view(-1)
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


class Flat:
    """Several slices as one tensor. A single slice is used where it lies."""

    def __init__(self, slices: list[Tensor]) -> None:
        self.slices = slices
        self.flat = slices[0] if len(slices) == 1 else torch.cat(slices)

    def write_back(self) -> None:
        if len(self.slices) > 1:
            torch._foreach_copy_(self.slices, self.flat.split_with_sizes([len(part) for part in self.slices]))


def chunks(params: Sequence[Tensor]) -> Iterator[list[Piece]]:
    """Cut large weights into chunks, and gather small ones and the leftovers."""
    size = CPU_CHUNK if params[0].is_cpu else DEVICE_CHUNK
    gathered: list[Piece] = []
    room = size
    for param in params:
        for start in range(0, param.numel(), size):
            piece = Piece(param, start, min(start + size, param.numel()))
            if piece.stop - start > room:
                yield gathered
                gathered, room = [], size
            gathered.append(piece)
            room -= piece.stop - start
    if gathered:
        yield gathered


def batches(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Gather whole weights into lists that are about as large as a chunk."""
    gathered: list[Tensor] = []
    size = 0
    for param in params:
        gathered.append(param)
        size += param.numel()
        if size >= DEVICE_CHUNK:
            yield gathered
            gathered, size = [], 0
    if gathered:
        yield gathered


def _in_memory_order(tensor: Tensor, param: Tensor) -> Tensor:
    if param.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True))


def is_dense(param: Tensor) -> bool:
    return param.is_contiguous() or _in_memory_order(param, param).is_contiguous()


def laid_out_like(tensor: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` in `dtype`, with its elements in the same order in memory as the parameter's."""
    if tensor.dtype == dtype and (
        tensor.stride() == param.stride() or _in_memory_order(tensor, param).is_contiguous() or not is_dense(param)
    ):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor)
