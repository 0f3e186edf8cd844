import re
import runpy
from unittest.mock import Mock

import pytest
import torch
from toys import POLICIES, ROOT


def main(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.parametrize("policy", POLICIES)
def test_gan(policy):
    history = main("gan")(policy)
    assert history[-1]["train/offset"] < 0.25 * history[0]["train/offset"]


@pytest.mark.parametrize("policy", POLICIES)
def test_distillation(policy):
    assert main("distillation")(policy)[-1]["val/accuracy"] > 0.85


@pytest.mark.parametrize("policy", POLICIES)
def test_finetune(policy, monkeypatch):
    example = main("finetune")
    if policy != "fp32":
        shorten_the_vocabulary(example.__globals__, monkeypatch)
    history = example(policy, steps=3)
    assert history[-1]["train/loss"] < 0.8 * history[0]["train/loss"]


def shorten_the_vocabulary(example, monkeypatch):
    """Keep the commonest tokens and the texts' own, since the head's other 48,000 rows would take most of the time."""
    tokenizer = example["AutoTokenizer"].from_pretrained(example["NAME"])
    used = tokenizer([text for texts in example["TEXTS"] for text in texts])["input_ids"]
    kept = torch.tensor(sorted({*range(2000), tokenizer.eos_token_id}.union(*used)))
    model, encode = example["AutoModelForCausalLM"].from_pretrained(example["NAME"]), example["encode"]
    model.lm_head.weight.data, model.config.vocab_size = model.lm_head.weight.data[kept], len(kept)  # wte is tied

    def renumbered(tokenizer, texts):
        batch = encode(tokenizer, texts)
        ids = torch.searchsorted(kept, batch["input_ids"])
        return batch | {"input_ids": ids, "labels": ids.where(batch["labels"] >= 0, -100)}

    monkeypatch.setitem(example, "encode", renumbered)
    monkeypatch.setitem(example, "AutoModelForCausalLM", Mock(from_pretrained=lambda name: model))


@pytest.mark.parametrize("policy", POLICIES)
def test_own_loop(policy):
    losses = main("own_loop")(policy)
    assert losses[-1] < 0.25 * losses[0]


def test_no_example_handles_a_dtype_or_a_scaler():
    for path in (ROOT / "examples").glob("*.py"):
        assert not re.search(r"dtype|[sS]caler|\.(float|half|bfloat16)\(|torch\.b?float", path.read_text()), path
