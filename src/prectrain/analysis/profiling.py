"""Where a step's time and memory go, and what would help most."""

import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from prectrain.analysis.scratch import first_batches, scratch_run
from prectrain.analysis.tables import aligned
from prectrain.base.device import has_native_kernels
from prectrain.base.errors import PrectrainError, whole_number
from prectrain.base.memory import format_bytes
from prectrain.base.modules import patched
from prectrain.base.torch_internals import is_profiling, no_torch_function, tree_leaves
from prectrain.memory.measure import Meter, held_bytes
from prectrain.precision.plan import Plan
from prectrain.run.callback import Callback
from prectrain.trainer import Trainer, engine_of

OWN = "prectrain"  # the phase of all that lies between the others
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


def profile(trainer: Trainer, batches: Iterable[Any], folder: str | os.PathLike[str], steps: int = 5) -> Profile:
    """Time `steps` training steps on copies of the weights, and write trace.json in `folder`."""
    steps = whole_number("profile.steps", steps)
    if not trainer.optimizers:
        raise PrectrainError("profile measures a training step, so it needs an optimizer.")
    if not isinstance(batches, Iterator):
        first_batches(trainer, batches, 1)  # which refuses what is no data
    phases, trace = _Phases(trainer.device), Path(folder) / "trace.json"
    data = _endless(batches, phases)
    with scratch_run(trainer, cuda_graph=False), phases.around(trainer):  # a graph's replay has no phases

        def train(count: int) -> list[Counter[str]]:
            phases.steps = []
            trainer.fit(data, max_steps=trainer.global_step + count)
            return phases.steps

        engine = engine_of(trainer)
        train(_WARM_UP_COMPILED if engine.settings.compile else _WARM_UP)
        timed = train(steps + 1)[1:]  # the first has the start of `fit` in it
        with torch.profiler.profile(record_shapes=True, profile_memory=True) as profiler:
            train(_TRACED)
        with _PhaseMeter(trainer.device, phases) as meter:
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


class _Phases(Callback):
    """Gives each moment of a step to the innermost phase that it lies in."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.open = device, [OWN]
        self.steps: list[Counter[str]] = []
        self._seconds: Any = Counter()
        self._since = time.perf_counter()

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._lap()
        self.steps.append(self._seconds)
        self._seconds = Counter()

    def _lap(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        before, self._since = self._since, time.perf_counter()
        self._seconds[self.open[-1]] += self._since - before

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._lap()
        self.open.append(name)
        try:
            with torch.profiler.record_function(name) if is_profiling() else nullcontext():
                yield
        finally:
            self._lap()
            self.open.pop()

    @contextmanager
    def around(self, trainer: Trainer) -> Iterator[None]:
        def timed(method: Callable[..., Any], name: str) -> MethodType:
            @wraps(method)
            def call(_: Trainer, /, *args: Any, **kwargs: Any) -> Any:
                with self.phase(name):
                    return method(*args, **kwargs)

            return MethodType(call, trainer)

        methods = [(trainer, key, timed(getattr(trainer, key), name)) for key, name in _METHODS.items()]
        with patched([*methods, (trainer, "callbacks", [self])]):
            yield


class _PhaseMeter(Meter):
    """Notes each phase's peak, and the operators of the passes that compute in fp32."""

    def __init__(self, device: torch.device, phases: _Phases) -> None:
        super().__init__(device)
        self.phases = phases
        self.peaks: dict[str, int] = defaultdict(int)
        self.calls: Counter[str] = Counter()
        self.elements: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        phase, name = self.phases.open[-1], func.__name__.partition(".")[0]
        self.peaks[phase] = max(self.peaks[phase], self.live)
        if phase in ("forward", "backward") and name not in _COPIES and not getattr(func, "is_view", False):
            with no_torch_function():
                floats = [each for each in tree_leaves(args) if isinstance(each, Tensor) and each.is_floating_point()]
                if floats and all(each.dtype == torch.float32 for each in floats):
                    self.calls[name] += 1
                    self.elements[name] += max(each.numel() for each in floats)
        return result


def _endless(batches: Iterable[Any], phases: _Phases) -> Iterator[Any]:
    """Go round the data, so that a short epoch's start counts as it does in a run."""
    iterator, end = iter(()), object()
    while True:
        with phases.phase("data"):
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
