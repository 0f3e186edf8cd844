"""Giving each result of a pass a shadow and a record."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.audit import measure
from prectrain.audit.checks import Checks, Operand
from prectrain.audit.flow import Value
from prectrain.audit.limits import LIMITS
from prectrain.audit.nonfinite import NanTracer
from prectrain.audit.operators import Operator, chosen, tensors_in
from prectrain.audit.rerun import rerun
from prectrain.audit.sites import Site
from prectrain.audit.stalls import Writes
from prectrain.audit.store import Slot, Store, fills_storage, is_out_of_memory, is_plain, unwrapped, whole


@dataclass(slots=True)
class Pending:
    """An operation in progress. `exact` holds the shadows of its operands, by their ids."""

    func: Any
    op: Operator
    site: Site
    args: Any
    kwargs: Any
    inputs: list[Tensor]
    slots: list[Slot | None]
    written: list[Tensor]
    exact: dict[int, Tensor] | None = None


class Recorder:
    def __init__(
        self,
        roots: Mapping[str, nn.Module],
        store: Store,
        checks: Checks,
        precise: Callable[[Tensor], Tensor] | None,
        restart: bool,
        trace: bool,
    ) -> None:
        self.store, self.checks, self._precise, self._restart = store, checks, precise, restart
        named = [
            pair
            for prefix, root in roots.items()
            for pair in chain(root.named_parameters(prefix), root.named_buffers(prefix))
        ]
        self._weights = {
            id(plain.untyped_storage()): (name, tensor)
            for name, tensor in named
            if (plain := unwrapped(tensor)) is not None
        }
        self.tracer = NanTracer({key: name for key, (name, _) in self._weights.items()}) if trace else None
        self._writes = Writes(store, [pair for pair in named if not pair[1].requires_grad])
        self._order, self._last_gradient = count(), (0, 0)

    def _name_of(self, tensor: Tensor) -> str | None:
        return self._weights.get(id(tensor.untyped_storage()), (None,))[0]

    def value_of(self, tensor: Tensor) -> Value | None:
        plain = unwrapped(tensor)
        slot = None if plain is None else self.store.find(plain)
        return slot.value if slot else None

    def before(self, func: Any, op: Operator, site: Site, args: Any, kwargs: Any) -> Pending | None:
        """Save what the real operation is about to overwrite. Return what `after` needs, if it is to be called."""
        tensors = tensors_in((*args, *kwargs.values()))
        if not all(map(is_plain, tensors)):
            return None
        inputs = [tensor for tensor in tensors if tensor.is_floating_point()]
        written = tensors_in(chosen(op.written, args, kwargs)) if op.written else []
        call = Pending(func, op, site, args, kwargs, inputs, [self._slot(t) for t in inputs], written)
        if self._needs_shadow(call, tensors) and self._make_writable(call):
            statistics = tensors_in(chosen(op.statistics, args, kwargs))
            call.exact = {id(each): each.to(_wide(each), copy=True) for each in statistics}
        return call

    def _slot(self, tensor: Tensor) -> Slot | None:
        slot = self.store.find(tensor)
        value = slot.value if slot and self._restart else None
        if slot and value and value.damage and value.damage.is_fault and value.error < torch.inf:
            self.store.drop(slot)
            slot.value = None
        return slot

    def _needs_shadow(self, call: Pending, tensors: list[Tensor]) -> bool:
        op = call.op
        if not op.repeatable or (op.dropout and any(chosen(op.dropout, call.args, call.kwargs))):
            return False
        if any(t.is_complex() for t in tensors) or not all(t.is_floating_point() for t in call.written):
            return False
        return (
            call.kwargs.get("dtype") in LIMITS
            or any(tensor.dtype in LIMITS for tensor in call.inputs)
            or any(slot and slot.shadow is not None for slot in call.slots)
        )

    def _make_writable(self, call: Pending) -> bool:
        for tensor in call.written:
            slot = self.store.find(tensor) or self.store.add(tensor, is_new=False)
            call.slots = [self.store.find(each) for each in call.inputs]
            is_ready = slot.shadow is not None and not slot.shared
            if not is_ready and not self.store.make_room(4 * slot.nbytes // tensor.element_size(), call.slots):
                return False
            self.store.make_writable(tensor, slot)
            if not slot.is_new and not call.site.backward:
                self._writes.watch(tensor, self._name_of(tensor))
        return True

    def after(self, call: Pending, result: Any) -> None:
        outputs = call.written or tensors_in([result])
        slots = [self._slot_for(call, tensor) for tensor in outputs]
        if not any(slots):
            if call.exact is not None and call.op.name == "cast" and call.slots and call.slots[0]:
                self._check_index(call, outputs[0], call.slots[0])
            return
        shadows = self._shadows(call, result, outputs) if call.exact is not None else []
        exact = call.exact or {}
        operands = [
            Operand(
                tensor,
                exact.get(id(tensor), tensor),
                slot.value if slot else None,
                bool(slot and slot.shadow is not None),
            )
            for tensor, slot in zip(call.inputs, call.slots, strict=True)
        ]
        for index, (real, slot) in enumerate(zip(outputs, slots, strict=True)):
            if slot is None:
                continue
            value = Value(call.site, next(self._order), real.dtype)
            shadow = shadows[index] if index < len(shadows) and shadows[index].shape == real.shape else None
            if shadow is not None:
                self.checks.compare(value, call.op, real, shadow, operands)
                if value.error > self.checks.limits.jump and self._drop_stale(call):
                    value, shadow = Value(call.site, value.order, real.dtype), None
                elif index == 0 or call.site.backward:  # the others are statistics for the backward pass
                    self.checks.check(value, call.op, shadow, operands)
                    if call.op.name == "cast" and real.element_size() == 1:
                        self.checks.see_fp8(value, real, shadow)
            if self.tracer:
                self.tracer.see(value, real, shadow, operands, call.args)
            self._keep(call, slot, value, real, shadow)
            # A deep network drifts far from fp32 and still learns. Going on from the real values keeps the limit low.
            if self._restart and value.drift > self.checks.limits.jump / 2:
                self.store.drop_undamaged()

    def _slot_for(self, call: Pending, output: Tensor) -> Slot | None:
        if not is_plain(output) or not output.numel():
            return None
        slot = self.store.find(output)
        if not call.written:
            # With autograd off, a cast to the same dtype arrives here, and returns its operand.
            if slot or any(output.untyped_storage() is each.untyped_storage() for each in call.inputs):
                return None
            slot = self.store.add(output, is_new=True)
            if torch.is_grad_enabled():  # for its gradient
                self.store.expect(output.nbytes)
        return slot or self.store.add(output, is_new=False) if output.is_floating_point() else None

    def _shadows(self, call: Pending, result: Any, outputs: list[Tensor]) -> list[Tensor]:
        """Return the shadows of `outputs`, or none if they do not fit or fp32 has no such kernel."""
        assert call.exact is not None
        missing = [
            tensor
            for tensor, slot in zip(call.inputs, call.slots, strict=True)
            if tensor.dtype in LIMITS and (slot is None or slot.shadow is None)
        ]
        is_cast = call.op.name == "cast" and _is_same_layout(call.inputs, outputs[0])
        made = [] if call.written or is_cast else outputs
        if not self.store.make_room(4 * sum(tensor.numel() for tensor in missing + made), call.slots):
            return []
        if not (call.op.is_product or call.op.is_selection):  # there, a weight's rounding is like any other
            for tensor in missing:
                self._shadow_weight(tensor, call)
        try:
            for tensor, slot in zip(call.inputs, call.slots, strict=True):
                if id(tensor) not in call.exact:
                    call.exact[id(tensor)] = self.store.exact(tensor, slot)
            source = call.exact[id(call.inputs[0])] if is_cast else None
            if source is not None and source.dtype == _wide(outputs[0]):
                return [source]
            wide = rerun(call.func, call.op, call.args, call.kwargs, result, call.exact)
        except (RuntimeError, TypeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            return []  # such as CUDA's flash attention
        return [call.exact[id(each)] for each in call.written] or tensors_in([wide])

    def _shadow_weight(self, tensor: Tensor, call: Pending) -> None:
        """A pure policy holds more digits of a weight than its layer gets to see."""
        name, weight = self._weights.get(id(tensor.untyped_storage()), ("", None))
        real = None if weight is None else unwrapped(weight)
        if self._precise is None or weight is None or real is None or not weight.requires_grad:
            return
        precise = unwrapped(self._precise(weight))
        if precise is None or precise.dtype in LIMITS or not _is_same_layout([precise], real):
            return
        slot = self.store.find(real) or self.store.add(real, is_new=False)
        if slot.value is None:
            site = call.site._replace(op="weight", layer=name.rpartition(".")[0], backward=False)
            slot.value = Value(site, next(self._order), real.dtype)
            self.checks.compare_weight(slot.value, real, precise)
        self.store.keep(slot, precise, shared=True)
        call.slots = [self.store.find(each) for each in call.inputs]

    def _drop_stale(self, call: Pending) -> bool:
        """Compiled kernels and NumPy write to tensors unseen. Return whether an operand's shadow missed that."""
        found = False
        for tensor, slot in zip(call.inputs, call.slots, strict=True):
            if slot and slot.shadow is not None and slot.value and not slot.value.damage:
                is_written = any(self.store.find(each) is slot for each in call.written)
                if not is_written and measure.error_of(whole(tensor), whole(slot.shadow)) > 2 * slot.value.error + 0.01:
                    self.store.drop(slot)
                    slot.value, found = None, True
        return found

    def _keep(self, call: Pending, slot: Slot, value: Value, real: Tensor, shadow: Tensor | None) -> None:
        old = slot.value
        is_partial = old is not None and not fills_storage(real)
        if not (is_partial and old and not value.nonfinite and (old.nonfinite or old.error > value.error)):
            slot.value = value
        if shadow is None or (not value.error and not is_partial and not call.written):
            self.store.drop(slot)
        elif call.written:
            self._writes.see(real, slot, value)
        elif fills_storage(real):
            self._keep_new(call, slot, real, shadow)

    def _keep_new(self, call: Pending, slot: Slot, real: Tensor, shadow: Tensor) -> None:
        if not _is_same_layout([shadow], real):
            self.store.keep(slot, torch.empty_like(real, dtype=shadow.dtype).copy_(shadow))
        elif call.inputs and call.exact and shadow is call.exact[id(call.inputs[0])]:  # a cast changes nothing
            if source := call.slots[0]:
                source.shared = True
            is_real = shadow is call.inputs[0] and not (source and source.is_new)
            self.store.keep(slot, shadow, shared=True, costs=not is_real)
        else:
            self.store.keep(slot, shadow)

    def _check_index(self, call: Pending, result: Tensor, slot: Slot) -> None:
        if slot.shadow is not None and slot.value and is_plain(result) and not result.is_floating_point():
            value = Value(call.site, next(self._order), result.dtype, sources=((slot.value, 1.0),))
            self.checks.see_index(value, result, self.store.exact(call.inputs[0], slot))

    def see_gradient(self, weight: Tensor, operands: list[Tensor]) -> None:
        """Autograd is storing the last of `operands` as a weight's gradient, in one operation or several."""
        self._writes.exempt(weight)
        value = self.value_of(operands[-1]) if operands else None
        if value and self._last_gradient != (id(weight), value.order):
            self._last_gradient = id(weight), value.order
            self.checks.see_gradient(value, weight.numel(), is_matrix=weight.dim() > 1)
            if self.tracer:
                self.tracer.see_gradient(value)
            if is_plain(operands[-1]):
                self.store.release(operands[-1])

    def finish(self, results: list[Tensor]) -> None:
        for value in filter(None, map(self.value_of, results)):
            self.checks.see_result(value)
            if self.tracer:
                self.tracer.see_result(value)
        self.checks.finish()
        for damage in self._writes.stalls(self.checks.limits):
            self.checks.confirm(damage)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype in LIMITS else tensor.dtype


def _is_same_layout(first: list[Tensor], other: Tensor) -> bool:
    """Whether the first tensor, if there is one, could stand in for all of the other's storage."""
    return any(
        each.stride() == other.stride() and each.device == other.device and fills_storage(each) and fills_storage(other)
        for each in first[:1]
    )
