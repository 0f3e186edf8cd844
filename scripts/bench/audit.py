"""What the audit adds to a run of 10,000 steps."""

import statistics
from itertools import pairwise

import torch
import torchvision
from timing import now

from prectrain import Callback, Trainer
from prectrain.models import LeNet5

CHECKS = 12  # scheduled in 10,000 steps


class Clock(Callback):
    def __init__(self):
        self.times = []

    def on_step_end(self, trainer, logs):
        self.times.append(now())


def audit(device, _):
    models = {"LeNet-5": (LeNet5, (64, 1, 32, 32)), "ResNet-18": (torchvision.models.resnet18, (32, 3, 32, 32))}
    print("\n| bf16-amp | a checked step, in plain steps | share of 10,000 steps |\n|---|---|---|")
    for name, (build, shape) in models.items():
        clock, batch = Clock(), (torch.randn(shape), torch.randint(10, shape[:1]))
        Trainer(build(), torch.nn.CrossEntropyLoss(), torch.optim.Adam, "bf16-amp", device, [clock]).fit([batch] * 66)
        steps = dict(enumerate((after - before for before, after in pairwise(clock.times)), start=2))
        ratio = statistics.median(steps[step] for step in (4, 31, 66)) / statistics.median(steps.values())
        print(f"| {name} | {ratio:.1f} | {CHECKS * (ratio - 1) / 10_000:.2%} |", flush=True)
