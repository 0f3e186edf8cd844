"""Finding the first input or module that goes non-finite, by replaying a batch."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.tensors import is_finite, named_tensors
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, layers_override
from prectrain.repair.ranges import FP16_MAX


def _floats(value: Any) -> list[Tensor]:
    return [t for _, t in named_tensors(value) if t.is_floating_point() and t.numel() and not t.is_sparse]


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().nan_to_num(0.0, 0.0, 0.0).abs().max())


def input_fault(batch: Any, plan: Plan, range_only: bool = False) -> str | None:
    """Say which tensor of `batch` is not finite, or is too large for a plan that uses fp16."""
    for name, tensor in named_tensors(batch):
        if not tensor.is_floating_point() or not tensor.numel() or tensor.is_sparse:
            continue
        # -inf is how a float attention mask says "ignore".
        if not range_only and bool((tensor.isnan() | tensor.isposinf()).any()):
            return f"The input {name} holds NaN or infinity. Clean the data, as with torch.nan_to_num."
        if torch.float16 in plan.halves and (size := _largest(tensor)) > FP16_MAX:
            return (
                f"The input {name} reaches {size:.3g}, beyond the range of fp16 (65504), and overflows. "
                "Normalise the inputs, or use precision=bf16-amp, which has fp32's range."
            )
    return None


def trace(replay: Callable[[], object], roots: Mapping[str, nn.Module], plan: Plan) -> str | None:
    """Run `replay` with hooks on every module, and say where its first non-finite value appears."""
    tracer = _Tracer(plan)
    with ExitStack() as hooks:
        for prefix, root in roots.items():
            for name, module in root.named_modules(prefix=prefix):
                if not isinstance(module, torch.jit.ScriptModule):
                    tracer.names[module] = name
                    hooks.enter_context(module.register_forward_pre_hook(tracer.enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(tracer.leave, with_kwargs=True))
        replay()
    return tracer.forward or tracer.backward


class _Tracer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names: dict[nn.Module, str] = {}
        self.running: list[nn.Module] = []
        self.too_large: nn.Module | None = None  # the first whose output fp16 could not hold
        self.forward: str | None = None
        self.backward: str | None = None
        self.seen: set[Any] = set()

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = _floats((args, kwargs))
        if self.running:  # what the parent has computed by itself so far
            self._watch_backward(inputs, self.running[-1])
            if any(t.requires_grad and not is_finite(t) for t in inputs) and not self.forward:
                self.forward = self._blame(
                    self.running[-1], "forward", f", before it calls {self._label(module)}"
                )
        self.running.append(module)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.running.pop()
        outputs = _floats(output)
        self._watch_backward(outputs, module)
        if self.forward:
            return
        if not all(map(is_finite, outputs)):
            broken = [name for name, t in module.named_parameters(recurse=False) if not is_finite(t)]
            self.forward = self._blame(
                module, "forward", f", whose {broken[0]} is not finite" if broken else ""
            )
        elif torch.float16 in self.plan.halves and self.too_large is None:
            self.too_large = module if any(_largest(t) > FP16_MAX for t in outputs) else None

    def _watch_backward(self, tensors: list[Tensor], owner: nn.Module) -> None:
        """Credit to `owner` each autograd node behind `tensors` that no module has claimed yet."""

        def check(produced: Any, received: Any) -> None:
            if not self.backward and not all(map(is_finite, _floats(produced))):
                inherited = not all(map(is_finite, _floats(received)))
                self.backward = self._blame(owner, "backward", ", coming from the loss" if inherited else "")

        nodes = [tensor.grad_fn for tensor in tensors]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self.seen and node.next_functions:
                self.seen.add(node)
                node.register_hook(check)
                nodes += [parent for parent, _ in node.next_functions]

    def _label(self, module: nn.Module) -> str:
        name, kind = self.names[module], type(module).__name__
        return f"module {name!r} ({kind})" if name else f"the model's own forward ({kind})"

    def _blame(self, module: nn.Module, direction: str, detail: str) -> str:
        culprits = [module]
        if self.too_large is not None and direction == "forward":
            culprits.insert(0, self.too_large)
            detail += f", after {self._label(self.too_large)} went beyond the range of fp16 (65504)"
        found = (
            f"The first non-finite value appears in the {direction} pass of {self._label(module)}{detail}."
        )
        return f"{found} {advice(self.plan, [self.names[culprit] for culprit in culprits])}"


def advice(plan: Plan, layers: list[str]) -> str:
    """Say what to try for non-finite values in `layers`."""
    general = "lower the learning rate, set clip_norm, or guard any division, log or root at zero"
    if not any(dtype in plan.halves for dtype in HALF):
        return f"Precision is not the cause under fp32: {general}."
    other = "bf16-amp" if torch.float16 in plan.halves else "fp32"
    widened = {**plan.policy.layers, **{name: "fp32" for name in layers if name != "loss_fn"}}
    if "" in widened or widened == dict(plan.policy.layers):
        return f"Try precision={other}. If that fails too, {general}."
    return (
        f"Try layers={widened} (on the command line, {layers_override(widened)}) or precision={other}. "
        f"If that fails too, {general}."
    )
