"""The update against the copy rate: its time, as a multiple of the time that its bytes take in a plain copy."""

from functools import partial

import torch
from timing import now, race
from torch import nn

from prectrain import PrecisionPolicy, Trainer
from prectrain.trainer import engine_of

# Read and written for each parameter by AdamW: the weight, its gradient, its residual or master, and two moments.
BYTES = {
    PrecisionPolicy("bf16-pure"): 18,
    PrecisionPolicy("bf16-pure", update="stochastic"): 14,
    PrecisionPolicy("bf16-pure", state="8bit"): 14,
    PrecisionPolicy("fp16-pure"): 30,
}
REPEATS = 10


def timed(run):
    run()
    start = now()
    for _ in range(REPEATS):
        run()
    return (now() - start) / REPEATS


def update_rate(device, _):
    layers, width = (64, 2048) if device == "cuda" else (8, 1024)
    for policy, each in BYTES.items():
        model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(layers)))
        trainer = Trainer(model, None, torch.optim.AdamW, policy, device)
        (update,) = engine_of(trainer).updates.values()
        grads = {param: torch.randn_like(param) for param in model.parameters()}
        count = sum(grad.numel() for grad in grads.values())
        source = torch.zeros(count * each // 2, dtype=torch.uint8, device=device)  # a copy reads and writes
        entries = {
            f"a copy that moves {each} bytes a parameter": partial(timed, partial(source.clone().copy_, source)),
            trainer.plan.updates["model"]: partial(timed, partial(update.step, grads, 0.5)),
        }
        race(f"The update against the copy rate: {count / 1e6:.0f}M parameters, {policy.name}", entries, 7)
