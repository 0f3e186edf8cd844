"""Data parallelism with the whole model on every rank.

Gradients are averaged in buckets. The backward pass starts each bucket as it fills, and `all_reduce` starts the rest.
There the ranks tell each other which gradients they have, and which buckets have changed since they were started. So a
branch that one rank skipped, a second backward pass or an edited gradient costs some traffic, and never a wrong mean.
`DistributedDataParallel` would have to wrap the model and see its forward pass, and allows none of those.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from operator import or_
from typing import Any
from weakref import ref
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.futures import Future

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.randomness import preserved_randomness
from prectrain.base.torch_internals import foreach_copy_, is_unwritten, mark_unwritten, no_torch_function, version_of
from prectrain.parallel.link import Place, known_to_all
from prectrain.parallel.strategy import Backward, Strategy
from prectrain.parallel.world import World, buckets_of

_FIRST_BYTES = 2**20  # as in DDP. The first parameters' gradients come last, when nothing is left to overlap with.
_NEW, _UPCAST, _SPARSE, _STALE = 1, 2, 4, 8  # what a rank has for a parameter, as bits
_ALL_REDUCE = Place("the all-reduce of the gradients")

Mean = Future[list[Tensor]]
Stamp = tuple[ref[Tensor], int] | None  # a gradient and its version


class Bucket:
    """Parameters of one dtype, whose gradients are summed in one flat tensor, in fp32 at least."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params, self.dtype = params, params[0].dtype
        self._sizes = [param.numel() for param in params]
        self._strides = [torch.empty_like(param, device="meta").stride() for param in params]

    def views(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter with its part of `flat`, laid out like it."""
        for param, part, strides in zip(self.params, flat.split(self._sizes), self._strides, strict=True):
            yield param, part.as_strided(param.shape, strides)

    @torch.no_grad()
    def start(self, world: World, upcast: bool) -> Mean:
        """Start to average a copy of the gradients. One that is missing counts as zero."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        flat = torch.zeros(sum(self._sizes), dtype=dtype, device=self.params[0].device)
        if pairs := [(view, param.grad.to_dense()) for param, view in self.views(flat) if param.grad is not None]:
            foreach_copy_([view for view, _ in pairs], [grad for _, grad in pairs])
        real = (torch.view_as_real(flat) if flat.is_complex() else flat).div_(world.size)
        future: Mean = world.link.device.allreduce([real]).get_future()
        if real is flat and (upcast or dtype == self.dtype):
            return future
        # Downcasting each bucket as it arrives frees its fp32 copy while the backward pass goes on.
        return future.then(lambda done: done.value() and [flat.to(self.dtype)])


class Replicated(Strategy):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        # All ranks hold the same buckets, since only what they have told each other changes them.
        self._buckets: list[Bucket] = []  # of the parameters that have ever had a gradient, last ones first
        self._started: list[Mean] = []  # of the first of those
        self._upcast = False  # whether half-precision weights had fp32 gradients last time, so that means stay so
        self._sent: dict[Tensor, Stamp] = {}  # the gradients as they were when their buckets were started
        self._reduced: dict[Tensor, Stamp] = {}  # the gradients that are means already
        self._stepped = False

    def backward(self, run: Backward, inputs: Sequence[Tensor] | None, last: bool, overlap: bool) -> None:
        with ExitStack() as hooks:
            if last and overlap and self.overlap and inputs is None and not self._started:
                before = {param: _stamp(param) for bucket in self._buckets for param in bucket.params}
                for bucket in self._buckets:
                    if (first := bucket.params[0]).requires_grad:
                        hooks.enter_context(first.register_post_accumulate_grad_hook(partial(self._start_full, before)))
            run(inputs)

    def _start_full(self, before: Mapping[Tensor, Stamp], _: Tensor) -> None:
        with no_torch_function():  # the policy is on during the pass, and is not meant for this
            for bucket in self._buckets[len(self._started) :]:
                if any(param.requires_grad and _is_still(param, before[param]) for param in bucket.params):
                    return
                self._start(bucket)

    def _start(self, bucket: Bucket) -> None:
        self._started.append(bucket.start(self.world, self._upcast))
        self._sent |= {param: _stamp(param) for param in bucket.params}

    def all_reduce(self, before_step_of: str | None = None) -> None:
        self._stepped |= before_step_of is not None
        while True:
            params = [param for param in self.params() if param not in self.global_of]
            kinds = bytes(map(self._kind, params))
            step = crc32(before_step_of.encode()) if before_step_of else -1
            own = [step, len(self._started), crc32(kinds), len(kinds)]
            steps, started, digests, counts = zip(*self.world.exchange(own, _ALL_REDUCE), strict=True)
            if len(set(steps) - {-1}) > 1 or len(set(counts)) > 1:
                found = f"The ranks are out of step at {user_line()}: they step different optimizers or parameters."
                raise known_to_all(PrectrainError(f"{found} {_ALL_REDUCE.advice}"))
            if len(set(digests)) > 1:
                ranks = self.world.exchange(list(kinds))
                kinds = bytes(reduce(or_, map(int, each)) for each in zip(*ranks, strict=True))
            self._finish(dict(zip(params, kinds, strict=True)), int(max(started)))
            if not before_step_of or -1 not in steps:  # or else a rank has another backward pass behind it
                return

    def _kind(self, param: Tensor) -> int:
        grad = param.grad
        kind = _STALE if param in self._sent and not _is_still(param, self._sent[param]) else 0
        if grad is None or (_is_still(param, self._reduced.get(param)) and (grad.is_sparse or is_unwritten(grad))):
            return kind
        return kind | _NEW | (_UPCAST if grad.dtype != param.dtype else 0) | (_SPARSE if grad.is_sparse else 0)

    def _finish(self, kinds: Mapping[Tensor, int], started: int) -> None:
        """Average what any rank has anew. `started` is the number of buckets that some rank has begun with."""
        means = dict(zip(self._buckets, self._catch_up(started), strict=False))
        known = {param: bucket for bucket in self._buckets for param in bucket.params}
        if any(kind & _NEW and (p not in known or known[p].dtype != p.dtype) for p, kind in kinds.items()):
            params = [param for param, kind in kinds.items() if kind & _NEW or param in known]
            # Gradients come in about the reverse of the order in which the model defines its parameters.
            self._buckets = [Bucket(each) for each in reversed(buckets_of(params, _FIRST_BYTES))]
        was_upcast, needed = self._upcast, {}
        if any(kind & _NEW for kind in kinds.values()):
            self._upcast = any(kind & _UPCAST for kind in kinds.values())
        for bucket in self._buckets:
            found = reduce(or_, (kinds.get(param, 0) for param in bucket.params))
            if found & _NEW:
                is_valid = bucket in means and not found & _STALE and self._upcast == was_upcast
                needed[bucket] = means[bucket] if is_valid else bucket.start(self.world, self._upcast)
        for mean in means.values():
            mean.wait()
        for bucket, mean in needed.items():
            self._hand_out(bucket, mean.wait()[0], kinds)

    def _catch_up(self, started: int) -> list[Mean]:
        for bucket in self._buckets[len(self._started) : started]:
            self._start(bucket)
        futures, self._started, self._sent = self._started, [], {}
        return futures

    def _hand_out(self, bucket: Bucket, mean: Tensor, kinds: Mapping[Tensor, int]) -> None:
        for param, view in bucket.views(mean):
            if (kind := kinds.get(param, 0)) & _NEW:
                if view.dtype != param.dtype:
                    param.grad_dtype = None  # type: ignore[attr-defined]
                param.grad = view.to_sparse(1) if kind & _SPARSE else view
                self._reduced[param] = _stamp(param)
        if not self._stepped or self.optimizers > 1:  # the user's code may run before these are used
            mark_unwritten(mean)  # a write through `.data` would change no version

    def abandon_step(self) -> None:
        self._started, self._sent, self._stepped = [], {}, False

    def after_step(self, buffers: Callable[[], list[Tensor]]) -> None:
        if not self._stepped:  # another rank may be waiting in `all_reduce`, or have started buckets
            started = self.world.exchange([len(self._started)], Place("the end of a train_step that did not call step"))
            self._finish({}, int(max(count for (count,) in started)))
        self._stepped = False
        self.world.copy_from_main(buffers())


def initialise_alike(roots: Iterable[nn.Module], device: torch.device, world: World) -> None:
    """Have each lazy module draw the same initial weights on all ranks, whenever it is first called."""
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    lazy = [module for module in modules if any(map(nn.parameter.is_lazy, module.parameters(recurse=False)))]
    if lazy and world.size > 1:
        seed = world.broadcast(torch.initial_seed())
        for index, module in enumerate(lazy):
            vars(module)["initialize_parameters"] = partial(_initialise, module, crc32(b"%d" % seed, index), device)


def _initialise(module: Any, seed: int, device: torch.device, /, *args: object, **kwargs: object) -> None:
    del module.initialize_parameters
    with preserved_randomness(device):
        torch.manual_seed(seed)
        module.initialize_parameters(*args, **kwargs)


def _stamp(param: Tensor) -> Stamp:
    return None if param.grad is None else (ref(param.grad), version_of(param.grad))


def _is_still(param: Tensor, stamp: Stamp) -> bool:
    if stamp is None or param.grad is None:
        return stamp is None and param.grad is None
    return stamp[0]() is param.grad and stamp[1] == version_of(param.grad)
