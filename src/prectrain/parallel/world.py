"""The processes of one job. A single process is the case in which nothing has to be exchanged."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from prectrain.base.device import choose_device
from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.randomness import random_state, set_generator_states, set_random_state
from prectrain.base.tensors import upcast_half
from prectrain.base.torch_internals import abort_process_groups
from prectrain.parallel.launch import gloo_interface, launch, rendezvous_variables
from prectrain.parallel.link import ROOM, Link, Place, is_known_to_all, known_to_all

_BUCKET_BYTES = 25 * 2**20  # in one collective, as in DDP
_LAST_TENSORS = 0.2  # seconds
T = TypeVar("T")
_LINKS: dict[object, Link] = {}  # by default group, which the user may end and start again


@dataclass(frozen=True)
class World:
    """Each method that communicates must be called on every rank, and from the same function."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def link(self) -> Link:
        return _LINKS[dist.group.WORLD]

    def exchange(self, numbers: Sequence[float], place: Place | None = None) -> Sequence[Sequence[float]]:
        """Return every rank's `numbers`, of which each has as many. Unlike `gather`, this pickles nothing."""
        if self.size == 1:
            return [numbers]
        link = self.link
        if len(numbers) <= ROOM:
            return link.all_gather(place or _caller(), numbers)
        link.all_gather(place or _caller())
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        everyone = own.new_empty(self.size, len(numbers))
        dist.all_gather(list(everyone), own, group=link.host)
        return everyone.tolist()

    def any(self, flag: object) -> bool:
        """Return whether `flag` is true on any rank."""
        return bool(self.max(bool(flag)))

    def max(self, number: int) -> int:
        return int(max(each for (each,) in self.exchange([number])))

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        if self.size == 1:
            return [value]
        self.link.all_gather(_caller())
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.link.host)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return the `value` of rank `source`."""
        if self.size == 1:
            return value
        self.link.all_gather(_caller())
        values = [value]
        dist.broadcast_object_list(values, source, group=self.link.host)
        return values[0]

    def lend(self, own: Sequence[T]) -> Sequence[T]:
        """Return `own`, or if it is empty, the first that is not. A rank with no batch must still join collectives."""
        has = [flag for (flag,) in self.exchange([bool(own)])]
        if all(has) or not any(has):
            return own
        donor = has.index(True)
        lent = self.broadcast(own if self.rank == donor else (), donor)
        return own or lent

    def agree(self, what: str, values: Mapping[str, object]) -> None:
        """Raise on every rank unless all have the same `values`."""
        first, *others = self.gather(dict(values))
        for rank, other in enumerate(others, start=1):
            for key in first | other:
                if first.get(key) != other.get(key):
                    found = f"{key} is {first.get(key, 'missing')} on rank 0 and {other.get(key, 'missing')}"
                    message = f"The ranks disagree on {what} at {user_line()}: {found} on rank {rank}."
                    raise known_to_all(PrectrainError(f"{message} Give every rank the same."))

    @contextmanager
    def together(self, name: str) -> Iterator[None]:
        """End the block on all ranks at once, and if it raises on any, with an error on all."""
        if self.size == 1:
            yield
            return
        handled_before = sys.exc_info()[1]
        try:
            yield
        except Exception as error:
            if is_known_to_all(error, handled_before) or (cause := self.link.fail(error)) is error:
                raise
            raise cause from None
        except BaseException as error:
            if not hasattr(error, "resumable"):  # an exit that the loop has not agreed with the other ranks
                self.link.give_up()
            raise
        self.link.all_gather(Place(f"the end of {name}"))

    def on_main(self, action: Callable[[], object]) -> None:
        """Have rank 0 do `action` while the others wait. If it fails, all ranks raise."""
        with self.together(_caller().name):
            if self.is_main:
                action()

    @torch.no_grad()
    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        if self.size == 1:
            return
        for bucket in buckets_of(tensor for tensor in tensors if tensor.numel() and not tensor.is_sparse):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            # As bytes, which every backend can send.
            dist.broadcast(flat.view(torch.uint8), src=0, group=self.link.device)
            if not self.is_main:
                for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                    tensor.copy_(part.view(tensor.shape))

    @torch.no_grad()
    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of a few small tensors with its mean over the ranks, summed in fp32 at least."""
        if self.size == 1:
            return
        for tensor in tensors:
            total = upcast_half(tensor).contiguous()
            dist.all_reduce(total, group=self.link.device)
            tensor.copy_(total / self.size)

    @contextmanager
    def shared_randomness(self, generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
        """Have all ranks draw rank 0's random numbers in the block, so that they shuffle alike."""
        if self.size == 1:
            yield
            return
        own = random_state()
        state, private = self.broadcast((own, [generator.get_state() for generator in generators]))
        set_random_state(state)
        set_generator_states(generators, private)
        try:
            yield
        finally:
            if not self.is_main:
                set_random_state(own)


def local_device(name: str | torch.device) -> torch.device:
    """Like `choose_device`, but in a job of several ranks a CUDA device without an index is this rank's own."""
    device, index = choose_device(name), launch().local_rank
    if device.type != "cuda" or ":" in str(name) or index is None:
        return device
    sees_only_its_own = torch.cuda.device_count() == 1 and "SLURM_PROCID" in os.environ  # --gpus-per-task=1
    return choose_device(f"cuda:{0 if sees_only_its_own else index}")


def join_job(device: str | torch.device = "auto") -> World:
    """Return this job's world. Under a launcher, start the process group unless the user has."""
    job = launch()
    if not dist.is_available() or (dist.get_world_size() if dist.is_initialized() else job.size) < 2:
        return World()
    if not dist.is_initialized() or dist.group.WORLD not in _LINKS:
        if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := gloo_interface(job)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        starts = not dist.is_initialized()
        if starts:
            chosen = local_device(device)
            if chosen.type == "mps":
                raise PrectrainError("torch.distributed does not run on mps. Use one process, or device=cpu.")
            if chosen.type == "cuda":
                torch.cuda.set_device(chosen)
            os.environ.update(rendezvous_variables(job))
            backend = "nccl" if chosen.type == "cuda" else "gloo"
            dist.init_process_group(backend, rank=job.rank, world_size=job.size)
        _LINKS.clear()
        _LINKS[dist.group.WORLD] = Link()
        atexit.register(_leave, starts)
    return World(dist.get_rank(), dist.get_world_size())


def _leave(owns_group: bool) -> None:
    failed = hasattr(sys, "last_value") or any(link.broken for link in _LINKS.values())
    if failed and dist.is_initialized():
        for link in _LINKS.values():
            link.give_up()
    _LINKS.clear()
    if owns_group and dist.is_initialized():
        if failed and dist.get_backend() == "nccl":
            abort_process_groups()
        else:
            dist.destroy_process_group()
    # A gloo thread lives as long as anything refers to its group, and may need the GIL to drop its last tensors. Once
    # the interpreter is shutting down, asking for that aborts the process. Nothing public waits for such a thread.
    time.sleep(_LAST_TENSORS)


def _caller() -> Place:
    """The innermost function outside this file."""
    frame: Any = sys._getframe(2)
    while frame.f_globals is globals() or frame.f_globals.get("__name__") == "contextlib":
        frame = frame.f_back
    return _place_of(frame.f_code, frame.f_globals.get("__name__", ""))


@cache
def _place_of(code: CodeType, module: str) -> Place:
    return Place(f"{module.rpartition('.')[2]}.{code.co_name}")


def buckets_of(tensors: Iterable[Tensor], first_bytes: int = _BUCKET_BYTES) -> list[list[Tensor]]:
    """Group tensors by dtype, in their order, into as many as one collective should take."""
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}  # with the bytes that each has room for
    for tensor in tensors:
        bucket, room = filling.get(tensor.dtype, ([], first_bytes))
        if room <= 0:
            bucket, room = [], _BUCKET_BYTES
        if not bucket:
            buckets.append(bucket)
        bucket.append(tensor)
        filling[tensor.dtype] = bucket, room - tensor.nbytes
    return buckets
