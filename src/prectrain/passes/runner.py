"""How the forward and backward passes of the user's code are executed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError
from prectrain.base.types import Batch, StepMethod
from prectrain.passes.compiler import Compiler
from prectrain.passes.context import PrecisionContext


class Runner:
    """Runs passes in Python, through a compiler if it has one.

    The first pass of training and the first of evaluation are *checked*: they are not compiled, they may wait for
    the device and read values, and they find the repairs. The others are *fast*, and never wait.

    Attributes:
        unverified: the fast paths that `verification.verify` has still to compare, with the steps that it has tried.
        holds_compiler: whether training passes are not to be compiled until then.
    """

    def __init__(self, context: PrecisionContext, compiler: Compiler | None = None) -> None:
        self.context, self.compiler = context, compiler
        self.holds_compiler = False
        self.unverified = {
            name: 0 for name, is_on in (("fp8", context.plan.fp8_layers), ("compile", compiler)) if is_on
        }
        self._checked: set[bool] = set()  # the grad modes that have had their checked pass

    def run(self, method: StepMethod, batch: Batch) -> Any:
        """Return `method(batch)`, run under the policy. `method` is one of the Trainer's."""
        with self.forward(getattr(method, "__self__", None)):
            return method(batch)

    def train(self, method: StepMethod, batch: Batch, last: bool, logged: dict[str, Any]) -> Any:
        """Run a training pass, which logs to `logged`, and may be the `last` of its accumulation step."""
        with self.forward(getattr(method, "__self__", None), batch):
            return method(batch)

    def forward(self, trainer: object = None, batch: object = None) -> AbstractContextManager[None]:
        """Return a context that runs its block under the policy. `batch` is that of an eager `train_step`."""
        training = torch.is_grad_enabled()
        if training not in self._checked or self.context.needs_eager(training):  # `is_fast`, with one call less
            return self.context.forward(True) if self.context.depth else self._checked_pass(training)
        if self.compiler is None or not self.may_compile(training):
            return self.context.forward(False, (), batch)
        return self.context.forward(False, self.compiler.patches(trainer))

    def may_compile(self, training: bool) -> bool:
        return self.compiler is not None and not (training and self.holds_compiler) and self.is_fast(training)

    def is_fast(self, training: bool) -> bool:
        return training in self._checked and not self.context.needs_eager(training)

    @contextmanager
    def _checked_pass(self, training: bool) -> Iterator[None]:
        with self.context.forward(True):
            yield
        self._checked.add(training)

    def check_next(self) -> None:
        """Have the next pass be a checked one, which hooks can see into."""
        self._checked.clear()
        self.context.invalidate()

    def settings_changed(self) -> None:
        self.context.invalidate()

    def backward(self, loss: Tensor, gradient: Tensor, inputs: Sequence[Tensor] | None, retain: bool = False) -> None:
        try:
            self.context.backward(loss, gradient, inputs, retain)
        except RuntimeError as error:
            if self.compiler is None or "double backward" not in str(error):
                raise
            raise PrectrainError(
                "This loss differentiates through a gradient, as a gradient penalty does, and "
                "torch.compile cannot do that. Set compile=False."
            ) from error

    # What only a runner that replays passes needs to know.

    def around_backward(self, call: Callable[[Tensor], None], loss: Tensor) -> None:
        """`call` is the host's part of the Trainer's `backward`, which calls this runner's."""
        call(loss)

    def around_step(self, call: Callable[[], Any]) -> Any:
        return call()
