"""Measuring each policy on this device, and choosing one for the user to pin."""

import math
import os
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path

import torch

from prectrain.analysis.scratch import OWN, Stopwatch, first_batches, scratch_run, steps_on
from prectrain.analysis.tables import aligned
from prectrain.audit.findings import percent
from prectrain.audit.readings import Reading, read
from prectrain.base.errors import PrectrainError, one_of, require
from prectrain.base.files import atomic_write
from prectrain.base.memory import format_bytes
from prectrain.base.tensors import copied
from prectrain.graphs.cuda import BACKENDS
from prectrain.memory.errors import first_line
from prectrain.memory.measure import Meter, held_bytes
from prectrain.passes.outcome import Step
from prectrain.precision import fp8
from prectrain.precision.policy import FORMATS, PrecisionPolicy
from prectrain.trainer import Trainer, engine_of

_GOALS = {"speed": "fastest", "memory": "smallest"}
_FIGURES = {"speed": "step_time", "memory": "memory"}
_WARM_UP, _LEAST_STEPS, _MOST_STEPS, _SECONDS = 2, 5, 50, 1.0
_WARM_UP_OF_OPTIONS = 10  # steps until a pass is compiled, traced twice and recorded
_LOSS_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0)


@dataclass(frozen=True)
class Measurement:
    """One policy on this device. Where it cannot run, `problem` says why, and the numbers are None.

    Attributes:
        step_time: the median, in seconds.
        memory: the most bytes that the run's tensors hold during a step.
        error: of the whole gradient relative to fp32's, or with no optimizer, of the outputs.
        options: the Trainer's arguments, `cuda_graph` or `compile`, that were switched on for it.
        savings: those with which it fits the Trainer's `memory`.
    """

    policy: PrecisionPolicy
    step_time: float | None = None
    memory: int | None = None
    error: float | None = None
    problem: str | None = None
    options: Mapping[str, bool] = field(default_factory=dict)
    savings: str = ""


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` measured, by name, and the `policy` and the Trainer's `options` that it recommends. Print it."""

    policy: PrecisionPolicy
    measurements: dict[str, Measurement]
    goal: str
    budget: float
    _setting: str
    _measure: str
    options: Mapping[str, bool] = field(default_factory=dict)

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
        exact = self.measurements["fp32"]
        if not (exact.step_time and exact.memory and best.step_time and best.memory):
            return f"{name} is the {_GOALS[self.goal]} policy {within}. fp32 cannot run."
        seconds, size = best.step_time / exact.step_time, best.memory / exact.memory
        gains = f"{seconds:.2f}x the time and {size:.2f}x the memory"
        return f"{name} is the {_GOALS[self.goal]} policy {within}, at {gains} of fp32."

    def __repr__(self) -> str:
        rows = [["policy", "step time", "memory", f"{self._measure} error", ""]]
        for name, each in self.measurements.items():
            if each.step_time is None or each.memory is None or each.error is None:
                rows.append([name, "-", "-", "-", f"cannot run: {each.problem}"])
                continue
            verdict = "chosen" if self._is_chosen(each) else "over budget" if each.error > self.budget else ""
            note = "; ".join(filter(None, (verdict, each.savings)))
            rows.append([name, f"{each.step_time * 1e3:,.2f} ms", format_bytes(each.memory), percent(each.error), note])
        options = "".join(f", {key}={value}" for key, value in self.options.items())
        pin = f"The trainer is unchanged. To use this choice, pass precision={self.policy!r}{options}."
        return "\n".join([f"Measured {self._setting}.", "", *aligned(rows), "", self._verdict(), pin])


def tune(
    trainer: Trainer,
    batches: Iterable[object],
    *,
    goal: str = "speed",
    budget: float = 0.1,
    path: str | os.PathLike[str] | None = None,
    limit: int = 4,
    compile: bool | None = None,
) -> Tuning:
    """Measure every policy under the trainer's `memory` setting, and recommend one. The trainer stays as it is.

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
    bench = _Bench(trainer, first_batches(trainer, batches, limit), budget)
    bench.measure_policies()
    bench.measure_options(trainer.device.type == "cuda" if compile is None else compile)
    measured, best = bench.rows, bench.rows[bench.best(goal)]
    setting, threads = f"on {trainer.device}", torch.get_num_threads()
    if trainer.device.type == "cpu":
        setting += " with 1 thread" if threads == 1 else f" with {threads} threads"
    measure = "gradient" if trainer.optimizers else "output"
    result = Tuning(best.policy, measured, goal, budget, setting, measure, best.options)
    if path is not None:
        result.save(path)
    return result


def _candidates(own: PrecisionPolicy, device: torch.device) -> dict[str, PrecisionPolicy]:
    """The policies, with the trainer's options and its layers in fp32. A mix of its own runs too."""
    names = [name for name, form in FORMATS.items() if not form.fp8 or fp8.is_native(device)]
    kept = {pattern: name for pattern, name in own.layers.items() if name == "fp32"}
    policies = {name: replace(own, name=name, layers={} if name == "fp32" else kept) for name in names}
    return policies if kept == dict(own.layers) else policies | {f"{own.name} with its layers": own}


class _Bench:
    """Fills the table, one row at a time."""

    def __init__(self, trainer: Trainer, batches: list[object], budget: float) -> None:
        self.trainer, self.batches, self.budget = trainer, batches, budget
        self.rows: dict[str, Measurement] = {}

    def measure_policies(self) -> None:
        engine = engine_of(self.trainer)
        policies = _candidates(self.trainer.policy, self.trainer.device)
        with steps_on(self.trainer, self.batches) as steps:
            exact = [read(engine, step, engine.plan.under(policies["fp32"])) for step in steps]
            if not all(each.is_finite() for each in exact):
                raise PrectrainError("These batches give NaN or infinity in fp32. Check the data and the weights.")
            for name, policy in policies.items():
                try:
                    error = 0.0 if name == "fp32" else self._error(policy, steps, exact)
                    self.rows[name] = self._run(policy, error)
                except Exception as failure:  # fp32's trial ran, so the policy or its memory is the cause
                    self.rows[name] = Measurement(policy, problem=first_line(failure))
        if not self._usable():
            raise PrectrainError(f"No policy within the budget can run. In fp32: {self.rows['fp32'].problem}")

    def measure_options(self, compile: bool) -> None:
        """A graph is cheap to try, and can change which policy wins. Compiling is not, so only the winner is."""
        has_graphs = self.trainer.device.type in BACKENDS and bool(self.trainer.optimizers)
        for name in self._usable() if has_graphs else ():
            has_graphs = self._try(name, cuda_graph=True)
            if not has_graphs:  # the step is the cause, whatever the policy
                break
        if compile and engine_of(self.trainer).settings.compile in (False, "auto"):
            name = self.best("speed").partition(" + ")[0]
            if self._try(name, compile=True) and has_graphs:
                self._try(name, compile=True, cuda_graph=True)

    def best(self, goal: str) -> str:
        return min(self._usable(), key=lambda name: getattr(self.rows[name], _FIGURES[goal]))

    def _usable(self) -> list[str]:
        rows = self.rows.items()
        return [name for name, each in rows if each.step_time and each.error is not None and each.error <= self.budget]

    def _error(self, policy: PrecisionPolicy, steps: list[Step], exact: list[Reading]) -> float:
        """Compare trials under `policy` with those in fp32, at the largest loss scale that is finite."""
        engine, distances, sizes = engine_of(self.trainer), [], []
        plan, kind = engine.plan.under(policy), "gradient" if engine.optimizers else "output"
        for step, wanted in zip(steps, exact, strict=True):
            readings = (read(engine, step, plan, scale) for scale in (_LOSS_SCALES if plan.loss_scaling else (1.0,)))
            if (found := next((each for each in readings if each.is_finite()), None)) is None:
                return math.inf
            distances += [found.distance(wanted, part) for part in wanted.parts if part.kind == kind]
            sizes += [wanted.size(part) for part in wanted.parts if part.kind == kind]
        return math.hypot(*distances) / math.hypot(*sizes) if any(sizes) else 0.0

    def _try(self, name: str, **options: bool) -> bool:
        """Add a row for a policy with `options`. Its memory and its error are taken to be the policy's."""
        plain = self.rows[name]
        try:
            with scratch_run(
                self.trainer, policy=plain.policy, accumulate=1, **{"cuda_graph": False, **options}
            ) as watch:
                seconds = self._step_time(watch, _WARM_UP_OF_OPTIONS)
            row = replace(plain, step_time=seconds, options=options)
        except Exception as error:
            row = Measurement(plain.policy, problem=first_line(error), options=options)
        self.rows[" + ".join([name, *options])] = row
        return row.problem is None

    def _run(self, policy: PrecisionPolicy, error: float) -> Measurement:
        if error == math.inf:
            return Measurement(policy, error=error, problem="it gives NaN or infinity")
        with scratch_run(self.trainer, policy=policy, cuda_graph=False, accumulate=1) as watch:
            engine = engine_of(self.trainer)
            seconds = self._step_time(watch, _WARM_UP)
            with Meter(self.trainer.device) as meter:
                self._take_steps(watch, len(self.batches))
            memory, savings = sum(held_bytes(engine.plan, engine.weights).values()) + meter.peak, engine.plan.savings
        return Measurement(policy, seconds, memory, error, savings=str(savings) if savings else "")

    def _step_time(self, watch: Stopwatch, warm_up: int) -> float:
        *_, estimate = self._take_steps(watch, warm_up)
        count = min(max(math.ceil(_SECONDS / estimate), _LEAST_STEPS), _MOST_STEPS)
        return statistics.median(self._take_steps(watch, count))

    def _take_steps(self, watch: Stopwatch, count: int) -> list[float]:
        """Return the seconds of each."""
        data = map(copied, islice(cycle(self.batches), count))  # a step may write to its batch
        if self.trainer.optimizers:
            self.trainer.fit(data)
        else:
            for batch in data:
                self.trainer.predict([batch])
                watch.on_step_end(self.trainer, {})
        return [step[OWN] for step in watch.steps[-count:]]
