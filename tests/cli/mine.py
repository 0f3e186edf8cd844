"""A user's module, which the tests copy into the working folder."""

import logging
import os
import signal
from dataclasses import dataclass

import torch
from hydra.experimental.callback import Callback as HydraCallback
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from prectrain import Callback, Trainer


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.1))
        self.fc1 = nn.Linear(width, 3)

    def forward(self, inputs):
        return self.fc1(self.features(inputs))


def datasets():
    inputs = torch.randn(96, 4)
    labels = inputs[:, :3].argmax(1)
    return {"train": TensorDataset(inputs[:64], labels[:64]), "val": TensorDataset(inputs[64:], labels[64:])}


def loaders(rows=16, workers=0):
    return {
        name: DataLoader(split, rows, shuffle=name == "train", num_workers=workers)
        for name, split in datasets().items()
    }


def named():
    """Batches that are mappings, and two validation sets."""
    train, val = ([{"x": x, "y": y} for x, y in split] for split in datasets().values())
    return {"train": DataLoader(train, 16), "val": {"near": Subset(val, range(8)), "far": Subset(val, range(8, 32))}}


def with_classes(classes):
    splits = datasets()
    splits["train"].classes = classes
    return splits


def private(login, urls, fails=False):
    assert login["token"] in urls[0] and "$" not in urls[0]
    logging.getLogger("store").warning("opening %s", urls[0])
    if fails:
        raise OSError(f"no access with {login['token']}")
    return loaders()


def tokens():
    ids = torch.randint(32, (2, 6))
    return {"train": [{"input_ids": ids, "labels": ids}]}


def shuffled():
    splits = datasets()
    return {name: DataLoader(split, 10, shuffle=True, drop_last=True) for name, split in splits.items()}


@dataclass
class Output:
    features: torch.Tensor
    logits: torch.Tensor


class WithFeatures(Net):
    def forward(self, inputs):
        return Output(self.features(inputs), super().forward(inputs))


def lazy():
    return nn.Sequential(nn.LazyLinear(3))


def broken():
    raise ValueError("my own mistake")


class Logging(Trainer):
    def __init__(self, *args, bonus=0.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = bonus

    def compute_loss(self, batch):
        self.log("bonus", self.bonus)
        return super().compute_loss(batch)


class TimeOut(Callback):
    """Warns of the time limit as a scheduler does, at step 6. A run that starts afresh gets there again."""

    def on_step_end(self, trainer, logs):
        if trainer.global_step == 6:
            signal.raise_signal(signal.SIGUSR2)


class Results(HydraCallback):
    """Prints what a sweeper gets from each job."""

    def on_job_end(self, config, job_return, **kwargs):
        print("returned", job_return.return_value)


class Preempt(Callback):
    def on_step_end(self, trainer, logs):
        if trainer.global_step == int(os.environ.get("PREEMPT_AT", -1)):
            signal.raise_signal(signal.SIGINT)
