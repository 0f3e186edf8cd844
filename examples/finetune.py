"""Fine-tune a Hugging Face language model, with each token counting the same: python examples/finetune.py bf16-pure

Needs `transformers`, and downloads distilgpt2.
"""

import sys
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prectrain import Trainer

NAME = "distilbert/distilgpt2"
TEXTS = [
    ["A bfloat16 number has eight bits of exponent.", "So it has a wide range."],
    ["Small updates round away.", "Keep them."],
]


def encode(tokenizer, texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def main(precision="fp32", steps=10):
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    model.transformer.wte.requires_grad_(False)
    model.transformer.h[:-1].requires_grad_(False)  # only the last block learns, which is quick on a CPU
    model.transformer.wpe.requires_grad_(False)
    batches = [encode(tokenizer, texts) for texts in TEXTS]
    adamw = partial(torch.optim.AdamW, lr=1e-3)
    trainer = Trainer(model, optimizer=adamw, precision=precision, accumulate=2, clip_norm=1.0)
    return trainer.fit(batches, max_steps=int(steps))


if __name__ == "__main__":
    print(*main(*sys.argv[1:]), sep="\n")
