"""Peak memory. Each figure has a process of its own, as a process's peak never comes down.

memory.py savings [--device D] [--time] [MODEL ...]    the tables for `memory=`, with --time the steps' times too
memory.py POLICY UPDATE DEVICE WIDTH STEPS             one MLP's peak bytes, and its bytes a parameter
"""

import argparse
import json
import logging
import resource
import statistics
import subprocess
import sys
import time
from functools import partial

import torch
from torch import nn

from prectrain import PrecisionPolicy, Trainer
from prectrain.cli.meter import peak_memory, reset_peak_memory
from prectrain.memory.measure import Meter, held_bytes
from prectrain.trainer import engine_of

ADAM = partial(torch.optim.Adam, lr=1e-3)
MODELS = ("qwen3", "gemma2", "vit")
STEPS = 4  # the first and the fourth are audited
BUDGETS = (0.7, 0.4)  # as shares of the peak of bf16-amp with "off"


def peak(device):
    # On Linux, ru_maxrss starts at the parent's peak, so it serves only macOS, which counts it in bytes.
    return peak_memory(torch.device(device)) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train_mlp(policy, device, width, steps):
    """Return the bytes a parameter that are held just before a step."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(25)))
    trainer = Trainer(model, nn.MSELoss(), ADAM, policy, device)
    batch = torch.randn(8, width), torch.randn(8, width)
    trainer.fit((batch for _ in range(steps)), max_steps=steps)
    with trainer.autocast():
        trainer.backward(trainer.compute_loss(trainer.to_device(batch)))
    held = sum(held_bytes(trainer.plan, engine_of(trainer).weights).values())
    return (held + sum(p.grad.nbytes for p in model.parameters())) / sum(p.numel() for p in model.parameters())


def mlp(name, update, device, width, steps):
    policy = PrecisionPolicy(name, update=update)
    train_mlp(policy, device, 4, 2)  # so that what torch imports on first use counts as the interpreter's
    before = peak(device)
    each = train_mlp(policy, device, int(width), int(steps))
    print(peak(device) - before, each)


def trainer_and_batch(name, precision, memory, device, tiny=False):
    """A language model of width 256 with 4 layers and 32,000 words on 4 x 512 tokens, or ViT-Tiny on 16 images."""
    torch.manual_seed(0)
    if name == "vit":
        import timm

        model = timm.create_model("vit_tiny_patch16_224", num_classes=10, depth=2 if tiny else 12)
        batch = torch.randn(2 if tiny else 16, 3, 224, 224), torch.randint(10, (2 if tiny else 16,))
        return Trainer(model, nn.CrossEntropyLoss(), ADAM, precision, device, memory=memory), batch
    from transformers import AutoConfig, AutoModelForCausalLM

    words, width, layers, tokens = (1000, 16, 2, 80) if tiny else (32000, 256, 4, 512)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "vocab_size": words}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes, **heads))
    ids = torch.randint(words, (4, tokens))
    return Trainer(model, None, ADAM, precision, device, memory=memory), {"input_ids": ids, "labels": ids}


def one_run(name, precision, memory, device, steps=STEPS):
    """Print the peaks of a whole run, from building the model on: of its tensors, and of the process or the GPU."""
    trainer, batch = trainer_and_batch(name, precision, "min", device, tiny=True)
    trainer.fit([batch])  # so that what is imported on first use counts as the interpreter's
    reset_peak_memory(trainer.device)
    before = peak(device)
    with Meter(trainer.device) as meter:
        trainer, batch = trainer_and_batch(name, precision, memory, device)
        trainer.fit([batch] * int(steps))
    print(json.dumps({"tensors": meter.peak, "process": peak(device) - before, "plan": str(trainer.plan.savings)}))


def measured(*arguments):
    command = [sys.executable, __file__, "run", *arguments]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def time_ratio(name, device):
    """The median step of bf16-pure with "min" over that of bf16-amp with "off", taken in turns."""
    runs = [trainer_and_batch(name, *each, device) for each in (("bf16-pure", "min"), ("bf16-amp", "off"))]
    times = [[], []]
    for step in range(STEPS + 5):
        for (trainer, batch), own in zip(runs, times, strict=True):
            started = time.perf_counter()
            trainer.fit([batch])
            if step >= STEPS:
                own.append(time.perf_counter() - started)
    return statistics.median(times[0]) / statistics.median(times[1])


def savings(models, device, timed):
    def row(name, precision, memory, found, reference):
        cells = [f"{found[key] / 1e6:,.0f} ({found[key] / reference[key]:.2f})" for key in ("tensors", "process")]
        print(f"| {name} | {precision} | {memory} | {' | '.join(cells)} | {found['plan']} |", flush=True)

    print('Peak MB, and in brackets its share of the size asked for, or of bf16-amp with "off"\n')
    print("| model | precision | memory | tensors | process | savings |\n|---|---|---|---|---|---|")
    for name in models:
        off = measured(name, "bf16-amp", "off", device)
        row(name, "bf16-amp", "off", off, off)
        row(name, "bf16-pure", "min", measured(name, "bf16-pure", "min", device), off)
        for share in BUDGETS:
            size = round(share * off["tensors"] / 1e6)
            found = measured(name, "bf16-amp", f"{size}MB", device)
            row(name, "bf16-amp", f"{size}MB", found, dict.fromkeys(found, size * 1e6))
    for name in models if timed else ():
        print(f'{name}: bf16-pure with "min" takes {time_ratio(name, device):.2f} times as long', flush=True)


if __name__ == "__main__":
    logging.getLogger("prectrain").setLevel(logging.ERROR)
    if sys.argv[1:2] == ["savings"]:
        parser = argparse.ArgumentParser()
        parser.add_argument("models", nargs="*", default=MODELS)
        parser.add_argument("--device", default="cpu")
        parser.add_argument("--time", action="store_true")
        options = parser.parse_args(sys.argv[2:])
        savings(options.models, options.device, options.time)
    elif sys.argv[1:2] == ["run"]:
        one_run(*sys.argv[2:])
    else:
        mlp(*sys.argv[1:])
