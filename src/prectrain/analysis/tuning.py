"""Measuring each policy on this device, and choosing one for the user to pin."""

import math
import os
import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prectrain.analysis.comparison import compare
from prectrain.analysis.tables import aligned
from prectrain.analysis.twin import Twin, cloned, replaying
from prectrain.base.errors import PrectrainError, one_of
from prectrain.base.files import atomic_write
from prectrain.base.randomness import preserved_randomness
from prectrain.precision import fp8
from prectrain.precision.policy import FORMATS, PrecisionPolicy
from prectrain.repair.audit.findings import percent
from prectrain.trainer import Trainer

_GOALS = {"speed": "fastest", "memory": "smallest"}
_WARM_UP, _LEAST_STEPS, _MOST_STEPS, _SECONDS = 2, 5, 50, 1.0


@dataclass(frozen=True)
class Measurement:
    """One policy on this device. Where it cannot run, `problem` says why, and the numbers are None.

    Attributes:
        step_time: the median, in seconds.
        memory: bytes of weights, gradients, optimizer state and activations saved for the backward pass.
        error: of the whole gradient relative to fp32's, or with no optimizer, of the outputs.
    """

    policy: PrecisionPolicy
    step_time: float | None = None
    memory: int | None = None
    error: float | None = None
    problem: str | None = None


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` measured, by policy name, and the `policy` that it recommends. Print it."""

    policy: PrecisionPolicy
    measurements: dict[str, Measurement]
    goal: str
    budget: float
    _setting: str
    _measure: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as YAML, for `precision=PATH` or `PrecisionPolicy(**yaml.safe_load(text))`."""
        import yaml

        text = f"# {self._verdict()}\n# Measured {self._setting}.\n"
        with atomic_write(Path(path)) as file:
            file.write((text + yaml.safe_dump(self.policy.to_dict(), sort_keys=False)).encode())

    def _verdict(self) -> str:
        name, best = next(item for item in self.measurements.items() if item[1].policy == self.policy)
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
            note = "chosen" if each.policy == self.policy else "over budget" * (each.error > self.budget)
            size = f"{each.memory / 1e6:,.2f} MB" if each.memory >= 1e6 else f"{each.memory / 1e3:.1f} kB"
            rows.append([name, f"{each.step_time * 1e3:,.2f} ms", size, percent(each.error), note])
        pin = f"The trainer is unchanged. To use this choice, pass precision={self.policy!r}."
        return "\n".join([f"Measured {self._setting}.", "", *aligned(rows), "", self._verdict(), pin])


def tune(
    trainer: Trainer,
    batches: Iterable[Any],
    *,
    goal: str = "speed",
    budget: float = 0.1,
    path: str | os.PathLike[str] | None = None,
    limit: int = 4,
) -> Tuning:
    """Measure every policy on copies of the trainer, and recommend one. The trainer keeps its own.

    Args:
        goal: "speed" for the fastest policy, or "memory" for the smallest.
        budget: the largest error of the gradient that is acceptable, relative to fp32's norm.
        path: where to write the choice as YAML, if anywhere.
        limit: how many of the batches to use.
    """
    goal = one_of("goal", goal, _GOALS)
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not budget >= 0:
        raise PrectrainError(
            f"budget must be a relative error of at least 0, such as 0.1, but is {budget!r}."
        )
    with replaying(trainer, batches, limit) as taken:
        policies = _candidates(trainer.policy, trainer.device)
        measured = {"fp32": _measure(trainer, policies.pop("fp32"), taken)}
        if measured["fp32"].error == math.inf:
            raise PrectrainError(
                "These batches give NaN or infinity in fp32. Check the data and the weights."
            )
        for name, policy in policies.items():
            try:
                measured[name] = _measure(trainer, policy, taken)
            except Exception as error:  # fp32 ran, so the policy is the cause
                measured[name] = Measurement(policy, problem=str(error).partition("\n")[0])
    fit = [
        each
        for name, each in measured.items()
        if name == "fp32" or (each.error is not None and each.error <= budget and each.error < math.inf)
    ]
    best = min(fit, key=lambda each: (each.step_time if goal == "speed" else each.memory) or 0)
    threads = torch.get_num_threads()
    setting = f"on {trainer.device}" + f" with {threads} thread{'s' * (threads > 1)}" * (
        trainer.device.type == "cpu"
    )
    result = Tuning(
        best.policy, measured, goal, budget, setting, "gradient" if trainer.optimizers else "output"
    )
    if path is not None:
        result.save(path)
    return result


def _candidates(own: PrecisionPolicy, device: torch.device) -> dict[str, PrecisionPolicy]:
    """The policies, with the trainer's options and its layers in fp32. A mix of its own runs too."""
    names = [name for name, form in FORMATS.items() if not form.fp8 or fp8.is_native(device)]
    wide = {pattern: name for pattern, name in own.layers.items() if name == "fp32"}
    policies = {name: replace(own, name=name, layers={} if name == "fp32" else wide) for name in names}
    return policies if wide == dict(own.layers) else policies | {f"{own.name} with its layers": own}


def _measure(trainer: Trainer, policy: PrecisionPolicy, batches: list[Any]) -> Measurement:
    error, scale, _ = compare(trainer, policy, batches)
    memory = _memory(Twin(trainer, policy), batches[0], scale)
    twin = Twin(trainer, policy, compiled=True)
    twin.scale = scale  # a step that overflows is skipped, and would look fast
    return Measurement(policy, statistics.median(_step_times(twin, batches, trainer.device)), memory, error)


def _memory(twin: Twin, batch: Any, scale: float) -> int:
    """Count the bytes. A CPU has no allocator to ask, and this way every device gives the same answer."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved.update(_storages([tensor]))
        return tensor.detach()

    twin.scale = scale
    twin.replay(batch, step=True)  # the first step makes the optimizer's state
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        twin.replay(batch)
    gradients = sum(param.nbytes for param in set(twin.params.values()) if param.grad is not None)
    return sum((saved | _storages(twin.state())).values()) + gradients


def _storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    dense = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    return {storage.data_ptr(): storage.nbytes() for storage in dense}


def _step_times(twin: Twin, batches: list[Any], device: torch.device) -> Iterator[float]:
    spent = 0.0
    with twin.session(), preserved_randomness(device):
        for number, batch in zip(range(-_WARM_UP, _MOST_STEPS), cycle(batches)):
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
