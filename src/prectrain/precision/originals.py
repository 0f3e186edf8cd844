"""The user's fp32 values of the parameters that were rounded to half precision and that no optimizer keeps precise.

They are the reference for the audit, and what a later Trainer or a wider plan starts from. They lie in an unnamed
temporary file, so a frozen base takes no more memory than its half-precision weights. A record belongs to the
parameter's storage, and goes when that does.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from prectrain.base.errors import PrectrainError
from prectrain.base.modules import storage_of

_IN_MEMORY = 2**22  # bytes, below which no file is made

_records = WeakIdKeyDictionary()  # by storage and offset: a Record, or None where an optimizer keeps the precision


class _File:
    def __init__(self) -> None:
        self.data = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (it lives as long as its records)
        weakref.finalize(self, self.data.close)


class Record(NamedTuple):
    file: _File
    offset: int
    shape: torch.Size

    def read(self) -> Tensor:
        value = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        self.file.data.seek(self.offset)
        self.file.data.readinto(value.numpy().reshape(-1).data)
        return value


def write(params: Iterable[Tensor], read: Callable[[Tensor], Tensor]) -> dict[Tensor, Record]:
    """Store what `read` gives for each of `params`, one at a time, and return the records."""
    file, records = _File(), {}
    try:
        for param in params:
            records[param] = Record(file, file.data.tell(), param.shape)
            file.data.write(read(param).detach().cpu().float().contiguous().numpy().reshape(-1).data)
        file.data.flush()
    except OSError as error:
        raise PrectrainError(
            f"The fp32 values of the weights that are not trained do not fit in {tempfile.gettempdir()}: {error}.\n"
            "Set TMPDIR to a larger folder, or cast the model to half precision yourself if you do not need them."
        ) from error
    return records


def attach(param: Tensor, record: Record | None) -> None:
    """Note that `param` was rounded, from the values in `record` if there is one."""
    if (storage := storage_of(param)) is not None:
        _records.setdefault(storage, {})[param.storage_offset()] = record


def keep(values: Mapping[Tensor, Tensor]) -> None:
    """Record the fp32 value from which each parameter has just been set, unless the user gave it in half precision."""
    for param, record in write(filter(was_rounded, values), values.__getitem__).items():
        attach(param, record)


def was_rounded(tensor: Tensor) -> bool:
    """Whether `tensor` is, or is a view of, a parameter that the user gave in a wider dtype."""
    return (storage := storage_of(tensor)) is not None and storage in _records


def record_of(param: Tensor) -> Record | None:
    return _records[param.untyped_storage()].get(param.storage_offset()) if was_rounded(param) else None


def has(param: Tensor) -> bool:
    """Whether `of` may return a value. This reads nothing."""
    return record_of(param) is not None


def of(param: Tensor) -> Tensor | None:
    """Return the fp32 value of a rounded parameter, on its device, unless it has been written to since."""
    if (record := record_of(param)) is None:
        return None
    value = record.read().to(param.device)
    if value.shape == param.shape and torch.equal(value.to(param.dtype), param.detach()):
        return torch.empty_like(param, dtype=torch.float32).copy_(value)  # in its memory format
    attach(param, None)
    return None
