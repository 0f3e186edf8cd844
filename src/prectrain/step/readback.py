"""Reading scalars from the device late, in order, and many at a time."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_PER_COPY = 8


class Readback:
    """A queue of values, each with the function that takes it once it is on the host.

    Those functions may run on one rank alone and inside any lookup, so they neither raise nor communicate.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._queue: deque[tuple[Any, Callable[[Any], None]]] = deque()
        self._copying: tuple[int, Tensor, Any] | None = None  # how many entries, their values, and the event

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, value: Tensor | float | None, take: Callable[[Any], None]) -> None:
        if self._queue or isinstance(value, Tensor):
            self._queue.append((value, take))
        else:
            take(value)

    def wait(self) -> None:
        """Deliver everything, with one host sync."""
        if self._queue:
            self._copying = None
            self._deliver(len(self._queue), self._stacked())

    def poll(self) -> None:
        """Deliver what has arrived. Only CUDA can copy to the host without making it wait."""
        if self._copying and self._copying[2].query():
            (count, values, _), self._copying = self._copying, None
            self._deliver(count, values)
        if self.device.type == "cuda" and not self._copying and len(self._queue) >= _PER_COPY:
            values, done = self._stacked().to("cpu", non_blocking=True), torch.cuda.Event()
            done.record(torch.cuda.current_stream(self.device))
            self._copying = len(self._queue), values, done

    def _stacked(self) -> Tensor:
        tensors = [value.float() for value, _ in self._queue if isinstance(value, Tensor)]
        return torch.stack(tensors) if tensors else torch.empty(0, device="cpu")

    def _deliver(self, count: int, values: Tensor) -> None:
        numbers = iter(values.tolist())
        for _ in range(count):
            value, take = self._queue.popleft()
            take(next(numbers) if isinstance(value, Tensor) else value)
