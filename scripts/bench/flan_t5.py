"""Fine-tune an unmodified flan-t5-small in fp32 and in fp16, which its feed-forward layers overflow.

python scripts/bench/flan_t5.py [DEVICE]

The model is downloaded from Hugging Face.
"""

import gc
import sys
from functools import partial

import torch
from torch import nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from prectrain import Trainer

NAME, STEPS = "google/flan-t5-small", 16
PAIRS = [
    ("Translate to German: The bridge is closed today.", "Die Brücke ist heute gesperrt."),
    ("What is the capital of Portugal?", "Lisbon"),
    ("Summarize: The meeting was moved from Monday to Thursday because the room was booked.", "Meeting on Thursday."),
    ("Is this review positive or negative? The soup was cold and the waiter was rude.", "negative"),
    ("Translate to French: I would like a glass of water.", "Je voudrais un verre d'eau."),
    ("How many legs does a spider have?", "eight"),
    ("Correct the grammar: She go to school every days.", "She goes to school every day."),
    ("Give the opposite of the word 'ancient'.", "modern"),
]


def batches():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for start in range(0, len(PAIRS), 2):
        prompts, answers = map(list, zip(*PAIRS[start : start + 2], strict=True))
        batch = dict(tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt"))
        yield batch | {"labels": batch["labels"].masked_fill(batch["labels"] == tokenizer.pad_token_id, -100)}


def main(device="auto"):
    data, rows = list(batches()), []
    for precision in ("fp32", "fp16-amp"):
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_pretrained(NAME)
        trainer = Trainer(model, None, partial(torch.optim.AdamW, lr=3e-4), precision, device)
        first = trainer.evaluate(data)["loss"]
        trainer.fit(data, max_steps=STEPS)
        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        in_fp16 = sum(trainer.plan.entries[f"{name}.weight"].compute == torch.float16 for name in linear)
        last = trainer.evaluate(data)["loss"]
        rows.append(
            f"| {precision} | {in_fp16} of {len(linear)} | {first:.2f} | {last:.2f} | {trainer.skipped_steps} |"
        )
        del model, trainer
        gc.collect()
    print(f"| flan-t5-small | linear layers in fp16 | loss before | after {STEPS} steps | skipped steps |")
    print("|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
