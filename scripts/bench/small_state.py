"""Validation loss with 8-bit state, beside fp32 AdamW and torchao's AdamW8bit. It takes a few minutes on one core.

Each seed gives all three the same start and the same batches, from the language reference that ships with Python.
"""

import argparse
import logging
import statistics
from functools import cache, partial
from itertools import islice
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torchao.optim import AdamW8bit
from transformers import AutoModel, AutoTokenizer

from prectrain import PrecisionPolicy, Trainer, data
from prectrain.models import GPT, next_token_loss
from prectrain.optim import warm_up

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
OPTIMIZERS = {
    "fp32 AdamW": (torch.optim.AdamW, "auto"),
    'state="8bit"': (torch.optim.AdamW, "8bit"),
    "torchao's AdamW8bit": (AdamW8bit, "auto"),
}


def gpt_tiny(seed):
    """The recipe's model and learning rate, from scratch, for 300 steps of 8 x 64 bytes."""
    text = data.byte_text(batch_size=8, seed=seed)
    return GPT(), next_token_loss, list(islice(text["train"], 300)), list(text["val"]), 2e-3


class MaskedWords(nn.Module):
    """A pretrained encoder that names masked words, with its frozen embeddings for a head."""

    def __init__(self, words):
        super().__init__()
        self.encoder, self.words = AutoModel.from_pretrained(PRETRAINED, add_pooling_layer=False), words
        self.encoder.requires_grad_(False).encoder.layer[3:].requires_grad_(True)

    def forward(self, tokens):
        hidden = self.encoder(tokens).last_hidden_state[tokens == tokenizer().mask_token_id]
        return hidden @ self.encoder.embeddings.word_embeddings.weight[self.words].T


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(PRETRAINED)


@cache
def reference_tokens():
    return torch.tensor(tokenizer()(" ".join(topics.values()), verbose=False)["input_ids"])


def pretrained(seed):
    """The last three layers of MiniLM-L6, fine-tuned for 30 steps of 8 x 32 tokens."""
    tokens = reference_tokens()
    words, labels = tokens.unique(return_inverse=True)
    tokens, labels = tokens.unfold(0, 32, 32), labels.unfold(0, 32, 32)
    masked = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0)) < 0.15

    def batches(rows):
        inputs = tokens.masked_fill(masked, tokenizer().mask_token_id)
        return [(inputs[each], labels[each][masked[each]]) for each in rows.split(8)]

    held_out = len(tokens) * 9 // 10
    train, val = batches(torch.randperm(held_out)[: 30 * 8]), batches(torch.arange(held_out, len(tokens))[:128])
    return MaskedWords(words), F.cross_entropy, train, val, 2e-4


TASKS = {"gpt_tiny": gpt_tiny, "pretrained": pretrained}


def losses(task, seed, optimizer, policy):
    """Return the validation loss before and after training."""
    torch.manual_seed(seed)
    model, loss, train, val, lr = task(seed)
    scheduler = partial(warm_up, then="cosine", steps=0.1)
    trainer = Trainer(model, loss, partial(optimizer, lr=lr), policy, scheduler=scheduler, clip_norm=1.0)
    before = trainer.evaluate(val)["loss"] if policy.state == "8bit" else None
    trainer.fit(train)
    return before, trainer.evaluate(val)["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp32", help="of the runs with 8-bit state")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=TASKS)
    options = parser.parse_args()
    logging.getLogger("prectrain").setLevel(logging.ERROR)
    if not torch.cuda.is_available():
        torch.compiler.set_stance("force_eager")  # torchao compiles its step, which takes longer than these runs
    for task in [TASKS[options.only]] if options.only else TASKS.values():
        print(f"\n{task.__doc__}\n\n| | validation loss by seed | mean | against fp32 |\n|---|---|---|---|")
        means = []
        for name, (optimizer, state) in OPTIMIZERS.items():
            policy = PrecisionPolicy(options.precision if means else "fp32", state=state, audit="off")
            before, after = zip(*(losses(task, seed, optimizer, policy) for seed in range(options.seeds)), strict=True)
            means.append(statistics.mean(after))
            start = f" (from {statistics.mean(before):.2f})" if before[0] else ""
            each = ", ".join(f"{loss:.4f}" for loss in after)
            print(f"| {name} | {each} | {means[-1]:.4f}{start} | {means[-1] / means[0] - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
