"""Train healthy architectures under the default audit, and list its findings, of which there should be none.

    python scripts/false_alarms.py [NAME ...] [--steps N]

Names that start with "pretrained" are downloaded from Hugging Face.
"""

import argparse
import codecs
import contextlib
import io
import sys
from functools import partial

import timm
import torch
import torchvision
import transformers as hf

from prectrain import Trainer

POLICIES = ("bf16-pure", "fp16-amp")

with contextlib.redirect_stdout(io.StringIO()):
    import this

SENTENCES = codecs.decode(this.s, "rot13").splitlines()[2:]


def vision(build, size=64, count=8):
    batches = [(torch.randn(count, 3, size, size), torch.randint(10, (count,))) for _ in range(4)]
    return build(num_classes=10), torch.nn.CrossEntropyLoss(), batches


def language(kind, config, **sizes):
    """A small model with random weights. The first row of each batch is padded on the left."""
    batches = []
    for _ in range(4):
        ids, mask = torch.randint(3, 200, (4, 48)), torch.ones(4, 48, dtype=torch.long)
        mask[0, :9] = 0
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return kind.from_config(config(vocab_size=200, pad_token_id=0, **sizes)), None, batches


def pretrained(kind, name, classify=False, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = []
    for start in range(0, 16, 4):
        batch = dict(tokenizer(SENTENCES[start : start + 4], padding=True, return_tensors="pt"))
        words = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        batches.append(batch | {"labels": torch.randint(2, (4,)) if classify else words})
    return kind.from_pretrained(name, **options), None, batches


def torchvision_model(name, **options):
    return partial(vision, partial(torchvision.models.get_model, name), **options)


CAUSAL, MASKED, SEQ2SEQ = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM, hf.AutoModelForSeq2SeqLM
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
DECODER = SMALL | {"num_key_value_heads": 2}
ARCHITECTURES = {
    "resnet18": torchvision_model("resnet18"),
    "resnet50": torchvision_model("resnet50"),
    "densenet121": torchvision_model("densenet121", count=4),
    "mobilenet_v2": torchvision_model("mobilenet_v2"),
    "mobilenet_v3_small": torchvision_model("mobilenet_v3_small"),
    "efficientnet_b0": torchvision_model("efficientnet_b0"),
    "regnet_y_400mf": torchvision_model("regnet_y_400mf"),
    "shufflenet_v2": torchvision_model("shufflenet_v2_x0_5"),
    "squeezenet": torchvision_model("squeezenet1_1"),
    "convnext_tiny": torchvision_model("convnext_tiny", count=4),
    "swin_t": torchvision_model("swin_t", count=2),
    "vit": partial(vision, partial(torchvision.models.VisionTransformer, 64, 8, 4, 4, 64, 128)),
    "edgenext": partial(vision, partial(timm.create_model, "edgenext_xx_small")),
    "gpt2": partial(language, CAUSAL, hf.GPT2Config, n_embd=64, n_layer=3, n_head=4),
    "llama": partial(language, CAUSAL, hf.LlamaConfig, **DECODER),
    "llama_eager": partial(language, CAUSAL, hf.LlamaConfig, **DECODER, attn_implementation="eager"),
    "mixtral": partial(language, CAUSAL, hf.MixtralConfig, **DECODER, num_local_experts=4),
    "gemma2": partial(language, CAUSAL, hf.Gemma2Config, **DECODER, head_dim=16),
    "gpt_neox": partial(language, CAUSAL, hf.GPTNeoXConfig, **SMALL),
    "bloom": partial(language, CAUSAL, hf.BloomConfig, hidden_size=64, n_layer=3, n_head=4),
    "mamba": partial(language, CAUSAL, hf.MambaConfig, hidden_size=32, num_hidden_layers=2),
    "deberta_v2": partial(language, MASKED, hf.DebertaV2Config, **SMALL, relative_attention=True),
    "t5": partial(language, SEQ2SEQ, hf.T5Config, d_model=64, d_ff=128, num_layers=2, decoder_start_token_id=0),
    "pretrained_resnet18": partial(vision, partial(timm.create_model, "resnet18.a1_in1k", pretrained=True)),
    "pretrained_distilgpt2": partial(pretrained, CAUSAL, "distilbert/distilgpt2"),
    "pretrained_bert": partial(
        pretrained, hf.AutoModelForSequenceClassification, "google-bert/bert-base-uncased", classify=True
    ),
    "pretrained_distilbert": partial(pretrained, MASKED, "distilbert/distilbert-base-uncased"),
}


def findings(name, policy, steps):
    torch.manual_seed(0)
    model, loss, batches = ARCHITECTURES[name]()
    trainer = Trainer(model, loss, partial(torch.optim.AdamW, lr=1e-4), policy, "cpu")
    trainer.fit(batches, batches[:1], max_steps=steps, val_every=steps)
    return trainer.findings


def main(names, steps):
    alarms = 0
    for name in names:
        for policy in POLICIES:
            found = findings(name, policy, steps)
            alarms += bool(found)
            print(f"{name:<24}{policy:<11}{len(found)} findings", flush=True)
    print(f"{alarms} alarms in {len(names) * len(POLICIES)} runs")
    return bool(alarms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--steps", type=int, default=4, help="by step 66, a model has learned its 4 batches by heart")
    sys.exit(main(**vars(parser.parse_args())))
