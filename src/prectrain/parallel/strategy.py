"""How a model is spread over the ranks. This base class is the single process, in which it is not."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from prectrain.parallel.world import World


class Strategy:
    """What happens around a backward pass, and how a rank's tensors relate to the whole ones.

    Attributes:
        shards: by parameter name, this rank's shard as a plain parameter that shares its memory.
        global_of: the DTensor that the model holds for each of those.
        overlap: whether gradients may be exchanged by hooks during the backward pass. The same on all ranks.
    """

    def __init__(self, world: World) -> None:
        self.world, self.overlap = world, True
        self.shards: dict[str, Any] = {}
        self.global_of: dict[Tensor, Any] = {}

    def follow(self, optimizers: int, closures: bool) -> None:
        """Learn how many optimizers there are, and whether one repeats the passes inside its step."""

    def gathering(self, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a step method such that any part of the model may be called in it."""
        return method

    def backward(
        self,
        run: Callable[[Sequence[Tensor] | None], None],
        inputs: Sequence[Tensor] | None,
        params: Collection[Tensor],
        last: bool,
        sums: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        """Have `run` backpropagate into `inputs`, or all `params`. `last` marks the end of a window.

        `sums` are the window's half-precision gradients so far, where those are added up in fp32.
        """
        run(inputs)

    def after_backward(self, sums: Mapping[Tensor, Tensor]) -> None:
        """Learn that the pass's half-precision gradients have been moved into `sums`."""

    def abandon_step(self) -> None:
        """Forget a step that an error on some rank has cut short."""

    def reduce(self, params: Sequence[Tensor], grads: dict[Tensor, Tensor]) -> None:
        """Make `grads` the mean over the ranks, where the backward pass has not."""

    def total_norms(self, norms: Tensor, params: Collection[Tensor]) -> Tensor:
        """Return the norms of whole gradients, given those of this rank's parts."""
        return norms

    def after_step(self, buffers: Callable[[], list[Tensor]]) -> None:
        """Keep the ranks' buffers alike."""

    @contextmanager
    def suspended(self, precise: Callable[[Tensor], Tensor]) -> Iterator[Mapping[Tensor, Tensor]]:
        """Have the model run as in one process. Yield the whole value of each sharded weight in it, on the host."""
        yield {}

    def release(self) -> None:
        """Drop what the passes so far have gathered."""

    def local(self, tensor: Tensor, param: Tensor) -> Tensor:
        """Return this rank's part of a whole tensor that goes with `param`."""
        return tensor

    def spread(self, tensor: Tensor, param: Tensor) -> Tensor:
        """Return a rank's part of a tensor that goes with `param` as a DTensor, if `param` is a shard."""
        return tensor
