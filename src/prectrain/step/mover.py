"""Bringing batches to the device."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from prectrain.base.device import held_dtype, move
from prectrain.base.errors import notice
from prectrain.base.modules import patched
from prectrain.base.tensors import map_tensors

_WORTH_A_STREAM = 2**20  # bytes. Changing streams takes the host longer than a smaller copy takes the GPU.


class Mover:
    """Moves tensors, and objects that have a `to`. NumPy arrays of numbers become tensors.

    The host runs ahead of a GPU, so a batch is pinned and copied while the step before it is computed.

    No batch is fetched early for that, which would change what a checkpoint has to restore.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._warned = False
        self._stream: torch.cuda.Stream | None = None

    def pinning_ahead(self, loader: Any) -> AbstractContextManager[None]:
        """Return a context in which a loader with workers starts a thread that pins its batches as they arrive."""
        # torch's pinning may change the containers of another collate function.
        has_workers = isinstance(loader, DataLoader) and loader.num_workers and loader.collate_fn is default_collate
        return patched([(loader, "pin_memory", True)] if has_workers and self.device.type == "cuda" else [])

    def move(self, batch: Any) -> Any:
        return map_tensors(self._move_tensor, batch, self._move_object)

    def _move_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        if held_dtype(tensor.dtype, self.device) != tensor.dtype and not self._warned:
            self._warned = True
            notice(f"{self.device.type} has no double precision, so such tensors in batches become 32-bit.")
        is_plain = self.device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided
        if is_plain and not tensor.is_nested and not tensor.requires_grad and tensor.nbytes >= _WORTH_A_STREAM:
            return self._copy_beside_compute(tensor)
        return move(tensor, self.device)

    def _copy_beside_compute(self, tensor: Tensor) -> Tensor:
        if self._stream is None:
            self._stream = torch.cuda.Stream(self.device)
        with torch.cuda.stream(self._stream):
            moved = move(tensor, self.device)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._stream)
        moved.record_stream(compute)  # or its memory could take the next batch while this one is still read
        return moved

    def _move_object(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return self._move_tensor(torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C")))
        # Batch classes of other libraries, such as graphs, know how to move themselves.
        return value.to(self.device) if callable(getattr(value, "to", None)) else value
