"""The ways of training that race on a GPU. Each has the same batch, AdamW, and clipping to a norm of 1.

A contestant is a function from (model, loss, device) to a function over batches. A batch is (inputs, targets).
"""

from functools import partial

import contestants
import torch
from torch.nn.utils import clip_grad_norm_

from prectrain import Trainer

ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def by_hand(model, loss_fn, device, compile=None, optimizer=ADAMW, autocast=True):
    """bf16 AMP. With `compile`, which is options for torch.compile, the loss is compiled with the model."""
    params = trained(model.to(device))
    built = optimizer(params)

    def loss_of(x, y):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return loss_fn(model(x), y)

    if compile is not None:
        loss_of = torch.compile(loss_of, **compile)

    def run(batches):
        for x, y in batches:
            loss_of(x.to(device, non_blocking=True), y.to(device, non_blocking=True)).backward()
            clip_grad_norm_(params, 1.0)
            built.step()
            built.zero_grad()

    return run


def flashoptim(model, loss_fn, device):
    from flashoptim import FlashAdamW, cast_model

    cast_model(model.to(device), dtype=torch.bfloat16)
    optimizer = partial(FlashAdamW, lr=1e-4, fused=device == "cuda")
    return by_hand(model, loss_fn, device, optimizer=optimizer, autocast=False)


def torchao_fp8(model, loss_fn, device, compile):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(
        model.to(device),
        config=Float8LinearConfig(emulate=device == "cpu"),
        module_filter_fn=lambda _, name: "layers" in name,
    )
    return by_hand(model, loss_fn, device, compile)


def lightning(model, loss_fn, device):
    # Lightning's own clipping refuses a fused optimizer under mixed precision, so this clips in a hook.
    clip = partial(clip_grad_norm_, trained(model), 1.0)
    return contestants.lightning(model, loss_fn, "bf16-amp", device, ADAMW, before_step=clip)


def prectrain(model, loss_fn, device, precision, **options):
    return Trainer(model, loss_fn, ADAMW, precision, device, clip_norm=1.0, **options).fit
