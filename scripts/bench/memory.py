"""Print the peak bytes of one training run, less the interpreter's own: memory.py POLICY UPDATE DEVICE WIDTH STEPS

A process of its own for each figure, as a process's peak never comes down.
"""

import resource
import sys

import torch
from contestants import ADAM
from torch import nn

from prectrain import PrecisionPolicy, Trainer
from prectrain.cli.meter import peak_memory
from prectrain.trainer import engine_of


def peak(device):
    # On Linux, ru_maxrss starts at the parent's peak, so it serves only macOS, which counts it in bytes.
    return peak_memory(torch.device(device)) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(policy, device, width, steps):
    """Return the bytes a parameter that are held just before a step."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(25)))
    trainer = Trainer(model, nn.MSELoss(), ADAM, policy, device)
    batch = torch.randn(8, width), torch.randn(8, width)
    trainer.fit((batch for _ in range(steps)), max_steps=steps)
    with trainer.autocast():
        trainer.backward(trainer.compute_loss(trainer.to_device(batch)))
    state = trainer.optimizers["model"].state
    held = [t for p in model.parameters() for t in (p, p.grad, *state[p].values())]
    held += engine_of(trainer).weights.extra.values()
    return sum(t.untyped_storage().nbytes() for t in held) / sum(p.numel() for p in model.parameters())


if __name__ == "__main__":
    name, update, device, width, steps = sys.argv[1:]
    policy = PrecisionPolicy(name, update=update)
    train(policy, device, 4, 2)  # so that what torch imports on first use counts as the interpreter's
    before = peak(device)
    each = train(policy, device, int(width), int(steps))
    print(peak(device) - before, each)
