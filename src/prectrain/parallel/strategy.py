"""How a model is spread over the ranks. This base class is the single process, in which it is not."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from prectrain.base.types import StepMethod
from prectrain.parallel.world import World
from prectrain.precision.plan import Plan

Backward = Callable[[Sequence[Tensor] | None], None]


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

    def follow(self, params: Callable[[], list[Tensor]], optimizers: int) -> None:
        """Learn how to find the parameters that the optimizers hold, and how many optimizers there are."""
        self.params, self.optimizers = params, optimizers

    def gathering(self, method: StepMethod) -> StepMethod:
        """Return a step method such that any part of the model may be called in it."""
        return method

    def backward(self, run: Backward, inputs: Sequence[Tensor] | None, last: bool, overlap: bool) -> None:
        """Have `run` backpropagate into `inputs`, or all parameters. `last` ends an accumulation step.

        With `overlap`, the all-reduce may begin meanwhile.
        """
        run(inputs)

    def all_reduce(self, before_step_of: str | None = None) -> None:
        """Make each gradient its mean over the ranks, unless it is already.

        All ranks must call this before the step of the same optimizer. Any may also call it earlier.
        """

    def abandon_step(self) -> None:
        """Forget a step that an error on some rank has cut short."""

    def total_norms(self, norms: Tensor, params: Collection[Tensor]) -> Tensor:
        """Return the norms of whole gradients, given those of this rank's parts."""
        return norms

    def after_step(self, buffers: Callable[[], list[Tensor]]) -> None:
        """Keep the ranks' buffers alike."""

    @contextmanager
    def suspended(self, precise: Callable[[Tensor], Tensor]) -> Iterator[Mapping[Tensor, Tensor]]:
        """Have the model run as in one process. Yield the whole value of each sharded weight in it, on the host."""
        yield {}

    @contextmanager
    def resharding(self, plan: Plan) -> Iterator[None]:
        """Have the whole model on every rank for the block, and then shard it for `plan`, into new `shards`."""
        yield

    def release(self) -> None:
        """Drop what the passes so far have gathered."""

    def local(self, tensor: Tensor, param: Tensor) -> Tensor:
        """Return this rank's part of a whole tensor that goes with `param`."""
        return tensor

    def spread(self, tensor: Tensor, param: Tensor) -> Tensor:
        """Return a rank's part of a tensor that goes with `param` as a DTensor, if `param` is a shard."""
        return tensor
