"""Deciding for each training pass whether it is replayed, recorded, traced or simply run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, notice
from prectrain.base.tensors import map_tensors, named_tensors
from prectrain.graphs.cuda import CudaGraphs
from prectrain.graphs.passes import Context, Pass, Trace, TracedPass, detached
from prectrain.graphs.recording import RecordedPass, Recording
from prectrain.graphs.staleness import Staleness
from prectrain.graphs.trace import Uncapturable, difference
from prectrain.graphs.watch import containers_of
from prectrain.optim.weights import Weights
from prectrain.passes.compiler import Compiler
from prectrain.passes.context import Scope
from prectrain.passes.runner import Runner

MOST_GRAPHS = 4  # each keeps a set of gradients
_MOST_SHAPES = 64  # that are counted, to find those that recur
_MOST_FAILURES = 2  # one may come from a table that is made on first use
_MOST_SHORT_LIVES, _SHORT_LIFE = 8, 20  # recordings in a row, and the replays that repay one
_NO_PASS = Pass()


@dataclass
class _Slot:
    """What is known of the passes over one kind of batch."""

    trace: Trace | None = None
    agrees: bool = False  # whether two passes in a row gave that trace
    doubts: int = 0  # as `Staleness` had counted them by then
    failures: int = 0
    recording: Recording | None = None


class GraphedRunner(Runner):
    """Replays training passes, once two eager ones have done exactly the same.

    Attributes:
        replays: the number of passes that were replayed.
        reason: why passes are no longer recorded, if they are not.
    """

    def __init__(
        self, scope: Scope, compiler: Compiler | None, backend: CudaGraphs, weights: Weights, required: bool
    ) -> None:
        """If graphs are `required`, a step that cannot be recorded is an error."""
        super().__init__(scope, compiler)
        self.backend, self.weights, self.required = backend, weights, required
        self.replays = 0
        self.reason: str | None = None
        self._slots: dict[Any, _Slot] = {}
        self._seen: dict[Any, tuple[int, int]] = {}
        self._staleness = Staleness(scope, weights)
        self._pass = _NO_PASS
        self._said: set[str] = set()
        self._short_lives = self._replays_at_drop = 0

    def train(self, method: Callable[[Any], Any], batch: Any, last: bool, logged: dict[str, Any]) -> Any:
        if self.reason and self.required:
            raise PrectrainError(refusal(self.reason))
        if self.reason or self._pass is not _NO_PASS:
            return self.run(method, batch)
        self._staleness.count_pass()
        inputs, slot = self._slot_for(method, batch, last)
        if slot is None or self._needs_python():
            return detached(self.run(method, batch), logged)
        if slot.recording:
            self.scope.rulebook.start_pass(training=True)
        self._staleness.look(method)
        if slot.recording is None and slot.agrees and slot.doubts == self._staleness.doubts:
            if not self._record(slot, method, batch, logged):
                return detached(self.run(method, batch), logged)
        elif slot.recording is None or self._staleness.is_due(last):
            return self._trace(slot, method, batch, last, logged)
        assert slot.recording
        self.replays += 1
        self._staleness.count_replay()
        self._pass = slot.recording
        try:
            result = slot.recording.replay(inputs, logged)
        finally:
            self._pass = _NO_PASS
        self.scope.rulebook.frozen.end_pass()
        return result

    def _needs_python(self) -> bool:
        is_watched = torch.is_anomaly_enabled() or torch._C._len_torch_dispatch_stack()  # as by a FLOP counter
        return bool(is_watched or self.eagerly or not self.is_fast(training=True))

    def _slot_for(self, method: Any, batch: Any, last: bool) -> tuple[list[Tensor], _Slot | None]:
        """Return the batch's tensors, and a slot if batches like it recur and there is room."""
        named, others = dict(named_tensors(batch)), list[Any]()
        map_tensors(lambda tensor: tensor, batch, lambda leaf: others.append(leaf) or leaf)  # type: ignore[func-returns-value]
        if obstacle := _batch_obstacle(named, others, self.backend.device):
            self._give_up(obstacle)
            return [], None
        layouts = [(name, tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in named.items()]
        # What `step` returns depends on `last`, and the code after it may too.
        key = (method, last, type(batch), *layouts, *others)
        if key not in self._slots and len(self._slots) < MOST_GRAPHS:
            count, doubts = self._seen.get(key, (0, None))
            self._seen[key] = count + 1, self._staleness.doubts
            # An epoch's last batch does not count as recurring. A compiler has to have met the shape.
            if doubts == self._staleness.doubts and (count >= 3 or not self._is_compiled()):
                self._slots[key] = _Slot()
            elif len(self._seen) > _MOST_SHAPES:
                self._seen.clear()
                self._notice(
                    "batches differ in their shapes or in values that are not tensors, so most steps run without a "
                    "CUDA graph. Pad them to a few sizes, and leave out names and the like."
                )
        return list(named.values()), self._slots.get(key)

    def _is_compiled(self) -> bool:
        modules = (module for root in self.scope.plan.roots.values() for module in root.modules())
        return self.compiler is not None or any(
            module._compiled_call_impl or "_orig_mod" in module._modules for module in modules
        )

    # Eager passes that are traced: to warm up, and later to compare.

    def _trace(self, slot: _Slot, method: Any, batch: Any, last: bool, logged: dict[str, Any]) -> Any:
        traced = TracedPass(self._context(method, logged), may_skip=last and self.scope.plan.loss_scaling)
        with self._during(traced), torch.compiler.set_stance("force_eager") if self._is_compiled() else nullcontext():
            result = traced.run(self._policy(method), method, map_tensors(Tensor.clone, batch))
        trace, before = traced.trace, slot.trace
        obstacle = trace.obstacle or self._counter_read(trace)
        changed = before and not obstacle and difference(before.ops, trace.ops)
        if slot.recording and (obstacle or changed):
            self._drop_stale(self._staleness.cause or obstacle or str(changed))
        elif slot.recording:
            self._staleness.confirm(last)
        elif obstacle:
            self._fail(slot, obstacle)
        else:
            expected = slot.doubts != self._staleness.doubts
            slot.trace, slot.agrees, slot.doubts = trace, bool(before and not changed), self._staleness.doubts
            if changed and not expected:
                self._fail(slot, f"it differs from step to step: {changed}")
        self._staleness.reads_epoch |= "epoch" in trace.reads
        return result

    def _counter_read(self, trace: Trace) -> str | None:
        """Code that runs every n-th step would show in no trace, or only by chance."""
        for name in sorted(trace.reads.keys() & {"global_step", "examples_seen"}):
            found = f"the code at {trace.reads[name]} reads self.{name}"
            if not self.required:
                return found
            self._notice(f"{found}, but a CUDA graph repeats what that code did when it was recorded.")
        return None

    def _record(self, slot: _Slot, method: Any, batch: Any, logged: dict[str, Any]) -> bool:
        assert slot.trace
        if not self.required and not self.backend.has_room():
            self._give_up("the device has too little memory to spare for a graph's pool")
            return False
        recorded = RecordedPass(self._context(method, logged), slot.trace, self._is_compiled())
        try:
            with self._during(recorded):
                slot.recording = recorded.run(self._policy(method), method, map_tensors(Tensor.clone, batch))
        except Exception as error:  # if the fault is the step's own, the eager pass raises it again
            said = str(error).partition("\n")[0]
            self._drop_graphs()
            self._fail(slot, said if isinstance(error, Uncapturable) else f"the capture failed ({said})")
            return False
        slot.failures = 0
        if sum(each.recording is not None for each in self._slots.values()) == 1:
            self._staleness.start()
        return True

    def _policy(self, method: Any) -> AbstractContextManager[None]:
        return super().forward(getattr(method, "__self__", None))

    def _context(self, method: Any, logged: dict[str, Any]) -> Context:
        optimizers = self.weights.optimizers
        held = (param for each in optimizers for group in each.param_groups for param in group["params"])
        params = list(dict.fromkeys((*self.weights.params.values(), *held)))

        def containers() -> dict[str, Any]:
            return containers_of(method, self.scope.plan.roots) | _hyperparameters(optimizers)

        return Context(self.backend, params, containers, logged, super().backward)

    @contextmanager
    def _during(self, current: Pass) -> Iterator[None]:
        self._pass = current
        try:
            yield
        finally:
            self._pass = _NO_PASS

    # When a step changes, or cannot be recorded.

    def _drop_graphs(self) -> None:
        """All go together: destroying one frees the cuBLAS workspace of its stream, which the others use."""
        for slot in self._slots.values():
            slot.recording, slot.trace, slot.agrees = None, None, False

    def _drop_stale(self, cause: str) -> None:
        self._drop_graphs()
        is_short = self.replays - self._replays_at_drop < _SHORT_LIFE
        self._short_lives, self._replays_at_drop = (self._short_lives + 1) * is_short, self.replays
        if self._short_lives >= _MOST_SHORT_LIVES and not self.required:
            self._give_up(f"it changes too often to repay a recording: {cause}")
            return
        late = self._staleness.unchecked
        stale = f" Up to {late} replays before this may have missed that." if late else ""
        self._notice(f"the step has changed, so its CUDA graph is recorded anew: {cause}.{stale}", cause)

    def _fail(self, slot: _Slot, reason: str) -> None:
        slot.failures += 1
        if slot.failures >= _MOST_FAILURES:
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        """An error waits for the next pass, so that the step in progress is not left half counted."""
        self.reason, self._slots = reason, {}
        if not self.required:
            notice(fallback(reason))

    def _notice(self, message: str, about: str | None = None) -> None:
        if (topic := (about or message).partition(" got ")[0]) not in self._said:
            self._said.add(topic)
            notice(message)

    # What the rest of the run tells a runner.

    def forward(self, trainer: object = None) -> AbstractContextManager[None]:
        self._pass.note_pass()
        return super().forward(trainer)

    def around_backward(self, call: Callable[[Tensor], None], loss: Tensor) -> None:
        self._pass.around_backward(call, loss)

    def around_step(self, call: Callable[[], Any]) -> Any:
        return self._pass.around_step(call)

    def backward(self, loss: Tensor, gradient: Tensor, inputs: Sequence[Tensor] | None, retain: bool = False) -> None:
        self._pass.backward(super().backward, loss, gradient, inputs, retain)

    def note_read(self, name: str) -> None:
        if not torch.compiler.is_compiling():
            self._pass.note_read(name)

    def start_epoch(self) -> None:
        self._staleness.start_epoch()

    def settings_changed(self) -> None:
        self._staleness.doubt()


def refusal(reason: str) -> str:
    return (
        f"cuda_graph=True, but the training step cannot be recorded: {reason}.\n"
        "Change that, or set cuda_graph=auto to run such a step eagerly."
    )


def fallback(reason: str) -> str:
    return f"the training step runs without a CUDA graph: {reason}."


def _batch_obstacle(tensors: Mapping[str, Tensor], others: list[Any], device: torch.device) -> str | None:
    for name, tensor in tensors.items():
        if tensor.device != device:
            return f"{name} is on {tensor.device}"
        if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_nested:
            return f"{name} is sparse, is nested or needs a gradient"
    for leaf in others:
        if leaf is not None and not isinstance(leaf, int | float | str):
            return f"the batch holds a {type(leaf).__name__}, which cannot be copied into a graph"
    return None


def _hyperparameters(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    return {
        f"{type(optimizer).__name__}.param_groups[{index}]" + " " * number: group
        for number, optimizer in enumerate(optimizers)
        for index, group in enumerate(optimizer.param_groups)
    }
