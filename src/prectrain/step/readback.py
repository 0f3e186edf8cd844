"""Reading scalars from the device late and many at a time, so that the host can run ahead of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

_CUDA_PERIOD = 8
# Elsewhere a read makes the host wait. It comes after as many steps as the run has taken, within these bounds.
_SHORTEST_PERIOD, _LONGEST_PERIOD = 64, 256


def overlaps(device: torch.device) -> bool:
    """Whether values can be copied to the host while later steps run."""
    return device.type == "cuda"


def period(device: torch.device, step: int) -> int:
    """Return the number of steps between two reads. It is the same on every rank."""
    return _CUDA_PERIOD if overlaps(device) else min(max(step, _SHORTEST_PERIOD), _LONGEST_PERIOD)


class Readback:
    """Values on their way to the host. Only CUDA can copy them without making the host wait."""

    def __init__(self, values: Sequence[Tensor | float | None], device: torch.device) -> None:
        self._values = values
        tensors = [value.float() for value in values if isinstance(value, Tensor)]
        self._copy = torch.stack(tensors) if tensors else torch.empty(0, device="cpu")
        self._arrived = None
        if device.type == "cuda":
            self._copy, self._arrived = self._copy.to("cpu", non_blocking=True), torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(device))

    def read(self) -> list[float | None]:
        if self._arrived:
            self._arrived.synchronize()
        numbers = iter(self._copy.tolist())
        return [next(numbers) if isinstance(value, Tensor) else value for value in self._values]
