"""The ways in which a plan saves memory without changing the step, and the `memory` setting that asks for them."""

import re
from dataclasses import dataclass

from prectrain.base.errors import PrectrainError, did_you_mean

_WORDS = ("auto", "min", "off")
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?)b?|b)")


@dataclass(frozen=True)
class Savings:
    """How a step is made to fit. It is false if it saves nothing.

    Attributes:
        chunked_loss: whether a large head and its cross entropy are computed in chunks.
        chunk_share: of the head's rows, that a chunk takes if there is room. At 0 the chunks are the smallest.
        recomputed: the names of the blocks that run again in the backward pass. "features[0:4]" is a slice of a
            Sequential.
        micro_batches: the number of parts into which each batch is split.
        shared_draws: whether those parts draw random numbers, and so must share out the whole batch's.
    """

    chunked_loss: bool = False
    recomputed: tuple[str, ...] = ()
    micro_batches: int = 1
    shared_draws: bool = False
    chunk_share: float = 0.0

    def __bool__(self) -> bool:
        return self.chunked_loss or bool(self.recomputed) or self.micro_batches > 1

    def __str__(self) -> str:
        parts = []
        if self.chunked_loss:
            parts.append("the loss in chunks")
        if len(self.recomputed) == 1:
            parts.append(f"1 recomputed block ({self.recomputed[0]})")
        elif self.recomputed:
            parts.append(f"{len(self.recomputed)} recomputed blocks ({self.recomputed[0]} to {self.recomputed[-1]})")
        if self.micro_batches > 1:
            parts.append(f"{self.micro_batches} micro-batches")
        return ", ".join(parts) or "no savings"


def checked_memory(value: object) -> str:
    """Return the `memory` setting as one of its words or a readable size."""
    text = "off" if value is False else str(value).strip()  # YAML reads a bare `off` as false
    if text.lower() in _WORDS:
        return text.lower()
    if budget_of(text):
        return text
    raise PrectrainError(
        f"memory must be 'auto', 'min', 'off' or a size with its unit, such as '6GB' or '500MB', but is {value!r}."
        f"{did_you_mean(value, _WORDS)}"
    )


def budget_of(memory: str) -> int | None:
    """Return the bytes that a setting such as "6GB" or "1.5 GiB" states, or None if it is no size."""
    if not (match := _SIZE.fullmatch(memory.lower())):
        return None
    number, prefix, binary = match.groups()
    return round(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
