"""The processes of one job. A single process is the case in which nothing has to be exchanged."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from prectrain.base.device import choose_device
from prectrain.base.errors import PrectrainError
from prectrain.base.randomness import random_state, set_random_state

_BUCKET = 2**24  # elements in one collective


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
        return values

    def exchange(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        """Return every rank's `numbers`, of which each has as many. Unlike `gather`, this pickles nothing."""
        if self.size == 1:
            return [numbers]
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        everyone = own.new_empty(self.size * len(numbers))
        dist.all_gather(list(everyone.chunk(self.size)), own, group=_host_group(dist.group.WORLD))
        return everyone.view(self.size, -1).tolist()

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's `value`."""
        if self.size == 1:
            return value
        box = [value if self.is_main else None]
        dist.broadcast_object_list(box, src=0, group=_host_group(dist.group.WORLD))
        return box[0]

    def on_main(self, action: Callable[[], object]) -> None:
        """Have rank 0 do `action` while the others wait. If it is refused, all ranks raise."""
        if self.size == 1:
            action()
            return
        problem = None
        try:
            if self.is_main:
                action()
        except PrectrainError as error:
            problem = str(error)
        if problem := self.broadcast(problem):
            raise PrectrainError(problem)

    @torch.no_grad()
    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        for bucket in _buckets(tensors) if self.size > 1 else ():
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            dist.broadcast(flat.view(torch.uint8), src=0)  # as bytes, which every backend can send
            _scatter(flat, bucket)

    @torch.no_grad()
    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor with its mean over the ranks, summed in fp32."""
        reals = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
        for bucket in _buckets(reals) if self.size > 1 else ():
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).float()
            dist.all_reduce(flat)
            _scatter(flat.div_(self.size), bucket)

    @contextmanager
    def shared_randomness(self, generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
        """Have all ranks draw rank 0's random numbers in the block, so that they shuffle alike."""
        if self.size == 1:
            yield
            return
        own = random_state()
        state, private = self.broadcast((own, [generator.get_state() for generator in generators]))
        set_random_state(state)
        for generator, generator_state in zip(generators, private, strict=True):
            generator.set_state(generator_state)
        try:
            yield
        finally:
            if not self.is_main:
                set_random_state(own)


def local_device(name: str | torch.device) -> torch.device:
    """Like `choose_device`, but under torchrun a CUDA device without an index is this rank's own."""
    device = choose_device(name)
    if device.type == "cuda" and ":" not in str(name) and "LOCAL_RANK" in os.environ:
        return choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return device


def join_job(device: str | torch.device = "auto") -> World:
    """Return this job's world. Under torchrun, start the process group unless the user has."""
    if not dist.is_available():
        return World()
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) < 2:
            return World()
        chosen = local_device(device)
        if chosen.type == "mps":
            raise PrectrainError("torch.distributed does not run on mps. Use one process, or device=cpu.")
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
        atexit.register(_leave)
    return World(dist.get_rank(), dist.get_world_size())


def _leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _host_group(world: Any) -> Any:
    """Small Python values travel between CPUs, so that they do not wait for a GPU's queue."""
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[Tensor] = []
        size = 0
        for tensor in tensors:
            if tensor.dtype == dtype and not tensor.is_sparse:
                bucket.append(tensor)
                size += tensor.numel()
            if size >= _BUCKET:
                yield bucket
                bucket, size = [], 0
        if size:
            yield bucket


def _scatter(flat: Tensor, bucket: list[Tensor]) -> None:
    for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
        tensor.copy_(part.view(tensor.shape))
