"""Measuring each policy on this device, and choosing one for the user to pin."""

import math
import os
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from prectrain.analysis.comparison import compare
from prectrain.analysis.tables import aligned
from prectrain.analysis.twin import Twin, cloned, replaying
from prectrain.audit.findings import percent
from prectrain.base.errors import PrectrainError, one_of, require
from prectrain.base.files import atomic_write
from prectrain.base.randomness import preserved_randomness
from prectrain.graphs.cuda import BACKENDS
from prectrain.precision import fp8
from prectrain.precision.policy import FORMATS, PrecisionPolicy
from prectrain.trainer import Trainer, engine_of

_GOALS = {"speed": "fastest", "memory": "smallest"}
_FIGURES = {"speed": "step_time", "memory": "memory"}
_WARM_UP, _LEAST_STEPS, _MOST_STEPS, _SECONDS = 2, 5, 50, 1.0
_WARM_UP_OF_OPTIONS = 10  # steps until a pass is compiled, traced twice and recorded


@dataclass(frozen=True)
class Measurement:
    """One policy on this device. Where it cannot run, `problem` says why, and the numbers are None.

    Attributes:
        step_time: the median, in seconds.
        memory: bytes of weights, gradients, optimizer state and activations saved for the backward pass.
        error: of the whole gradient relative to fp32's, or with no optimizer, of the outputs.
        options: the Trainer's arguments, `cuda_graph` or `compile`, that were switched on for it.
    """

    policy: PrecisionPolicy
    step_time: float | None = None
    memory: int | None = None
    error: float | None = None
    problem: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` measured, by name, and the `policy` and the Trainer's `options` that it recommends. Print it."""

    policy: PrecisionPolicy
    measurements: dict[str, Measurement]
    goal: str
    budget: float
    _setting: str
    _measure: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as YAML, for `precision=PATH` or `PrecisionPolicy(**yaml.safe_load(text))`."""
        import yaml

        text = f"# {self._verdict()}\n# Measured {self._setting}.\n"
        with atomic_write(Path(path)) as file:
            file.write((text + yaml.safe_dump(self.policy.to_dict(), sort_keys=False)).encode())

    def _is_chosen(self, each: Measurement) -> bool:
        return each.policy == self.policy and each.options == self.options

    def _verdict(self) -> str:
        name, best = next(item for item in self.measurements.items() if self._is_chosen(item[1]))
        within = f"within the error budget of {percent(self.budget)}"
        if name == "fp32":
            better = "faster" if self.goal == "speed" else "smaller"
            return f"fp32 wins: no other policy {within} is {better} here."
        exact: Any = self.measurements["fp32"]
        seconds, size = best.step_time / exact.step_time, best.memory / exact.memory
        gains = f"{seconds:.2f}x the time and {size:.2f}x the memory"
        return f"{name} is the {_GOALS[self.goal]} policy {within}, at {gains} of fp32."

    def __repr__(self) -> str:
        rows = [["policy", "step time", "memory", f"{self._measure} error", ""]]
        for name, each in self.measurements.items():
            if each.step_time is None or each.memory is None or each.error is None:
                rows.append([name, "-", "-", "-", f"cannot run: {each.problem}"])
                continue
            note = "chosen" if self._is_chosen(each) else "over budget" * (each.error > self.budget)
            size = f"{each.memory / 1e6:,.2f} MB" if each.memory >= 1e6 else f"{each.memory / 1e3:.1f} kB"
            rows.append([name, f"{each.step_time * 1e3:,.2f} ms", size, percent(each.error), note])
        options = "".join(f", {key}={value}" for key, value in self.options.items())
        pin = f"The trainer is unchanged. To use this choice, pass precision={self.policy!r}{options}."
        return "\n".join([f"Measured {self._setting}.", "", *aligned(rows), "", self._verdict(), pin])


def tune(
    trainer: Trainer,
    batches: Iterable[Any],
    *,
    goal: str = "speed",
    budget: float = 0.1,
    path: str | os.PathLike[str] | None = None,
    limit: int = 4,
    compile: bool | None = None,
) -> Tuning:
    """Measure every policy on copies of the trainer, and recommend one. The trainer keeps its own.

    Args:
        goal: "speed" for the fastest policy, or "memory" for the smallest.
        budget: the largest error of the gradient that is acceptable, relative to fp32's norm.
        path: where to write the choice as YAML, if anywhere.
        limit: how many of the batches to use.
        compile: whether to measure the fastest policy compiled too. By default that is done only on CUDA.
    """
    goal = one_of("goal", goal, _GOALS)
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not budget >= 0:
        raise PrectrainError(f"budget must be a relative error of at least 0, such as 0.1, but is {budget!r}.")
    require(compile is None or isinstance(compile, bool), "compile", compile, "true, false or None")
    with replaying(trainer, batches, limit) as taken:
        bench = _Bench(trainer, taken, budget)
        bench.measure_policies()
        bench.measure_options(trainer.device.type == "cuda" if compile is None else compile)
    measured, best = bench.rows, bench.rows[bench.best(goal)]
    threads = torch.get_num_threads()
    setting = f"on {trainer.device}" + f" with {threads} thread{'s' * (threads > 1)}" * (trainer.device.type == "cpu")
    measure = "gradient" if trainer.optimizers else "output"
    result = Tuning(best.policy, measured, goal, budget, setting, measure, best.options)
    if path is not None:
        result.save(path)
    return result


def _candidates(own: PrecisionPolicy, device: torch.device) -> dict[str, PrecisionPolicy]:
    """The policies, with the trainer's options and its layers in fp32. A mix of its own runs too."""
    names = [name for name, form in FORMATS.items() if not form.fp8 or fp8.is_native(device)]
    wide = {pattern: name for pattern, name in own.layers.items() if name == "fp32"}
    policies = {name: replace(own, name=name, layers={} if name == "fp32" else wide) for name in names}
    return policies if wide == dict(own.layers) else policies | {f"{own.name} with its layers": own}


class _Bench:
    """Fills the table, one row at a time."""

    def __init__(self, trainer: Trainer, batches: list[Any], budget: float) -> None:
        self.trainer, self.batches, self.budget = trainer, batches, budget
        self.rows: dict[str, Measurement] = {}
        self._scales: dict[str, float] = {}  # a step that overflows is skipped, and would look fast

    def measure_policies(self) -> None:
        policies = _candidates(self.trainer.policy, self.trainer.device)
        self.rows["fp32"] = self._measure("fp32", policies.pop("fp32"))
        if self.rows["fp32"].error == math.inf:
            raise PrectrainError("These batches give NaN or infinity in fp32. Check the data and the weights.")
        for name, policy in policies.items():
            try:
                self.rows[name] = self._measure(name, policy)
            except Exception as error:  # fp32 ran, so the policy is the cause
                self.rows[name] = Measurement(policy, problem=_first_line(error))

    def measure_options(self, compile: bool) -> None:
        """A graph is cheap to try, and can change which policy wins. Compiling is not, so only the winner is."""
        has_graphs = self.trainer.device.type in BACKENDS and bool(self.trainer.optimizers)
        for name in self._usable() if has_graphs else ():
            has_graphs = self._try(name, cuda_graph=True)
            if not has_graphs:  # the step is the cause, whatever the policy
                break
        if compile and not engine_of(self.trainer).settings.compile:
            name = self.best("speed").partition(" + ")[0]
            if self._try(name, compile=True) and has_graphs:
                self._try(name, compile=True, cuda_graph=True)

    def best(self, goal: str) -> str:
        return min(self._usable(), key=lambda name: getattr(self.rows[name], _FIGURES[goal]))

    def _usable(self) -> list[str]:
        errors = {name: math.inf if each.error is None else each.error for name, each in self.rows.items()}
        return [name for name, error in errors.items() if name == "fp32" or self.budget >= error != math.inf]

    def _measure(self, name: str, policy: PrecisionPolicy) -> Measurement:
        error, self._scales[name], _ = compare(self.trainer, policy, self.batches)
        memory = _memory(Twin(self.trainer, policy), self.batches[0], self._scales[name])
        return Measurement(policy, self._step_time(name, policy), memory, error)

    def _try(self, name: str, **options: bool) -> bool:
        """Add a row for a policy with `options`. Its memory and its error are taken to be the policy's."""
        plain = self.rows[name]
        try:
            row = replace(plain, step_time=self._step_time(name, plain.policy, **options), options=options)
        except Exception as error:
            row = Measurement(plain.policy, problem=_first_line(error), options=options)
        self.rows[" + ".join([name, *options])] = row
        return row.problem is None

    def _step_time(self, name: str, policy: PrecisionPolicy, **options: bool) -> float:
        twin = Twin(self.trainer, policy, **{"compile": engine_of(self.trainer).settings.compile, **options})
        twin.scale = self._scales[name]
        warm_up = _WARM_UP_OF_OPTIONS if options else _WARM_UP
        return statistics.median(_step_times(twin, self.batches, self.trainer.device, warm_up))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _memory(twin: Twin, batch: Any, scale: float) -> int:
    """Count the bytes. A CPU has no allocator to ask, and this way every device gives the same answer."""
    saved: dict[int, UntypedStorage] = {}  # kept alive, or a later one could take the same id

    def note(tensor: Tensor) -> Tensor:
        saved.update(_storages([tensor]))
        return tensor.detach()

    twin.scale = scale
    twin.replay(batch, step=True)  # the first step makes the optimizer's state
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        twin.replay(batch)
    gradients = sum(param.nbytes for param in set(twin.params.values()) if param.grad is not None)
    return sum(each.nbytes() for each in (saved | _storages(twin.state())).values()) + gradients


def _storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    dense = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    return {id(storage): storage for storage in dense}


def _step_times(twin: Twin, batches: list[Any], device: torch.device, warm_up: int) -> Iterator[float]:
    spent = 0.0
    with twin.session(), preserved_randomness(device):
        for number, batch in zip(range(-warm_up, _MOST_STEPS), cycle(batches)):
            fresh, started = cloned(batch), time.perf_counter()
            twin.run(fresh, step=True)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            if number >= 0:
                seconds = time.perf_counter() - started
                spent += seconds
                yield seconds
            if number + 1 >= _LEAST_STEPS and spent > _SECONDS:
                return
