"""Run each fine-tuning recipe beside a baseline on the same rows: finetuning.py [text] [image] [chat]

The neural baselines start from the recipe's weights, and get its batches and learning rates.

Prints the figures of docs/finetuning.md. Needs scikit-learn and trl, and downloads the three pretrained models.
"""

import importlib
import inspect
import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from prectrain.data import augmented_images, labelled_text, token_text

ENCODER, BACKBONE = "distilbert/distilbert-base-uncased", "resnet18.a1_in1k"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = ("calendar", "cmath", "operator", "pathlib", "random", "shutil", "statistics", "threading", "turtle", "zlib")


def recipe(folder, arguments):
    """Run the command line, and return the held-out scores of the last epoch."""
    command = [sys.executable, "-m", "prectrain", *arguments.split(), f"hydra.run.dir={folder}/run"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    rows = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    last = [row for row in rows if "val/loss" in row][-1]
    return {key: round(value, 3) for key, value in last.items() if key.startswith("val/")}


def schedule(optimizer, steps):
    """The recipes' warm-up and cosine decay. Transformers' own differs in that its first step has a rate of 0."""
    rise = round(0.05 * steps)

    def factor(step):
        return (step + 1) / rise if step < rise else (1 + math.cos(math.pi * (step - rise) / (steps - rise))) / 2

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def text(folder):
    """The sample of `text_classifier`, against TF-IDF on the same first 32 tokens."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    def columns(batches):
        batch = batches.fetch(torch.arange(batches.count))
        return batches.tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True), batch["labels"]

    data = labelled_text(ENCODER, max_length=32)
    baseline = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10, max_iter=500)).fit(*columns(data["train"]))
    yield "TF-IDF and logistic regression", round(baseline.score(*columns(data["val"])), 3)
    yield "text_classifier", recipe(folder, "recipe=text_classifier data.max_length=32")


def image(folder):
    """The sample of `image_classifier`, against a plain fp32 loop with the same batches and settings."""
    import timm

    options = {"size": 64, "flip": False, "min_crop": 0.8, "workers": 0, "seed": 0}
    arguments = " ".join(f"data.{key}={value}" for key, value in options.items())
    for precision in ("bf16-amp", "fp32"):
        yield precision, recipe(folder / precision, f"recipe=image_classifier {arguments} precision={precision}")

    data = augmented_images(backbone=BACKBONE, **options)
    torch.manual_seed(0)  # for the head, and then the crops
    model = timm.create_model(BACKBONE, True, num_classes=10)
    optimizer, epochs = torch.optim.AdamW(model.parameters(), 1e-3), 5
    scheduler = schedule(optimizer, epochs * len(data["train"]))
    for _ in range(epochs):
        for images, labels in data["train"]:
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in data["val"]])
    yield "a plain loop", round(right.float().mean().item(), 3)


def questions():
    """Ask which of Python's modules a docstring's first line is from, for up to 20 distinct lines of each."""
    answers = {}
    for name in MODULES:
        module = importlib.import_module(name)
        members = [each for key, each in vars(module).items() if key in getattr(module, "__all__", [key])]
        classes = [each for each in members if inspect.isclass(each)]
        members += [each for kind in classes for key, each in vars(kind).items() if not key.startswith("_")]
        lines = {each.__doc__.strip().partition("\n")[0] for each in members if callable(each) and each.__doc__}
        answers |= dict.fromkeys(sorted(line for line in lines if 20 < len(line) < 70)[:20], name)
    records = [
        {
            "prompt": [{"role": "system", "content": "Name the module."}, {"role": "user", "content": line}],
            "completion": [{"role": "assistant", "content": name}],
        }
        for line, name in answers.items()
    ]
    return random.Random(0).sample(records, len(records))


def chat(folder):
    """`lora_lm` on conversations, against TRL's SFTTrainer in fp32 with the same rows, settings and seed."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    records, path = questions(), folder / "chat.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    arguments = f"model.name={CHAT_MODEL} data.path={path} data.val_fraction=0.2 data.batch_size=4 optimizer.lr=1e-3"
    arguments += " model.dropout=0"  # the two would draw other masks
    for precision in ("bf16-pure", "fp32"):
        yield precision, recipe(folder / precision, f"recipe=lora_lm {arguments} precision={precision}")

    val = token_text(CHAT_MODEL, path, val_fraction=0.2)["val"]
    texts = val.tokenizer.batch_decode(val.fetch(torch.arange(val.count))["input_ids"])
    held_out = [each for each in records if any(f"\n{each['prompt'][1]['content']}<|" in text for text in texts)]
    assert len(held_out) == val.count
    yield "rows, and those held out", (len(records), len(held_out))
    settings = SFTConfig(
        folder / "trl",
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        save_strategy="no",
        report_to="none",
        seed=0,
    )
    trainer = SFTTrainer(
        CHAT_MODEL,
        settings,
        train_dataset=Dataset.from_list([each for each in records if each not in held_out]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
    )

    def held_out_loss():
        """The mean over tokens, which TRL's own evaluation weights by rows."""
        trainer.model.eval()
        batch = val.fetch(torch.arange(val.count))
        with torch.no_grad():
            return round(
                trainer.model(**{key: each.to(trainer.args.device) for key, each in batch.items()}).loss.item(), 3
            )

    yield "before training", held_out_loss()
    trainer.lr_scheduler = schedule(trainer.create_optimizer(), len(trainer.get_train_dataloader()))
    trainer.train()
    yield "TRL's SFTTrainer", held_out_loss()


if __name__ == "__main__":
    jobs = {"text": text, "image": image, "chat": chat}
    for job in sys.argv[1:] or jobs:
        with tempfile.TemporaryDirectory() as scratch:
            for contestant, result in jobs[job](Path(scratch)):
                print(f"{job}: {contestant}: {result}", flush=True)
