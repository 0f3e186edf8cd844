"""A loader that fetches a whole batch at once, in an order that only its seed and the epoch decide."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import default_collate

from prectrain.base.errors import whole_number

Splits = dict[str, "Batches"]


class Batches:
    """Yields `fetch(indices)` for batches of indices below `count`.

    The order never draws on torch's random stream, so it is the same whatever the model and the policy.
    Without a `seed` it follows the last `torch.manual_seed`.
    """

    def __init__(
        self,
        fetch: Callable[[torch.Tensor], Any],
        count: int,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        self.fetch, self.count, self.shuffle = fetch, count, shuffle
        self.batch_size = whole_number("data.batch_size", batch_size)
        self.seed = torch.initial_seed() if seed is None else whole_number("data.seed", seed, least=0)
        self.epoch = 0

    @classmethod
    def of_dataset(cls, dataset: Any, batch_size: int, shuffle: bool) -> "Batches":
        """Batch a map-style Dataset."""

        def fetch(indices: torch.Tensor) -> Any:
            return default_collate([dataset[index] for index in indices.tolist()])

        return cls(fetch, len(dataset), batch_size, shuffle)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Passes after it count on from there."""
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self.count // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        order = torch.arange(self.count)
        if self.shuffle:
            # The generator keeps 32 bits of its seed. The odd factor keeps near seeds' epochs apart.
            generator = torch.Generator().manual_seed((self.seed * 2654435761 + self.epoch) % 2**32)
            order = torch.randperm(self.count, generator=generator)
        self.epoch += 1
        return map(self.fetch, order.split(self.batch_size) if self.count else ())
