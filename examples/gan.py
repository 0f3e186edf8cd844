"""A Wasserstein GAN with a gradient penalty and two optimizers: python examples/gan.py bf16-pure"""

import sys
from functools import partial

import torch
from torch import nn

from prectrain import Trainer


class GanTrainer(Trainer):
    def train_step(self, real):
        generator, critic = self.model["G"], self.model["D"]
        fake = generator(torch.randn(len(real), 4, device=self.device))

        mix = torch.rand(len(real), 1, device=self.device)
        between = (mix * real + (1 - mix) * fake.detach()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        distance = critic(real).mean() - critic(fake.detach()).mean()
        self.backward(0.1 * penalty - distance, self.optimizers["D"])
        self.step(self.optimizers["D"])

        self.backward(-critic(fake).mean(), self.optimizers["G"])
        self.step(self.optimizers["G"])
        self.log("offset", (fake.mean(0) - real.mean(0)).norm())
        return {"distance": distance, "penalty": penalty}


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


def main(precision="fp32"):
    torch.manual_seed(0)
    points = torch.randn(30, 64, 2) * 0.5 + torch.tensor([2.0, -1.0])
    adam = partial(torch.optim.Adam, betas=(0.5, 0.9))
    optimizers = {"G": partial(adam, lr=1e-3), "D": partial(adam, lr=1e-2)}
    trainer = GanTrainer(nn.ModuleDict({"G": mlp(4, 2), "D": mlp(2, 1)}), optimizer=optimizers, precision=precision)
    return trainer.fit(list(points), epochs=8)


if __name__ == "__main__":
    print(*main(*sys.argv[1:]), sep="\n")
