"""Pretrained models from Hugging Face and timm, set up for fine-tuning."""

from __future__ import annotations

import copy
import inspect
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import nn

from prectrain.base.errors import one_of, require, whole_number
from prectrain.base.extras import from_hub, import_extra, load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput

_PROBLEM_TYPES = {
    "auto": "single_label_classification",  # data that does not say
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


def lora_language_model(
    name: str,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.05,
    layers: str | Sequence[str] = "all-linear",
    gradient_checkpointing: bool = False,
    **options: object,
) -> nn.Module:
    """A frozen causal language model with LoRA adapters, which returns its own loss.

    Args:
        name: a Hugging Face model's name or folder.
        layers: the modules to adapt, as peft's `target_modules`.
        gradient_checkpointing: recompute activations in the backward pass, to save memory.
        options: for `from_pretrained`, such as `revision` or `attn_implementation`.
    """
    transformers, peft = import_extra("transformers", "text"), import_extra("peft", "text")
    with from_hub("model.name", name):
        model = transformers.AutoModelForCausalLM.from_pretrained(os.path.expanduser(name), **options)
    model.config.use_cache = False  # keys and values are of use only in generation
    model.base_model.register_forward_pre_hook(_add_empty_cache, with_kwargs=True)
    model.base_model.register_forward_hook(_drop_empty_cache)
    if gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=whole_number("model.rank", rank),
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=[layers] if str(layers).isidentifier() else layers,  # peft takes a string for a regex
        revision=options.get("revision"),
    )
    return peft.get_peft_model(model, config).train()


def _add_empty_cache(
    decoder: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Keep causal attention while a CUDA graph is captured.

    Without a cache, transformers reads the positions on the host to see whether a row packs several sequences.
    It cannot during a capture, so it builds a full mask, which rules out flash attention and grouped heads.
    A cache tells it that nothing is packed. This one stores nothing.
    """
    import transformers

    if not transformers.utils.import_utils.is_cuda_stream_capturing():
        return args, kwargs
    keyword = "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"  # older
    only_attends = set(getattr(decoder.config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    if keyword in kwargs and only_attends and kwargs[keyword] is None and kwargs.get("position_ids") is None:
        cache = transformers.DynamicCache(config=decoder.config)
        cache.update = _store_nothing  # type: ignore[method-assign, assignment]
        return args, kwargs | {keyword: cache}
    return args, kwargs


def _store_nothing(keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, ...]:
    return keys, values


def _drop_empty_cache(decoder: nn.Module, args: tuple[object, ...], output: ModelOutput) -> ModelOutput:
    """Return the output that the model gives outside a capture."""
    if not isinstance(output, Mapping):
        return output
    kept = {key: part for key, part in output.items() if getattr(part, "update", None) is not _store_nothing}
    return output if len(kept) == len(output) else type(output)(**kept)


def text_classifier(
    name: str,
    classes: Sequence[str],
    problem: str = "auto",
    target_scale: Sequence[Sequence[float]] | str | None = None,
    **options: object,
) -> nn.Module:
    """A Hugging Face model, by its name or folder, with a head for `classes`. It returns its own loss.

    The `fitted` of `labelled_text`'s batches holds `classes`, `problem` and `target_scale`.

    Args:
        classes: the name of each output.
        problem: classification, multi_label or regression.
        target_scale: for regression, the mean and standard deviation of each target.
        options: for `from_pretrained`, such as `revision` or a field of the model's config.
    """
    problem = one_of("model.problem", problem, _PROBLEM_TYPES)
    least = 1 if problem in ("multi_label", "regression") else 2
    require(not isinstance(classes, str) and len(classes) >= least, "model.classes", classes, f"{least} or more names")
    transformers = import_extra("transformers", "text")
    with from_hub("model.name", name):
        model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
            os.path.expanduser(name),
            id2label=dict(enumerate(map(str, classes))),
            label2id={str(each): number for number, each in enumerate(classes)},
            problem_type=_PROBLEM_TYPES[problem],
            output_loading_info=True,
            **{"ignore_mismatched_sizes": True, **options},  # it may have a head for other classes
        )
    if model.config.pad_token_id is None:  # a decoder classifies its last token that is no padding
        model.config.pad_token_id = load_tokenizer(name, options).pad_token_id
    new_weights = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    new_layers = [layer for key, layer in model.named_modules() if f"{key}.weight" in new_weights]
    if problem != "regression":
        _initialise_head(new_layers)
        return model.train()
    if target_scale is None or isinstance(target_scale, str):
        target_scale = [[0.0, 1.0]] * len(classes)
    return Regressor(model, target_scale, is_trained=_last_linear(model) not in new_layers).train()


def _initialise_head(layers: Iterable[nn.Module]) -> None:
    """Give an encoder's new layers He's initialisation, which is about 2.5 times as large as transformers' own.

    At a fine-tuning rate a head barely grows in the few dozen steps that a small file gives, and while it is small,
    what the encoder learns hardly reaches the logits. A decoder's head has no bias, and large inputs already.
    """
    for layer in layers:
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)


class Regressor(nn.Module):
    """Learns standardised targets, and returns them in their own unit.

    A new head starts near 0 and moves by about the learning rate a step, so it would never reach a price or a year.
    The loss is the mean squared error of the standardised targets.

    Args:
        is_trained: the head already returns the targets' unit. It is rescaled so that the outputs stay the same.
    """

    def __init__(self, model: PreTrainedModel, scale: Sequence[Sequence[float]], is_trained: bool) -> None:
        super().__init__()
        self.model = model
        # A decoder's head has no bias, which `save_pretrained` could put the mean in. Its targets are only divided.
        has_bias = _last_linear(model).bias is not None
        self.scale = [  # plain numbers, which no precision policy rounds
            (float(mean), float(std)) if has_bias else (0.0, math.hypot(mean, std)) for mean, std in scale
        ]
        if is_trained:
            _rescale(_last_linear(model), [(-mean / std, 1 / std) for mean, std in self.scale])

    @property
    def config(self) -> PreTrainedConfig:
        return self.model.config

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
    ) -> ModelOutput:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, **segments)
        standardised, scale = output.logits.float(), list(enumerate(self.scale))
        values = torch.stack([standardised[:, at] * std + mean for at, (mean, std) in scale], 1)
        if labels is None:
            return type(output)(logits=values)
        targets = torch.stack([(labels[:, at] - mean) / std for at, (mean, std) in scale], 1)
        return type(output)(loss=F.mse_loss(standardised, targets), logits=values)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save a stock model in fp32, with the scale multiplied into its last layer."""
        stock = copy.deepcopy(self.model).float().cpu()
        _rescale(_last_linear(stock), self.scale)
        stock.save_pretrained(folder)


@torch.no_grad()
def _rescale(layer: nn.Linear, scale: Sequence[tuple[float, float]]) -> None:
    """Make each output of `layer` its factor times as large, and add its offset."""
    offsets, factors = torch.tensor(scale, device=layer.weight.device).unbind(1)
    layer.weight.mul_(factors[:, None])
    if layer.bias is not None:
        layer.bias.mul_(factors).add_(offsets)


def _last_linear(model: nn.Module) -> nn.Linear:
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]


def image_classifier(name: str, num_classes: int, pretrained: bool = True, **options: object) -> nn.Module:
    """A timm backbone with a new head. `name` and `options`, such as `drop_path_rate`, go to `timm.create_model`."""
    timm, count = import_extra("timm", "vision"), whole_number("model.num_classes", num_classes)
    with from_hub("model.name", name):
        return timm.create_model(name, pretrained=pretrained, num_classes=count, **options)
