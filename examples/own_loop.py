"""Keep your own loop, and borrow only the precision handling: python examples/own_loop.py fp16-amp"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from prectrain import Trainer


def main(precision="fp32"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
    trainer = Trainer(model, optimizer=torch.optim.Adam(model.parameters(), lr=1e-2), precision=precision)
    losses = []
    for features in torch.randn(100, 64, 8):
        features, labels = trainer.to_device((features, features.argmax(1)))
        with trainer.autocast():
            loss = F.cross_entropy(model(features), labels)
        trainer.backward(loss)
        trainer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(*main(*sys.argv[1:])[::10], sep="\n")
