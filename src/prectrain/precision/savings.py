"""The ways in which a plan saves memory without changing the step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Savings:
    """Attributes:
    chunked_loss: whether a large head and its cross entropy are computed in chunks.
    recomputed: the names of the blocks that run again in the backward pass.
    micro_batches: the number of parts into which each batch is split.
    """

    chunked_loss: bool = False
    recomputed: tuple[str, ...] = ()
    micro_batches: int = 1
