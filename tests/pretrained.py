"""Stand-ins for pretrained Hugging Face models: the real classes, tiny, saved in a folder."""

import string
from functools import cache


@cache
def tiny_tokenizer():
    """One token for each character."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: number for number, token in enumerate(["<end>", *string.printable])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", model_input_names=["input_ids", "attention_mask"]
    )


def save_tiny_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tiny_tokenizer()), initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def save_tiny_bert(folder):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tiny_tokenizer()), **sizes)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
