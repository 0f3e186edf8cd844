"""Averaging gradients in buckets: during the backward pass on DDP's reducer, or after it by hand.

Both ways lay a bucket out alike and sum it in fp32, so they give the same bits. The reducer is used without
`DistributedDataParallel`, which would have to wrap the model and see its forward pass. That takes the private
functions by which the wrapper itself sets it up.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.futures import Future

from prectrain.base.tensors import widen
from prectrain.parallel.world import World

# DDP's own. The first parameters' gradients come last, when nothing is left to overlap with.
_FIRST_BYTES, _BYTES = 2**20, 25 * 2**20


class Bucket:
    """Parameters of one dtype, whose gradients lie one after another in a flat tensor."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params, self.dtype, self.device = params, params[0].dtype, params[0].device
        self._layouts: list[tuple[Any, Any, int]] = []
        self.size = 0
        for param in params:  # with its own strides if it is dense, as in the reducer
            self._layouts.append((param.shape, torch.empty_like(param, device="meta").stride(), self.size))
            self.size += param.numel()
        self.signature = list(map(id, params)), self.dtype, self._layouts

    def views(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*layout) for layout in self._layouts]

    def add(self, flat: Tensor, grads: Mapping[Tensor, Tensor]) -> Tensor:
        pairs = [(view, grads[p]) for p, view in zip(self.params, self.views(flat), strict=True) if p in grads]
        if pairs:
            torch._foreach_add_([view for view, _ in pairs], [grad.to_dense() for _, grad in pairs])
        return flat

    def zeros(self) -> Tensor:
        """A flat tensor of the dtype in which this bucket is summed."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        return torch.zeros(self.size, dtype=dtype, device=self.device)


def buckets_of(params: Sequence[Tensor]) -> list[Bucket]:
    if not params:
        return []
    indices, _ = dist._compute_bucket_assignment_by_size(list(params), [_FIRST_BYTES, _BYTES])
    return [Bucket([params[index] for index in each]) for each in indices]


def start_sum(part: Tensor, dtype: torch.dtype, world: World) -> Future[Any]:
    """Start to sum `part` over the ranks, in place. The future holds a list of the sum in `dtype`."""
    real = torch.view_as_real(part) if part.is_complex() else part
    future: Future[Any] = world.link.device.allreduce([real]).get_future()
    if real is part and dtype == part.dtype:
        return future
    # Narrowing each bucket as it arrives frees its fp32 copy while the backward pass goes on.
    return future.then(lambda done: [done.value() and part.to(dtype)])


def _remove(handles: Sequence[Any]) -> None:
    for handle in handles:
        handle.remove()


class _Watched(Tensor):
    """A gradient that notes the ways to write to it which its version counter misses."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _note(self) -> Tensor:
        torch.autograd.graph.increment_version(self)
        return self.as_subclass(Tensor)

    @property
    def data(self) -> Tensor:
        return self._note().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    def numpy(self, *, force: bool = False) -> Any:
        return self._note().numpy(force=force)

    def detach(self) -> Tensor:
        return self.as_subclass(_Watched)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_subclass(Tensor).clone()


class Overlap:
    """DDP's reducer over `buckets`, which it starts to sum in their order as a backward pass fills them.

    What is summed is a copy, and the pass does not wait for it. So each rank keeps its own gradients, and a pass
    that the reducer could not follow costs only the traffic.

    Attributes:
        begun: whether it has followed a pass since the last `end`.
        sums: a future for each bucket that was started in that pass.
    """

    def __init__(self, buckets: list[Bucket], world: World) -> None:
        self.buckets, self.world = buckets, world
        self.begun = False
        self.sums: list[Future[Any]] = []
        self.params = [param for bucket in buckets for param in bucket.params]
        self._earlier: Mapping[Tensor, Tensor] | None = None
        self._arrived: set[int] | None = None  # in the pass in progress
        self._grads: dict[Tensor, Tensor] = {}  # the views into the reducer's buckets
        self._held: dict[Tensor, tuple[Tensor, int]] = {}  # the gradients that the pass left, with versions
        numbers = iter(range(len(self.params)))
        indices = [[next(numbers) for _ in bucket.params] for bucket in buckets]
        self._reducer: Any = dist.Reducer(
            self.params, indices, [_BYTES] * len(buckets), world.link.host, gradient_as_bucket_view=True
        )
        # The hooks are held in C++, where the garbage collector would not find a cycle.
        weak = weakref.proxy(self)
        dist._register_comm_hook(self._reducer, weak, Overlap._start)
        handles = [
            get_gradient_edge(param).node.register_prehook(partial(Overlap._check, weak, number))
            for number, param in enumerate(self.params)
        ]
        weakref.finalize(self, _remove, handles)

    def follow(self, run: Callable[[], None], earlier: Mapping[Tensor, Tensor] | None) -> None:
        """Run a backward pass. `earlier` are the fp32 sums of the window so far, where those are kept."""
        self.begun, self._earlier, self._arrived = True, earlier, set()
        self._reducer.prepare_for_backward([])
        try:
            run()
        finally:
            followed = self._arrived is not None and len(self.sums) == len(self.buckets)
            self._earlier = self._arrived = None
            self._reducer._reset_state()
        if followed:
            self._grads = self._grads or {p: p.grad.as_subclass(_Watched) for p in self.params}  # type: ignore[union-attr]
            for param, grad in self._grads.items():
                param.grad = grad
                self._held[param] = grad, grad._version

    def _check(self, number: int, grads: tuple[Tensor | None, ...]) -> None:
        """The reducer would abort the pass at a sparse gradient, or at a second one as re-entrant checkpoints give."""
        if (arrived := self._arrived) is not None:
            if number in arrived or (grad := grads[0]) is None or grad.is_sparse:
                self._reducer._remove_autograd_hooks()
                self._arrived = None
            arrived.add(number)

    def _start(self, filled: Any) -> Future[Any]:
        bucket, own = self.buckets[len(self.sums)], filled.buffer()
        with torch._C.DisableTorchFunction():  # the policy is on during the pass, and is not meant for this
            part, dtype = widen(own), own.dtype
            if part is own:
                part = own / self.world.size
            else:
                if self._earlier is not None:
                    part, dtype = bucket.add(part, self._earlier), part.dtype
                part.div_(self.world.size)
            self.sums.append(start_sum(part, dtype, self.world))
        unchanged: Future[Any] = Future(devices=[own.device] if own.is_cuda else None)
        unchanged.set_result(own)
        return unchanged

    def note_moved(self, sums: Mapping[Tensor, Tensor]) -> None:
        """Take it that the pass's half-precision gradients have been added to `sums`."""
        self._held |= {param: (each, each._version) for param, each in sums.items() if param in self._held}

    def forget_pass(self) -> None:
        self._held = {}

    def end(self) -> None:
        self.begun, self.sums, self._held = False, [], {}

    def has_summed(self, grads: Mapping[Tensor, Tensor], buckets: Sequence[Bucket]) -> bool:
        """Whether `grads` are those that were sent in `buckets`, and nothing has changed them since."""
        held = self._held
        return len(grads) == sum(len(bucket.params) for bucket in buckets) and all(
            param in held and held[param][0] is grad and held[param][1] == grad._version
            for param, grad in grads.items()
        )
