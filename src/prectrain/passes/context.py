"""Everything that is switched on around the user's code, and off again after it."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward

from prectrain.base.device import tf32
from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.modules import Patch, patched
from prectrain.base.tensors import named_tensors
from prectrain.precision import fp8
from prectrain.precision.calls import autocast
from prectrain.precision.emulation import emulate, sum_in_fp32
from prectrain.precision.plan import Plan
from prectrain.precision.rules import in_region
from prectrain.rules.compiling import prepare_tracer
from prectrain.rules.fixes import ATTENTION_MASK_ADVICE
from prectrain.rules.mode import PrecisionMode
from prectrain.rules.reporter import Reporter
from prectrain.rules.rulebook import Rulebook

NOTHING = nullcontext()
_INTEGER_MASK = "only bool and floating types of"


class Scope:
    """Runs forward and backward passes as a plan says. The modules are changed only inside its blocks."""

    def __init__(self, plan: Plan, report: Reporter, loss: nn.Module | None = None) -> None:
        self.plan, self.report = plan, report
        self.device_type = plan.device.type
        self.rulebook = Rulebook(plan, report)
        self.mode = PrecisionMode(self.rulebook)
        self._half = bool(plan.halves)
        self._has_mode = self.rulebook.repairs or self._half or bool(plan.policy.fp32_ops)
        self._patches = list(self._module_patches(loss))
        self.depth = self._sessions = self._own_passes = 0
        self.saw_fp16_gradient = False
        if "torch._dynamo" in sys.modules:  # the user may have compiled a part of the model
            prepare_tracer(self.rulebook)

    def _module_patches(self, loss: nn.Module | None) -> Iterator[Patch]:
        regions = {} if loss is None or not self._half else {loss: torch.float32}
        for prefix, root in self.plan.roots.items():
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
                if name in self.plan.regions:
                    regions[module] = self.plan.regions[name]
                if isinstance(module, nn.RNNBase) and self._has_mode:
                    yield module, "check_input", _shape_check(module)
        if self.plan.fp8_layers:
            forward = fp8.linear_forward(fp8.is_emulated(self.plan.device, self.plan.policy.emulate))
            yield from ((layer, "forward", MethodType(forward, layer)) for layer in set(self.plan.fp8_layers.values()))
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
        """Hold the process-wide settings around many passes. At the end, raise for any bad id among them."""
        _remove_idle_kernels()
        try:
            with self._settings():
                yield
        finally:
            _remove_idle_kernels()
        if not self._sessions:
            self.rulebook.frozen.look()  # which leaves no mark on the weights
        self.rulebook.bounds.raise_recorded()

    @contextmanager
    def _settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._sessions:
                if self.device_type == "cuda":
                    stack.enter_context(torch.cuda.device(self.plan.device))
                    stack.enter_context(tf32(self.plan.policy.tf32))
                for kernels, dtypes in self._kernels():
                    stack.enter_context(kernels(dtypes))
            self._sessions += 1
            try:
                yield
            finally:
                self._sessions -= 1

    def _kernels(self) -> list[tuple[Any, tuple[torch.dtype, ...]]]:
        if self.device_type != "cpu" or self.plan.policy.emulate == "never":
            return []
        return [each for each in ((emulate, self.plan.emulated), (sum_in_fp32, self.plan.halves)) if each[1]]

    def _own_settings(self) -> AbstractContextManager[None]:
        """The settings for one pass outside any session. After a few, it is a loop of the user's own."""
        self._own_passes += 1
        if self._own_passes == 4:
            for kernels, _ in self._kernels():
                kernels.keep_for(self)
        return self._settings()

    def forward(self, checked: bool, patches: Sequence[Patch] = ()) -> AbstractContextManager[None]:
        """Return a context that runs its block under the policy. A `checked` pass may wait for the device."""
        return _Forward(self, checked, patches)

    def computing_in(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return autocast(self.device_type, dtype) if self._half else NOTHING

    def backward(self, loss: Tensor, gradient: Tensor, inputs: Sequence[Tensor] | None, retain: bool) -> None:
        """Backpropagate with the plan and the repairs on, for checkpointed blocks and custom functions.

        Call it with the mode lifted. The mode would intercept `torch.autograd.backward`, which would then run
        without it, so this calls the private function behind that. It also saves 3% of a small model's step.
        """
        gradient = self.rulebook.bounds.spoil(gradient)
        with (
            NOTHING if self._sessions else self._own_settings(),
            patched(self._patches) if self._patches and not self.depth else NOTHING,
            self.computing_in(torch.float32),
            self.mode if self._has_mode else NOTHING,
        ):
            _engine_run_backward(
                (loss,), (gradient,), retain, False, tuple(inputs or ()), allow_unreachable=True, accumulate_grad=True
            )
        if not self.depth:
            self.rulebook.frozen.end_pass()

    # What the rules remember.

    @property
    def revision(self) -> int:
        """A number that changes whenever calls will run differently, so that a recorded graph is stale."""
        return self.rulebook.overflows.finds + len(self.rulebook.frozen.widened)

    def needs_eager(self, training: bool) -> bool:
        """Whether the next pass has to run in Python, since a rule is looking for something."""
        if not self._half:
            return False
        rulebook = self.rulebook
        searches = rulebook.checks_overflow and rulebook.overflows.will_search(training)
        return searches or (training and rulebook.frozen.is_undecided)

    def after_non_finite(self, routine: bool) -> None:
        """Raise if a bad id was the cause. Unless a lower loss scale will cure it, search for an overflow."""
        self.rulebook.bounds.raise_recorded()
        if not routine:
            self.rulebook.overflows.search_again()

    def state_dict(self) -> dict[str, Any]:
        return self.rulebook.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rulebook.load_state_dict(state)


class _Forward:
    """A class rather than a generator with an ExitStack, which costs a small model several percent."""

    def __init__(self, scope: Scope, checked: bool, patches: Sequence[Patch]) -> None:
        self.scope, self.checked, self.patches = scope, checked, patches
        self.entered: list[AbstractContextManager[Any]] = []

    def __enter__(self) -> None:
        scope = self.scope
        contexts: list[AbstractContextManager[Any]] = []
        if scope._half:
            contexts.append(autocast(scope.device_type, scope.plan.compute))
        if not scope.depth:
            scope.report.careful = self.checked
            if scope._half and not torch.compiler.is_compiling():
                scope.rulebook.start_pass(torch.is_grad_enabled())
            if not scope._sessions:
                contexts.append(scope._own_settings())
            if scope._patches or self.patches:
                contexts.append(patched([*scope._patches, *self.patches]))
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
        if error is None:
            if not scope.depth and (scope._half or not scope._sessions) and not torch.compiler.is_compiling():
                scope.rulebook.frozen.end_pass()
                if not scope._sessions and not torch.is_grad_enabled():  # no step follows that could fail
                    scope.rulebook.bounds.raise_recorded()
        elif isinstance(error, AssertionError) and scope.rulebook.repairs and _INTEGER_MASK in str(error):
            # nn.MultiheadAttention checks its masks before any call that the mode could see.
            found = f"An attention layer called from {user_line(error)} got an integer mask ({error})."
            raise PrectrainError(f"{found}\n{ATTENTION_MASK_ADVICE}") from error


def _remove_idle_kernels() -> None:
    """Those that a loop of the user's own has left installed would slow down every fp32 product of a run."""
    emulate.remove_if_idle()
    sum_in_fp32.remove_if_idle()


def _shape_check(rnn: nn.RNNBase) -> Callable[..., None]:
    """An RNN refuses an input of another dtype in Python, before the mode can cast it."""

    def check_input(input: Tensor, batch_sizes: Tensor | None) -> None:
        like = torch.empty(input.shape, dtype=next(rnn.parameters()).dtype, device="meta")
        type(rnn).check_input(rnn, like, batch_sizes)

    return check_input
