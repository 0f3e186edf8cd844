"""Step times on a GPU, as shares of a hand-written bf16 AMP loop's. The models have random weights."""

import gc
import warnings
from functools import partial
from typing import Any, NamedTuple

import gpu_contestants as ways
import torch
import torch.nn.functional as F
import torchvision
from timing import race, step_time
from torch import nn

from prectrain import PrecisionPolicy
from prectrain.models import LeNet5

WARM_UP = 20  # steps: past compiling, recording, and the audits of steps 1, 4 and 16


class Part(NamedTuple):
    title: str
    make: Any  # returns the model
    batch: tuple
    steps: int  # in each round
    is_large: bool = False  # whether the contestants do not all fit in memory at once


class Logits(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, ids):
        return self.model(ids, **self.options).logits


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def images(size, *shape):
    return torch.randn(size, *shape), torch.randint(10, (size,))


def tokens(*shape):
    return torch.randint(64, shape), torch.randint(64, shape)


def bert(smoke):
    from transformers import BertConfig, BertForSequenceClassification

    tiny = {"vocab_size": 64, "hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 16}
    return Logits(BertForSequenceClassification(BertConfig(num_labels=10, **(tiny if smoke else {}))))


def gpt2(smoke):
    from transformers import GPT2Config, GPT2LMHeadModel

    tiny = {"vocab_size": 64, "n_embd": 24, "n_layer": 1, "bos_token_id": 0, "eos_token_id": 0}
    return Logits(GPT2LMHeadModel(GPT2Config(**(tiny if smoke else {"vocab_size": 50304}))), use_cache=False)


def llama(smoke, width=2048, inner=5632, layers=22, shared_heads=4, vocabulary=32000):
    from transformers import LlamaConfig, LlamaForCausalLM

    if smoke:
        width, inner, layers, vocabulary = 64, 32, 1, 64
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=shared_heads,
    )
    return Logits(LlamaForCausalLM(config), use_cache=False)


def lora(smoke):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    return Logits(get_peft_model(llama(smoke).model, config), use_cache=False)


def resnet(depth, smoke):
    if smoke:
        return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 10))
    return torchvision.models.get_model(f"resnet{depth}", num_classes=10 if depth == 18 else 1000)


def parts(smoke):
    def size(*full):
        return (2, *(min(each, 32) for each in full[1:])) if smoke else full

    blocks = partial(llama, width=4096, inner=14336, layers=4, shared_heads=8, vocabulary=1024)
    return {
        "lenet": Part("LeNet-5, batch 64", lambda _: LeNet5(), images(*size(64, 1, 32, 32)), 200),
        "resnet18": Part("ResNet-18, 128 of 32x32", partial(resnet, 18), images(*size(128, 3, 32, 32)), 100),
        "resnet50": Part("ResNet-50, 128 of 224x224", partial(resnet, 50), images(*size(128, 3, 224, 224)), 30, True),
        "bert": Part("BERT-base, 32 x 128", bert, (tokens(*size(32, 128))[0], images(*size(32))[1]), 50),
        "gpt2": Part("GPT-2 small, 8 x 1024", gpt2, tokens(*size(8, 1024)), 30, True),
        "llama": Part("Llama 1.1B, 4 x 1024", llama, tokens(*size(4, 1024)), 10, True),
        "lora": Part("Llama 1.1B with LoRA, 4 x 1024", lora, tokens(*size(4, 1024)), 10, True),
        "fp8": Part("Four blocks of Llama 3 8B, 4 x 2048", blocks, tokens(*size(4, 2048)), 10, True),
    }


PARTS = [f"{name}{kind}" for name in parts(True) if name != "fp8" for kind in ("", "-compiled")] + ["fp8"]


def contestants(name, device, smoke):
    """By name, with the reference first."""
    plain = {"backend": "eager"} if smoke else {}
    compiled = partial(ways.prectrain, compile=plain or True)
    graph = {"cuda_graph": device == "cuda" or "auto"}
    if name == "fp8":
        policy = PrecisionPolicy("fp8-pure", layers={"model.model.layers": "fp8-pure"})
        return {
            "by hand, compiled": partial(ways.by_hand, compile=plain),
            "by hand with torchao, compiled": partial(ways.torchao_fp8, compile=plain),
            "bf16-pure, compiled": partial(compiled, precision="bf16-pure"),
            "fp8-pure, compiled": partial(compiled, precision=policy),
        }
    if name.endswith("-compiled"):
        return {
            "by hand, compiled": partial(ways.by_hand, compile=plain),
            # Before any graph of ours: when it records, it frees the cuBLAS workspaces that those would use.
            "by hand, reduce-overhead": partial(ways.by_hand, compile=plain or {"mode": "reduce-overhead"}),
            "by hand": ways.by_hand,
            "bf16-amp, compiled": partial(compiled, precision="bf16-amp"),
            "bf16-pure, compiled": partial(compiled, precision="bf16-pure"),
            "bf16-pure, compiled, graph": partial(compiled, precision="bf16-pure", **graph),
        }
    return {
        "by hand": ways.by_hand,
        "Lightning": ways.lightning,
        **({"FlashOptim": ways.flashoptim} if name == "llama" else {}),
        **{policy: partial(ways.prectrain, precision=policy) for policy in ("bf16-amp", "bf16-pure", "fp16-amp")},
        **{f"{p}, graph": partial(ways.prectrain, precision=p, **graph) for p in ("bf16-amp", "bf16-pure")},
    }


def run_part(name, device, smoke):
    part = parts(smoke)[name.removesuffix("-compiled")]
    batch = tuple(tensor.pin_memory() if device == "cuda" else tensor for tensor in part.batch)
    (reference, first), *others = contestants(name, device, smoke).items()
    steps, warm_up, rounds = (2, 2, 2) if smoke else (part.steps, WARM_UP, 5)

    def entry(label, way):
        torch.manual_seed(0)
        held = restart_peak(device)
        with torch.device(device):
            model = part.make(smoke)
        run = way(model, loss, device)
        step_time(run, [batch] * warm_up)
        if device == "cuda":
            at_first = torch.cuda.max_memory_allocated() - held
            restart_peak(device)
            syncs = (count_syncs(run, [batch] * 8) - count_syncs(run, [batch] * 4)) / 4
            later = torch.cuda.max_memory_allocated() - held
            costs[label] = f"{syncs:g} | {at_first / 1e9:.2f} | {later / 1e9:.2f}"
        # A round is an epoch, whose first step a graphed run compares with its recording. Real epochs are long.
        return partial(step_time, run, [batch] * (steps + 1), untimed=1)

    costs, title = {}, f"A tiny stand-in for {part.title}" if smoke else part.title
    baseline = entry(reference, first)
    for heat in [[each] for each in others] if part.is_large else [others]:
        entries = {reference: baseline}
        for label, way in heat:
            try:
                entries[label] = entry(label, way)
            except Exception as error:  # one contestant should not cost the others their rows
                if smoke:
                    raise
                print(f"\n{label} cannot run: {error}")
        race(title, entries, rounds)
        del entries
        gc.collect()
        torch.cuda.empty_cache()
    if costs:
        print(f"\n| | host syncs in a step | peak GB in the first {WARM_UP} steps | later, less a graph's pool |")
        print("|---|---|---|---|", *(f"| {label} | {cells} |" for label, cells in costs.items()), sep="\n")


def restart_peak(device):
    """Return the bytes that are allocated, from which the peak now starts again."""
    if device != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def count_syncs(run, batches):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        run(batches)
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA" in str(warning.message) for warning in caught)
