"""Bringing batches to the device."""

from typing import Any

import torch
from torch import Tensor

from prectrain.base.device import held_dtype, move
from prectrain.base.errors import notice
from prectrain.base.tensors import map_tensors


class Mover:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._warned = False

    def move(self, batch: Any) -> Any:
        return map_tensors(self._move_tensor, batch, self._move_object)

    def _move_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        if held_dtype(tensor.dtype, self.device) != tensor.dtype and not self._warned:
            self._warned = True
            notice(f"{self.device.type} has no double precision, so such tensors in batches become 32-bit.")
        return move(tensor, self.device)

    def _move_object(self, value: Any) -> Any:
        """Batch classes of other libraries, such as graphs, know how to move themselves."""
        return value.to(self.device) if callable(getattr(value, "to", None)) else value
