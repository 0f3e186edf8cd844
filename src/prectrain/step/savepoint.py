"""Saving what a step's passes may change, so that the step can be run again."""

import math
import operator
import pickle
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer

from prectrain.base.tensors import is_finite
from prectrain.base.torch_internals import version_of
from prectrain.base.variables import Variables, attributes_of, used_by_code_of
from prectrain.passes.outcome import MicroBatch

Container = dict[Any, Any] | Variables | list[Any] | deque[Any] | set[Any]

_LONGEST = 4096  # items. A longer container is taken for a log or a data set, and only cut back to its length.
_COPIED_BYTES = 2**26  # of buffers and other tensors, smallest first. The rest may be a quantised model's weights.
_SMALL_BYTES = 2**16  # a buffer that is cheaper to copy at every step than to be wrong about
_SCALARS = frozenset({bool, int, float, str, type(None)})


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


@dataclass
class Places:
    """Where state lives.

    Attributes:
        containers: the `vars` of objects, and the dicts, lists, deques and sets among their values.
        tensors: those that a savepoint copies.
        large: the parameters and other tensors that it does not copy.
        small_buffers: those of `tensors` that a step may write only now and then, or with no sign, as BatchNorm does.
    """

    containers: list[Container] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    large: list[Tensor] = field(default_factory=list)
    generators: list[Generator] = field(default_factory=list)
    small_buffers: list[Tensor] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.containers or self.tensors or self.generators)

    def __post_init__(self) -> None:
        # One `cat` for each dtype copies them all, which a step on a GPU needs.
        alike = defaultdict(list)
        for tensor in self.tensors:
            alike[tensor.device, tensor.dtype].append(tensor)
        self.groups = list(alike.values())
        self.views = [[tensor.data.view(-1) for tensor in group] for group in self.groups]

    @classmethod
    def of(
        cls,
        roots: Iterable[object],
        device: torch.device | None = None,
        without: Iterable[object] = (),
        through_code: bool = False,
    ) -> "Places":
        """Find the state that `roots` reach. With a `device`, include the global random generators.

        `through_code` adds the globals, closures and class attributes that their code uses. That is for trials alone:
        other code shares those, and may have changed them by the time that a step is rolled back.
        """
        containers: list[Container] = []
        tensors: list[Tensor] = []
        buffers: set[Tensor] = set()
        generators = _global_generators(device) if device else []
        for value in reachable(roots, without, through_code):
            if isinstance(value, dict | Variables | list | deque | set):
                containers.append(value)
            elif type(value) is np.ndarray and value.flags.writeable:
                with suppress(TypeError, ValueError):  # a dtype or strides that torch does not have
                    tensors.append(torch.from_numpy(value))
            elif isinstance(value, Tensor) and _is_writable(value):
                tensors.append(value)
            elif isinstance(value, nn.Module):
                buffers.update(value.buffers(recurse=False))
            elif generator := as_generator(value):
                generators.append(generator)
        copied, large, size = [], [], 0
        for tensor in sorted(tensors, key=lambda tensor: tensor.nbytes):
            if _is_copyable(tensor) and (size := size + tensor.nbytes) <= _COPIED_BYTES:
                copied.append(tensor)
            else:
                large.append(tensor)
        small = [tensor for tensor in copied if tensor in buffers and tensor.nbytes <= _SMALL_BYTES]
        return cls(containers, copied, large, generators, small)


class Savepoint:
    """The contents of `places` as they are now."""

    def __init__(self, places: Places, learn: bool = False, longest: int = _LONGEST) -> None:
        """Only a savepoint that is to `learn` can tell what has changed."""
        self.places = places
        self._contents = [each.copy() if len(each) <= longest else len(each) for each in places.containers]
        self._values = [torch.cat(views) for views in places.views]
        self._versions = {tensor: version_of(tensor) for tensor in (*places.tensors, *places.large)} if learn else {}
        self._random = [generator.get_state() for generator in places.generators]

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self._values)

    def restore(self) -> None:
        for container, saved in zip(self.places.containers, self._contents, strict=True):
            if not _holds(container, saved):
                _refill(container, saved)
        for _, view, saved_values in self._saved_tensors():
            view.copy_(saved_values)
        for generator, state in zip(self.places.generators, self._random, strict=True):
            generator.set_state(state)

    def restore_non_finite(self) -> None:
        """Put back only the values that have since become NaN or infinite, as a skipped step's statistics may."""
        for container, saved in zip(self.places.containers, self._contents, strict=True):
            if isinstance(container, dict) and isinstance(saved, dict):
                changed = [key for key in saved if container.get(key, saved[key]) is not saved[key]]
                container.update({key: saved[key] for key in changed if _is_non_finite(container[key])})
        for _, view, saved_values in self._saved_tensors():
            if view.is_floating_point():
                view.copy_(torch.where(view.isfinite(), view, saved_values))

    def changed(self) -> Places:
        """Return the places that have changed since, and the small buffers. Only a CPU compares values for that."""
        places = self.places
        containers = zip(places.containers, self._contents, strict=True)
        generators = zip(places.generators, self._random, strict=True)
        written = [
            tensor for tensor, was in self._versions.items() if version_of(tensor) != was and _is_copyable(tensor)
        ]
        written += [tensor for tensor, view, was in self._saved_tensors() if view.is_cpu and not torch.equal(view, was)]
        return Places(
            containers=[container for container, saved in containers if not _holds(container, saved)],
            tensors=list(dict.fromkeys([*places.small_buffers, *written])),
            generators=[each for each, state in generators if not _same_state(each.get_state(), state)],
        )

    def _saved_tensors(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for group, views, values in zip(self.places.groups, self.places.views, self._values, strict=True):
            yield from zip(group, views, values.split([len(view) for view in views]), strict=True)


class StepSaver:
    """Saves before each step only what steps were seen to change, which for most models is next to nothing."""

    def __init__(self) -> None:
        self._places = Places()
        self._is_learning = self._writes_to_batches = False

    def look_again(self, places: Places) -> None:
        """Have the next step save all of `places`, and learn from it."""
        self._places, self._is_learning = places, True

    def save(self, micro_batches: Sequence[MicroBatch]) -> Sequence[Savepoint]:
        if self._is_learning or self._writes_to_batches:
            batches = Places.of(each.batch for each in micro_batches)
            return Savepoint(self._places, self._is_learning), Savepoint(batches, self._is_learning)
        return (Savepoint(self._places),) if self._places else ()

    def learn(self, saved: Sequence[Savepoint]) -> None:
        """Call this after the step's passes, with what `save` returned."""
        if self._is_learning:
            self._places, self._writes_to_batches = saved[0].changed(), bool(saved[1].changed())
            self._is_learning = False


def _is_non_finite(value: object) -> bool:
    return not is_finite(value) if isinstance(value, Tensor) else isinstance(value, float) and not math.isfinite(value)


def reachable(roots: Iterable[object], without: Iterable[object] = (), through_code: bool = False) -> Iterator[object]:
    """Yield what `roots` hold, however deeply. `through_code` adds what their functions use, such as closures."""
    seen, waiting = {id(each): each for each in without}, list(roots)
    while waiting:
        value = waiting.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, dict | Variables | list | tuple | deque):
            if len(value) <= _LONGEST:
                waiting.extend(value.values() if isinstance(value, Mapping) else value)
        elif isinstance(value, LazyModuleMixin) and value.has_uninitialized_params():  # type: ignore[misc]
            continue  # taking a shape cannot be undone
        elif isinstance(value, Optimizer):  # its state changes only in an update
            waiting.append(value.param_groups)
        else:
            waiting.extend(attributes_of(value).values())
            waiting.extend(used_by_code_of(value) if through_code else ())
            if isinstance(value, LazyModuleMixin):  # a checkpoint has shaped it, and its first call changes its class
                waiting.append(Variables({"__class__": (value, "__class__")}))


def _is_writable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.is_inference() or hasattr(tensor, "to_local")
    )


def _is_copyable(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.is_contiguous() and not tensor.is_quantized


def _global_generators(device: torch.device) -> list[Generator]:
    generators = [
        Generator(torch.default_generator.get_state, torch.default_generator.set_state),
        Generator(random.getstate, random.setstate),
        Generator(np.random.get_state, np.random.set_state),
    ]
    if device.type in ("cuda", "mps"):
        backend = getattr(torch, device.type)
        generators.append(
            Generator(partial(backend.get_rng_state, device), partial(backend.set_rng_state, device=device))
        )
    return generators


def as_generator(value: object) -> Generator | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Generator(value.get_state, value.set_state)
    if type(value) is random.Random:
        return Generator(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Generator(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    return None


def _same_state(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return pickle.dumps(first) == pickle.dumps(second)


def _holds(container: Container, saved: Container | int) -> bool:
    """Whether `container` holds the very objects that were saved."""
    if isinstance(saved, int):
        return len(container) == saved
    if isinstance(container, Mapping) and isinstance(saved, dict):
        return len(container) == len(saved) and all(key in container and container[key] is saved[key] for key in saved)
    return len(container) == len(saved) and all(map(operator.is_, container, saved))


def _refill(container: Container, saved: Any) -> None:
    if isinstance(saved, int):
        while len(container) > saved and not isinstance(container, set):
            container.popitem() if isinstance(container, Mapping) else container.pop()
    elif isinstance(container, Mapping):
        if isinstance(container, dict) and list(container)[: len(saved)] != list(saved):
            container.clear()  # the order of a module's hooks matters
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            container[key] = value
    else:
        container.clear()
        container.update(saved) if isinstance(container, set) else container.extend(saved)
