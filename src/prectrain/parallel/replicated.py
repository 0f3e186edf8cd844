"""Data parallelism with the whole model on every rank.

The first step's gradients are exchanged by hand, at the step, which shows the parameters that every rank uses.
From then on DDP's reducer sums those during the backward pass. At each step the ranks tell each other whether
that has held. If not, as with a branch that one rank skipped or gradients that were edited, they exchange by hand.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from zlib import crc32

import torch
from torch import Tensor

from prectrain.parallel.buckets import Bucket, Overlap, buckets_of, start_sum
from prectrain.parallel.link import Place
from prectrain.parallel.strategy import Strategy
from prectrain.parallel.world import World

_USED, _WIDENED, _SPARSE = 1, 2, 4  # what a rank has for a parameter, as bits
_LONGEST_PAUSE = 256  # exchanges by hand before the reducer gets another try


class Replicated(Strategy):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        # All ranks hold these alike, since only what they have told each other changes them.
        self._layouts: dict[Tensor, list[Bucket]] = {}  # by an optimizer's first parameter
        self._order: list[Bucket] = []  # all of those, as the backward pass should fill them
        self._pause, self._next_pause = 0, 1
        self._reducer: Overlap | None = None
        self._taken: set[Tensor] = set()  # the optimizers that have had their part of the reducer's sums
        self._positions: dict[Tensor, int] = {}
        self._stepped = False

    def follow(self, optimizers: int, closures: bool) -> None:
        if closures and optimizers > 1:  # a repeated pass would refill the buckets with the others' gradients in them
            self.overlap = False

    def backward(
        self,
        run: Callable[[Sequence[Tensor] | None], None],
        inputs: Sequence[Tensor] | None,
        params: Collection[Tensor],
        last: bool,
        sums: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        if last and inputs is None and (reducer := self._idle_reducer(params)):
            reducer.follow(partial(run, None), sums)
            return
        if self._reducer:
            self._reducer.forget_pass()
        run(inputs)

    def _idle_reducer(self, params: Collection[Tensor]) -> Overlap | None:
        if not self._positions:
            self._positions = {param: index for index, param in enumerate(dict.fromkeys(params))}
        if not self.overlap or self._pause or not self._order or self._taken:
            return None
        if self._reducer is None:
            if not all(p.requires_grad and p.dtype == each.dtype for each in self._order for p in each.params):
                return None
            self._reducer = Overlap(self._order, self.world)
        return None if self._reducer.begun else self._reducer

    def after_backward(self, sums: Mapping[Tensor, Tensor]) -> None:
        if self._reducer and sums:
            self._reducer.note_moved(sums)

    def abandon_step(self) -> None:
        self._reducer, self._taken, self._stepped = None, set(), False

    def reduce(self, params: Sequence[Tensor], grads: dict[Tensor, Tensor]) -> None:
        self._stepped = True
        if not (whole := [param for param in params if param not in self.global_of]):
            return
        key, reducer = whole[0], self._reducer
        layout = self._layouts.get(key, [])
        summed = bool(layout and reducer and key not in self._taken and reducer.has_summed(grads, layout))
        kinds = bytes([_kind(param, grads.get(param)) for param in whole])
        own = [self._started(), summed, crc32(kinds)]
        started, valid, digests = zip(*self.world.exchange(own, _step_of(len(whole))), strict=True)
        if reducer and all(valid):
            self._take(reducer, key, grads)
            return
        self._drop_sums(int(max(started)))
        alike = len(set(digests)) == 1
        if not alike:
            kinds = _combined(self.world.exchange(list(kinds)))
        layout = self._by_hand(dict(zip(whole, kinds, strict=True)), grads)
        followable = alike and not any(kind & _SPARSE for kind in kinds)
        self._learn(key, layout if followable and not any(each.dtype.is_complex for each in layout) else [])

    def _started(self) -> int:
        """The number of buckets that the reducer has sent, or -1 if it has not followed a pass."""
        return len(self._reducer.sums) if self._reducer and self._reducer.begun else -1

    def _take(self, reducer: Overlap, key: Tensor, grads: dict[Tensor, Tensor]) -> None:
        for bucket in self._layouts[key]:
            _hand_out(bucket, reducer.sums[self._order.index(bucket)].wait()[0], grads)
        self._taken.add(key)
        if len(self._taken) == len(self._layouts):
            reducer.end()
            self._taken, self._next_pause = set(), max(self._next_pause - 1, 1)

    def _drop_sums(self, started: int) -> None:
        """Join the sums that other ranks have started, so that all are at the same collective, and use none."""
        sums = self._reducer.sums if self._reducer else []
        for bucket in self._order[len(sums) : max(started, 0)]:
            zeros = bucket.zeros()
            start_sum(zeros, zeros.dtype, self.world).wait()
        for future in sums:
            future.wait()
        if started >= 0:
            self._reducer = None
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, _LONGEST_PAUSE)
        else:
            self._pause = max(self._pause - 1, 0)
        self._taken = set()

    @torch.no_grad()
    def _by_hand(self, kinds: Mapping[Tensor, int], grads: dict[Tensor, Tensor]) -> list[Bucket]:
        """A parameter that only some ranks used counts as zero on the others."""
        layout = buckets_of([param for param, kind in kinds.items() if kind])
        for bucket in layout:
            part = bucket.add(bucket.zeros(), grads).div_(self.world.size)
            widened = any(kinds[param] & _WIDENED for param in bucket.params)
            total = start_sum(part, part.dtype if widened else bucket.dtype, self.world).wait()[0]
            _hand_out(bucket, total, grads, {param for param in bucket.params if kinds[param] & _SPARSE})
        return layout

    def _learn(self, key: Tensor, layout: list[Bucket]) -> None:
        if [each.signature for each in layout] == [each.signature for each in self._layouts.get(key, [])]:
            return
        self._layouts = {key: each for key, each in (self._layouts | {key: layout}).items() if each}
        buckets = [bucket for each in self._layouts.values() for bucket in each]
        # As DDP has it at first: gradients come in the reverse of the order in which the model defines them.
        self._order = sorted(buckets, key=lambda each: -self._positions.get(each.params[0], 0))
        self._reducer = None

    def after_step(self, buffers: Callable[[], list[Tensor]]) -> None:
        if not self._stepped:  # another rank may be waiting in `reduce`, or have started sums
            started = self.world.exchange([self._started()], Place("the end of a train_step that did not call step"))
            self._drop_sums(int(max(count for (count,) in started)))
        self._stepped = False
        self.world.copy_from_main(buffers())


def _step_of(count: int) -> Place:
    return Place(f"the step of an optimizer with {count} parameters")


def _kind(param: Tensor, grad: Tensor | None) -> int:
    return 0 if grad is None else _USED | _WIDENED * (grad.dtype != param.dtype) | _SPARSE * grad.is_sparse


def _combined(ranks: Sequence[Sequence[float]]) -> bytes:
    bits = (_USED, _WIDENED, _SPARSE)
    return bytes(sum(bit for bit in bits if any(int(k) & bit for k in kinds)) for kinds in zip(*ranks, strict=True))


def _hand_out(bucket: Bucket, total: Tensor, grads: dict[Tensor, Tensor], sparse: Collection[Tensor] = ()) -> None:
    for param, view in zip(bucket.params, bucket.views(total), strict=True):
        grads[param] = view.to_sparse(1) if param in sparse else view
        if total.dtype == bucket.dtype:
            param.grad = grads[param]
