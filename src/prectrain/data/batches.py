"""A loader that fetches a whole batch at once, in an order that only its seed and the epoch decide."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

import torch
from torch.utils.data import Dataset, default_collate

from prectrain.base.errors import PrectrainError, whole_number

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
Pair = tuple[torch.Tensor, torch.Tensor]  # inputs and targets
Keywords = dict[str, torch.Tensor]  # the arguments of a Hugging Face model


class Fitted(TypedDict, total=False):
    """What the training data decided. A checkpoint stores it, so that new data is read the same way without it."""

    classes: list[str]  # the name of each of the model's outputs
    problem: str  # classification, multi_label or regression
    target_scale: list[list[float]] | None  # the mean and standard deviation of each regression target
    value_ranges: dict[str, list[float]]  # black and white in images of 16 or 32 bits
    chat: bool  # whether prompts go through the chat template


def attribute(split: object, name: str) -> Any:
    """Return one of the attributes that `Batches` lists, from a split or from its dataset, or None."""
    found = (getattr(owner, name, None) for owner in (split, getattr(split, "dataset", None)))
    return next((value for value in found if value is not None), None)


def check_predict_only(new_data: object, fitted: Fitted | None) -> Fitted:
    if new_data is None or not fitted or "classes" not in fitted:
        raise PrectrainError("predict_only needs new data, such as `predict`, and the model's classes in `fitted`.")
    return fitted


def hold_out(items: Sequence[T], fraction: float) -> list[T]:
    """Return `fraction` of `items`, evenly spaced and never all of them: the same ones whatever the seed."""
    count = min(round(len(items) * check_fraction(fraction)), len(items) - 1)
    return [items[(index + 1) * len(items) // count - 1] for index in range(count)]


def check_fraction(value: float) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise PrectrainError(f"data.val_fraction must be at least 0 and below 1, but is {value!r}.")
    return value


def order_seed(seed: int | None) -> int:
    """Return `seed`, or without one that of the last `torch.manual_seed`."""
    return torch.initial_seed() if seed is None else whole_number("data.seed", seed, least=0)


class Batches(Generic[T]):
    """Yields `fetch(indices)` for batches of indices below `count`.

    The order never draws on torch's random stream, so it is the same whatever the model and the policy.

    Attributes:
        first_seed: shuffles the first epoch. Each later epoch takes the next number.
        classes: the name of each label, where the data has names.
        fitted: what the training data decided.
        items: what each example was read from, such as its file.
        rows: the cells of each example that came from a table, by column.
        tokenizer: what made the tokens, to be exported with the model.
    """

    classes: Sequence[str] | None = None
    fitted: Fitted | None = None
    items: Sequence[str] | None = None
    rows: Sequence[dict[str, object]] | None = None
    tokenizer: PreTrainedTokenizerBase | None = None

    def __init__(
        self,
        fetch: Callable[[torch.Tensor], T],
        count: int,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        self.fetch, self.count, self.shuffle = fetch, count, shuffle
        self.batch_size = whole_number("data.batch_size", batch_size)
        self.first_seed = order_seed(seed) * 2654435761  # the odd factor keeps near seeds' epochs apart
        self.epoch = 0

    @classmethod
    def of_dataset(cls, dataset: Dataset[object], batch_size: int, shuffle: bool) -> Batches[T]:
        """Batch a map-style Dataset."""

        def fetch(indices: torch.Tensor) -> T:
            return default_collate([dataset[index] for index in indices.tolist()])

        batches = cls(fetch, len(dataset), batch_size, shuffle)  # type: ignore[arg-type]
        batches.classes = getattr(dataset, "classes", None)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Passes after it count on from there."""
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self.count // self.batch_size)

    def __iter__(self) -> Iterator[T]:
        order = torch.arange(self.count)
        if self.shuffle:
            generator = torch.Generator().manual_seed((self.first_seed + self.epoch) % 2**32)  # it keeps 32 bits
            order = torch.randperm(self.count, generator=generator)
        self.epoch += 1
        return map(self.fetch, order.split(self.batch_size) if self.count else ())
