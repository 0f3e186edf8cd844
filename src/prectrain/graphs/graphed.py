"""Deciding for each training pass whether it is replayed, recorded, traced or simply run."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.tensors import leaves, map_tensors, named_tensors, tensors_in
from prectrain.base.torch_internals import dispatch_mode_count, no_torch_function
from prectrain.base.types import StepMethod
from prectrain.graphs.cuda import CudaGraphs
from prectrain.graphs.guards import Guards, changes_in_step
from prectrain.graphs.passes import (
    Inputs,
    Logged,
    Moved,
    Pass,
    RecordedPass,
    Recording,
    RerunPass,
    Resources,
    Trace,
    TracedPass,
    detached,
)
from prectrain.graphs.trace import Uncapturable, difference
from prectrain.optim.weights import Weights
from prectrain.parallel.world import World
from prectrain.passes.compiler import Compiler
from prectrain.passes.context import PrecisionContext
from prectrain.passes.outcome import MicroBatch, Outcome, Step, Trial
from prectrain.passes.runner import Runner
from prectrain.passes.verification import MOST_TRIES, Undecided, disagreement

MOST_GRAPHS = 4  # each keeps a set of gradients
RETRACE_INTERVAL = 1000  # replays. It is for what no guard sees, such as the state of a C extension.
_RECENT = 64  # passes, within which a kind of batch has to recur
_MOST_FAILURES = 2  # one may come from a table that is made on first use
_MOST_IDLE_CHANGES = 3  # in a row, with no replay between them
_MOST_SHORT_LIVES, _SHORT_LIFE = 8, 20  # changes in a row, and the replays that repay the tracing of one
_NO_PASS = Pass()


@dataclass
class _Slot:
    """What is known of the passes over one kind of batch."""

    trace: Trace | None = None
    guards: Guards | None = None
    sample: object = None  # the traced batch. It is recorded, so that the replay is verified on another.
    late_change: str | None = None  # a guard that failed during the traced pass
    agrees: bool = False  # whether two passes in a row gave that trace
    is_warm: bool = False  # whether its compiled code, if it has any, has run
    recording: Recording | None = None
    is_verified: bool = False
    failures: int = 0
    undecided: int = 0
    traced_at: int = 0  # in replays
    idle_changes: int = 0
    short_lives: int = 0


class GraphedRunner(Runner):
    """Replays a training pass once two eager ones have done exactly the same, and for as long as its guards hold.

    Attributes:
        replays: the number of passes that were replayed.
        reason: why passes are no longer recorded, if they are not.
    """

    def __init__(
        self,
        context: PrecisionContext,
        compiler: Compiler | None,
        backend: CudaGraphs,
        weights: Weights,
        trial: Trial,
        required: bool,
    ) -> None:
        """If graphs are `required`, a step that cannot be recorded is an error."""
        super().__init__(context, compiler)
        self.backend, self.weights, self.trial, self.required = backend, weights, trial, required
        self.replays = 0
        self.reason: str | None = None
        self._slots: dict[Hashable, _Slot] = {}
        self._recent: deque[Hashable] = deque(maxlen=_RECENT)  # the kinds of batch that had no slot
        self._pass = _NO_PASS
        self._warned: set[str] = set()

    def train(self, method: StepMethod, batch: object, last: bool, logged: Logged) -> object:
        if self.reason and self.required:
            raise PrectrainError(refusal(self.reason))
        if self.reason or self._pass is not _NO_PASS:
            return super().train(method, batch, last, logged)
        inputs, slot = self._slot_for(method, batch, last)
        if slot is None or self._needs_python():
            return detached(super().train(method, batch, last, logged), logged)
        change = slot.guards.changed() if slot.guards else None
        if change or not slot.agrees or self.replays - slot.traced_at >= RETRACE_INTERVAL:
            return self._trace(slot, change, method, batch, last, logged)
        if not slot.is_verified and not (
            self._record(slot, method, batch, logged) and self._verify(slot, method, batch)
        ):
            return detached(self.run(method, batch), logged)  # with the policy's mode on, as in a capture
        self.replays += 1
        self.context.start_pass(training=True)
        result = self._replay(slot, inputs, logged)
        self.context.end_pass()
        return result

    def _replay(self, slot: _Slot, inputs: list[Tensor], logged: Logged) -> object:
        assert slot.recording
        self._pass = slot.recording
        try:
            return slot.recording.replay(inputs, logged)
        finally:
            self._pass = _NO_PASS

    def _needs_python(self) -> bool:
        is_watched = torch.is_anomaly_enabled() or dispatch_mode_count()  # as by a FLOP counter
        return bool(is_watched or self.holds_compiler or not self.is_fast(training=True))

    def _slot_for(self, method: StepMethod, batch: object, last: bool) -> tuple[list[Tensor], _Slot | None]:
        """Return the batch's tensors, and a slot if batches like it recur and there is room."""
        if self.context.plan.savings:
            self._slots.clear()
            self._warn_once(fallback("it has to save memory, and a graph would need more"))
            return [], None
        try:
            inputs, signature = _signature(batch, self.backend.device)
        except Uncapturable as blocker:
            self._give_up(str(blocker))
            return [], None
        key = method, last, signature  # what `step` returns depends on `last`, and the code after it may too
        if key not in self._slots and len(self._slots) < MOST_GRAPHS:
            if key in self._recent:
                self._slots[key] = _Slot()
            elif len(self._recent) == _RECENT and not self._slots:
                self._warn_once(
                    "batches differ in their shapes or in values that are not on the device, so the steps run without "
                    "a CUDA graph. Pad them to a few sizes, and leave out names and the like."
                )
        self._recent.append(key)
        return inputs, self._slots.get(key)

    # From an eager pass to a replay: trace, record, verify.

    def _trace(
        self, slot: _Slot, change: str | None, method: StepMethod, batch: object, last: bool, logged: Logged
    ) -> object:
        """Run an eager pass, and compare it with the one before. `change` names a guard that has failed."""
        traced = TracedPass(self._resources(logged), slot.guards, may_skip=last and self.context.plan.loss_scaling)
        before = slot.guards.values() if slot.guards else None
        with self._during(traced):
            result = traced.run(self._policy(method), method, map_tensors(Tensor.clone, batch))
        # A callback inside `step` may have changed a value since it was read. Then this trace does not show its effect.
        late_change = slot.guards.changed(before) if slot.guards else None
        guards = Guards(traced.reads, method)
        guards.add("a repair", partial(getattr, self.context, "revision"))
        blocker = traced.tracer.blocker or guards.blocker
        if at := traced.trace.goes_on_at:
            trainer = getattr(method, "__self__", None)
            if cause := guards.add("the callbacks", partial(changes_in_step, trainer, traced.reads)):
                blocker = blocker or f"it goes on after step at {at}, where {cause} may change what it reads"
        differs = slot.trace and difference(slot.trace.tracer.ops, traced.tracer.ops)
        was_replayed = slot.is_verified
        if slot.recording and (blocker or differs):
            self._drop_graphs()
        if blocker:
            slot.trace, slot.guards, slot.agrees = None, guards, False
            self._fail(slot, blocker)
            return result
        slot.agrees = bool(slot.trace and not differs and not late_change)
        slot.trace, slot.guards = traced.trace, guards
        change, slot.late_change = change or slot.late_change, late_change
        slot.is_warm, slot.sample = not traced.trace.compiled, None if slot.recording else batch
        life, slot.traced_at = self.replays - slot.traced_at, self.replays
        if change:
            self._count_change(slot, change, life)
            if differs and was_replayed and not self.reason:
                self._warn_once(f"{change} has changed, so the step's CUDA graph is recorded anew: {differs}.", change)
        elif differs and was_replayed:
            self._give_up(f"it has changed unseen, which up to {life} replays may have missed: {differs}")
        elif differs:
            self._fail(slot, f"it differs from step to step: {differs}")
        return result

    def _count_change(self, slot: _Slot, change: str, life: int) -> None:
        slot.idle_changes = 1 if life else slot.idle_changes + 1
        slot.short_lives = slot.short_lives + 1 if life < _SHORT_LIFE else 0
        if slot.idle_changes >= _MOST_IDLE_CHANGES:
            self._give_up(f"{change} changes at every step")
        elif slot.short_lives >= _MOST_SHORT_LIVES and not self.required:
            self._give_up(f"{change} changes too often to repay a recording")

    def _record(self, slot: _Slot, method: StepMethod, batch: object, logged: Logged) -> bool:
        """Return whether the slot has a recording now."""
        assert slot.trace
        if slot.recording or not slot.is_warm:
            slot.is_warm = True  # by the eager pass that follows
            return slot.recording is not None
        if not self.required and not self.backend.has_room():
            self._give_up("the device has too little memory to spare for a graph's pool")
            return False
        recorded = RecordedPass(self._resources(logged), slot.trace)
        sample, slot.sample = map_tensors(Tensor.clone, batch if slot.sample is None else slot.sample), None
        try:
            with self._during(recorded):
                slot.recording = recorded.run(self._policy(method), method, sample)
        except Exception as error:  # if the fault is the step's own, the eager pass raises it again
            said = str(error).partition("\n")[0]
            self._drop_graphs()
            slot.agrees = False
            self._fail(slot, said if isinstance(error, Uncapturable) else f"the capture failed ({said})")
            return False
        slot.failures = 0
        return True

    def _verify(self, slot: _Slot, method: StepMethod, batch: object) -> bool:
        """Return whether a replay gives the loss, the gradients and the buffers of an eager pass."""
        trace, plan = slot.trace, self.context.plan
        assert trace

        def replay(batch: object) -> object:
            with no_torch_function():  # a trial has the policy on, and the recording has it inside
                return self._replay(slot, tensors_in(batch), {})

        def run(method: StepMethod, **options: Any) -> Outcome:
            with _restoring(trace.tracer.written), self._during(RerunPass(trace)):
                return self.trial(step._replace(method=method), plan, compiled=True, **options)

        step = Step(method, [MicroBatch(batch)], moved=True)
        try:
            fault = disagreement(partial(run, replay), partial(run, method), step, plan, self.trial, World(), True)
        except Undecided as why:
            slot.undecided += 1
            if slot.undecided >= MOST_TRIES:
                self._give_up(f"a replay could not be compared with an eager pass, since {why}")
            return False
        if fault:
            self._give_up(f"on this device its replay {fault}")
        slot.is_verified, slot.undecided = not fault, 0
        return slot.is_verified

    def _policy(self, method: StepMethod) -> AbstractContextManager[None]:
        return super().forward(getattr(method, "__self__", None))

    def _resources(self, logged: Logged) -> Resources:
        held = (param for each in self.weights.optimizers for group in each.param_groups for param in group["params"])
        params = list(dict.fromkeys((*self.weights.params.values(), *held)))
        return Resources(self.backend, params, logged, super().backward)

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
            slot.recording, slot.is_verified = None, False

    def _fail(self, slot: _Slot, reason: str) -> None:
        slot.failures += 1
        if slot.failures >= _MOST_FAILURES:
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        """An error waits for the next pass, so that the step in progress is not left half counted."""
        self.reason, self._slots = reason, {}
        if not self.required:
            warn(fallback(reason))

    def _warn_once(self, message: str, about: str | None = None) -> None:
        if (topic := about or message) not in self._warned:
            self._warned.add(topic)
            warn(message)

    # What the rest of the run tells a runner.

    def forward(self, trainer: object = None, batch: object = None) -> AbstractContextManager[None]:
        self._pass.note_pass()
        return super().forward(trainer, batch)

    def around_backward(self, call: Callable[[Tensor], None], loss: Tensor) -> None:
        self._pass.around_backward(call, loss)

    def around_step(self, call: Callable[[], Moved]) -> Moved:
        return self._pass.around_step(call)

    def backward(self, loss: Tensor, gradient: Tensor, inputs: Inputs, retain: bool = False) -> None:
        self._pass.backward(super().backward, loss, gradient, inputs, retain)

    def settings_changed(self) -> None:
        super().settings_changed()
        if self.context.plan.savings:
            self._slots.clear()  # which frees their pool


def refusal(reason: str) -> str:
    return (
        f"cuda_graph=True, but the training step cannot be recorded: {reason}.\n"
        "Change that, or set cuda_graph=auto to run such a step eagerly."
    )


def fallback(reason: str) -> str:
    return f"the training step runs without a CUDA graph: {reason}."


@contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A trial cannot see what a replay writes."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.copy_(values)


def _signature(batch: object, device: torch.device) -> tuple[list[Tensor], Hashable]:
    """Return the tensors that are copied into a graph, and all else about the batch, which a graph takes as fixed."""
    for leaf in leaves(batch):
        if leaf is not None and not isinstance(leaf, Tensor | int | float | str):
            raise Uncapturable(f"the batch holds a {type(leaf).__name__}, which cannot be copied into a graph")
    named = dict(named_tensors(batch))
    for name, tensor in named.items():
        if tensor.device != device:
            raise Uncapturable(f"{name} is on {tensor.device}")
        if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_nested:
            raise Uncapturable(f"{name} is sparse, is nested or needs a gradient")
    inputs = list(named.values())
    return inputs, _Signature(inputs).of(batch)


class _Signature(pickle.Pickler):
    """Pickling reaches what a walk over the containers does not, such as the lengths in a PackedSequence."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.file, self.inputs, self.parts = io.BytesIO(), set(map(id, inputs)), list[object]()
        super().__init__(self.file)
        self.fast = True  # or equal strings would give other bytes if they are not the same object

    def of(self, batch: object) -> Hashable:
        try:
            self.dump(batch)
        except (pickle.PicklingError, TypeError, ValueError) as error:
            raise Uncapturable(f"the batch cannot be compared with the one before ({error})") from error
        return self.file.getvalue(), *self.parts

    def persistent_id(self, value: object) -> int | None:
        if id(value) in self.inputs and isinstance(value, Tensor):
            self.parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, Tensor) and not value.is_cpu:
            raise Uncapturable("the batch holds a tensor outside its items and fields")
        elif isinstance(value, Tensor):
            self.parts.append((value.shape, value.dtype, *value.flatten().tolist()))
        elif callable(value) and isinstance(value, Hashable):  # a local class could not be pickled
            self.parts.append(value)
        else:
            return None
        return 0
