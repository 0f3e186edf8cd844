"""The small job that the doctor trains, by hand and with a Trainer, and the measuring of it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prectrain.base.tensors import named_tensors
from prectrain.memory.measure import held_bytes, tensor_bytes
from prectrain.precision.policy import PrecisionPolicy, as_policy
from prectrain.run.callback import Callback
from prectrain.trainer import Trainer, engine_of

Batch = tuple[Tensor, Tensor]

CLASSES = 10
_STEPS, _WARM_UP, _TIMED = 24, 10, 12  # the steps that are left are for counting memory
_WIDTH, _BLOCKS = 128, 2
_ADAMW = partial(torch.optim.AdamW, lr=1e-3, eps=1e-6)
CPU = torch.device("cpu")


class Model(nn.Module):
    """Patches of an image go through residual blocks."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, _WIDTH, kernel_size=4, stride=4)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(_WIDTH),
                nn.Linear(_WIDTH, 2 * _WIDTH),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(2 * _WIDTH, _WIDTH),
            )
            for _ in range(_BLOCKS)
        )
        self.head = nn.Linear(_WIDTH, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        for block in self.blocks:
            tokens = tokens + block(tokens)
        return self.head(tokens.mean(1))


def new_model(dropout: float = 0.0) -> Model:
    torch.manual_seed(0)
    return Model(dropout)


def batches(size: int = 16, count: int | None = None) -> list[Batch]:
    """Each class is a pattern in noise."""
    generator = torch.Generator().manual_seed(1)
    patterns = torch.randn(CLASSES, 3, 4, 4, generator=generator).repeat(1, 1, 4, 4)
    labels = torch.randint(CLASSES, (count or _STEPS, size), generator=generator)
    return [(0.2 * patterns[each] + torch.randn(size, 3, 16, 16, generator=generator), each) for each in labels]


@dataclass(frozen=True)
class Run:
    """The weights that a run ended with, its seconds for a step, and the most bytes that its tensors held."""

    weights: Mapping[str, Tensor]
    step_time: float | None = None
    peak_memory: int | None = None

    def distance(self, other: "Run") -> float:
        """Return how far the weights are from those of `other`, as a share of how far that run moved them."""
        start, own, theirs = (
            torch.cat([weights[name].detach().cpu().float().flatten() for name in sorted(other.weights)])
            for weights in (new_model().state_dict(), self.weights, other.weights)
        )
        return float((own - theirs).norm() / (theirs - start).norm())


class Gauge(Callback):
    """Times the steps after the warm-up, and then counts the memory of the rest."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.steps = device, 0
        self.step_time: float | None = None
        self._start = 0.0
        self._profiler = torch.autograd.profiler.profile(profile_memory=True)

    def on_step_end(self, trainer: object = None, logs: object = None) -> None:
        self.steps += 1
        if self.steps == _WARM_UP:
            self._start = self._now()
        elif self.steps == _WARM_UP + _TIMED:
            self.step_time = (self._now() - self._start) / _TIMED
            if self.device.type == "cpu":
                self._profiler.__enter__()

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def peak_memory(self, held: int) -> int | None:
        """`held` is what the run keeps between its steps. Call this once, at the end."""
        if self.device.type == "cuda":  # reserved, since a graph's pool is not among what is allocated
            return torch.cuda.max_memory_reserved(self.device)
        if self.device.type != "cpu" or self.step_time is None:
            return None
        self._profiler.__exit__(None, None, None)
        results: Any = self._profiler.kineto_results
        live = peak = 0
        for event in sorted(results.events(), key=lambda event: event.start_ns()):
            live += event.nbytes() if event.name() == "[memory]" else 0
            peak = max(peak, live)
        return held + peak


def by_hand(device: torch.device, autocast: torch.dtype | None = None, data: Sequence[Batch] = ()) -> Run:
    """Train as a tutorial would."""
    model, gauge = new_model().to(device), _new_gauge(device)
    optimizer = _ADAMW(model.parameters())
    scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=autocast == torch.float16)
    for images, labels in data or batches():
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            loss = F.cross_entropy(model(images.to(device)).float(), labels.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        gauge.on_step_end()
    held = tensor_bytes([*model.parameters(), *(tensor for _, tensor in named_tensors(dict(optimizer.state)))])
    return _run(model.state_dict, gauge, held)


@cache
def reference() -> Run:
    """The plain path: fp32 on the CPU, with nothing of prectrain in it."""
    return by_hand(CPU)


def new_trainer(device: torch.device, policy: str | PrecisionPolicy, dropout: float = 0.0, **options: Any) -> Trainer:
    """The audit is off, or it would cure what the doctor is to find."""
    return Trainer(
        new_model(dropout), F.cross_entropy, _ADAMW, replace(as_policy(policy), audit="off"), device, **options
    )


def fit(trainer: Trainer, data: Iterable[Batch] = (), **options: Any) -> Run:
    gauge, engine = _new_gauge(trainer.device), engine_of(trainer)
    trainer.callbacks.append(gauge)
    trainer.fit(data or batches(), **options)
    trainer.callbacks.remove(gauge)
    return _run(trainer.weights, gauge, sum(held_bytes(trainer.plan, engine.weights).values()))


def _new_gauge(device: torch.device) -> Gauge:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return Gauge(device)


def _run(weights: Callable[[], Mapping[str, Tensor]], gauge: Gauge, held: int) -> Run:
    peak = gauge.peak_memory(held)
    return Run({name: tensor.detach().cpu() for name, tensor in weights().items()}, gauge.step_time, peak)
