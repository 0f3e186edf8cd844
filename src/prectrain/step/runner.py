"""How the forward and backward passes of the user's code are executed."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.base.modules import Patch, entry_modules
from prectrain.repair.compiling import compiled, prepare_tracer
from prectrain.step.scope import Scope


class Runner:
    """Runs passes eagerly.

    The first pass of training and the first of evaluation are *checked*: they may wait for the device and read
    values, and they find the repairs. The others are *fast*, and never wait.

    Attributes:
        eagerly: set while an audit watches the passes, which must then run in Python, operation by operation.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope, self.eagerly = scope, False
        self._checked: set[bool] = set()  # the grad modes that have had their checked pass

    def run(self, method: Callable[[Any], Any], batch: Any) -> Any:
        """Return `method(batch)`, run under the policy."""
        with self.forward():
            return method(batch)

    def forward(self) -> AbstractContextManager[None]:
        """Return a context that runs its block under the policy."""
        training, self.scope.report.audited = torch.is_grad_enabled(), self.eagerly
        if training in self._checked and not self.scope.needs_eager(training):
            return self.scope.forward(False, () if self.eagerly else self._fast_patches())
        return self.scope.forward(True) if self.scope.depth else self._checked_pass(training)

    @contextmanager
    def _checked_pass(self, training: bool) -> Iterator[None]:
        with self.scope.forward(True):
            yield
        self._checked.add(training)

    def check_next(self) -> None:
        """Have the next pass be a checked one, which hooks can see into."""
        self._checked.clear()

    def _fast_patches(self) -> Sequence[Patch]:
        return ()

    def backward(
        self, loss: Tensor, gradient: Tensor, inputs: Sequence[Tensor] | None, retain: bool = False
    ) -> None:
        self.scope.backward(loss, gradient, inputs, retain)


class CompiledRunner(Runner):
    """In fast passes, runs each outermost module that has a forward through `torch.compile`."""

    def __init__(self, scope: Scope, options: Mapping[str, Any]) -> None:
        super().__init__(scope)
        known = set(inspect.signature(torch.compile).parameters) - {"model"}
        for key in set(options) - known:
            raise PrectrainError(f"torch.compile has no option {key!r}.{did_you_mean(key, known)}")
        self.options = options
        prepare_tracer(scope.rulebook)
        scope.rulebook.bounds.records = True  # a compiled kernel aborts on a bad id on the CPU too
        self._patches: list[Patch] = []

    def _fast_patches(self) -> Sequence[Patch]:
        if not self._patches:
            assigns = any(repair.op == "indexed assignment" for repair in self.scope.report.repairs)
            self._patches = [
                # The private attribute that Module.compile sets for good.
                (module, "_compiled_call_impl", compiled(_call_of(module), self.options, assigns))
                for module in entry_modules(self.scope.plan.roots.values())
            ]
        return self._patches

    def backward(
        self, loss: Tensor, gradient: Tensor, inputs: Sequence[Tensor] | None, retain: bool = False
    ) -> None:
        try:
            super().backward(loss, gradient, inputs, retain)
        except RuntimeError as error:
            if "double backward" not in str(error):
                raise
            raise PrectrainError(
                "This loss differentiates through a gradient, as a gradient penalty does, and "
                "torch.compile cannot do that. Set compile=False."
            ) from error


def _call_of(module: nn.Module) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    return call
