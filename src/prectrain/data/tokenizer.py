"""A pretrained model's tokenizer, with a pad token and, for chat, a chat template."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from prectrain.base.errors import warn
from prectrain.base.extras import from_hub, import_extra

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# It needs no new token, whose embedding LoRA could not train. An answer ends with the model's own end of text.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)


def load_tokenizer(name: str, chat: bool = False) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a Hugging Face model, by its name or folder."""
    with from_hub("data.tokenizer", name):
        tokenizer = import_extra("transformers", "text").AutoTokenizer.from_pretrained(os.path.expanduser(name))
    if tokenizer.pad_token is None:  # decoders have none; `text_classifier` makes the same choice
        tokenizer.pad_token = tokenizer.eos_token
    if chat and not tokenizer.chat_template:
        warn(f"{name} has no chat template, so its turns start with 'User:' and 'Assistant:'.")
        tokenizer.chat_template = _PLAIN_TEMPLATE
    return tokenizer
