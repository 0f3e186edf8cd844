"""What `compile=True` hands to `torch.compile`."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from prectrain.base.errors import PrectrainError, did_you_mean, warn
from prectrain.base.modules import Patch, entry_modules
from prectrain.base.torch_internals import CALL, COMPILED_CALL, graph_break_error
from prectrain.base.types import Options
from prectrain.passes.context import PrecisionContext
from prectrain.rules.compiling import compiled

Function = Callable[..., object]


class Compiler:
    """Compiles `compute_loss` as a whole, and each outermost module for the calls from elsewhere.

    With the loss in the model's graph, the cast of the output to fp32 is fused into it, so logits are never copied.

    Attributes:
        by_block: whether the memory savings compile each block themselves, so that nothing is put in place.
    """

    def __init__(self, context: PrecisionContext, options: Options, required: bool = True) -> None:
        """If it is `required`, compiled code that fails or differs from the eager code is an error."""
        known = set(inspect.signature(torch.compile).parameters) - {"model"}
        for key in set(options) - known:
            raise PrectrainError(f"torch.compile has no option {key!r}.{did_you_mean(key, known)}")
        self.context, self.options, self.required = context, options, required
        context.prepare_compiler()
        self.by_block = False
        self._modules: list[Patch] = []
        self._loss: Function | None = None

    @property
    def makes_cuda_graphs(self) -> bool:
        by_option = (self.options.get("options") or {}).get("triton.cudagraphs")
        by_mode = self.options.get("mode") in ("reduce-overhead", "max-autotune")
        return bool(by_option or by_mode or self.options.get("backend") == "cudagraphs")

    def compile(self, function: Function) -> Function:
        """`function` is a plain Python function, which is compiled with the repairs found so far."""
        assigns = any(repair.op == "indexed assignment" for repair in self.context.report.repairs)
        return compiled(function, self.options, assigns)

    def patches(self, trainer: object) -> list[Patch]:
        """Return what puts the compiled functions in place for one pass."""
        if self.by_block:
            return []
        if not self._modules:
            modules = entry_modules(self.context.plan.roots.values())
            self._modules = [(module, COMPILED_CALL, self.compile(_call_of(module))) for module in modules]
            self._loss = self.compile(_call)
        if self._loss is None or (compute_loss := getattr(trainer, "compute_loss", None)) is None:
            return self._modules
        return [*self._modules, (trainer, "compute_loss", partial(self._compute_loss, compute_loss))]

    def _compute_loss(self, compute_loss: Function, *args: object, **kwargs: object) -> object:
        if self._loss is not None:
            try:
                return self._loss(compute_loss, *args, **kwargs)
            except graph_break_error() as error:  # only under fullgraph, and before anything has run
                self._loss, reason = None, str(error).partition("\n")[0]
                warn(f"compute_loss does not fit in one graph, so only the model is compiled: {reason}")
        return compute_loss(*args, **kwargs)


def _call(function: Function, /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


def _call_of(module: nn.Module) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        return getattr(module, CALL)(*args, **kwargs)

    return call
