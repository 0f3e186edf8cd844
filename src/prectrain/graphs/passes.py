"""A training pass as a graph sees it: segments of device work, between calls of `backward` and `step`.

Those two calls are the host's part, and run in Python at every step. So the loss scale, a micro-batch's share, the
exchange between ranks, the optimizer and the schedulers are never frozen. Only the backward pass itself is.
"""

import gc
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prectrain.base.errors import user_line
from prectrain.base.modules import patched
from prectrain.base.tensors import map_tensors, tensors_in
from prectrain.base.torch_internals import foreach_add_
from prectrain.graphs.cuda import CudaGraphs
from prectrain.graphs.guards import Guards, Reads
from prectrain.graphs.trace import WAITS, Tracer

Grads = dict[Tensor, Tensor]
Backward = Callable[[Tensor, Tensor, Sequence[Tensor] | None, bool], None]  # as `Runner.backward`


class Resources(NamedTuple):
    """What a pass needs of the run."""

    backend: CudaGraphs
    params: list[Tensor]
    logged: dict[str, Any]
    backward: Backward


@dataclass
class Trace:
    """What an eager pass did."""

    tracer: Tracer
    busy: list[bool] = field(default_factory=list)  # whether each segment has work for the device
    backwards: list[tuple[Sequence[Tensor] | None, bool]] = field(default_factory=list)  # inputs, retain
    stepped: list[Any] = field(default_factory=list)  # what each `step` returned
    compiled: bool = False  # whether it would have run compiled code


class Pass:
    """Is given the calls that a training pass makes to the Trainer. This base class lets them through."""

    def around_backward(self, call: Callable[[Tensor], None], loss: Tensor) -> None:
        call(loss)

    def around_step(self, call: Callable[[], Any]) -> Any:
        return call()

    def backward(self, run: Backward, *arguments: Any) -> None:
        run(*arguments)

    def note_pass(self) -> None:
        """Another pass starts inside this one."""


class TracedPass(Pass):
    """An eager pass that is watched, to learn whether and how it can be recorded."""

    def __init__(self, resources: Resources, guards: Guards | None, may_skip: bool) -> None:
        """`guards` are on what the pass before read. `may_skip`: whether loss scaling decides what `step` returns."""
        self.resources, self.guards, self.may_skip = resources, guards, may_skip
        self.tracer = Tracer(resources.backend.device, resources.backend.on_side_stream, strict=False)
        self.trace, self.reads = Trace(self.tracer), Reads(self.tracer, resources.backend.__module__)
        self._segment = ExitStack()
        self._in_backward = False
        self._hosted: set[str] = set()  # the names that callbacks have logged
        self._decided_at: str | None = None  # a `step` whose result the host had to wait for

    def run(self, policy: AbstractContextManager[None], method: Callable[[Any], Any], batch: Any) -> Any:
        tracer, trace, logged = self.tracer, self.trace, self.resources.logged
        tracer.mark(tensors_in(batch), "input")
        with self.resources.backend.side_stream(), torch.compiler.set_stance("force_eager"):
            with policy, tracer, self._segment:
                self._segment.enter_context(self._watched_segment())
                result = method(batch)
            result = detached(result, logged)
        outputs = result, {name: value for name, value in logged.items() if name not in self._hosted}
        note_outputs(tracer, *outputs)
        if tracer.survivor(tensors_in(outputs)):
            gc.collect()
        if origin := tracer.survivor(tensors_in(outputs)):
            tracer.refuse(f"a tensor from {origin.where} is kept after the step, which a replay would not do")
        trace.compiled = self.reads.compiled
        return result

    @contextmanager
    def _watched_segment(self) -> Iterator[None]:
        tracer, params = self.tracer, self.resources.params
        grads = [param.grad for param in params]
        tracer.mark((grad for grad in grads if grad is not None), "gradient")
        with self._watched():
            yield
        if any(param.grad is not grad for param, grad in zip(params, grads, strict=True)):
            tracer.refuse(f"the code up to {user_line()} sets .grad, which a replay would not do")
        if tracer.busy and self._decided_at:
            tracer.refuse(f"step at {self._decided_at} waits to learn whether it is skipped, and more follows")
        self.trace.busy.append(tracer.busy)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        tracer, guards, drawn = self.tracer, self.guards, _host_randomness()
        before = guards.values() if guards else None
        # Libraries such as transformers leave out their host syncs during a capture. That path is the one to warm up.
        capturing = patched([(torch.cuda, "is_current_stream_capturing", lambda: True)])

        def on_sync() -> None:
            tracer.refuse(f"the code at {user_line()} {WAITS}")

        with self.resources.backend.reporting_syncs(on_sync), capturing, tracing(tracer), self.reads.watching():
            yield
        if guards and (change := guards.changed(before)):
            tracer.refuse(f"the code up to {user_line()} changes {change}, which a replay would not do")
        if _host_randomness() != drawn:
            tracer.refuse(f"the code up to {user_line()} draws from Python's or NumPy's random numbers")

    @contextmanager
    def _on_host(self, name: str, arguments: Any) -> Iterator[None]:
        logged = self.resources.logged
        self._segment.close()
        self.tracer.note(name, arguments)
        before = dict(logged)
        yield
        self._hosted.update(key for key, value in logged.items() if before.get(key) is not value)
        self._segment.enter_context(self._watched_segment())

    def around_backward(self, call: Callable[[Tensor], None], loss: Tensor) -> None:
        if self.tracer.paused:
            return call(loss)
        with self._on_host("backward", loss):
            self._in_backward = True
            call(loss)

    def around_step(self, call: Callable[[], Any]) -> Any:
        if self.tracer.paused:
            return call()
        with self._on_host("step", ()):
            result = call()
            self.trace.stepped.append(result)
            if isinstance(result, Tensor):
                self.tracer.mark([result], "input")
            elif self.may_skip:
                self._decided_at = user_line()
        return result

    def backward(self, run: Backward, *arguments: Any) -> None:
        if not self._in_backward:
            return run(*arguments)
        self._in_backward = False
        _, seed, inputs, retain = arguments
        self.trace.backwards.append((inputs, retain))
        self.tracer.mark([seed], "input")
        with on_this_thread(), fresh_gradients(self.resources.params) as grads, self._watched():
            run(*arguments)
        self.tracer.mark(grads.values(), "gradient")
        add_gradients(grads)

    def note_pass(self) -> None:
        if self.tracer.paused:
            self.tracer.refuse(f"step at {user_line()} runs the model again, as a closure does")


def _host_randomness() -> Any:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


# What traced and recorded passes both do.


@contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    tracer.paused = tracer.busy = False
    try:
        yield
    finally:
        tracer.paused = True


def on_this_thread() -> AbstractContextManager[None]:
    """On a GPU the backward pass has a thread of its own, where the user's lines could be neither watched nor named."""
    return torch.autograd.set_multithreading_enabled(False)


@contextmanager
def fresh_gradients(params: Sequence[Tensor]) -> Iterator[Grads]:
    """Yield a dict that gets the gradients of the block alone, and leave `.grad` as it was."""
    waiting = [param.grad for param in params]
    grads: Grads = {}
    try:
        for param in params:
            param.grad = None
        yield grads
        grads.update({param: param.grad for param in params if param.grad is not None})
    finally:
        for param, grad in zip(params, waiting, strict=True):
            param.grad = grad


def add_gradients(grads: Grads) -> None:
    """Accumulate into `.grad`, to the same bits as autograd."""
    sums, terms = [], []
    for param, grad in grads.items():
        if (waiting := param.grad) is None:
            param.grad = grad
        else:
            sums.append(waiting)
            terms.append(grad)
    if sums:
        foreach_add_(sums, terms)


def detached(result: Any, logged: dict[str, Any]) -> Any:
    """An autograd graph that is kept would tie the next pass's gradients to this one's stream."""
    logged.update(map_tensors(Tensor.detach, logged))
    return map_tensors(Tensor.detach, result)


def note_outputs(tracer: Tracer, result: Any, logged: dict[str, Any]) -> None:
    tracer.note("the return", result, "the end of train_step")
    for name, value in logged.items():
        tracer.note(f"the log of {name!r}", value, "the end of train_step")
