"""A user's module, which the tests copy into the working folder."""

import os
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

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


def loaders(rows=16):
    return {name: DataLoader(split, rows, shuffle=name == "train") for name, split in datasets().items()}


def broken():
    raise ValueError("my own mistake")


class Logging(Trainer):
    def __init__(self, *args, bonus=0.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = bonus

    def compute_loss(self, batch):
        self.log("bonus", self.bonus)
        return super().compute_loss(batch)


class Preempt(Callback):
    def on_step_end(self, trainer, logs):
        if trainer.global_step == int(os.environ.get("PREEMPT_AT", -1)):
            signal.raise_signal(signal.SIGINT)
