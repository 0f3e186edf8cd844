"""Bringing batches to the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prectrain.base.device import held_dtype, move
from prectrain.base.errors import notice
from prectrain.base.tensors import map_tensors


class Mover:
    """Moves tensors, and objects that have a `to`. NumPy arrays of numbers become tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._warned = False
        self._converts = True
        self._arrays: dict[int, Any] = {}  # of the latest batch, by the id of the tensor that each became

    def move(self, batch: Any) -> Any:
        self._arrays = {}
        return map_tensors(self._move_tensor, batch, self._move_object)

    def with_arrays(self, batch: Any) -> Any | None:
        """Return a moved batch with its arrays again, and leave arrays alone from now on. None if it had none."""
        arrays, self._arrays = self._arrays, {}
        restored = map_tensors(lambda tensor: arrays.get(id(tensor), tensor), batch)
        self._converts &= restored is batch
        return None if restored is batch else restored

    def _move_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        if held_dtype(tensor.dtype, self.device) != tensor.dtype and not self._warned:
            self._warned = True
            notice(f"{self.device.type} has no double precision, so such tensors in batches become 32-bit.")
        return move(tensor, self.device)

    def _move_object(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc" and self._converts:
            tensor = self._move_tensor(
                torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            )
            self._arrays[id(tensor)] = value
            return tensor
        # Batch classes of other libraries, such as graphs, know how to move themselves.
        return value.to(self.device) if callable(getattr(value, "to", None)) else value
