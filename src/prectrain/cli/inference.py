"""The tasks that put a trained model to use: evaluate, predict, generate and export."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from prectrain import PrecisionPolicy, Trainer
from prectrain import export as exporting
from prectrain.base.errors import PrectrainError, one_of, warn, whole_number
from prectrain.base.extras import load_tokenizer
from prectrain.base.files import atomic_write
from prectrain.base.modules import patched
from prectrain.base.tensors import count_examples, in_builtin_containers, leaves, map_tensors, named_tensors
from prectrain.callbacks.progress import format_row
from prectrain.cli.assemble import Data, fitted_of, model_options, named_sets, split
from prectrain.cli.config import section_options
from prectrain.cli.job import Job, as_json
from prectrain.cli.meter import precision_record
from prectrain.cli.predictions import in_order, input_rows, predicted_rows, write_table
from prectrain.data.batches import Keywords, attribute
from prectrain.data.chat import ensure_chat_template, read_prompts
from prectrain.models.metrics import decisions

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_MOST_LEAVES = 256  # of a batch whose shapes the summary records
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")  # transformers ignores these without do_sample


def evaluate(job: Job) -> None:
    trainer = job.start_trained()
    split(job.data, "val")
    sets = {  # each is read twice
        name: list(batches) if isinstance(batches, Iterator) else batches
        for name, batches in named_sets(job.data["val"]).items()
    }
    reference = _in_fp32(job)
    everything = (batch for batches in sets.values() for batch in batches)
    examples, comparison = _compare(trainer, reference, everything, _problem(job, trainer))
    started = time.perf_counter()  # the comparison was the warm-up
    scores = {
        f"{name}/{key}".lstrip("/"): value
        for name, batches in sets.items()
        for key, value in trainer.evaluate(batches).items()
    }
    throughput = examples / (time.perf_counter() - started)
    job.summary |= {
        "metrics": {f"val/{name}": value for name, value in scores.items()},
        **comparison,
        "throughput": throughput,
        **precision_record(trainer),
    }
    job.note_directions(trainer)
    job.show("scores", format_row(scores))
    if "agreement" in comparison:
        job.show("agreement", f"{comparison['agreement']:.2%} of decisions equal fp32's")
    if comparison:
        job.show("outputs", f"differ from fp32's by {comparison['output_error']:.2g} of their norm")
    job.show("throughput", f"{throughput:,.0f} examples/s")


def _in_fp32(job: Job) -> Trainer:
    trainer = job.make_trainer(job.settings | {"precision": PrecisionPolicy().to_dict()})
    trainer.load(str(job.checkpoint))
    return trainer


def _compare(
    trainer: Trainer, reference: Trainer, batches: Iterable[object], problem: str
) -> tuple[int, dict[str, float]]:
    """Count the examples, and compare the main output with fp32's, a batch at a time."""
    examples, same, decided, error, norm = 0, 0, 0, 0.0, 0.0
    for batch in batches:
        examples += count_examples(batch)
        ours, exact = (_main_output(each.predict([batch])) for each in (trainer, reference))
        if ours is not None and exact is not None and ours.shape == exact.shape:
            agrees = _decided(ours, problem) == _decided(exact, problem)
            same, decided = same + int(agrees.sum()), decided + agrees.numel()
            error, norm = error + float((ours - exact).square().sum()), norm + float(exact.square().sum())
    if not decided:
        return examples, {}
    agreement = {} if problem == "regression" else {"agreement": same / decided}
    return examples, agreement | {"output_error": (error / (norm or 1)) ** 0.5}


def _problem(job: Job, trainer: Trainer) -> str:
    """What the outputs mean. A user's loader does not say, but the loss may."""
    if isinstance(trainer.loss_fn, nn.BCELoss):
        return "probabilities"  # several labels, and the model has applied the sigmoid
    if isinstance(trainer.loss_fn, nn.BCEWithLogitsLoss):
        return job.fitted.get("problem", "multi_label")
    return job.fitted.get("problem", "classification")


def _decided(outputs: Tensor, problem: str) -> Tensor:
    if problem == "regression":
        return outputs
    threshold = {"multi_label": 0, "probabilities": 0.5}.get(problem)
    return decisions(outputs) if threshold is None else (outputs > threshold).long()


def _main_output(outputs: object) -> Tensor | None:
    """Return the output that is named logits, or else the first of floating-point numbers."""
    found = {name: each for name, each in named_tensors(outputs) if each.is_floating_point() and each.ndim}
    logits = [each for name, each in found.items() if name.endswith((".logits", "['logits']"))]
    return next(iter(logits or found.values()), None)


def predict(job: Job) -> None:
    options = section_options(job.settings, "predict", "keep")
    keep = one_of("predict.keep", options.get("keep", "outputs"), ("outputs", "decisions"))
    trainer = job.start_trained()
    source = "predict" if "predict" in job.data else "val"
    split(job.data, "predict", "val")
    classes, problem = job.fitted.get("classes"), _problem(job, trainer)
    decide = partial(_decided, problem=problem) if keep == "decisions" else None
    ordered = {name: in_order(batches) for name, batches in named_sets(job.data[source]).items()}
    sets = {name: (batches, *_outputs(trainer, batches, decide)) for name, batches in ordered.items()}
    job.summary["predicted"] = source
    job.show("predicted", f"the {source} batches")
    if not job.is_main:
        return
    job.make_room(*(f"predictions{named}.{suffix}" for named in ("", "-*") for suffix in ("pt", "csv", "jsonl")))
    files = []
    for name, (batches, outputs, scores) in sets.items():
        stem = f"predictions-{name}" if name else "predictions"
        files.append(job.folder / f"{stem}.pt")
        with atomic_write(files[-1]) as file:
            torch.save(outputs, file)
        if isinstance(scores, Tensor):
            inputs = input_rows(job, batches, len(scores))
            files += write_table(job, stem, inputs, predicted_rows(scores, classes, problem))
    job.note_files(*files)


def _outputs(
    trainer: Trainer, batches: Iterable[object], decide: Callable[[Tensor], Tensor] | None
) -> tuple[object, object]:
    """Return the outputs to save, and the main one if it is a row of numbers for each example."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    rows = []
    for batch in batches:  # one at a time, since a language model's logits would soon fill the memory
        [output] = trainer.predict([batch])
        main = _main_output(output)
        if main is not None and main.ndim <= 2:
            rows.append(main.reshape(len(main), -1))
        if decide and main is not None:
            output = decide(main)
        for name, tensor in named_tensors(output, ""):
            if tensor.ndim:  # not the loss that a model computes itself
                parts[".".join(re.findall(r"[^][.']+", name))].append(tensor)
    if not parts:
        raise PrectrainError("There is nothing to save: the data has no batches, or the model returns only a loss.")
    joined = {name: _join(tensors) for name, tensors in parts.items()}
    return joined.get("", joined), _join(rows) if rows else None


def _join(tensors: list[Tensor]) -> Tensor | list[Tensor]:
    return torch.cat(tensors) if len({tensor.shape[1:] for tensor in tensors}) == 1 else tensors


def generate(job: Job) -> None:
    options = section_options(job.settings, "generate", "prompt", "path", "encoding", "batch_size", "...")
    prompt, path, encoding = (options.pop(key, None) for key in ("prompt", "path", "encoding"))
    size = whole_number("generate.batch_size", options.pop("batch_size", 8))
    if (prompt is None) == (path is None):
        raise PrectrainError("task=generate needs either generate.prompt=TEXT or generate.path=FILE.")
    trainer = job.start_trained(with_data=False)
    model: Any = trainer.model
    if not hasattr(model, "generate"):
        raise PrectrainError(
            f"task=generate calls a Hugging Face model's generate, which {type(model).__name__} does not have. "
            "For its outputs, use task=predict."
        )
    tokenizer = _load_tokenizer(job, model)
    prompts = read_prompts(tokenizer, prompt, path, job.saved.get("chat", False), size, encoding or "utf-8-sig")
    defaults = {"use_cache": True, "pad_token_id": tokenizer.pad_token_id, "tokenizer": tokenizer}  # for stop_strings
    defaults |= {"do_sample": True} if any(options.get(key) for key in _SAMPLING) else {}
    # The audit checks the first pass, and whole generations would part ways on any rounding.
    _under_policy(trainer, partial(_one_pass, model), next(iter(prompts)))
    texts: list[str] = []
    for batch in prompts:
        tokens = _under_policy(trainer, partial(_continued, model, defaults | options), batch)
        texts += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    if prompt is not None and job.is_main:
        print("", *texts, "", sep="\n")
    rows = [row for row in prompts.rows or () for _ in range(len(texts) // prompts.count)]  # num_return_sequences
    job.make_room("generations.csv", "generations.jsonl")
    job.note_files(*write_table(job, "generations", rows, [{"generation": text} for text in texts]))


def _under_policy(trainer: Trainer, forward: Callable[[Keywords], Tensor], batch: Keywords) -> Tensor:
    """Run `forward` as a prediction: on the device, in evaluation mode, and with the policy's casts and repairs."""
    with patched([(trainer, "forward", forward)]):
        return trainer.predict([batch])[0]


def _one_pass(model: "PreTrainedModel", batch: Keywords) -> Tensor:
    ids = batch["input_ids"][:1, batch["attention_mask"][0].bool()]
    return model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits


def _continued(model: Any, options: Mapping[str, object], batch: Keywords) -> Tensor:
    """Return the new tokens alone."""
    try:
        tokens = model.generate(**batch, **{**options, "return_dict_in_generate": False})
    except (TypeError, ValueError) as error:
        raise PrectrainError(f"transformers refused the settings under generate: {error}") from error
    return tokens if model.config.is_encoder_decoder else tokens[:, batch["input_ids"].shape[1] :]


def _load_tokenizer(job: Job, model: nn.Module) -> "PreTrainedTokenizerBase":
    name = job.settings["data"].get("tokenizer")
    if not isinstance(name, str):
        name = getattr(getattr(model, "config", None), "name_or_path", None)
    if not name:
        raise PrectrainError("The model names no tokenizer. Add data.tokenizer=NAME, a model's name or folder.")
    tokenizer = load_tokenizer(name, model_options(job.settings))
    if job.saved.get("chat"):
        ensure_chat_template(tokenizer)
    return tokenizer


def export(job: Job) -> None:
    asked = section_options(job.settings, "export", "format").get("format", "auto")
    trainer = job.start_trained(with_data=False)
    is_pretrained = hasattr(trainer.model, "save_pretrained")
    usual = ["pretrained"] if is_pretrained else ["safetensors", "pt2"]
    formats = exporting.checked_formats(usual if asked in (None, "auto") else asked, trainer.model)
    is_traced = any(name in exporting.TRACED for name in formats)
    names_tokenizer = str(job.settings["data"].get("_target_")).startswith("prectrain.")
    data, problem = _data_if_there(job) if is_traced or (is_pretrained and not names_tokenizer) else ({}, None)
    batch = _example(job, data, problem) if is_traced else None
    tokenizer = _tokenizer(job, trainer.model, data) if is_pretrained else None
    if not job.is_main:
        return
    apart = ["onnx"] if "onnx" in formats and not exporting.runs_in_onnx(trainer.policy) else []
    files: list[Path] = []
    if rest := [name for name in formats if name not in apart]:
        files += exporting.export(trainer, batch, job.folder, rest, tokenizer)
    if apart:
        warn("ONNX Runtime lacks most bf16 and fp8 kernels, so the ONNX model is written in fp32.")
        files += exporting.export(_in_fp32(job), batch, job.folder, apart, tokenizer)
    classes = job.saved.get("classes") or fitted_of(data).get("classes")
    if classes and not is_pretrained:  # a Hugging Face model's config names them
        job.make_room("classes.json")
        files.append(job.write("classes.json", as_json(classes, indent=2) + "\n"))
    job.note_files(*dict.fromkeys(files))


def _data_if_there(job: Job) -> tuple[Data, Exception | None]:
    """Return the data, or why it cannot be read. An export can do without it."""
    try:
        return job.data, None
    except (PrectrainError, OSError) as error:
        return {}, error


def _tokenizer(job: Job, model: nn.Module, data: Data) -> "PreTrainedTokenizerBase | None":
    """Return the data's own tokenizer, which may have more tokens, or else the one that the model came with."""
    for batches in data.values():
        if hasattr(found := attribute(batches, "tokenizer"), "save_pretrained"):
            return found
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        return None
    try:
        return _load_tokenizer(job, model)
    except (PrectrainError, ValueError) as error:
        warn(f"the export has no tokenizer. {error}")
        return None


def _example(job: Job, data: Data, problem: Exception | None) -> object:
    """Return a batch to trace: the data's first, or else a made-up one of the shapes that training saw."""
    if problem is None:
        batch = next(iter(split(data, "val", "train", "predict")), None)
    elif shapes := job.training_summary.get("batch"):
        warn(f"the model is traced on a made-up batch, as the data could not be read: {problem}")
        batch = map_tensors(Tensor.detach, shapes, _made_up)
    else:
        raise problem
    if batch is None:
        raise PrectrainError("task=export traces the model on one batch, but the data has none.")
    if isinstance(batch, Mapping) and "input_ids" in batch:  # or the program would ask for labels too
        return {key: value for key, value in batch.items() if key != "labels"}
    return batch


def batch_shapes(data: Data) -> object:
    """Return a batch with each tensor as text, such as "float32 64 3 32 32", or None if that cannot describe it."""
    batches = split(data, "val", "train")
    batch = None if isinstance(batches, Iterator) else next(iter(batches), None)
    if len(list(leaves(batch))) > _MOST_LEAVES:
        return None
    return map_tensors(_shape_text, in_builtin_containers(batch), _shape_text)


def _shape_text(leaf: object) -> str | None:
    if not isinstance(leaf, Tensor | np.ndarray):
        return None
    return " ".join(map(str, [leaf.dtype, *leaf.shape])).removeprefix("torch.")


def _made_up(shape_text: str | None) -> Tensor | None:
    if shape_text is None:
        return None
    dtype, *sizes = shape_text.split()
    made = torch.ones(list(map(int, sizes)), dtype=getattr(torch, dtype))
    return made.uniform_() if made.is_floating_point() else made
