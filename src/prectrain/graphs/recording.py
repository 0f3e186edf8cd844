"""A pass as a list of graphs and of the host's calls between them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prectrain.base.tensors import map_tensors, tensors_in
from prectrain.graphs import passes
from prectrain.graphs.passes import Backward, Grads, Pass, Resources, Trace
from prectrain.graphs.trace import Tracer, Uncapturable, difference


class Recording(Pass):
    """Replays a pass on any batch of the same shapes."""

    def __init__(self, batch: Any) -> None:
        self.inputs = tensors_in(batch)
        self.actions: list[Callable[[], None]] = []
        self.backwards: list[tuple[Tensor, Any, Grads]] = []  # the seed that each reads, its graph, its gradients
        self.result: Any = None
        self.logged: dict[str, Any] = {}
        self._next_backward: Iterator[tuple[Tensor, Any, Grads]] = iter(())

    def replay(self, inputs: list[Tensor], logged: dict[str, Any]) -> Any:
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

    def backward(self, run: Backward, *arguments: Any) -> None:
        if (recorded := next(self._next_backward, None)) is None:
            return run(*arguments)
        seed, graph, grads = recorded
        seed.copy_(arguments[1])
        graph.replay()
        passes.add_gradients(grads)


class RecordedPass(Pass):
    """Makes a Recording. Nothing runs and nothing changes meanwhile, so after a failure the pass can run eagerly."""

    def __init__(self, resources: Resources, trace: Trace) -> None:
        """Compiled kernels are hidden from a tracer, so only an uncompiled capture is compared with `trace`."""
        self.resources, self.trace, self.compiled = resources, trace, trace.compiled
        self.tracer = Tracer(resources.backend.device, resources.backend.on_side_stream, strict=True)
        self._busy, self._backwards, self._stepped = (iter(trace.busy), iter(trace.backwards), iter(trace.stepped))
        self._segment = ExitStack()

    def run(self, policy: AbstractContextManager[None], method: Callable[[Any], Any], batch: Any) -> Recording:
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
            recording.result = passes.detached(result, logged)
            recording.logged = dict(logged)
        finally:
            logged.clear()
        passes.note_outputs(tracer, recording.result, recording.logged)
        if not self.compiled and (changed := difference(self.trace.tracer.ops, tracer.ops)):
            raise Uncapturable(f"it differs from step to step: {changed}")
        return recording

    def _begin_segment(self) -> None:
        if _as_traced(self._busy):
            self.recording.actions.append(self._segment.enter_context(self.resources.backend.capture()).replay)
        else:
            self.tracer.expects_work = False
        self._segment.enter_context(passes.tracing(self.tracer))

    @contextmanager
    def _between_segments(self, name: str, arguments: Any) -> Iterator[None]:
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
                passes.on_this_thread(),
                passes.fresh_gradients(resources.params) as grads,
                resources.backend.capture() as graph,
                passes.tracing(self.tracer),
            ):
                resources.backward(loss, seed, inputs, retain)
            self.recording.backwards.append((seed, graph, grads))
            self.recording.actions.append(partial(call, loss.detach().requires_grad_()))

    def around_step(self, call: Callable[[], Any]) -> Any:
        result = _as_traced(self._stepped)
        with self._between_segments("step", ()):
            if isinstance(result, Tensor):
                result = result.clone()
                self.tracer.mark([result], "input")
                call = partial(_step_into, result, call)
            self.recording.actions.append(call)
        return result


class RerunPass(Pass):
    """An eager pass in a trial, where no optimizer steps. It takes the branches after `step` that a replay takes."""

    def __init__(self, trace: Trace) -> None:
        self._stepped = iter(trace.stepped)

    def around_step(self, call: Callable[[], Any]) -> Any:
        result, traced = call(), _as_traced(self._stepped)
        return torch.full_like(traced, result) if isinstance(traced, Tensor) else traced


def _step_into(flag: Tensor, step: Callable[[], Any]) -> None:
    flag.fill_(step())


def _as_traced(expected: Iterator[Any]) -> Any:
    for each in expected:
        return each
    raise Uncapturable("it calls backward or step more often in some steps than in others")
