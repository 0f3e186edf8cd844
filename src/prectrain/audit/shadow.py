"""The dispatch mode that runs each operation twice: as it is, and on the values that fp32 would have had.

The stack of dispatch modes and the running autograd node are private to torch, and used only here.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch as dispatch

from prectrain.audit.checks import Checks
from prectrain.audit.flow import Damage, NonFinite
from prectrain.audit.operators import operator, tensors_in
from prectrain.audit.recorder import Recorder
from prectrain.audit.sites import Locator
from prectrain.audit.store import Store, is_out_of_memory, unwrapped
from prectrain.base.tensors import named_tensors


class Shadow(dispatch.TorchDispatchMode):
    """Watches one pass, forward and backward. Real results are returned untouched.

    Integers and booleans have no shadow, so the shadow takes every branch, index and dropout mask that the
    real pass takes.

    Args:
        roots: the modules, by the prefix of their layers' names.
        loss_scale: returns the factor that gradients carry, or None.
        precise: returns a half-precision parameter at the best precision held.
        store: where the shadows are kept. By default there is no budget.
        restart: go on from the real values after a fault or a long drift, which lets the next fault show.
        trace: also follow NaN and infinity through the operations that have no shadow.
        tolerance: a factor on the jump in error that counts as damage.

    Attributes:
        failure: why the shadow gave up part of the way, if it did.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # what the user has compiled stays compiled, and so keeps its bits

    def __init__(
        self,
        roots: Mapping[str, nn.Module],
        loss_scale: Callable[[], float | None] = lambda: None,
        precise: Callable[[Tensor], Tensor] | None = None,
        *,
        store: Store | None = None,
        restart: bool = True,
        trace: bool = False,
        tolerance: float = 1.0,
    ) -> None:
        super().__init__()
        self.locator, self.checks = Locator(roots), Checks(loss_scale, tolerance)
        self.store = store or Store(0, 0, bounded=False)
        self.recorder = Recorder(roots, self.store, self.checks, precise, restart, trace)
        self.failure: str | None = None
        self._to_exempt: weakref.ref[Tensor] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):  # such as flex attention
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass unwraps itself, and its own operations come back here
        with torch._C.DisableTorchFunction():  # function modes have seen this call, or are not meant to
            op, node = operator(func), torch._C._current_autograd_node()
            if self._to_exempt is not None:
                self._exempt(self._to_exempt())
            if isinstance(node, torch._C._functions.AccumulateGrad):
                self._guarded(self.recorder.see_gradient, node.variable, tensors_in(args))
            if not op.computes:
                return func(*args, **kwargs)
            call = self._guarded(self.recorder.before, func, op, self.locator.locate(op.name, node), args, kwargs)
            try:
                result = func(*args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                if self.failure or not is_out_of_memory(error):
                    raise
                self._give_up(error)
                call, result = None, _UNSET
            if result is _UNSET:  # outside the handler, whose traceback holds on to memory
                result = func(*args, **kwargs)
            if call:
                self._guarded(self.recorder.after, call, result)
            if op.has_other_derivative:
                self._to_exempt = weakref.ref(tensors_in([result])[0])
            return result

    def _guarded(self, method: Callable[..., Any], *args: Any) -> Any:
        """Nothing that goes wrong in the shadow may stop the real pass."""
        try:
            return None if self.failure else method(*args)
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: BaseException) -> None:
        first_line = str(error).partition("\n")[0]
        self.failure = "ran out of memory" if is_out_of_memory(error) else f"failed ({first_line})"
        self.store.close()

    def _exempt(self, result: Tensor | None) -> None:
        """Have a result's derivative run without the mode. Its node exists only from the next operation on."""
        self._to_exempt = None
        if result is not None and result.grad_fn is not None:
            shadow, pauses = weakref.ref(self), []

            def pause(gradients: Any) -> None:
                if (mode := shadow()) and dispatch._get_current_dispatch_mode() is mode:
                    pauses.append(dispatch._pop_mode())

            result.grad_fn.register_prehook(pause)
            result.grad_fn.register_hook(lambda *_: dispatch._push_mode(pauses.pop()) if pauses else None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let a block run unseen, such as the optimizer's step."""
        is_on = dispatch._get_current_dispatch_mode() is self
        if is_on:
            dispatch._pop_mode()
        try:
            yield
        finally:
            if is_on:
                dispatch._push_mode(self)

    @contextmanager
    def inspecting(self) -> Iterator[None]:
        """A context for arithmetic on the pass's tensors, which no mode and no autograd should see."""
        with self.paused(), torch._C.DisableTorchFunction(), torch.no_grad():
            yield

    def pair(self, tensor: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return a floating-point tensor's values and its shadow's. Call this while `inspecting`."""
        real = unwrapped(tensor)
        if real is None or not real.is_floating_point() or not real.numel():
            return None
        return real.detach(), self.store.exact(real.detach(), self.store.find(real))

    def finish(self, result: Any) -> None:
        """End the pass, given what it returned, and free the shadows."""
        with self.inspecting():
            self._guarded(self.recorder.finish, [tensor for _, tensor in named_tensors(result)])
        self.store.close()

    @property
    def faults(self) -> list[Damage]:
        return self.checks.faults

    @property
    def non_finite(self) -> NonFinite | None:
        """With `trace`, where the NaN or infinity in the result or the gradients began."""
        return self.recorder.tracer.cause if self.recorder.tracer else None


_UNSET: Any = object()
