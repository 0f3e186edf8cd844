"""A diagnosis's figures for each layer."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.audit import measure
from prectrain.audit.findings import percent
from prectrain.audit.readings import Comparable, floats
from prectrain.audit.shadow import Shadow
from prectrain.passes.outcome import Outcome, Step
from prectrain.passes.verification import in_fp32
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF
from prectrain.step.engine import Engine

HARMLESS = 0.04  # a relative error that is not worth a mention
_COLUMNS = ("layer", "type", "activation error", "gradient error", "headroom", "underflow", "lost updates", "")


@dataclass(frozen=True)
class Layer:
    """One module under the trainer's policy. Errors are relative to fp32's norm; None is "does not apply".

    Attributes:
        role: "cause", "inherits", or "" where there is no fault to have a part in.
        gradient_error: of its weights' gradients, or if it has none, of the gradient at its output.
        headroom: how many times its largest output fits into the dtype that holds it. Below 1 it overflows.
        underflow: the share of gradient elements that become zero, at its weights or output if that is more.
        lost_updates: the share of an optimizer step's updates that plain rounding to its stored dtype would lose.
        activations: the first percentile and the maximum of its outputs' magnitudes, in fp32.
        gradients: the same of its gradients, times the loss scale.
    """

    name: str
    kind: str
    role: str
    activation_error: float | None
    gradient_error: float | None
    headroom: float | None
    underflow: float | None
    lost_updates: float | None
    activations: tuple[float, float] | None
    gradients: tuple[float, float] | None


def table(layers: Iterable[Layer]) -> list[list[str]]:
    rows = [list(_COLUMNS)]
    for layer in layers:
        errors = map(percent, (layer.activation_error, layer.gradient_error))
        headroom = "-" if layer.headroom is None else f"{layer.headroom:.3g}x"
        shares = map(percent, (layer.underflow, layer.lost_updates))
        rows.append([layer.name or "(model)", layer.kind, *errors, headroom, *shares, layer.role])
    return rows


@dataclass
class Stats:
    """How a number of tensors compare with fp32's. Magnitudes are fp32's.

    Attributes:
        difference, exact: sums of squares.
        nonzero, flushed: how many elements are not zero in fp32, and how many of those have become zero.
        smallest: the first percentile of the magnitudes that are not zero.
        limit: the largest value that the narrowest of the dtypes holds.
    """

    difference: float = 0.0
    exact: float = 0.0
    nonzero: int = 0
    flushed: int = 0
    smallest: float = math.inf
    largest: float = 0.0
    limit: float = math.inf

    def add(self, real: Tensor, exact: Tensor) -> None:
        size, difference, _ = measure.compare(real, exact)
        self.difference += difference**2 if math.isfinite(difference) else math.inf
        self.exact += size**2
        # A ReLU that falls the other way also gives a zero, but in place of an ordinary value.
        is_tiny = exact.abs() < torch.finfo(torch.float16).tiny
        self.nonzero += int(exact.count_nonzero())
        self.flushed += int(((real == 0) & (exact != 0) & (is_tiny | ~real.any())).sum())
        sample = measure.sample(exact).abs()
        if len(sample := sample[sample > 0]):
            self.smallest = min(self.smallest, float(sample.kthvalue(1 + len(sample) // 100).values))
        self.largest, self.limit = (
            max(self.largest, measure.largest(exact)),
            min(self.limit, torch.finfo(real.dtype).max),
        )

    @property
    def error(self) -> float:
        return _error([self])


def _error(stats: Sequence[Stats]) -> float:
    return measure.relative(sum(each.difference for each in stats) ** 0.5, sum(each.exact for each in stats) ** 0.5)


def _span(stats: Sequence[Stats]) -> tuple[float, float] | None:
    low, high = min((each.smallest for each in stats), default=1), max((each.largest for each in stats), default=0)
    return (low, high) if low <= high else None


@dataclass
class Figures:
    """A plan's steps against fp32's, by layer.

    Attributes:
        results: the weights' gradients times the loss scale, or without gradients, the model's outputs under "".
        outputs, gradients: each module's output and the gradient at it, against their shadows.
    """

    results: dict[str, Stats] = field(default_factory=lambda: defaultdict(Stats))
    outputs: dict[str, Stats] = field(default_factory=lambda: defaultdict(Stats))
    gradients: dict[str, Stats] = field(default_factory=lambda: defaultdict(Stats))

    @classmethod
    def of(cls, engine: Engine, steps: Sequence[Step], plan: Plan, scale: float) -> "Figures":
        figures = cls()
        for step in steps:
            shadow = Shadow(engine.weights, plan, restart=False)  # a fault's error spreads, as it does in a run
            ours = _results(step, engine.trial(step, plan, scale=scale, around=figures._probing(shadow)))
            for name, exact in _results(step, engine.trial(step, in_fp32(plan), around=Comparable())).items():
                real, factor = ours.pop(name, torch.zeros_like(exact)), scale if step.training else 1
                if exact.numel() and real.shape == exact.shape:
                    figures.results[name.rpartition(".")[0]].add(real * factor, exact * factor)
        return figures

    @property
    def error(self) -> float:
        return _error(list(self.results.values())) if self.results else math.inf

    @contextmanager
    def _probing(self, shadow: Shadow) -> Iterator[None]:
        def see(stats: dict[str, Stats], name: str, tensor: Tensor | None) -> None:
            with shadow.paused():
                if tensor is not None and (pair := shadow.pair(tensor)):
                    stats[name].add(*pair)

        def leave(name: str, module: nn.Module, args: object, output: object) -> None:
            for tensor in floats(output):
                see(self.outputs, name, tensor)
                if tensor.requires_grad:
                    hooks.enter_context(tensor.register_hook(partial(see, self.gradients, name)))

        with Comparable(), shadow, ExitStack() as hooks:
            for name, module in shadow.locator.modules.items():
                if not isinstance(module, torch.jit.ScriptModule):  # TorchScript takes no hooks
                    hooks.enter_context(module.register_forward_hook(partial(leave, name)))
            yield

    def layers(
        self, plan: Plan, trains: bool, causes: Mapping[str, str], lost: Mapping[str, float]
    ) -> dict[str, Layer]:
        """Return the layers in the order in which they finish."""
        modules = {
            name: each for prefix, root in plan.roots.items() for name, each in root.named_modules(prefix=prefix)
        }
        weights, layers = self.results if trains else {}, {}
        for name in dict.fromkeys([*self.outputs, *self.results, *causes]):
            output = self.outputs.get(name)
            grads = [stats[name] for stats in (weights, self.gradients) if name in stats]
            errors = output.error if output else None, grads[0].error if grads else None
            inherits = causes and max(error or 0 for error in errors) > HARMLESS
            layers[name] = Layer(
                name,
                type(modules[name]).__name__ if name in modules else "loss",
                "cause" if name in causes else "inherits" if inherits else "",
                *errors,
                output.limit / output.largest if output and output.largest else None,
                max((each.flushed / each.nonzero for each in grads if each.nonzero), default=None),
                lost.get(name),
                _span([output] if output else []),
                _span(grads),
            )
        return layers


def _results(step: Step, outcome: Outcome) -> dict[str, Tensor]:
    if not step.training:
        return {str(index): tensor.float() for index, tensor in enumerate(floats(outcome.results))}
    grads = {name: grad.to_dense() for name, grad in outcome.grads.items()}
    return {name: torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for name, g in grads.items()}


def lost_updates(engine: Engine, step: Step) -> tuple[dict[str, float], float]:
    """Return by layer, and of all, the share of fp32's first updates that plain rounding would lose."""
    plan, weights = engine.plan, engine.weights
    if not any(entry.stored in HALF for entry in plan.entries.values()):
        return {entry.layer: 0.0 for entry in plan.entries.values()}, 0.0
    grads = engine.trial(step, in_fp32(plan)).grads
    held = (param for each in weights.optimizers for group in each.param_groups for param in group["params"])
    copies = {param: nn.Parameter(weights.precise(param).to(torch.float32, copy=True)) for param in held}
    trained = {name: weights.params[name] for name in grads if name in plan.entries and weights.params[name] in copies}
    for name, param in trained.items():
        copies[param].grad = grads.pop(name)
    for optimizer in weights.optimizers:
        _step_copy(optimizer, copies)
    counts: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))
    for name, param in trained.items():
        change, stored = copies[param].detach() - weights.precise(param), param.detach()
        lost = (change != 0) & ((stored + change).to(stored.dtype) == stored)
        counts[plan.entries[name].layer] += torch.stack([lost.sum(), change.count_nonzero()]).cpu()
    total = sum(counts.values(), torch.zeros(2))
    shares = {layer: float(lost / moved) for layer, (lost, moved) in counts.items() if moved}
    return shares, float(total[0] / total[1].clamp(min=1))


def _step_copy(optimizer: Optimizer, copies: Mapping[Tensor, nn.Parameter]) -> None:
    """Step the copies with a copy of `optimizer`, which has its options, and neither its state nor its hooks."""
    replaced: dict[int, object] = {id(param): each for param, each in copies.items()}
    replaced[id(optimizer.state)] = defaultdict(dict)
    replaced |= {id(value): type(value)() for key, value in vars(optimizer).items() if key.endswith("_hooks")}
    twin = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy({key: value for key, value in vars(optimizer).items() if key != "step"}, replaced))
    if callable(train := getattr(twin, "train", None)):  # a schedule-free optimizer has modes
        train()
    twin.step(lambda: 0.0)  # some optimizers insist on a closure
