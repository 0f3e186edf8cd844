"""Where a step's time and memory go, and what would help most."""

import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from prectrain.analysis.scratch import OWN, Stopwatch, first_batches, scratch_run
from prectrain.analysis.tables import aligned
from prectrain.base.device import has_native_kernels
from prectrain.base.errors import PrectrainError, whole_number
from prectrain.base.memory import format_bytes
from prectrain.base.modules import patched
from prectrain.base.torch_internals import OpOverload, no_torch_function, tree_leaves
from prectrain.memory.measure import Meter, held_bytes
from prectrain.precision.plan import Plan
from prectrain.trainer import Trainer, engine_of

_PHASES = ("data", "forward", "backward", "update", OWN)
_METHODS = {"to_device": "data", "train_step": "forward", "backward": "backward", "step": "update"}
_WARM_UP, _WARM_UP_COMPILED, _TRACED = 2, 5, 2  # steps
_COPIES = ("_to_copy", "copy_", "clone", "empty_like", "zeros_like", "ones_like", "_unsafe_view", "_local_scalar_dense")
_OPERATORS_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` measured. Print it.

    Attributes:
        seconds: by phase, the median over the steps.
        peaks: by phase, the most bytes that tensors held, on top of `held`.
        held: the bytes that stay between steps, by kind.
        fp32_operators: under a half-precision policy, those that ran in fp32, most elements first, each with its
            "calls" and "elements" in one step.
        override, reason: the command-line argument that should gain the most time, if any, and why.
    """

    setting: str
    seconds: dict[str, float]
    peaks: dict[str, int]
    held: dict[str, int]
    fp32_operators: dict[str, dict[str, int]]
    override: str | None
    reason: str
    trace: str

    def __repr__(self) -> str:
        total, held = sum(self.seconds.values()), sum(self.held.values())
        rows = [["phase", "time", "share", "peak memory"]]
        for name, seconds in (self.seconds | {"step": total}).items():
            peak = self.peaks.get(name, max(self.peaks.values()))
            rows.append([name, f"{seconds * 1e3:,.2f} ms", f"{seconds / total:.0%}", format_bytes(held + peak)])
        kinds = ", ".join(f"{format_bytes(size)} of {kind}" for kind, size in self.held.items() if size)
        lines = [f"{self.setting}.", "", *aligned(rows), "", f"Held between steps: {kinds}.", ""]
        if shown := list(self.fp32_operators.items())[:_OPERATORS_SHOWN]:
            rows = [[name, f"{each['calls']:,}", f"{each['elements']:,}"] for name, each in shown]
            lines += [*aligned([["stayed in fp32", "calls", "elements"], *rows]), ""]
        advice = f"Try {self.override}: {self.reason}." if self.override else f"Nothing to change: {self.reason}."
        return "\n".join([*lines, advice, f"Open {self.trace} in Perfetto or chrome://tracing."])


def profile(trainer: Trainer, batches: Iterable[object], folder: str | os.PathLike[str], steps: int = 5) -> Profile:
    """Time `steps` training steps on copies of the weights, and write trace.json in `folder`."""
    steps = whole_number("profile.steps", steps)
    if not trainer.optimizers:
        raise PrectrainError("profile measures a training step, so it needs an optimizer.")
    if not isinstance(batches, Iterator):
        first_batches(trainer, batches, 1)  # which refuses what is no data
    trace = Path(folder) / "trace.json"
    with scratch_run(trainer, cuda_graph=False) as watch, _timing(trainer, watch):  # a graph's replay has no phases
        data = _endless(batches, watch)

        def train(count: int) -> list[dict[str, float]]:
            watch.steps = []
            trainer.fit(data, max_steps=trainer.global_step + count)
            return watch.steps

        engine = engine_of(trainer)
        train(_WARM_UP_COMPILED if engine.settings.compile else _WARM_UP)
        timed = train(steps + 1)[1:]  # the first has the start of `fit` in it
        with torch.profiler.profile(record_shapes=True, profile_memory=True) as profiler:
            train(_TRACED)
        with _PhaseMeter(trainer.device, watch) as meter:
            train(1)
        plan, held = engine.plan, held_bytes(engine.plan, engine.weights)
    trace.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(trace))
    seconds = {name: statistics.median(step[name] for step in timed) for name in _PHASES}
    operators = {name: {"calls": meter.calls[name], "elements": size} for name, size in meter.elements.most_common()}
    setting = f"{plan.policy.name} on {plan.device} ({plan.kernels}), the median of {steps} steps"
    return Profile(
        f"{setting}, with {plan.savings}" if plan.savings else setting,
        seconds,
        {name: meter.peaks[name] for name in _PHASES},
        held,
        operators if plan.halves else {},
        *_advice(seconds, plan, trainer, batches),
        str(trace),
    )


def _timing(trainer: Trainer, watch: Stopwatch) -> AbstractContextManager[None]:
    def timed(method: Callable[..., object], name: str) -> MethodType:
        @wraps(method)
        def call(_: Trainer, /, *args: object, **kwargs: object) -> object:
            with watch.phase(name):
                return method(*args, **kwargs)

        return MethodType(call, trainer)

    return patched([(trainer, key, timed(getattr(trainer, key), name)) for key, name in _METHODS.items()])


class _PhaseMeter(Meter):
    """Notes each phase's peak, and the operators of the passes that compute in fp32."""

    def __init__(self, device: torch.device, watch: Stopwatch) -> None:
        super().__init__(device)
        self.watch = watch
        self.peaks: dict[str, int] = defaultdict(int)
        self.calls: Counter[str] = Counter()
        self.elements: Counter[str] = Counter()

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        phase, name = self.watch.open[-1], func.__name__.partition(".")[0]
        self.peaks[phase] = max(self.peaks[phase], self.live)
        if phase in ("forward", "backward") and name not in _COPIES and not getattr(func, "is_view", False):
            with no_torch_function():
                floats = [each for each in tree_leaves(args) if isinstance(each, Tensor) and each.is_floating_point()]
                if floats and all(each.dtype == torch.float32 for each in floats):
                    self.calls[name] += 1
                    self.elements[name] += max(each.numel() for each in floats)
        return result


def _endless(batches: Iterable[object], watch: Stopwatch) -> Iterator[object]:
    """Go round the data, so that a short epoch's start counts as it does in a run."""
    iterator: Iterator[object] = iter(())
    end = object()
    while True:
        with watch.phase("data"):
            if (batch := next(iterator, end)) is end and (batch := next(iterator := iter(batches), end)) is end:
                raise PrectrainError("The data ended before the profile did. Pass a list or a DataLoader.")
        yield batch


def _advice(seconds: Mapping[str, float], plan: Plan, trainer: Trainer, batches: object) -> tuple[str | None, str]:
    """Return the override whose rough gain, as a share of the step, is the largest, and the reason for it."""
    share = {name: each / sum(seconds.values()) for name, each in seconds.items()}
    passes, fixed = share["forward"] + share["backward"], share["update"] + share[OWN]
    settings, device = engine_of(trainer).settings, plan.device
    in_passes = f"the passes take {passes:.0%} of the step"
    options: list[tuple[float, str | None, str]] = [
        (0.05, None, "no override is likely to gain more than a few percent")
    ]
    if (workers := getattr(batches, "num_workers", None)) is not None and workers < (cores := os.cpu_count() or 1):
        more = f"data.workers={min(max(2 * workers, 4), cores)}"
        options.append((share["data"], more, f"the step waits for its data {share['data']:.0%} of the time"))
    if not plan.halves and has_native_kernels(device, torch.bfloat16):
        options.append((passes / 2, "precision=bf16-amp", f"{in_passes}, and this device has native bf16"))
    if plan.emulated:
        options.append((passes / 4, "precision=fp32", f"{in_passes}, and this CPU only emulates half precision"))
    if plan.savings and settings.memory != "auto":
        options.append((passes / 3, "trainer.memory=auto", f"{in_passes}, and saving memory repeats a part of them"))
    if not settings.compile:
        options.append((passes / 6, "trainer.compile=true", f"{in_passes}, and compiling fuses their operators"))
    if device.type == "cuda" and not settings.cuda_graph and sum(seconds.values()) < 0.02:
        options.append((0.5, "trainer.cuda_graph=auto", "a step this short mostly waits for Python to launch kernels"))
    reason = f"the update and the loop take {fixed:.0%} of the step, and a larger one shares them among more examples"
    options.append((fixed / 3, f"trainer.accumulate={2 * settings.accumulate}", reason))
    return max(options, key=lambda option: option[0])[1:]
