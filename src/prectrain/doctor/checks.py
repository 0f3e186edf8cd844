"""The doctor's rows. Each takes a device, and returns what it found or raises `Skipped`."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from prectrain.base.device import require_dtype
from prectrain.base.errors import PrectrainError
from prectrain.doctor.workload import CLASSES, CPU, Run, batches, by_hand, fit, new_trainer, reference
from prectrain.graphs.cuda import BACKENDS
from prectrain.graphs.graphed import GraphedRunner
from prectrain.optim import fused
from prectrain.parallel.launch import launch
from prectrain.parallel.world import join_job
from prectrain.precision import fp8
from prectrain.precision.policy import FORMATS, PrecisionPolicy
from prectrain.trainer import engine_of

# How far the weights may end from the plain path's, as a share of how far training moved them.
_LIMITS = {"fp32": 0.01, "fp16": 0.03, "bf16": 0.08, "fp8": 0.3}


class Skipped(Exception):
    """The check does not apply here. The message says why."""


@dataclass(frozen=True)
class Result:
    verdict: str  # agrees, DIFFERS, FAILED or skipped
    detail: str
    step_time: float | None = None  # seconds
    peak_memory: int | None = None  # bytes

    @property
    def passed(self) -> bool:
        return self.verdict in ("agrees", "skipped")


def _compared(run: Run, plain: Run, limit: float, other: str, note: str = "") -> Result:
    distance = run.distance(plain)
    detail = f"{distance:.2%} off {other} (limit {limit:.0%})" if distance or limit else f"the same bits as {other}"
    return Result("agrees" if distance <= limit else "DIFFERS", detail + note, run.step_time, run.peak_memory)


def _half(device: torch.device) -> str:
    """The half-precision format in which the fast paths are tried."""
    return "fp16" if unsupported(device, torch.bfloat16) else "bf16"


def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        require_dtype(device, dtype)
    except PrectrainError as error:
        return str(error).partition(". ")[0]
    return None


def baseline(device: torch.device) -> Result:
    half = _half(device)
    run = by_hand(device, FORMATS[f"{half}-amp"].compute)
    return _compared(run, reference(), _LIMITS[half], "fp32 on the CPU", f", by hand in {half} AMP")


def policy(name: str, device: torch.device) -> Result:
    if reason := unsupported(device, FORMATS[name].compute):
        raise Skipped(reason)
    return _compared(fit(new_trainer(device, name)), reference(), _LIMITS[name[:4]], "fp32 on the CPU")


def cpu_kernel(device: torch.device) -> Result:
    return _kernel(CPU, timed=device == CPU)


def triton_kernel(device: torch.device) -> Result:
    if device == CPU or fused.kernel_for(device) is None:
        raise Skipped("it needs Triton" if device.type == "cuda" else "it needs a CUDA GPU")
    return _kernel(device, timed=True)


def _kernel(device: torch.device, timed: bool) -> Result:
    problems = fused.check_kernel(device)
    for variant, problem in problems.items():
        if problem:
            return Result("DIFFERS", f"{variant}: {problem}")
    run = fit(new_trainer(device, f"{_half(device)}-pure")) if timed else Run({})
    return Result("agrees", f"{len(problems)} variants, with torch's optimizers", run.step_time, run.peak_memory)


def graphs(device: torch.device) -> Result:
    if device.type not in BACKENDS:
        raise Skipped("they need a CUDA GPU")
    name = f"{_half(device)}-amp"
    eager = fit(new_trainer(device, name, dropout=0.1))
    run = fit(trainer := new_trainer(device, name, dropout=0.1, cuda_graph=True))
    runner = engine_of(trainer).runner
    if not isinstance(runner, GraphedRunner) or not runner.replays:
        return Result("FAILED", "no step was replayed")
    return _compared(run, eager, _LIMITS["fp32"], "eager steps", f", over {runner.replays} replays")


def compiled(device: torch.device) -> Result:
    if device.type == "cuda" and not find_spec("triton"):
        raise Skipped("it needs Triton")
    variable, default = ("CC", "gcc") if device.type == "cuda" else ("CXX", "g++")
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, default)
    if not shutil.which(program := os.environ.get(variable, default)):
        raise Skipped(f"it needs the compiler {Path(program).name}")
    half = _half(device)
    run = fit(new_trainer(device, f"{half}-amp", compile=True))
    return _compared(run, fit(new_trainer(device, f"{half}-amp")), _LIMITS[half], "eager steps")


def fp8_layers(device: torch.device) -> Result:
    if not find_spec("torchao"):
        raise Skipped("it needs torchao: pip install 'prectrain[fp8]'")
    if device.type == "mps" or (device.type == "cuda" and not fp8.is_native(device)):
        raise Skipped("it needs a CUDA GPU of compute capability 8.9 or newer")
    way = "auto" if fp8.is_native(device) else "always"
    run = fit(new_trainer(device, PrecisionPolicy("bf16-amp", layers={"blocks": "fp8-amp"}, emulate=way)))
    return _compared(run, reference(), _LIMITS["fp8"], "fp32 on the CPU", "" if way == "auto" else ", emulated")


def copy_stream(device: torch.device) -> Result:
    """Batches of over 1 MiB are pinned in the loader's thread, and copied beside the step before."""
    if device == CPU:
        raise Skipped("nothing is copied on a CPU")
    data = batches(size=384, count=5)
    examples = TensorDataset(*(torch.cat(parts) for parts in zip(*data, strict=True)))
    run = fit(new_trainer(device, "fp32"), DataLoader(examples, batch_size=384, num_workers=1))
    return _compared(run, by_hand(CPU, data=data), _LIMITS["fp32"], "fp32 on the CPU")


def labels(device: torch.device) -> Result:
    """A bad label in a late batch must be named, and must harm neither the device nor the weights."""
    data, trainer = batches(), new_trainer(device, "fp32")
    images, targets = data[0]
    run = fit(new_trainer(device, "fp32"), data)
    try:
        trainer.fit([*data, (images, targets + CLASSES), *data[:3]])
    except PrectrainError as error:
        if "out of the range" not in str(error):
            raise
        stopped = Run(trainer.weights(), run.step_time, run.peak_memory)
        return _compared(stopped, run, _LIMITS["fp32"], "a run that ends before the bad label")
    return Result("DIFFERS", "a label out of range was not noticed")


def resume(device: torch.device) -> Result:
    make = partial(new_trainer, device, f"{_half(device)}-pure", dropout=0.1)
    with tempfile.TemporaryDirectory() as folder, torch.backends.cudnn.flags(enabled=True, deterministic=True):
        whole = fit(make())
        (first := make()).fit(data := batches(), max_steps=len(data) // 2)
        first.save(path := Path(folder, "half.pt"))
        resumed = fit(make(), epochs=1, resume=path)
    return _compared(Run(resumed.weights, whole.step_time, whole.peak_memory), whole, 0, "an uninterrupted run")


def collectives(device: torch.device) -> Result:
    """Each rank takes a part of each batch. Call this on every rank."""
    if launch().size < 2:
        raise Skipped("they need several ranks: start the doctor with torchrun")
    world = join_job(device)
    data = batches(size=8 * world.size)
    own = [(images.chunk(world.size)[world.rank], labels.chunk(world.size)[world.rank]) for images, labels in data]
    plain, results = by_hand(CPU, data=data), []
    for strategy in ("ddp", "fsdp"):
        run = fit(new_trainer(device, "fp32", strategy=strategy, rank_data="split"), own)
        note = f", by {strategy} on rank {world.rank} of {world.size}"
        results += world.gather(_compared(run, plain, _LIMITS["fp32"], "one process", note))
    if failed := [each for each in results if not each.passed]:
        return failed[0]
    return Result("agrees", f"ddp and fsdp on {world.size} ranks", results[0].step_time, results[0].peak_memory)


CHECKS: dict[str, Callable[[torch.device], Result]] = {
    "baseline": baseline,
    **{name: partial(policy, name) for name in ("fp32", "bf16-amp", "fp16-amp", "bf16-pure", "fp16-pure")},
    "cpu_kernel": cpu_kernel,
    "triton_kernel": triton_kernel,
    "graphs": graphs,
    "compile": compiled,
    "fp8": fp8_layers,
    "copy_stream": copy_stream,
    "labels": labels,
    "resume": resume,
    "collectives": collectives,
}


def run_check(name: str, device: torch.device) -> Result:
    """Run a check in this process."""
    try:
        return CHECKS[name](device)
    except Skipped as reason:
        return Result("skipped", str(reason))
    except Exception as error:
        return Result("FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
