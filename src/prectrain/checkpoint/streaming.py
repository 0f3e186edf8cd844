"""`torch.save` that holds one tensor at a time, and writes each as a CPU tensor.

Widened weights and copies from the device are pickled as placeholders, whose memory is never touched, and made
when their bytes are due. That takes the two private functions of which `torch.save` consists.
"""

import pickle
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.serialization import DEFAULT_PROTOCOL, _open_zipfile_writer, _save

from prectrain.base.tensors import Deferred, map_tensors


def save(state: dict[str, Any], file: BinaryIO) -> None:
    placeholders: dict[int, Tensor] = {}  # by the id of what they stand for, which may have several names
    makers: dict[int, Callable[[], Tensor]] = {}  # by a placeholder's address

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Deferred) and not (isinstance(value, Tensor) and not value.is_cpu):
            return value
        if isinstance(value, Tensor) and (value.layout != torch.strided or type(value) is not Tensor):
            return value.cpu()
        if id(value) not in placeholders:
            placeholder = placeholders[id(value)] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            makers[placeholder.data_ptr()] = value.make if isinstance(value, Deferred) else value.detach
        return placeholders[id(value)]

    class Writer:
        def write_record(self, name: str, data: Any, size: int) -> None:
            if isinstance(data, torch.UntypedStorage) and size and data.data_ptr() in makers:
                data = makers[data.data_ptr()]().cpu().resolve_conj().contiguous().untyped_storage()
            archive.write_record(name, data, size)

    with _open_zipfile_writer(file) as archive:
        _save(map_tensors(stand_in, state, stand_in), Writer(), pickle, DEFAULT_PROTOCOL, False)
