"""Running a step as a trial, and boiling its outcome down to what a check compares."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from prectrain.audit import measure
from prectrain.audit.operators import operator
from prectrain.audit.shadow import Shadow
from prectrain.base.tensors import map_tensors, tensors_in, upcast_half
from prectrain.base.torch_internals import OpOverload, TorchDispatchMode, current_autograd_node, no_torch_function
from prectrain.optim.scale import LossScaler
from prectrain.optim.weights import Weights
from prectrain.parallel.world import World
from prectrain.passes.outcome import MicroBatch, Step, Trial
from prectrain.precision.calls import Args, Kwargs
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF

_DRAWS = ("rand", "randn", "rand_like", "randn_like", "normal", "bernoulli", "dropout", "uniform", "exponential")


class _Memory(Protocol):
    def save_in_trials(self, step: Step) -> bool: ...


class Audited(Protocol):
    """What an audit uses of the Engine."""

    plan: Plan
    scaler: LossScaler
    weights: Weights
    world: World

    @property
    def memory(self) -> _Memory: ...

    @property
    def trial(self) -> Trial: ...

    def rebuild(self, plan: Plan) -> None: ...


class Part(NamedTuple):
    """A part of an outcome. A layer's tensors go together, as a bias before a norm has a gradient of pure noise."""

    kind: str  # gradient, buffers, output or loss
    layer: str = ""


LOSS = Part("loss")


@dataclass(frozen=True)
class Reading:
    """An outcome, with each part as a sketch on the CPU.

    Attributes:
        draws: the random operations that ran. Two trials with the same ones drew the same numbers.
        casts_to_half: whether an fp32 tensor was cast to half precision in the forward pass.
    """

    parts: dict[Part, Tensor]
    peak: int
    draws: list[object]
    casts_to_half: bool

    def is_finite(self, *kinds: str) -> bool:
        return all(each.isfinite().all() for part, each in self.parts.items() if not kinds or part.kind in kinds)

    def size(self, part: Part) -> float:
        return float(self.parts[part].norm()) if part in self.parts else 0.0

    def distance(self, other: "Reading", part: Part) -> float:
        if part not in self.parts or part not in other.parts:
            return self.size(part) + other.size(part)
        ours, theirs = self.parts[part], other.parts[part]
        return float(ours.dist(theirs)) if ours.shape == theirs.shape else abs(self.size(part) - other.size(part))

    @property
    def gradient_norm(self) -> float:
        return math.hypot(*(self.size(part) for part in self.parts if part.kind == "gradient"))


def read(
    engine: Audited, step: Step, plan: Plan, scale: float | None = None, seed: int | None = None, peak: bool = False
) -> Reading:
    """Run `step` under `plan`, and count its `peak` if asked. With a `seed`, it draws other numbers than the run."""
    mode, found = Comparable(), defaultdict[Part, list[Tensor]](list)

    def see_output(tensor: Tensor) -> None:
        found[Part("output")].append(measure.sketch(tensor.nan_to_num(math.nan, math.inf, 0.0)))  # -inf is "never"

    @contextmanager
    def around() -> Iterator[None]:
        if seed is not None:
            torch.manual_seed(seed)
        with mode, _outputs_to(see_output, plan, step):
            yield

    def keep(name: str, grad: Tensor) -> Tensor:
        return measure.sketch(grad)

    outcome = engine.trial(step, plan, scale=scale, keep=keep, around=around(), measure=peak)
    for name, grad in sorted(outcome.grads.items()):
        found[Part("gradient", name.rpartition(".")[0])].append(grad)
    for name, buffer in outcome.buffers.items():
        if buffer.layout == torch.strided and buffer.dtype != torch.bool and not nn.parameter.is_lazy(buffer):
            found[Part("buffers", name.rpartition(".")[0])].append(measure.unmasked(measure.sketch(buffer)))
    if outcome.loss is not None:
        found[LOSS].append(measure.sketch(outcome.loss))
    elif not found[Part("output")]:
        for tensor in floats(outcome.results):
            see_output(tensor)
    parts = {part: torch.cat([each.cpu() for each in known]).double() for part, known in found.items() if known}
    return Reading(parts, outcome.peak or 0, mode.draws, mode.casts_to_half)


def watch(
    engine: Audited, step: Step, plan: Plan, shadow: Shadow, scale: float | None, layers: Collection[str] | None = None
) -> None:
    """Run `step` under `plan` and `shadow`. If given, only the gradients of `layers` are known to be off."""

    def keep(name: str, grad: Tensor) -> Tensor:
        shadow.see_end(grad, layers is None or name.rpartition(".")[0] in layers)
        return torch.zeros(())

    @contextmanager
    def around() -> Iterator[None]:
        with Comparable(), shadow, _outputs_to(shadow.see_end, plan, step):
            yield

    try:
        outcome = engine.trial(step, plan, scale=scale, keep=keep, around=around())
        for tensor in floats([outcome.loss, outcome.results]):
            shadow.see_end(tensor)
    finally:
        shadow.close()


@contextmanager
def _outputs_to(see: Callable[[Tensor], None], plan: Plan, step: Step) -> Iterator[None]:
    """Without gradients the model's output counts by itself, as an untrained model's loss hardly depends on it."""

    def hook(module: nn.Module, args: object, output: object) -> None:
        with no_torch_function():
            for tensor in floats(output):
                see(tensor)

    with ExitStack() as hooks:
        if not step.training and not isinstance(model := plan.roots[""], torch.jit.ScriptModule):
            hooks.enter_context(model.register_forward_hook(hook))
        yield


def floats(value: object) -> list[Tensor]:
    return [each for each in tensors_in(value) if each.is_floating_point() and each.layout == torch.strided]


class Comparable(TorchDispatchMode):
    """Makes trials under different plans comparable, and keeps fp32 from the operators that cannot take it.

    From one seed, torch draws other numbers in half precision, which would pass for rounding error. So draws are
    made in fp32.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[object] = []
        self.casts_to_half = False

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        op = operator(func)
        if op.is_half_only and args[0].dtype not in HALF:
            raise NotImplementedError(f"{func} has no form for {args[0].dtype}")
        if op.name == "cast" and kwargs.get("dtype") in HALF and current_autograd_node() is None:
            self.casts_to_half = True
        if not op.draws(args, kwargs):
            return func(*args, **kwargs)
        with no_torch_function():
            given = tensors_in(args)
            dtype = kwargs.get("dtype") or (given[0].dtype if given else torch.float32)
            is_movable = op.name in _DRAWS and "out" not in kwargs
            sizes = [each.shape if isinstance(each, Tensor) else each for each in args[:1]]
            self.draws.append((func, sizes, None if is_movable else dtype))
            if dtype not in HALF or not is_movable:
                return func(*args, **kwargs)
            result = func(
                *map_tensors(upcast_half, args), **kwargs | ({"dtype": torch.float32} if "dtype" in kwargs else {})
            )
            if op.written:
                return args[0].copy_(result)
            return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, result)


def rows_of(step: Step, stride: int, start: int = 0, least: int = 1) -> Step | None:
    """Return the step on every `stride`-th row of its batches, or None if they cannot be cut to `least` rows."""
    micro_batches = []
    for batch, share in step.micro_batches:
        tensors = [tensor for tensor in tensors_in(batch) if tensor.dim()]
        shapes, dense = {tensor.shape for tensor in tensors}, all(each.layout == torch.strided for each in tensors)
        if not dense or len({shape[0] for shape in shapes}) != 1:  # as in a graph, where one tensor indexes another
            return None
        index: tuple[slice, ...] = (slice(start, None, stride),)
        if len(tensors[0]) < stride * least:
            is_text = len(shapes) == 1 and tensors[0].dim() == 2 and not any(map(torch.is_floating_point, tensors))
            if not is_text or (length := tensors[0].shape[1] // stride) < 8:
                return None
            index = slice(None), slice(-(start + 1) * length, -start * length or None)  # the labels are at the end
        cut = map_tensors(lambda tensor: tensor[index] if tensor.dim() else tensor, batch)  # noqa: B023
        micro_batches.append(MicroBatch(cut, share))
    return step._replace(micro_batches=micro_batches)
