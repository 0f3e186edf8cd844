"""A small student learns from a frozen teacher: python examples/distillation.py bf16-pure"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from prectrain import Trainer
from prectrain.data import mnist_sample
from prectrain.models import accuracy


class Distiller(Trainer):
    def compute_loss(self, batch):
        images, labels = batch
        student, teacher = self.forward(batch), self.frozen["teacher"](images)
        soft = F.kl_div((student / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
        return {"soft": 4 * soft, "hard": 0.1 * F.cross_entropy(student, labels)}


def mlp(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(16 * 16, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))


def main(precision="fp32"):
    torch.manual_seed(0)
    data, teacher = mnist_sample(size=16), mlp(128)
    options = {"optimizer": partial(torch.optim.Adam, lr=5e-3), "precision": precision}
    Trainer(teacher, nn.CrossEntropyLoss(), **options).fit(data["train"], epochs=2)
    student = Distiller(mlp(32), frozen={"teacher": teacher}, metrics={"accuracy": accuracy}, **options)
    return student.fit(data["train"], data["val"], epochs=2)


if __name__ == "__main__":
    print(*main(*sys.argv[1:]), sep="\n")
