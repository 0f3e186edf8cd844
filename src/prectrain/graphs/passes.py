"""A training pass as a graph sees it: segments of device work, between calls of `backward` and `step`.

Those two calls are the host's part, and run in Python at every step. So the loss scale, a micro-batch's share, the
exchange between ranks, the optimizer and the schedulers are never frozen. Only the backward pass itself is.
"""

import gc
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from prectrain.base.errors import user_line
from prectrain.base.modules import patched
from prectrain.base.tensors import map_tensors, tensors_in
from prectrain.base.torch_internals import foreach_add_
from prectrain.base.types import StepMethod
from prectrain.graphs.cuda import CudaGraphs, Graph
from prectrain.graphs.guards import Guards, Reads
from prectrain.graphs.trace import WAITS, Tracer, Uncapturable, difference

T = TypeVar("T")
Moved = bool | Tensor  # what `step` returns
Logged = dict[str, object]
Grads = dict[Tensor, Tensor]
Inputs = Sequence[Tensor] | None
Backward = Callable[[Tensor, Tensor, Inputs, bool], None]  # as `Runner.backward`


class Resources(NamedTuple):
    """What a pass needs of the run."""

    backend: CudaGraphs
    params: list[Tensor]
    logged: Logged
    backward: Backward


@dataclass
class Trace:
    """What an eager pass did."""

    tracer: Tracer
    busy: list[bool] = field(default_factory=list)  # whether each segment has work for the device
    backwards: list[tuple[Inputs, bool]] = field(default_factory=list)  # inputs, retain
    stepped: list[Moved] = field(default_factory=list)  # what each `step` returned
    compiled: bool = False  # whether it would have run compiled code
    goes_on_at: str | None = None  # a `step` after which it does more than log tensors


class Pass:
    """Is given the calls that a training pass makes to the Trainer. This base class lets them through."""

    def around_backward(self, call: Callable[[Tensor], None], loss: Tensor) -> None:
        call(loss)

    def around_step(self, call: Callable[[], Moved]) -> Moved:
        return call()

    def backward(self, run: Backward, loss: Tensor, seed: Tensor, inputs: Inputs, retain: bool) -> None:
        run(loss, seed, inputs, retain)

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
        self._stepped_at: str | None = None

    def run(self, policy: AbstractContextManager[None], method: StepMethod, batch: object) -> object:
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
            tracer.block(f"a tensor from {origin.where} is kept after the step, which a replay would not do")
        trace.compiled = self.reads.compiled
        return result

    @contextmanager
    def _watched_segment(self) -> Iterator[None]:
        tracer, params = self.tracer, self.resources.params
        grads, lookups = [param.grad for param in params], self.reads.lookups
        tracer.mark((grad for grad in grads if grad is not None), "gradient")
        with self._watched():
            yield
        if any(param.grad is not grad for param, grad in zip(params, grads, strict=True)):
            tracer.block(f"the code up to {user_line()} sets .grad, which a replay would not do")
        if tracer.busy and self._decided_at:
            tracer.block(f"step at {self._decided_at} waits to learn whether it is skipped, and more follows")
        if self._stepped_at and (tracer.busy or self.reads.lookups > lookups):
            self.trace.goes_on_at = self.trace.goes_on_at or self._stepped_at
        self.trace.busy.append(tracer.busy)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        tracer, guards, drawn = self.tracer, self.guards, _host_randomness()
        before = guards.values() if guards else None
        # Libraries such as transformers leave out their host syncs during a capture. That path is the one to warm up.
        capturing = patched([(torch.cuda, "is_current_stream_capturing", lambda: True)])

        def on_sync() -> None:
            tracer.block(f"the code at {user_line()} {WAITS}")

        with self.resources.backend.reporting_syncs(on_sync), capturing, tracing(tracer), self.reads.watching():
            yield
        if guards and (change := guards.changed(before)):
            tracer.block(f"the code up to {user_line()} changes {change}, which a replay would not do")
        if _host_randomness() != drawn:
            tracer.block(f"the code up to {user_line()} draws from Python's or NumPy's random numbers")

    @contextmanager
    def _on_host(self, name: str, arguments: object) -> Iterator[None]:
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

    def around_step(self, call: Callable[[], Moved]) -> Moved:
        if self.tracer.paused:
            return call()
        with self._on_host("step", ()):
            result = call()
            self.trace.stepped.append(result)
            self._stepped_at = user_line()
            if isinstance(result, Tensor):
                self.tracer.mark([result], "input")
            elif self.may_skip:
                self._decided_at = self._stepped_at
        return result

    def backward(self, run: Backward, loss: Tensor, seed: Tensor, inputs: Inputs, retain: bool) -> None:
        if not self._in_backward:
            return run(loss, seed, inputs, retain)
        self._in_backward = False
        self.trace.backwards.append((inputs, retain))
        self.tracer.mark([seed], "input")
        with on_this_thread(), fresh_gradients(self.resources.params) as grads, self._watched():
            run(loss, seed, inputs, retain)
        self.tracer.mark(grads.values(), "gradient")
        add_gradients(grads)

    def note_pass(self) -> None:
        if self.tracer.paused:
            self.tracer.block(f"step at {user_line()} runs the model again, as a closure does")


def _host_randomness() -> object:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


class Recording(Pass):
    """Replays a pass on any batch of the same shapes."""

    def __init__(self, batch: object) -> None:
        self.inputs = tensors_in(batch)
        self.actions: list[Callable[[], object]] = []
        self.backwards: list[tuple[Tensor, Graph, Grads]] = []  # the seed that each reads, its graph, its gradients
        self.result: object = None
        self.logged: Logged = {}
        self._next_backward: Iterator[tuple[Tensor, Graph, Grads]] = iter(())

    def replay(self, inputs: list[Tensor], logged: Logged) -> object:
        for own, tensor in zip(self.inputs, inputs, strict=True):
            own.copy_(tensor)
        self._next_backward = iter(self.backwards)
        for action in self.actions:
            action()
        # The next replay of any graph in the pool may overwrite what this one has made.
        for _, _, grads in self.backwards:
            for param, grad in grads.items():
                if param.grad is grad:
                    param.grad = grad.clone()
        result, values = map_tensors(Tensor.clone, (self.result, self.logged))
        logged.update(values)
        return result

    def backward(self, run: Backward, loss: Tensor, seed: Tensor, inputs: Inputs, retain: bool) -> None:
        if (recorded := next(self._next_backward, None)) is None:
            return run(loss, seed, inputs, retain)
        own_seed, graph, grads = recorded
        own_seed.copy_(seed)
        graph.replay()
        add_gradients(grads)


class RecordedPass(Pass):
    """Makes a Recording. Nothing runs and nothing changes meanwhile, so after a failure the pass can run eagerly."""

    def __init__(self, resources: Resources, trace: Trace) -> None:
        """Compiled kernels are hidden from a tracer, so only an uncompiled capture is compared with `trace`."""
        self.resources, self.trace, self.compiled = resources, trace, trace.compiled
        self.tracer = Tracer(resources.backend.device, resources.backend.on_side_stream, strict=True)
        self._busy, self._backwards, self._stepped = (iter(trace.busy), iter(trace.backwards), iter(trace.stepped))
        self._segment = ExitStack()

    def run(self, policy: AbstractContextManager[None], method: StepMethod, batch: object) -> Recording:
        tracer, logged = self.tracer, self.resources.logged
        self.recording = recording = Recording(batch)
        tracer.mark(recording.inputs, "input")
        gc.collect()  # a graph that is destroyed during a capture invalidates it
        try:
            with (
                self.resources.backend.side_stream(),
                torch.compiler.set_stance("fail_on_recompile") if self.compiled else nullcontext(),
                policy,
                nullcontext() if self.compiled else tracer,
                self._segment,
            ):
                self._begin_segment()
                result = method(batch)
            recording.result = detached(result, logged)
            recording.logged = dict(logged)
        finally:
            logged.clear()
        note_outputs(tracer, recording.result, recording.logged)
        if not self.compiled and (changed := difference(self.trace.tracer.ops, tracer.ops)):
            raise Uncapturable(f"it differs from step to step: {changed}")
        return recording

    def _begin_segment(self) -> None:
        if _as_traced(self._busy):
            self.recording.actions.append(self._segment.enter_context(self.resources.backend.capture()).replay)
        else:
            self.tracer.expects_work = False
        self._segment.enter_context(tracing(self.tracer))

    @contextmanager
    def _between_segments(self, name: str, arguments: object) -> Iterator[None]:
        self._segment.close()
        self.tracer.expects_work = True
        self.tracer.note(name, arguments)
        yield
        self._begin_segment()

    def around_backward(self, call: Callable[[Tensor], None], loss: Tensor) -> None:
        resources, (inputs, retain) = self.resources, _as_traced(self._backwards)
        with self._between_segments("backward", loss):
            seed = torch.ones_like(loss)
            self.tracer.mark([seed], "input")
            with (
                on_this_thread(),
                fresh_gradients(resources.params) as grads,
                resources.backend.capture() as graph,
                tracing(self.tracer),
            ):
                resources.backward(loss, seed, inputs, retain)
            self.recording.backwards.append((seed, graph, grads))
            self.recording.actions.append(partial(call, loss.detach().requires_grad_()))

    def around_step(self, call: Callable[[], Moved]) -> Moved:
        result = _as_traced(self._stepped)
        with self._between_segments("step", ()):
            if isinstance(result, Tensor):
                result = result.clone()
                self.tracer.mark([result], "input")
            self.recording.actions.append(partial(_step_into, result, call) if isinstance(result, Tensor) else call)
        return result


class RerunPass(Pass):
    """An eager pass in a trial, where no optimizer steps. It takes the branches after `step` that a replay takes."""

    def __init__(self, trace: Trace) -> None:
        self._stepped = iter(trace.stepped)

    def around_step(self, call: Callable[[], Moved]) -> Moved:
        result, traced = call(), _as_traced(self._stepped)
        return torch.full_like(traced, bool(result)) if isinstance(traced, Tensor) else traced


def _step_into(flag: Tensor, step: Callable[[], Moved]) -> None:
    flag.fill_(step())


def _as_traced(expected: Iterator[T]) -> T:
    for each in expected:
        return each
    raise Uncapturable("it calls backward or step more often in some steps than in others")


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


def detached(result: object, logged: Logged) -> object:
    """An autograd graph that is kept would tie the next pass's gradients to this one's stream."""
    logged.update(map_tensors(Tensor.detach, logged))
    return map_tensors(Tensor.detach, result)


def note_outputs(tracer: Tracer, result: object, logged: Logged) -> None:
    tracer.note("the return", result, "the end of train_step")
    for name, value in logged.items():
        tracer.note(f"the log of {name!r}", value, "the end of train_step")
