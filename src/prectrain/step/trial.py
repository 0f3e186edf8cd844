"""Running a step's passes under any plan, and leaving no trace."""

import io
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from prectrain.base.modules import dotted
from prectrain.base.tensors import named_tensors, upcast_half
from prectrain.base.torch_internals import TorchDispatchMode, no_torch_function, own_tensors, written_arguments
from prectrain.base.variables import holds_state
from prectrain.optim.weights import Weights
from prectrain.passes.outcome import Outcome, Step
from prectrain.precision.plan import Plan
from prectrain.step.grads import Backward, fresh_gradients, multiply_grads, upcast_grads
from prectrain.step.savepoint import Places, Savepoint
from prectrain.step.stand_ins import memory_of, stand_in
from prectrain.step.update import Place

Keep = Callable[[str, Tensor], Tensor]
_LONGEST = 2**18  # items. Trials are rare enough to afford a copy of a long queue.


class Sandbox:
    """Puts back all that the passes in its block change: attributes, tensors, gradients and random state.

    Attributes:
        watch: a mode for the passes, which saves each large tensor before they write it.
    """

    def __init__(self, roots: Iterable[object], weights: Weights, plan: Plan) -> None:
        self.weights, self.plan = weights, plan
        self.modules = {**plan.roots, **weights.modules}
        weights.strategy.release()  # or the gathered weights would be put back after they were freed
        self.places = Places.of([*roots, *self.modules.values()], plan.device, through_code=True)
        self.watch = _Watch(self.places.large)
        self.stand_ins: dict[Tensor, Tensor] = {}
        self._undo = ExitStack()

    def __enter__(self) -> "Sandbox":
        with ExitStack() as undo:
            undo.enter_context(_replaying_iterators(self.places, Savepoint(self.places, longest=_LONGEST)))
            undo.callback(self.watch.restore)
            undo.enter_context(fresh_gradients([*self.places.tensors, *self.places.large, *self._trained()]))
            undo.enter_context(register_optimizer_step_pre_hook(_drop_gradients))
            self._install(undo.enter_context(self.weights.strategy.suspended(self.weights.precise)), undo)
            undo.enter_context(fresh_gradients(self.stand_ins.values()))  # a hook would keep the Trainer for good
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def _trained(self) -> list[Tensor]:
        groups = (group for optimizer in self.weights.optimizers for group in optimizer.param_groups)
        return [*self.weights.params.values(), *(param for group in groups for param in group["params"])]

    def _install(self, gathered: Mapping[Tensor, Tensor], undo: ExitStack) -> None:
        """Replace each parameter that the plan stores in another dtype, or that is sharded, by a stand-in."""
        for prefix, root in self.modules.items():
            for path, module in root.named_modules(prefix=prefix):
                for key, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                    entry = self.plan.entries.get(dotted(path, key))
                    dtype = entry.stored if entry else param.dtype
                    if (dtype == param.dtype and param not in gathered) or nn.parameter.is_lazy(param):
                        continue
                    if param not in self.stand_ins:
                        value = gathered[param].detach if param in gathered else partial(self.weights.precise, param)
                        # cuDNN wants an RNN's weights in one block of memory.
                        self.stand_ins[param] = stand_in(param, value, dtype, copy=isinstance(module, nn.RNNBase))
                        self.watch.follow(self.stand_ins[param])
                    table, _, _ = own_tensors(module)
                    undo.callback(table.__setitem__, key, param)
                    table[key] = self.stand_ins[param]

    def leaves(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Return what takes the gradients of `params`. Code that has kept a parameter does not see its stand-in."""
        shards = self.weights.strategy.global_of
        found = (each for p in params for each in (p, self.stand_ins.get(shards.get(p, p))) if each is not None)
        return [leaf for leaf in dict.fromkeys(found) if leaf.requires_grad and not nn.parameter.is_lazy(leaf)]

    def written(self) -> list[str]:
        """Return the names of the parameters that the passes have written to."""
        changed = self.watch.written()
        named = (each for prefix, root in self.modules.items() for each in root.named_parameters(prefix))
        return [name for name, param in named if param in changed]

    def buffers(self) -> dict[str, Tensor]:
        """Return the buffers as they are now, with a copy of those that will be put back."""
        restored = {id(tensor) for tensor in (*self.places.tensors, *self.watch.saved)}
        named = (each for prefix, root in self.modules.items() for each in root.named_buffers(prefix))
        return {name: buffer.clone() if id(buffer) in restored else buffer.detach() for name, buffer in named}


class Collector:
    """Stands in for the update in a trial: `backward` and `step` only collect the loss and the true gradients."""

    def __init__(self, sandbox: Sandbox, scale: float, keep: Keep | None) -> None:
        self.sandbox, self.scale, self.keep = sandbox, scale, keep
        self.loss: Tensor | None = None
        self.grads: dict[str, Tensor] = {}
        self.in_stages = self._has_stepped = False
        self._is_pending = False  # whether a backward pass has come since the last step
        named = reversed(sandbox.weights.params.items())  # a tied weight goes by its first name
        self.names = {leaf: name for name, param in named for leaf in sandbox.leaves([param])}
        for leaf in self.names if keep else []:
            leaf.register_post_accumulate_grad_hook(partial(self._take, unscale=1 / scale))

    def backward(self, run: Backward, loss: Tensor, params: Sequence[Tensor] | None, place: Place) -> None:
        share, last = place
        self._add_loss(loss, share)
        self.in_stages |= self._has_stepped
        self._is_pending = True
        multiply_grads(self.names, self.scale)
        run(loss, torch.full_like(loss, share * self.scale), params and self.sandbox.leaves(params))
        multiply_grads(self.names, 1 / self.scale)
        if not last:
            upcast_grads(self.names)

    def _add_loss(self, loss: Tensor, share: float) -> None:
        part = upcast_half(loss.detach()) * share
        self.loss = part if self.loss is None else self.loss + part

    def has_gradients(self) -> bool:
        return self._is_pending

    def outcome(self, step: Step, results: list[object], peak: int | None) -> Outcome:
        self.step(self.sandbox.weights.params.values())
        for (_, share), result in zip(step.micro_batches, results, strict=True):
            if not step.training and isinstance(result, Mapping) and isinstance(result.get("loss"), Tensor):
                self._add_loss(result["loss"], share)
        grads = {name: upcast_half(self.grads.pop(name)) for name in list(self.grads)}
        return Outcome(self.loss, grads, self.sandbox.buffers(), results, self.sandbox.written(), self.in_stages, peak)

    def current(self) -> dict[str, Tensor]:
        return {name: upcast_half(leaf.grad).clone() for leaf, name in self.names.items() if leaf.grad is not None}

    def step(self, params: Iterable[Tensor]) -> None:
        self._is_pending, self._has_stepped = False, True
        for leaf in self.sandbox.leaves(params):
            self._take(leaf)

    @torch.no_grad()
    def _take(self, leaf: Tensor, unscale: float = 1.0) -> None:
        grad, leaf.grad = leaf.grad, None
        if grad is None or (name := self.names.get(leaf)) is None:
            return
        with no_torch_function():  # the policy's rules are on during a backward pass
            if self.keep:
                grad = upcast_half(self.keep(name, grad)) * unscale
            self.grads[name] = upcast_half(self.grads[name]) + grad if name in self.grads else grad


class _Watch(TorchDispatchMode):
    """Notes the writes to the tensors that it follows, however they are spelt, and can undo those to `protected`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import Dynamo

    def __init__(self, protected: Iterable[Tensor]) -> None:
        super().__init__()
        self.saved: dict[Tensor, Tensor] = {}
        self._data = {tensor: tensor.data for tensor in protected}
        self._followed: dict[object, list[Tensor]] = defaultdict(list)  # by their memory
        self._written: set[Tensor] = set()
        for tensor in self._data:
            self.follow(tensor)

    def follow(self, tensor: Tensor) -> None:
        self._followed[memory_of(tensor)].append(tensor)

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        for at, name in written_arguments(func):
            for _, tensor in named_tensors(args[at] if at < len(args) else (kwargs or {}).get(name)):
                if tensor.layout == torch.strided and (hit := self._followed.get(memory_of(tensor))):
                    self.save(set(hit) - self._written)
        return func(*args, **(kwargs or {}))

    def save(self, tensors: Collection[Tensor]) -> None:
        self._written.update(tensors)
        with no_torch_function():
            self.saved |= {each: self._data[each].to("cpu", copy=True) for each in tensors if each in self._data}

    def _rebound(self) -> list[Tensor]:
        """`weight.data = value` is no operation, and shows only in the weight's memory."""
        return [each for memory, known in self._followed.items() for each in known if memory_of(each) is not memory]

    def written(self) -> set[Tensor]:
        return self._written.union(self._rebound())

    def restore(self) -> None:
        for tensor in self._data.keys() & self._rebound():
            tensor.data = self._data[tensor]
        for tensor, values in self.saved.items():
            self._data[tensor].copy_(values)


def _drop_gradients(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """An optimizer that the user's code steps by itself finds nothing to do."""
    optimizer.zero_grad()


@contextmanager
def _replaying_iterators(places: Places, savepoint: Savepoint) -> Iterator[None]:
    """Restore `savepoint` after the block, and give back what it took from iterators, such as a second loader's."""
    taken: list[tuple[MutableMapping[Any, Any], object, Iterator[object], list[object]]] = [
        (owner, key, value, [])
        for owner in places.containers
        if isinstance(owner, MutableMapping)
        for key, value in owner.items()
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not holds_state(type(value))
    ]
    for owner, key, _, items in taken:
        owner[key] = _recording(owner[key], items)
    try:
        yield
    finally:
        savepoint.restore()
        for owner, key, iterator, items in taken:
            if items:
                owner[key] = itertools.chain(items, iterator)


def _recording(iterator: Iterator[object], items: list[object]) -> Iterator[object]:
    for item in iterator:
        items.append(item)
        yield item


@contextmanager
def eager() -> Iterator[None]:
    """Run eagerly what the user has compiled: a compiled graph hides its operations, and would be compiled anew."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
