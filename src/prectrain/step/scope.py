"""Everything that is switched on around the user's code, and off again after it."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward

from prectrain.base.device import tf32
from prectrain.base.errors import PrectrainError, did_you_mean, user_line
from prectrain.base.tensors import named_tensors
from prectrain.precision.calls import autocast
from prectrain.precision.emulation import emulate, sum_in_fp32
from prectrain.precision.plan import Plan, forward_of, join
from prectrain.precision.rules import in_region
from prectrain.repair.compiling import compiled, prepare_tracer
from prectrain.repair.fixes import ATTENTION_MASK_ADVICE, FAILURES
from prectrain.repair.mode import Lifted, PrecisionMode
from prectrain.repair.plain import is_plain
from prectrain.repair.reporter import Reporter

Patch = tuple[object, str, Any]
_ABSENT = object()
_NOTHING = nullcontext()


@contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Shadow attributes on instances for the block. Hooks would do, but Ctrl-C skips their second half."""
    before = [vars(owner).get(key, _ABSENT) for owner, key, _ in patches]
    try:
        for owner, key, value in patches:
            vars(owner)[key] = value
        yield
    finally:
        for (owner, key, _), old in zip(patches, before, strict=True):
            if old is _ABSENT:
                vars(owner).pop(key, None)
            else:
                vars(owner)[key] = old


class Scope:
    """Runs forward and backward passes as a plan says. The modules are changed only inside its blocks."""

    def __init__(self, plan: Plan, roots: Mapping[str, nn.Module], loss: nn.Module | None = None) -> None:
        self.plan, self.roots = plan, roots
        self.device_type = plan.device.type
        self.report = Reporter(plan.policy.repair == "strict", roots)
        weights = {
            id(param): plan._weights[join(prefix, name)]
            for prefix, root in roots.items()
            for name, param in root.named_parameters()
            if join(prefix, name) in plan._weights
        }
        self.mode = PrecisionMode(plan, weights, self.report)
        self._has_mode = self.mode.repair or self.mode.half
        self._patches = list(self._module_patches(loss))
        self._compile_options: Mapping[str, Any] | None = None
        self._compiled: list[Patch] = []
        self._warm: set[bool] = set()
        self._sessions = self._depth = 0
        if "torch._dynamo" in sys.modules:  # the user may have compiled a part of the model
            prepare_tracer()

    def _module_patches(self, loss: nn.Module | None) -> Iterator[Patch]:
        regions = {} if loss is None or not self.mode.half else {loss: torch.float32}
        for prefix, root in self.roots.items():
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
                if name in self.plan._regions:
                    regions[module] = self.plan._regions[name]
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
            if not torch.compiler.is_compiling() and not self.plan.loss_scaling:
                self.plan.loss_scaling = any(tensor.requires_grad for _, tensor in named_tensors(result))
            return result

        return call

    def compile(self, options: Mapping[str, Any]) -> None:
        """Have each outermost module with a forward run compiled, from its second batch on."""
        known = set(inspect.signature(torch.compile).parameters) - {"model"}
        for key in set(options) - known:
            raise PrectrainError(f"torch.compile has no option {key!r}.{did_you_mean(key, known)}")
        self._compile_options = options

    def _compiled_patches(self) -> list[Patch]:
        if self._compile_options is not None and not self._compiled:
            assigns = any(repair.op == "indexed assignment" for repair in self.report.repairs)
            for module in entry_modules(self.roots.values()):
                call = compiled(_call_of(module), self._compile_options, assigns)
                self._compiled.append(
                    (module, "_compiled_call_impl", call)
                )  # what Module.compile sets for good
        return self._compiled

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
                    stack.enter_context(sum_in_fp32(self.plan._halves))
            self._sessions += 1
            try:
                yield
            finally:
                self._sessions -= 1

    def forward(self) -> AbstractContextManager[None]:
        """Return a context that runs its block under the policy."""
        return _Forward(self)

    def cool(self) -> None:
        """Have the next batch run eagerly again, where hooks can see it."""
        self._warm.clear()

    def computing_in(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return autocast(self.device_type, dtype) if self.mode.half else _NOTHING

    def try_plainly(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Return `fn(*args)`, run without the mode, if that has nothing to do there. Otherwise return None."""
        mode = self.mode
        if mode.on_cpu_in_fp32 and not (self.report.careful or self._compiled or mode.learned):
            # After a failure, the caller runs it again under the mode, which explains it.
            with Lifted(mode), suppress(*FAILURES):
                return fn(*args) if is_plain(fn, args) else None
        return None

    def backward(self, loss: Tensor, gradient: Tensor, inputs: Sequence[Tensor] | None, retain: bool) -> None:
        """Backpropagate with the plan and the repairs on, for checkpointed blocks and custom functions.

        Call it with the mode lifted. The mode would intercept `torch.autograd.backward`, which would then run
        without it, so this calls the private function behind that. It also saves 3% of a small model's step.
        """
        with (
            _NOTHING if self._sessions else self.session(),
            patched(self._patches) if self._patches and not self._depth else _NOTHING,
            self.computing_in(torch.float32),
            self.mode if self._has_mode else _NOTHING,
        ):
            try:
                _engine_run_backward(
                    (loss,),
                    (gradient,),
                    retain,
                    False,
                    tuple(inputs or ()),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )
            except RuntimeError as error:
                if self._compiled and "double backward" in str(error):
                    raise PrectrainError(
                        "This loss differentiates through a gradient, as a gradient penalty does, and "
                        "torch.compile cannot do that. Set compile=False."
                    ) from error
                raise


class _Forward:
    """A class rather than a generator with an ExitStack, which costs a small model several percent."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.entered: list[AbstractContextManager[Any]] = []

    def __enter__(self) -> None:
        scope = self.scope
        contexts: list[AbstractContextManager[Any]] = [scope.computing_in(scope.plan.compute)]
        self.training = torch.is_grad_enabled()  # training and evaluation each take their first batch eagerly
        if not scope._depth:
            scope.report.careful = self.training not in scope._warm
            patches = scope._patches if scope.report.careful else scope._patches + scope._compiled_patches()
            if not scope._sessions:
                contexts.append(scope.session())
            if patches:
                contexts.append(patched(patches))
            if scope._has_mode:
                contexts.append(scope.mode)
        scope._depth += 1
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
        scope._depth -= 1
        if error is None:
            if not scope._depth:
                scope._warm.add(self.training)
        elif scope.mode.repair and "only bool and floating types of" in str(error) and kind is AssertionError:
            # nn.MultiheadAttention checks its masks before any call that the mode could see.
            found = f"An attention layer called from {user_line(error)} got an integer mask ({error})."
            raise PrectrainError(f"{found}\n{ATTENTION_MASK_ADVICE}") from error


def entry_modules(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield the outermost modules that have a forward: a ModuleDict of two networks gives both."""
    for module in modules:
        if forward_of(module) is nn.Module.forward:
            yield from entry_modules(module.children())
        else:
            yield module


def _call_of(module: nn.Module) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    return call


def _shape_check(rnn: nn.RNNBase) -> Callable[..., None]:
    """An RNN refuses an input of another dtype in Python, before the mode can cast it."""

    def check_input(input: Tensor, batch_sizes: Tensor | None) -> None:
        like = torch.empty(input.shape, dtype=next(rnn.parameters()).dtype, device="meta")
        type(rnn).check_input(rnn, like, batch_sizes)

    return check_input
