"""The precision context: everything that is switched on around the user's code, and off again after it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import MethodType, TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base import torch_internals
from prectrain.base.device import tf32
from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.modules import Patch, patched
from prectrain.base.tensors import named_tensors
from prectrain.base.torch_internals import pop_function_mode, push_function_mode, run_backward
from prectrain.base.types import StateDict
from prectrain.precision import fp8
from prectrain.precision.calls import autocast
from prectrain.precision.emulation import emulate, sum_in_fp32
from prectrain.precision.plan import Plan
from prectrain.rules import bounds, compiling, fixes
from prectrain.rules.bypass import Bypass
from prectrain.rules.casts import in_region
from prectrain.rules.mode import Lifted, PrecisionMode, Rulebook
from prectrain.rules.reporter import Reporter
from prectrain.rules.rule import repairs

ModuleCall = Callable[..., Any]  # takes the module, and then its arguments

NOTHING = nullcontext()


class PrecisionContext:
    """Runs forward and backward passes as a plan says. Making one changes nothing, and is cheap.

    Attributes:
        depth: how many forward blocks are open.
        saw_fp16_gradient: whether a gradient has passed through a frozen fp16 module, which calls for loss scaling.
    """

    def __init__(self, plan: Plan, report: Reporter, loss: nn.Module | None = None) -> None:
        self.report = report
        self.depth = 0
        self._had_trial = False
        self._run: PrecisionContext | None = None  # in a trial of the run's own policy, the run's context
        self._settings: ExitStack | None = None  # while they are on
        self._follow(plan, loss)

    def _follow(self, plan: Plan, loss: nn.Module | None) -> None:
        self.plan, self.device_type, self._loss = plan, plan.device.type, loss
        self.rulebook = Rulebook(plan, self.report)
        self.mode = PrecisionMode(self.rulebook)
        self.saw_fp16_gradient = False
        self._bypass = Bypass(self.mode, [*plan.roots.values(), *([] if loss is None else [loss])])
        self._half = bool(plan.halves)
        self._has_mode = repairs(plan) or self._half or bool(plan.policy.fp32_ops)
        self._patches: dict[tuple[nn.Module, str], ModuleCall] = {}
        self._module_patches: list[Patch] = []
        self._patch_modules()

    def replan(self, plan: Plan, loss: nn.Module | None = None) -> None:
        """Go on under another plan, between two passes. The rules' findings and an open session carry over."""
        state, was_watching = self.state_dict(), self.rulebook.teachers.unwatch()
        self._follow(plan, loss)
        self.load_state_dict(state)
        if self._settings is not None:
            self._enter_settings(self._settings)
        if was_watching:
            self.rulebook.teachers.watch()

    def fork(self, plan: Plan) -> "PrecisionContext":
        """Return a context for a trial of `plan`. It knows what this one does, reports nothing, and upcasts nothing."""
        self._had_trial = True
        fork = PrecisionContext(plan, Reporter(self.report.strict, plan.roots, quiet=True), self._loss)
        fork.rulebook.kept.has_kept = self.rulebook.kept.has_kept
        fork.rulebook.teachers.run = self.rulebook.teachers
        fork._run = self if plan.policy == self.plan.policy else None
        return fork

    # What the plan does to the calls of modules.

    def _patch_modules(self) -> None:
        plan = self.plan
        regions = {self._loss: torch.float32} if self._loss is not None and self._half else {}
        for prefix, root in plan.roots.items():
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
                if name in plan.regions:
                    regions[module] = plan.regions[name]
                if isinstance(module, nn.RNNBase) and self._has_mode:
                    self._patch(module, "check_input", _check_shape_only)
        if plan.fp8_layers:
            forward = fp8.linear_forward(fp8.is_emulated(plan.device, plan.policy.emulate))
            for layer in plan.fp8_layers.values():
                self._patch(layer, "forward", forward)
        for module, compute in regions.items():
            self.wrap(module, partial(in_region, device_type=self.device_type, compute=compute))
            if compute == torch.float16 and not plan.loss_scaling:
                self.wrap(module, self._noting_gradients)

    def wrap(self, module: nn.Module, wrapper: Callable[[ModuleCall], ModuleCall]) -> None:
        """Put `wrapper` round the calls of `module` in every pass, outside its hooks and any earlier wrapper."""
        key = torch_internals.CALL
        self._patch(module, key, wrapper(self._patches.get((module, key), getattr(nn.Module, key))))

    def _patch(self, module: nn.Module, key: str, method: ModuleCall) -> None:
        self._patches[module, key] = method
        self._module_patches = []

    def _patched(self, others: Sequence[Patch] = ()) -> AbstractContextManager[None]:
        if not self._module_patches:  # bound methods, so that a deepcopy made in a step calls its own weights
            self._module_patches = [(m, key, MethodType(method, m)) for (m, key), method in self._patches.items()]
        return patched([*self._module_patches, *others])

    @property
    def may_need_scaling(self) -> bool:
        """Whether a pass or a trial may yet show a gradient in a frozen fp16 module."""
        return torch.float16 in self.plan.regions.values() and not self.plan.loss_scaling and not self.saw_fp16_gradient

    def _noting_gradients(self, call: ModuleCall) -> ModuleCall:
        """Only running a frozen fp16 module shows whether gradients pass through it, as for a perceptual loss."""

        def noting(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if not torch.compiler.is_compiling() and not (context := self._run or self).saw_fp16_gradient:
                context.saw_fp16_gradient = any(tensor.requires_grad for _, tensor in named_tensors(result))
            return result

        return noting

    # What it does to the process.

    @contextmanager
    def session(self) -> Iterator[None]:
        """Hold the process-wide settings around many passes. At the end, raise for any bad id among them."""
        with ExitStack() as stack:
            if self._settings is None:
                stack.enter_context(self._holding_settings())
                self.invalidate()
                if not self.rulebook.teachers.unwatch():  # else an own loop is watching, and goes on
                    stack.callback(lambda: self.rulebook.teachers.unwatch())
                self.rulebook.teachers.watch()
            yield
        self.rulebook.bounds.raise_recorded()

    @contextmanager
    def _holding_settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self, "_settings", None)
            self._settings = stack
            self._enter_settings(stack)
            yield

    def _enter_settings(self, stack: ExitStack) -> None:
        plan = self.plan
        if self.device_type == "cuda":
            stack.enter_context(torch.cuda.device(plan.device))
            stack.enter_context(tf32(plan.policy.tf32))
        if self.device_type == "cpu" and self._half and plan.policy.emulate != "never":
            stack.enter_context(emulate(plan.emulated))
            stack.enter_context(sum_in_fp32(plan.halves))
        if "torch._dynamo" in sys.modules and self._has_mode:  # the user may have compiled a part of the model
            stack.enter_context(compiling.tracing(self.rulebook))

    def prepare_compiler(self) -> None:
        """Call this before the passes are first compiled."""
        self.rulebook.bounds.records = True  # a compiled kernel aborts on a bad id on the CPU too
        compiling.prepare_tracer(self.rulebook)
        if self._settings is not None:  # they may have been entered before Dynamo was imported
            self._settings.enter_context(compiling.tracing(self.rulebook))

    # Passes.

    def forward(
        self, checked: bool, patches: Sequence[Patch] = (), batch: object = None
    ) -> AbstractContextManager[None]:
        """Return a context that runs its block under the policy. A `checked` pass may wait for the device.

        Args:
            batch: given if the block is one eager call of a step method on it. The block may then run with no
                function mode, if an earlier one on such a batch had no need of it.
        """
        return _Forward(self, checked, patches, batch)

    def backward(self, loss: Tensor, gradient: Tensor, inputs: Sequence[Tensor] | None, retain: bool) -> None:
        """Backpropagate with the plan and the repairs on, for checkpointed blocks and custom functions.

        Call it with the mode lifted.
        """
        rulebook, outside = self.rulebook, not self.depth
        if rulebook.bounds.slots:
            gradient = rulebook.bounds.poison(gradient)
        with (
            NOTHING if self._settings else self._holding_settings(),
            self._patched() if self._patches and outside else NOTHING,
            autocast(self.device_type, torch.float32) if self._half else NOTHING,
        ):
            if outside:
                rulebook.teachers.unwatch()
            if self._has_mode:
                push_function_mode(self.mode)
            try:
                run_backward(
                    (loss,),
                    (gradient,),
                    retain,
                    False,
                    tuple(inputs or ()),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )
            finally:
                if self._has_mode:
                    pop_function_mode()
        if self._half:
            rulebook.teachers.end_backward()
            if outside:
                self.end_pass()

    def computing_in(self, dtype: torch.dtype) -> AbstractContextManager[object]:
        return autocast(self.device_type, dtype) if self._half else NOTHING

    def lifted(self) -> Lifted:
        """Return a context in which the rules see no call."""
        return Lifted(self.mode)

    def start_pass(self, training: bool) -> None:
        """Put into force what earlier passes found. `forward` calls this; a graph's replay has to."""
        self.rulebook.kept.start_pass()
        self.rulebook.teachers.start_pass(training)

    def end_pass(self) -> None:
        self.rulebook.teachers.end_pass()

    # What the rules remember.

    def invalidate(self) -> None:
        """Forget which batches need no function mode, as the step's code may have changed."""
        self._bypass.forget()

    @property
    def revision(self) -> int:
        """A number that changes whenever calls will run differently, so that a recorded graph is stale."""
        return len(self.rulebook.teachers.upcast)

    def needs_eager(self, training: bool) -> bool:
        """Whether the next pass has to run in Python, since a rule is looking for something."""
        return self._half and training and self.rulebook.teachers.needs_eager

    def amended(self, plan: Plan) -> Plan:
        """Return `plan` with the parameters that a repair has upcast."""
        return self.rulebook.teachers.amended(plan)

    def raise_for_bad_ids(self) -> None:
        """Wait for the device, and raise if an id or a label out of range has made the steps non-finite."""
        self.rulebook.bounds.raise_recorded()

    def state_dict(self) -> StateDict:
        return {"frozen": self.rulebook.teachers.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self.rulebook.teachers.load_state_dict(state.get("frozen", {}))
        self.invalidate()
        if self._settings is not None and not self.depth:
            self.rulebook.teachers.watch()


class _Forward:
    """A class rather than a generator with an ExitStack, which costs a small model several percent."""

    __slots__ = ("batch", "checked", "context", "entered", "patches", "unseen")

    def __init__(self, context: PrecisionContext, checked: bool, patches: Sequence[Patch], batch: object) -> None:
        self.context, self.checked, self.patches, self.batch = context, checked, patches, batch
        self.entered: list[AbstractContextManager[object]] = []
        self.unseen = False  # whether the block runs with no function mode

    def __enter__(self) -> None:
        context = self.context
        blocks = [autocast(context.device_type, context.plan.compute)] if context._half else []
        if not context.depth:
            careful, training = self.checked, torch.is_grad_enabled()
            if context._had_trial and self.batch is not None:  # the host has just waited, so reports may read values
                careful, context._had_trial = True, False
            context.report.careful = careful
            if context._half and not torch.compiler.is_compiling():
                context.start_pass(training)
            is_fast = training and not (careful or self.patches)
            if context._settings is None:
                blocks.append(context._holding_settings())
                is_fast = False
            if context._patches or self.patches:
                blocks.append(context._patched(self.patches))
            if context._has_mode:
                mode = context._bypass.mode_for(self.batch) if is_fast and self.batch is not None else context.mode
                if mode is None:
                    self.unseen = True
                else:
                    blocks.append(mode)
        context.depth += 1
        try:
            for block in blocks:
                block.__enter__()
                self.entered.append(block)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        context = self.context
        while self.entered:
            self.entered.pop().__exit__(None, None, None)
        context.depth -= 1
        if error is not None:
            self._explain(error)
        elif not context.depth and (context._half or context._settings is None) and not torch.compiler.is_compiling():
            context.end_pass()
            if context._settings is None and not torch.is_grad_enabled():  # no step follows that could fail
                context.rulebook.bounds.raise_recorded()

    def _explain(self, error: BaseException) -> None:
        """Explain an error that the mode has not seen."""
        self.context.invalidate()
        if not repairs(self.context.plan):
            return
        if self.unseen and isinstance(error, fixes.FAILURES):
            bounds.explain(error, self.context.report)
        if fixes.is_integer_mask_error(error):
            found = f"An attention layer called from {user_line(error)} got an integer mask ({error})."
            raise PrectrainError(f"{found}\n{fixes.ATTENTION_MASK_ADVICE}") from error


def _check_shape_only(rnn: nn.RNNBase, input: Tensor, batch_sizes: Tensor | None) -> None:
    """An RNN refuses an input of another dtype in Python, before the mode can cast it."""
    like = torch.empty(input.shape, dtype=next(rnn.parameters()).dtype, device="meta")
    type(rnn).check_input(rnn, like, batch_sizes)
