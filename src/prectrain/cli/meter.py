"""Throughput and memory, for summary.json."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from prectrain import Callback, Trainer
from prectrain.memory.measure import held_bytes, tensor_bytes
from prectrain.trainer import engine_of


class Throughput(Callback):
    """Examples a second in training, without validation, and without the first step, which warms up."""

    def __init__(self) -> None:
        self.examples, self.seconds = 0, 0.0
        self._seen: int | None = None
        self._since = 0.0
        self._first: float | None = None

    @property
    def value(self) -> float | None:
        return self.examples / self.seconds if self.examples else self._first

    def on_fit_start(self, trainer: Trainer) -> None:
        self._since, self._seen, self._first = time.perf_counter(), trainer.examples_seen, None

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        examples, seconds = trainer.examples_seen - (self._seen or 0), self._lap()
        if self._first is None:
            self._first = examples / seconds
        else:
            self.examples, self.seconds = self.examples + examples, self.seconds + seconds
        self._seen = trainer.examples_seen

    def on_validation_start(self, trainer: Trainer) -> None:
        self._lap()

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._lap()

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self._lap()

    def _lap(self) -> float:
        before, self._since = self._since, time.perf_counter()
        return self._since - before


def precision_record(trainer: Trainer) -> dict[str, object]:
    """What the policy cost and needed in this job."""
    return {
        "peak_memory": peak_memory(trainer.device),
        "memory": asdict(trainer.plan.savings),
        "repairs": [asdict(repair) for repair in trainer.repairs],
        "findings": [finding.to_dict() for finding in trainer.findings],
    }


def state_memory(trainer: Trainer) -> int:
    """Bytes of weights, gradients and optimizer state."""
    held = held_bytes(trainer.plan, engine_of(trainer).weights)
    return sum(held.values()) + tensor_bytes(param for param in trainer.model.parameters() if param.requires_grad)


def reset_peak_memory(device: torch.device) -> None:
    """Forget the peak of an earlier job in this process."""
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux's reset of the peak resident size


def peak_memory(device: torch.device) -> int | None:
    """Peak bytes: allocated on a CUDA device, or resident in this process on Linux. None elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(match[1])
    return None
