"""Does each policy learn as well as fp32? Prints the tables of docs/benchmarks.md.

    .venv/bin/python scripts/evidence.py [--root FOLDER_WITH_FASHION_MNIST] [--device cpu]

Needs the `bench` extra. Runs with one seed share their initial weights and their batch order.
"""

import argparse
import statistics
from functools import partial

import optimi
import torch
from torch import nn

from prectrain import PrecisionPolicy, Trainer, data
from prectrain.models import GPT, LeNet5, accuracy, next_token_loss

PEER = "plain bf16 cast, optimi's AdamW"
SETUPS = {
    **{name: PrecisionPolicy(name) for name in ("fp32", "bf16-amp", "fp16-amp", "fp16-pure")},
    **{
        f"bf16-pure, {update}": PrecisionPolicy("bf16-pure", update=update)
        for update in ("kahan", "stochastic", "master", "nearest")
    },
    PEER: PrecisionPolicy("bf16-pure"),
}
# No layer of these models is large enough to gain from fp8, so all inside gpt_tiny's blocks are named.
FP8 = {name: PrecisionPolicy(name, layers={"blocks": name}) for name in ("fp8-amp", "fp8-pure")}
COSINE = torch.optim.lr_scheduler.CosineAnnealingLR


def train(model, loss, splits, setup, lr, steps, device):
    """Return the validation scores after `steps` steps of AdamW on a cosine schedule."""
    options = {"precision": (SETUPS | FP8)[setup], "device": device, "metrics": {"accuracy": accuracy}}
    if setup != PEER:
        adamw = partial(torch.optim.AdamW, lr=lr, weight_decay=0.0)
        trainer = Trainer(model, loss, adamw, scheduler=COSINE, **options)
        trainer.fit(splits["train"], max_steps=steps)
        return trainer.evaluate(splits["val"])
    # optimi steps the bf16 weights by itself. The Trainer only lends its kernels, for speed.
    trainer = Trainer(model, loss, **options)
    optimizer = optimi.AdamW(model.parameters(), lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0)
    schedule = COSINE(optimizer, steps)
    while schedule.last_epoch < steps:
        for batch, _ in zip(splits["train"], range(steps - schedule.last_epoch), strict=False):
            with trainer.autocast():
                trainer.compute_loss(trainer.to_device(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return trainer.evaluate(splits["val"])


def table(title, make_model, loss, make_data, rates, steps, seeds, device, setups=SETUPS):
    print(f"\n{title}, {steps} steps, {seeds} seeds\n")
    print("| setup |" + "".join(f" accuracy, lr {lr:g} | loss (against fp32) |" for lr in rates))
    print("|---|" + "---|---|" * len(rates))
    splits, reference = [partial(make_data, seed=seed) for seed in range(seeds)], {}
    for setup in setups:
        cells = []
        for lr in rates:
            scores = []
            for seed in range(seeds):
                torch.manual_seed(seed)
                scores.append(train(make_model(), loss, splits[seed](), setup, lr, steps, device))
            right = [100 * score["accuracy"] for score in scores]
            mean_loss = statistics.mean(score["loss"] for score in scores)
            gap = mean_loss / reference.setdefault(lr, mean_loss) - 1
            cells += [f"{statistics.mean(right):.2f} ± {statistics.stdev(right):.2f}", f"{mean_loss:.4f} ({gap:+.2%})"]
        print(f"| {setup} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", help="a folder with Fashion-MNIST; by default it is downloaded")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=("lenet", "gpt"))
    arguments = parser.parse_args()
    common = {"seeds": arguments.seeds, "device": arguments.device}
    fashion = partial(data.fashion_mnist, **({"root": arguments.root} if arguments.root else {}))

    def lenet():
        return LeNet5().to(memory_format=torch.channels_last)

    if arguments.only != "gpt":
        table("LeNet-5 on Fashion-MNIST", lenet, nn.CrossEntropyLoss(), fashion, (1e-3, 5e-5), 1876, **common)
    text = partial(data.byte_text, batch_size=16)
    if arguments.only != "lenet":
        table(
            "gpt_tiny on Python's language reference",
            GPT,
            next_token_loss,
            text,
            (2e-3, 5e-5),
            300,
            setups=SETUPS | FP8,
            **common,
        )


if __name__ == "__main__":
    main()
