"""Pretrained models from Hugging Face and timm, set up for fine-tuning."""

import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from prectrain.base.errors import PrectrainError, whole_number
from prectrain.base.extras import from_hub, import_extra


def lora_language_model(
    name: str,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.05,
    layers: str | Sequence[str] = "all-linear",
    gradient_checkpointing: bool = False,
) -> nn.Module:
    """A frozen causal language model with LoRA adapters, which returns its own loss.

    Args:
        name: a Hugging Face model's name or folder.
        layers: the modules to adapt, as peft's `target_modules`.
        gradient_checkpointing: recompute activations in the backward pass, to save memory.
    """
    transformers, peft = import_extra("transformers", "text"), import_extra("peft", "text")
    with from_hub("model.name", name):
        model = transformers.AutoModelForCausalLM.from_pretrained(os.path.expanduser(name))
    model.config.use_cache = False  # keys and values are of use only in generation
    if gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=whole_number("model.rank", rank),
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=layers,
    )
    return peft.get_peft_model(model, config).train()


def text_classifier(name: str, classes: Sequence[str]) -> nn.Module:
    """A Hugging Face model, by its name or folder, with a head for `classes`. It returns its own loss."""
    if isinstance(classes, str) or len(classes) < 2:
        raise PrectrainError(f"model.classes must list at least two classes, but is {classes!r}.")
    transformers = import_extra("transformers", "text")
    with from_hub("model.name", name):
        model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
            os.path.expanduser(name),
            id2label=dict(enumerate(map(str, classes))),
            label2id={str(each): number for number, each in enumerate(classes)},
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,  # it may have a head for other classes
        )
        if model.config.pad_token_id is None:  # a decoder classifies its last token that is no padding
            tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name))
            model.config.pad_token_id = (
                tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
            )
    return model.train()


def image_classifier(name: str, num_classes: int, pretrained: bool = True) -> nn.Module:
    """A timm backbone with a new head. `name` is as `timm.create_model` takes it."""
    timm, count = import_extra("timm", "vision"), whole_number("model.num_classes", num_classes)
    with from_hub("model.name", name):
        return timm.create_model(name, pretrained=pretrained, num_classes=count)
