"""Tiny models and data that many tests share."""

import copy
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn

from prectrain import Trainer

ROOT = Path(__file__).parents[1]
POLICIES = ["fp32", "bf16-amp", "fp16-amp", "bf16-pure", "fp16-pure"]
HALF_POLICIES = POLICIES[1:]
COMPUTE = {name: {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[name[:4]] for name in POLICIES}
ADAM = partial(torch.optim.Adam, lr=1e-2)


class Net(nn.Module):
    """A module whose forward is `fn(self, ...)`, with `parts` as its attributes."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def mlp(outputs=3, *middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def classes(sizes=(16,) * 4, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [(x, x[:, :3].argmax(1)) for x in (torch.randn(size, 6, generator=generator) for size in sizes)]


def regression(sizes=(16,) * 4):
    return [(x, x[:, :1] - x[:, 1:2]) for x, _ in classes(sizes)]


def trainer_for(model, precision="fp32", loss=None, optimizer=ADAM, kind=Trainer, **options):
    return kind(model, loss or nn.CrossEntropyLoss(), optimizer, precision, "cpu", **options)


def plain_loop(model, batches, optimizer=ADAM, loss=None, epochs=1, before_step=None):
    """Train a copy of `model` as a tutorial would."""
    model, loss = copy.deepcopy(model), loss or nn.CrossEntropyLoss()
    built = optimizer(model.parameters())
    for _ in range(epochs):
        for x, y in batches:
            built.zero_grad()
            loss(model(x), y).backward()
            if before_step:
                before_step(model)
            built.step()
    return model


def assert_same(first, second, **tolerance):
    """Compare two modules' or two mappings' tensors, bit for bit unless given a tolerance."""
    first, second = (each.state_dict() if isinstance(each, nn.Module) else each for each in (first, second))
    torch.testing.assert_close(dict(first), dict(second), **(tolerance or {"rtol": 0, "atol": 0}))


def precise_state(trainer):
    """The model's state_dict on the CPU, with each weight at the best precision held."""
    weights = trainer.weights()
    return {key: weights.get(key, value).cpu() for key, value in trainer.model.state_dict().items()}


def relative_error(value, exact):
    return float((value.detach().double() - exact.detach()).norm() / exact.detach().double().norm())


def output_dtypes(model):
    """Return a dict that fills with each submodule's output dtype as the model runs."""
    seen = {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: getattr(out, "dtype", None)}))
    return seen


def environment():
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")]),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def run_python(*arguments, cwd=None, timeout=400):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment(), cwd=cwd, capture_output=True, text=True, timeout=timeout)
