"""Everything that is switched on around the user's code, and off again after it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward

from prectrain.base.device import tf32
from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.modules import Patch, dotted, patched
from prectrain.base.tensors import named_tensors
from prectrain.precision.calls import autocast
from prectrain.precision.emulation import emulate, sum_in_fp32
from prectrain.precision.plan import Plan
from prectrain.precision.rules import in_region
from prectrain.repair.compiling import prepare_tracer
from prectrain.repair.fixes import ATTENTION_MASK_ADVICE
from prectrain.repair.mode import PrecisionMode
from prectrain.repair.reporter import Reporter

_NOTHING = nullcontext()


class Scope:
    """Runs forward and backward passes as a plan says. The modules are changed only inside its blocks."""

    def __init__(self, plan: Plan, report: Reporter, loss: nn.Module | None = None) -> None:
        self.plan, self.report = plan, report
        self.device_type = plan.device.type
        weights = {
            id(param): plan.weight_dtypes[dotted(prefix, name)]
            for prefix, root in plan.roots.items()
            for name, param in root.named_parameters()
            if dotted(prefix, name) in plan.weight_dtypes
        }
        self.mode = PrecisionMode(plan, weights, self.report)
        self._has_mode = self.mode.repair or self.mode.half
        self._patches = list(self._module_patches(loss))
        self.depth = self._sessions = 0
        self.saw_fp16_gradient = False
        if "torch._dynamo" in sys.modules:  # the user may have compiled a part of the model
            prepare_tracer()

    def _module_patches(self, loss: nn.Module | None) -> Iterator[Patch]:
        regions = {} if loss is None or not self.mode.half else {loss: torch.float32}
        for prefix, root in self.plan.roots.items():
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
                if name in self.plan.regions:
                    regions[module] = self.plan.regions[name]
                if isinstance(module, nn.RNNBase) and self._has_mode:
                    yield module, "check_input", _shape_check(module)
        for module, compute in regions.items():
            # Around the private _call_impl rather than forward, so that the module's hooks are inside too.
            # It is a bound method, so that a deepcopy made during a step calls its own weights.
            region = in_region(nn.Module._call_impl, self.device_type, compute)
            if compute == torch.float16 and not self.plan.loss_scaling:
                region = self._starting_scaling(region)
            yield module, "_call_impl", MethodType(region, module)

    def _starting_scaling(self, region: Callable[..., Any]) -> Callable[..., Any]:
        """Only running a frozen fp16 module shows whether gradients pass through it, as for a perceptual loss."""

        def call(*args: Any, **kwargs: Any) -> Any:
            result = region(*args, **kwargs)
            if not torch.compiler.is_compiling() and not self.saw_fp16_gradient:
                self.saw_fp16_gradient = any(tensor.requires_grad for _, tensor in named_tensors(result))
            return result

        return call

    @contextmanager
    def session(self) -> Iterator[None]:
        """Hold the process-wide settings. Opening one around many steps spares each of them the cost."""
        with ExitStack() as stack:
            if not self._sessions:
                if self.device_type == "cuda":
                    stack.enter_context(torch.cuda.device(self.plan.device))
                    stack.enter_context(tf32(self.plan.policy.tf32))
                if self.device_type == "cpu" and self.plan.policy.emulate != "never":
                    stack.enter_context(emulate(self.plan.emulated))
                    stack.enter_context(sum_in_fp32(self.plan.halves))
            self._sessions += 1
            try:
                yield
            finally:
                self._sessions -= 1

    def forward(self, checked: bool, patches: Sequence[Patch] = ()) -> AbstractContextManager[None]:
        """Return a context that runs its block under the policy. A `checked` pass may wait for the device."""
        return _Forward(self, checked, patches)

    def computing_in(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return autocast(self.device_type, dtype) if self.mode.half else _NOTHING

    def backward(self, loss: Tensor, gradient: Tensor, inputs: Sequence[Tensor] | None, retain: bool) -> None:
        """Backpropagate with the plan and the repairs on, for checkpointed blocks and custom functions.

        Call it with the mode lifted. The mode would intercept `torch.autograd.backward`, which would then run
        without it, so this calls the private function behind that. It also saves 3% of a small model's step.
        """
        with (
            _NOTHING if self._sessions else self.session(),
            patched(self._patches) if self._patches and not self.depth else _NOTHING,
            self.computing_in(torch.float32),
            self.mode if self._has_mode else _NOTHING,
        ):
            _engine_run_backward(
                (loss,),
                (gradient,),
                retain,
                False,
                tuple(inputs or ()),
                allow_unreachable=True,
                accumulate_grad=True,
            )


class _Forward:
    """A class rather than a generator with an ExitStack, which costs a small model several percent."""

    def __init__(self, scope: Scope, checked: bool, patches: Sequence[Patch]) -> None:
        self.scope, self.checked, self.patches = scope, checked, patches
        self.entered: list[AbstractContextManager[Any]] = []

    def __enter__(self) -> None:
        scope = self.scope
        contexts: list[AbstractContextManager[Any]] = [scope.computing_in(scope.plan.compute)]
        if not scope.depth:
            scope.report.careful = self.checked
            patches = [*scope._patches, *self.patches]
            if not scope._sessions:
                contexts.append(scope.session())
            if patches:
                contexts.append(patched(patches))
            if scope._has_mode:
                contexts.append(scope.mode)
        scope.depth += 1
        try:
            for context in contexts:
                context.__enter__()
                self.entered.append(context)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope = self.scope
        while self.entered:
            self.entered.pop().__exit__(None, None, None)
        scope.depth -= 1
        if (
            isinstance(error, AssertionError)
            and scope.mode.repair
            and "only bool and floating types of" in str(error)
        ):
            # nn.MultiheadAttention checks its masks before any call that the mode could see.
            found = f"An attention layer called from {user_line(error)} got an integer mask ({error})."
            raise PrectrainError(f"{found}\n{ATTENTION_MASK_ADVICE}") from error


def _shape_check(rnn: nn.RNNBase) -> Callable[..., None]:
    """An RNN refuses an input of another dtype in Python, before the mode can cast it."""

    def check_input(input: Tensor, batch_sizes: Tensor | None) -> None:
        like = torch.empty(input.shape, dtype=next(rnn.parameters()).dtype, device="meta")
        type(rnn).check_input(rnn, like, batch_sizes)

    return check_input
