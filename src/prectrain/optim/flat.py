"""Cutting tensors into flat chunks, in the order in which their elements lie in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prectrain.base.torch_internals import foreach_copy_

# Elements upcast at a time: what fits a CPU's cache, and what keeps a GPU's kernels few and large.
CPU_CHUNK, DEVICE_CHUNK = 2**18, 2**24
BLOCK = 256  # elements that share one scale. A chunk is a whole number of blocks.


class Piece(NamedTuple):
    param: Tensor
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        """Return this piece of a tensor that is laid out like the parameter, or has one element for each block."""
        if tensor.shape != self.param.shape:
            return tensor[self.start // BLOCK : count_blocks(self.stop)]
        flat = in_memory_order(tensor, self.param).view(-1)
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


class Flat:
    """Several slices as one tensor. A single slice is used where it lies."""

    def __init__(self, slices: list[Tensor]) -> None:
        self.slices = slices
        self.flat = slices[0] if len(slices) == 1 else torch.cat(slices)

    def write_back(self) -> None:
        if len(self.slices) > 1:
            foreach_copy_(self.slices, self.flat.split_with_sizes([len(part) for part in self.slices]))


def count_blocks(elements: int) -> int:
    return -(-elements // BLOCK)


def pieces_of(param: Tensor) -> list[Piece]:
    size = _chunk_size(param)
    return [Piece(param, start, min(start + size, param.numel())) for start in range(0, param.numel(), size)]


def chunks(params: Sequence[Tensor]) -> Iterator[list[Piece]]:
    """Cut large weights into chunks, and gather small ones and the leftovers."""
    gathered: list[Piece] = []
    size = 0
    for piece in (piece for param in params for piece in pieces_of(param)):
        if size + piece.stop - piece.start > _chunk_size(piece.param):
            yield gathered
            gathered, size = [], 0
        gathered.append(piece)
        size += piece.stop - piece.start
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


def _chunk_size(param: Tensor) -> int:
    return CPU_CHUNK if param.is_cpu else DEVICE_CHUNK


def in_memory_order(tensor: Tensor, param: Tensor) -> Tensor:
    if param.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True))


def is_dense(param: Tensor) -> bool:
    return param.is_contiguous() or in_memory_order(param, param).is_contiguous()


def laid_out_like(tensor: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` with the parameter's shape, device and order of elements in memory, in `dtype`."""
    alike = tensor.dtype == dtype and tensor.shape == param.shape and tensor.device == param.device
    if alike and (
        tensor.stride() == param.stride() or in_memory_order(tensor, param).is_contiguous() or not is_dense(param)
    ):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor)
