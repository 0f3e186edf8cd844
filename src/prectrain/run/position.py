"""Where training stands in its data, and in which data."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from prectrain.base.tensors import count_examples, named_tensors


@dataclass(frozen=True)
class Fingerprint:
    """Enough of a data set to tell it from another, whatever its batch size. None stands for unknown.

    Attributes:
        size: its number of examples.
        digest: of the first example of a pass.
        batch_size: of the first batch of a pass.
    """

    size: int | None = None
    digest: str | None = None
    batch_size: int | None = None

    @classmethod
    def of(cls, source: Any, first_batch: Any) -> "Fingerprint":
        digest = hashlib.sha256()
        for _, tensor in named_tensors(first_batch):
            if tensor.layout == torch.strided and not tensor.is_nested:
                row = torch.atleast_1d(tensor.detach())[:1].cpu().resolve_conj().flatten().clone()
                digest.update(row.view(torch.uint8).numpy())
        return cls(_size(source), digest.hexdigest(), count_examples(first_batch))

    def has_other_size(self, source: Any) -> bool:
        return self.size is not None and _size(source) not in (None, self.size)


def _size(source: Any) -> int | None:
    if isinstance(source, list | tuple):
        return sum(map(count_examples, source))
    is_indexed = isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)
    return (
        len(source.dataset)
        if is_indexed and source.batch_sampler is not None and hasattr(source.dataset, "__len__")
        else None
    )


@dataclass
class Position:
    """Where training stands in its data.

    A position is found again by drawing the same random numbers, and dropping the batches already used.
    """

    taken: int = 0  # batches of this epoch, on each rank
    examples: int = 0  # in those, on all ranks
    data: Fingerprint = field(default_factory=Fingerprint)
    exhausted: bool = False
    starts: list[dict[str, Any]] = field(default_factory=list)  # the generators at the start of each epoch
    draws: dict[int, torch.Tensor] = field(default_factory=dict)  # torch's generator before certain batches
    generators: list[torch.Tensor] | None = None  # these three are set only by a checkpoint
    loader: Any = None
    split: Any = None
