"""Finding the line: a dispatch mode that runs each operation a second time, on the values that fp32 would have had."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from prectrain.audit import measure
from prectrain.audit.flow import Flow, Operand, Value
from prectrain.audit.operators import LOW_PRECISION, STATISTICS, is_plain, operator, rerun, unwrapped
from prectrain.audit.sites import Locator, Site
from prectrain.base.memory import is_out_of_memory
from prectrain.base.tensors import tensors_in
from prectrain.base.torch_internals import OpOverload, TorchDispatchMode, current_autograd_node, no_torch_function
from prectrain.optim.weights import Weights
from prectrain.precision.calls import Args, Kwargs
from prectrain.precision.plan import Plan


@dataclass(slots=True, eq=False)
class _Storage:
    """What is known of one storage. Views need no record of their own, and a write through any view is seen by all.

    Attributes:
        shadow: a tensor whose storage has one fp32 element for each real one. Without it, the real values stand in.
        shared: whether the shadow is also a real tensor or another storage's shadow, and so must not be written.
    """

    layout: tuple[torch.dtype, int]
    value: Value | None = None
    shadow: Tensor | None = None
    shared: bool = False


class Shadow(TorchDispatchMode):
    """Watches the passes of one trial, and returns their results untouched.

    Integers and booleans have no shadow, so it takes every branch, index and dropout mask that the real pass takes.

    Args:
        margin: a factor on the jump in error that counts as damage.
        restart: go on from the real values after a fault or a long drift, which lets the next fault show.
        trace: also follow NaN and infinity.
    """

    supports_higher_order_operators = True

    def __init__(
        self, weights: Weights, plan: Plan, *, margin: float = 1.0, restart: bool = True, trace: bool = False
    ) -> None:
        super().__init__()
        roots = {**plan.roots, **weights.modules}
        named = chain.from_iterable(chain(m.named_parameters(p), m.named_buffers(p)) for p, m in roots.items())
        self._weights = {
            id(plain.untyped_storage()): (name, each) for name, each in named if (plain := unwrapped(each)) is not None
        }
        self.locator = Locator(roots)
        self.flow = Flow({key: name for key, (name, _) in self._weights.items()}, margin)
        self._precise, self._restart, self._trace = weights.precise, restart, trace
        self._storages: WeakKeyDictionary[UntypedStorage, _Storage] = WeakKeyDictionary()
        self._paused = False

    def __torch_dispatch__(
        self, func: OpOverload, types: Collection[type[Tensor]], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self._paused or not isinstance(func, OpOverload):  # such as flex attention
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass unwraps itself, and its own operations come back here
        with no_torch_function():  # function modes have seen this call, or are not meant to
            op, tensors = operator(func), tensors_in((*args, *kwargs.values()))
            if not op.computes or not all(map(is_plain, tensors)):
                return func(*args, **kwargs)
            return self._run(func, args, kwargs, tensors)

    def _run(self, func: OpOverload, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> object:
        op = operator(func)
        site = self.locator.locate(op.name, current_autograd_node())
        inputs = [tensor for tensor in tensors if tensor.is_floating_point()]
        written = tensors_in(op.given(op.written, args, kwargs))
        is_shadowed = (
            op.repeatable
            and (op.name == "dropout" or not op.draws(args, kwargs))
            and not any(tensor.is_complex() for tensor in tensors)
            and all(tensor.is_floating_point() for tensor in written)
            and (
                kwargs.get("dtype") in LOW_PRECISION
                or any(t.dtype in LOW_PRECISION or self._has_shadow(t) for t in inputs)
            )
        )
        if is_shadowed:  # before the real operation overwrites anything
            for tensor in written:
                self._make_writable(tensor)
            for tensor in inputs:
                if not (op.is_product or op.is_selection):  # there, a weight's rounding is like any other
                    self._add_weight(tensor, site)
        operands = [self._operand(tensor, upcast=is_shadowed) for tensor in inputs]
        exact = {id(each.real): each.exact for each in operands}
        exact |= {id(each): exact[id(each)].clone() for each in tensors_in(op.given(STATISTICS, args, kwargs))}

        result = func(*args, **kwargs)

        outputs, shadows = written or tensors_in([result]), []
        try:
            upcast = rerun(func, args, kwargs, result, exact) if is_shadowed else None
            shadows = [exact[id(each)] for each in written] if written and is_shadowed else tensors_in([upcast])
        except (RuntimeError, TypeError, IndexError) as error:  # fp32 has no such kernel
            if is_out_of_memory(error):
                raise
        for index, real in enumerate(outputs):
            # With autograd off, a cast to the same dtype arrives here, and returns its operand.
            is_alias = not written and any(_is_alias(real, each) for each in inputs)
            if not is_plain(real) or not real.numel() or is_alias:
                continue
            shadow = shadows[index] if index < len(shadows) and shadows[index].shape == real.shape else None
            if real.is_floating_point():
                value = Value(site, real.dtype)
                if shadow is not None:
                    self.flow.compare(value, op, real, shadow, operands)
                    if value.error > self.flow.jump and not written and self._drop_stale(operands):
                        value, shadow = Value(site, real.dtype), None
                if index == 0 or site.backward:  # the others are statistics for the backward pass
                    self.flow.judge(value, op, real, shadow, operands)
                if self._trace:
                    self.flow.trace(value, real, shadow, operands, args)
                self._keep(real, value, shadow, bool(written))
            elif shadow is not None and operands and not site.backward:
                self.flow.see_choice(site, real, shadow, operands)
        return result

    # The shadows.

    def _known(self, tensor: Tensor) -> _Storage:
        storage = tensor.untyped_storage()
        known, layout = self._storages.get(storage), (tensor.dtype, storage.nbytes())
        if known is None or known.layout != layout:  # it may have been resized, or be viewed as another dtype
            known = self._storages[storage] = _Storage(layout)
        return known

    def _has_shadow(self, tensor: Tensor) -> bool:
        return self._known(tensor).shadow is not None

    def _operand(self, tensor: Tensor, upcast: bool = True) -> Operand:
        known = self._known(tensor)
        if known.shadow is not None:
            exact = known.shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            return Operand(tensor, exact, known.value, True)
        return Operand(
            tensor, tensor.float() if upcast and tensor.dtype in LOW_PRECISION else tensor, known.value, False
        )

    def _make_writable(self, tensor: Tensor) -> None:
        known = self._known(tensor)
        if known.shadow is None or known.shared:
            source = _storage_of(tensor if known.shadow is None else known.shadow)
            known.shadow = source.to(torch.float32 if source.dtype in LOW_PRECISION else source, copy=True)
            known.shared = False

    def _add_weight(self, tensor: Tensor, site: Site) -> None:
        """A pure policy holds more digits of a weight than its layer gets to see."""
        name, weight = self._weights.get(id(tensor.untyped_storage()), ("", None))
        if weight is None or tensor.dtype not in LOW_PRECISION or self._known(tensor).value:
            return
        if not is_plain(weight) or not _fills_storage(weight):
            return
        precise = torch.empty_like(weight, dtype=torch.float32).copy_(self._precise(weight))
        size, difference, _ = measure.compare(weight, precise)
        error, site = measure.relative(difference, size), site._replace(op="weight", layer=name.rpartition(".")[0])
        known = self._known(tensor)
        known.value, known.shadow = Value(site, weight.dtype, size / weight.numel() ** 0.5, error, error), precise

    def _keep(self, real: Tensor, value: Value, shadow: Tensor | None, is_written: bool) -> None:
        known = self._known(real)
        old = None if _fills_storage(real) else known.value
        if not old or value.nonfinite or not (old.nonfinite or old.error * old.size > value.error * value.size):
            known.value = value
        if shadow is None or not (is_written or (value.error and _fills_storage(real))):
            known.shadow = None
        elif not is_written:
            fits = shadow.stride() == real.stride() and _fills_storage(shadow)
            known.shadow = shadow if fits else torch.empty_like(real, dtype=shadow.dtype).copy_(shadow)
            known.shared = value.site.op == "cast"
        counted = value.damage and value.damage.counts and value.error < torch.inf
        # A deep network drifts far from fp32 and still learns. Going on from the real values keeps the limit low.
        if self._restart and (counted or value.drift > self.flow.jump / 2):
            for each in list(self._storages.values()):
                damage = each.value and each.value.damage
                if each.value and (not damage or (damage.counts and each.value.error < torch.inf)):
                    each.shadow = each.value.damage = None

    def _drop_stale(self, operands: list[Operand]) -> bool:
        """Triton kernels and NumPy write to tensors unseen. Return whether an operand's shadow missed that."""
        found = False
        for real, _, value, _ in operands:
            known = self._known(real)
            if known.shadow is not None and value and not value.damage:
                size, difference, _ = measure.compare(_storage_of(real), _storage_of(known.shadow))
                if measure.relative(difference, size) > 2 * value.error + 0.01:
                    known.shadow, known.value, found = None, None, True
        return found

    # For the code around the passes.

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Return a context for arithmetic on the passes' tensors, which gets no shadow."""
        self._paused = True
        try:
            with no_torch_function(), torch.no_grad():
                yield
        finally:
            self._paused = False

    def pair(self, tensor: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return a floating-point tensor's values and its shadow's. Call this while `paused`."""
        plain = unwrapped(tensor)
        if plain is None or not plain.is_floating_point() or not plain.numel():
            return None
        return self._operand(plain.detach())[:2]

    def see_end(self, tensor: Tensor, is_off: bool = True) -> None:
        """Take a result or a gradient of the passes into account."""
        with self.paused():
            if (plain := unwrapped(tensor)) is not None and (value := self._known(plain).value):
                self.flow.see_end(value, is_off)

    def close(self) -> None:
        self._storages.clear()


def _storage_of(tensor: Tensor) -> Tensor:
    """Return a flat view of all of a tensor's storage."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _is_alias(first: Tensor, second: Tensor) -> bool:
    return is_plain(first) and first.untyped_storage() is second.untyped_storage()
