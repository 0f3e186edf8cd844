"""Comparing a fast path with the plain one, on this device and with this model, before it is trusted."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.memory import is_out_of_memory
from prectrain.base.randomness import preserved_randomness
from prectrain.parallel.world import World
from prectrain.passes.outcome import Outcome, Step, Trial
from prectrain.passes.runner import Runner
from prectrain.precision import fp8
from prectrain.precision.plan import Plan

Run = Callable[..., Outcome]  # a trial with its step and its plan given

MOST_TRIES = 8  # steps at which a comparison may be impossible
# Of |a - b| / (|a| + |b|), on top of what chance and rounding are measured to cause. Fused kernels sum in another
# order, which can move a deep network's gradients by a percent even in fp32.
_TOLERANCES = {"loss": 0.005, "norm": 0.02, "gradient": 0.05, "buffer": 0.02}
_NAMES = {
    "loss": "the loss",
    "norm": "the size of the gradients",
    "gradient": "the gradient of {!r}",
    "buffer": "the buffer {!r}",
}
_SAME_KERNELS = 0.02  # the share of those for a path that should give the same bits
_ATTEMPTS, _MARGIN = 5, 4  # a difference counts if it is that many times the noise, in each of that many attempts
_LOSS_SCALE = 256.0  # far from both ends of fp16's range. The run's own may be about to overflow.
_SAMPLE = 2**14  # elements of each gradient
_FP8_ERROR = 0.15  # twice what e5m2 gives on normal values


class Undecided(Exception):
    """This step cannot tell, as when its plain passes fail or are not finite."""


class Difference(NamedTuple):
    size: float  # |a - b| / (|a| + |b|)
    name: str


def verify(step: Step, runner: Runner, trial: Trial, world: World) -> Plan | None:
    """Compare the fast paths that are due. Return another plan if the run has to go on under one.

    Call this on every rank, before a step. They all come to the same verdict.
    """
    for path in list(runner.unverified):
        runner.holds_compiler = False
        try:
            fault = (_fp8_fault if path == "fp8" else _compile_fault)(step, runner, trial, world)
        except Undecided as why:
            runner.unverified[path] += 1
            if runner.unverified[path] < MOST_TRIES:
                runner.holds_compiler = "compile" in runner.unverified
                return None
            fault = f"could not be compared with the eager one, as {why}"
            if path == "fp8" or (runner.compiler and runner.compiler.required):
                fault = None
                _warn(world, f"{path} is used without a comparison with the plain path, since {why}.")
        if fault and path == "fp8":
            return _without_fp8(runner.context.plan, fault, world)
        if fault:
            _stop_compiling(runner, fault, world)
        del runner.unverified[path]
    return None


def _compile_fault(step: Step, runner: Runner, trial: Trial, world: World) -> str | None:
    if not all(world.gather(runner.is_fast(training=True))):
        raise Undecided("the steps so far had to run eagerly")
    plan = runner.context.plan
    return disagreement(partial(trial, step, plan, compiled=True), partial(trial, step, plan), step, plan, trial, world)


def _stop_compiling(runner: Runner, fault: str, world: World) -> None:
    if runner.compiler and runner.compiler.required:
        raise PrectrainError(
            f"compile is on, but on {runner.context.plan.device.type} the compiled step {fault}.\n"
            "Set compile=False, or compile=auto to run such a step eagerly."
        )
    runner.compiler = None
    _warn(world, f"the run goes on without torch.compile, since the compiled step {fault}.")


def _fp8_fault(step: Step, runner: Runner, trial: Trial, world: World) -> str | None:
    """Whether fp8's rounding harms this model is the audit's question. This one is whether the kernels work."""
    plan = runner.context.plan
    if fault := next(filter(None, world.gather(_fp8_product_fault(plan))), None):
        return fault
    if isinstance(failure := _attempt(partial(trial, step, plan), plan, world), str):
        _reference(partial(trial, step, bf16 := plan.widened((), bf16=plan.fp8_layers)), bf16, world)
        return f"the step {failure}, and in bf16 it does not"
    return None


def _fp8_product_fault(plan: Plan) -> str | None:
    """Compare the three products of each shape of fp8 layer with those in fp32, on random values."""
    forward = fp8.linear_forward(fp8.is_emulated(plan.device, plan.policy.emulate))
    layers = (each for each in plan.fp8_layers.values() if isinstance(each, nn.Linear))
    shapes = dict.fromkeys((each.out_features, each.in_features) for each in layers)
    with preserved_randomness(plan.device), torch.enable_grad():
        for outputs, inputs in shapes:
            layer = nn.Linear(inputs, outputs, bias=False, device=plan.device)
            x, gradient = (torch.randn(48, width, device=plan.device) for width in (inputs, outputs))
            results = []
            try:
                for output in (forward(layer, x.requires_grad_()).float(), F.linear(x, layer.weight)):
                    results.append((output.detach(), *torch.autograd.grad(output, (x, layer.weight), gradient)))
            except Exception as error:
                return f"a {inputs} x {outputs} product {describe_failure(error)}"
            for name, value, exact in zip(("output", "input's gradient", "weight's gradient"), *results, strict=True):
                if not (off := float((value - exact).norm() / exact.norm())) <= _FP8_ERROR:
                    return f"the {name} of a {inputs} x {outputs} product is {off:.0%} off"
    return None


def _without_fp8(plan: Plan, fault: str, world: World) -> Plan:
    found = f"fp8 does not work on this {plan.device.type}: {fault}."
    if plan.policy.audit != "widen":
        raise PrectrainError(f"{found}\nUse a bf16 policy, or audit=widen to go on in bf16 where fp8 fails.")
    _warn(world, f"{found} The run goes on in bf16.")
    return plan.widened((), bf16=plan.fp8_layers)


def _warn(world: World, message: str) -> None:
    if world.is_main:
        warn(message)


# Comparing two ways to run a step.


def disagreement(
    fast: Run, plain: Run, step: Step, plan: Plan, trial: Trial, world: World, same_kernels: bool = False
) -> str | None:
    """Say how `fast` fails, or how it differs from `plain` by more than rounding and chance explain.

    A compiler draws other random numbers than eager code does. So unless both have the `same_kernels`, each attempt
    has other numbers, and the plain results show how much those matter.
    """
    allowed = {kind: each * (_SAME_KERNELS if same_kernels else 1) for kind, each in _TOLERANCES.items()}
    noise, earlier = dict.fromkeys(allowed, 0.0), list[Outcome]()
    for attempt in range(_ATTEMPTS):
        draws = 0 if same_kernels else attempt
        expected = _reference(plain, plan, world, draws)
        if isinstance(outcome := _attempt(fast, plan, world, draws), str):
            return outcome
        for other in earlier:
            noise = {kind: max(noise[kind], each.size) for kind, each in differences(other, expected).items()}
        faults = [
            _NAMES[kind].format(name)
            for kind, (size, name) in differences(outcome, expected).items()
            if not size <= allowed[kind] + _MARGIN * noise[kind]
        ]
        if not (fault := next((each[0] for each in world.gather(faults) if each), None)):
            return None
        earlier.append(expected)
        if not attempt and plan.halves:
            wide = in_fp32(plan)
            if isinstance(exact := _attempt(partial(trial, step, wide), wide, world, may_not_fit=True), Outcome):
                earlier.append(exact)
    return f"differs from the eager one in {fault}"


def _reference(plain: Run, plan: Plan, world: World, draws: int = 0) -> Outcome:
    if isinstance(outcome := _attempt(plain, plan, world, draws), str):
        raise Undecided(f"the plain step {outcome}")
    tensors = [*outcome.grads.values(), *([] if outcome.loss is None else [outcome.loss])]
    if not all(world.gather(all(bool(tensor.isfinite().all()) for tensor in tensors))):
        raise Undecided("the plain step is not finite")
    return outcome


def _attempt(run: Run, plan: Plan, world: World, draws: int = 0, may_not_fit: bool = False) -> Outcome | str:
    """Return a trial's outcome, with samples of its tensors, or on every rank how it failed on any."""
    failure, lacks_memory, scale = None, False, _LOSS_SCALE if plan.loss_scaling else 1.0
    try:
        outcome = sampled(partial(run, scale=scale, around=_after_drawing(draws, plan.device)))
    except Exception as error:
        failure, lacks_memory = describe_failure(error), is_out_of_memory(error)
    failures = world.gather((failure, lacks_memory))
    if not may_not_fit and any(lacks_memory for _, lacks_memory in failures):
        raise Undecided("there is too little memory for that")
    return next((failure for failure, _ in failures if failure), None) or replace(outcome, results=[])


def describe_failure(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"fails ({type(error).__name__}: {' '.join(lines[:2]).rstrip('.')})"


def in_fp32(plan: Plan) -> Plan:
    return plan.under(replace(plan.policy, name="fp32", layers={}, tf32=False))


def sample(tensor: Tensor) -> Tensor:
    """Return some thousands of a tensor's elements."""
    flat = (torch.sparse.sum(tensor, 0) if tensor.is_sparse and tensor.dim() > 1 else tensor).to_dense().reshape(-1)
    return flat[:: len(flat) // _SAMPLE | 1].clone()  # an odd step meets every column


def sampled(run: Run) -> Outcome:
    """Return the outcome of a trial, with a sample of each gradient and buffer."""
    outcome = run(keep=lambda _, grad: sample(grad))
    return replace(outcome, buffers={name: sample(buffer) for name, buffer in outcome.buffers.items()})


@contextmanager
def _after_drawing(draws: int, device: torch.device) -> Iterator[None]:
    for _ in range(draws):
        torch.rand(()), torch.rand((), device=device)
    yield


def differences(first: Outcome, second: Outcome) -> dict[str, Difference]:
    """Return the largest difference of each kind."""
    losses = [{"": torch.zeros(()) if each.loss is None else each.loss} for each in (first, second)]
    norms = [{"": _norm(each.grads)} for each in (first, second)]
    # A gradient that is far smaller than the others, as that of a bias before a norm, may be nothing but rounding.
    typical = float(norms[1][""]) / max(sum(grad.numel() for grad in second.grads.values()), 1) ** 0.5
    return {
        "loss": largest_difference(losses[0], losses[1], 0.01),
        "gradient": largest_difference(first.grads, second.grads, 0.05 * typical + 1e-6),
        "norm": largest_difference(norms[0], norms[1], 1e-3),
        "buffer": largest_difference(first.buffers, second.buffers, 1e-3),
    }


def _norm(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.tensor([float(tensor.norm()) for tensor in tensors.values()], dtype=torch.float64).norm()


def largest_difference(first: Mapping[str, Tensor], second: Mapping[str, Tensor], floor: float) -> Difference:
    """`floor` is the size of an element below which only the absolute difference counts."""
    largest = Difference(0.0, "")
    for name in sorted(first.keys() | second.keys()):
        a, b = (each.get(name, torch.zeros(())) for each in (first, second))
        a, b = (each.cpu().to(torch.complex128 if each.is_complex() else torch.float64) for each in (a, b))
        if a.dim() and b.dim() and a.shape != b.shape:
            return Difference(1.0, name)
        a, b = (each.nan_to_num(1e30, 1e30, -1e30) for each in torch.broadcast_tensors(a, b))  # a mask may hold inf
        size = float((a - b).norm() / (a.norm() + b.norm() + floor * max(a.numel(), 1) ** 0.5))
        largest = max(largest, Difference(size, name))
    return largest
