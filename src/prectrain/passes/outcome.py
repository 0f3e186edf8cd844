"""A step that can be run again under another plan, and what comes of such a trial."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from prectrain.base.types import StepMethod
from prectrain.precision.plan import Plan


class MicroBatch(NamedTuple):
    batch: object  # on any device
    share: float = 1.0  # of the step's gradient


class Step(NamedTuple):
    """The passes of one step: `method` on each micro-batch. Unless `training`, they run without gradients."""

    method: StepMethod
    micro_batches: Sequence[MicroBatch]
    training: bool = True
    weigh: Callable[[object], float | None] = lambda batch: 1.0  # a batch's loss weight, or None for a summed loss
    moved: bool = False  # whether the batches have been through `to_device`
    logs: bool = False  # whether a result is all that `method` logged and returned, by name


@dataclass(frozen=True)
class Outcome:
    """What a trial found on this rank.

    Attributes:
        loss: in fp32, the sum over the micro-batches, each times its share, of what went into `backward`, or
            without gradients, of the loss that was returned. None if there was none.
        grads: by parameter name, without the loss scale and in fp32 at least.
        buffers: by name, as the passes left them.
        results: what `method` returned for each micro-batch, detached.
        written: the names of the parameters that the passes wrote to, as they do to a momentum teacher's.
        in_stages: whether a backward pass followed an update, as in a GAN, or an update took a closure.
        peak: the most bytes that the passes held at once, on top of what was there before them, if asked for.
    """

    loss: Tensor | None
    grads: dict[str, Tensor]
    buffers: dict[str, Tensor]
    results: list[object]
    written: list[str]
    in_stages: bool
    peak: int | None


class Trial(Protocol):
    def __call__(
        self,
        step: Step,
        plan: Plan,
        *,
        scale: float | None = None,
        keep: Callable[[str, Tensor], Tensor] | None = None,
        around: AbstractContextManager[object] | None = None,
        compiled: bool = False,
        measure: bool = False,
    ) -> Outcome:
        """Run a step's passes under `plan`, from the model's state and the random state as they are. Change nothing.

        A weight that `plan` stores in another dtype is converted at each use, from the best precision held. No
        optimizer steps, nothing is logged, and no callback is called. The user's code may hold collectives, so
        call this on every rank. An error of the passes is raised, after all is put back.

        Args:
            scale: the loss scale. By default the run's if `plan` has fp16 gradients, and otherwise 1.
            keep: a linear function of a parameter's name and gradient, such as a sample of it. Only what it returns
                is kept, and each gradient is freed as soon as it is made.
            around: entered around the passes, as to watch them.
            compiled: whether to run through the run's compiler, if it has one and `plan` is the run's own.
                Nothing can watch compiled code, so an eager trial has to come first, which
                finds the parameters to save.
            measure: whether to count the peak.
        """
