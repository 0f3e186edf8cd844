"""Holding the shadows within a memory budget.

A shadow belongs to a storage, not to a tensor, so views need none of their own and a write through any view
is seen by all.
"""

import weakref
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.audit.flow import Value
from prectrain.audit.limits import LIMITS

_HEADROOM = 0.2  # of the real pass's peak
_LEAST_BUDGET = 16 * 2**20  # bytes, so that small models are shadowed whole


@dataclass(slots=True, eq=False)
class Slot:
    """What is known of one storage.

    Attributes:
        shadow: a tensor whose storage has one fp32 element for each real one. Without it, the real values
            stand in, and the error that they carry is lost from sight.
        shared: whether the shadow is also a real tensor or another slot's shadow, and so must not be written.
        is_new: whether the storage was made in this pass.
    """

    watcher: Any
    nbytes: int
    dtype: torch.dtype
    is_new: bool
    value: Value | None = None
    shadow: Tensor | None = None
    shared: bool = False


class Store:
    """Drops the least recently used shadows. Those are mostly of activations that wait for the backward pass.

    Attributes:
        peak: the most bytes that the real pass is known to need.
    """

    def __init__(self, resident: int, peak: int, bounded: bool) -> None:
        """`resident` are the bytes that outlast the pass, and `peak` is what earlier passes needed."""
        self.peak, self._live, self._bounded = max(peak, resident), resident, bounded
        self._slots: dict[int, Slot] = {}
        self._recent: OrderedDict[Slot, int] = OrderedDict()  # those with a shadow, and its bytes
        self._held = 0

    def find(self, tensor: Tensor) -> Slot | None:
        storage = tensor.untyped_storage()
        slot = self._slots.get(id(storage))
        if slot is None or (slot.dtype == tensor.dtype and slot.nbytes == storage.nbytes()):
            return slot
        self._forget(id(storage))  # it was resized, or is viewed as another dtype
        return None

    def add(self, tensor: Tensor, is_new: bool) -> Slot:
        storage = tensor.untyped_storage()
        watcher = weakref.ref(storage, partial(self._forget, id(storage)))
        slot = self._slots[id(storage)] = Slot(watcher, storage.nbytes(), tensor.dtype, is_new)
        self._live += slot.nbytes * is_new
        self.peak = max(self.peak, self._live)
        return slot

    def _forget(self, key: int, _: object = None) -> None:
        if slot := self._slots.pop(key, None):
            self._live -= slot.nbytes * slot.is_new
            self.drop(slot)

    def keep(self, slot: Slot, shadow: Tensor, shared: bool = False, costs: bool = True) -> None:
        self.drop(slot)
        slot.shadow, slot.shared = shadow, shared
        self._recent[slot] = size = shadow.untyped_storage().nbytes() * costs
        self._held += size

    def drop(self, slot: Slot) -> None:
        self._held -= self._recent.pop(slot, 0)
        slot.shadow = None

    def release(self, tensor: Tensor) -> None:
        """Drop a shadow that has served its purpose, unless all the shadows together are small."""
        if self._bounded and self._held > _LEAST_BUDGET and (slot := self.find(tensor)):
            self.drop(slot)

    def drop_undamaged(self) -> None:
        for slot in list(self._recent):
            if not (slot.value and slot.value.damage):
                self.drop(slot)

    def close(self) -> None:
        for slot in list(self._recent):
            self.drop(slot)
        self._slots.clear()

    def exact(self, tensor: Tensor, slot: Slot | None) -> Tensor:
        """Return the values that `tensor` would have in fp32."""
        if slot is None or (shadow := slot.shadow) is None:
            return tensor.float() if tensor.dtype in LIMITS else tensor
        self._recent.move_to_end(slot)
        return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def make_writable(self, tensor: Tensor, slot: Slot) -> None:
        """Give a storage a shadow of its own."""
        if slot.shadow is None or slot.shared:
            source = whole(tensor if slot.shadow is None else slot.shadow)
            self.keep(slot, source.to(torch.promote_types(source.dtype, torch.float32), copy=True))

    def expect(self, nbytes: int) -> None:
        """Note that the real pass will need so many bytes more than it holds now."""
        self.peak = max(self.peak, self._live + nbytes)

    def make_room(self, nbytes: int, spared: list[Slot | None]) -> bool:
        """Free shadows until `nbytes` more fit, and return whether they do."""
        budget = max(_LEAST_BUDGET, (1 + _HEADROOM) * self.peak - self._live) - nbytes
        if self._held <= budget or not self._bounded:
            return True
        # Damaged values go last, as they have yet to show whether they matter.
        for slot in sorted(self._recent, key=lambda slot: bool(slot.value and slot.value.damage)):
            if slot not in spared and self._recent.get(slot):
                self.drop(slot)
                if self._held <= budget:
                    return True
        return False


def whole(tensor: Tensor) -> Tensor:
    """Return a flat view of all of a tensor's storage."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def fills_storage(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are simply those of its storage."""
    return (
        not nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and (tensor.dtype in LIMITS or tensor.element_size() > 1 or not tensor.is_floating_point())
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_nested or tensor.is_meta or tensor.is_neg())
        and torch._C._has_storage(tensor)  # private, and false for the zeros of forward-mode autograd
    )


def unwrapped(tensor: Tensor) -> Tensor | None:
    """Return the plain tensor that holds a tensor's values, such as a DTensor's shard."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor if is_plain(tensor) else None


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception class of its own."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in words)
