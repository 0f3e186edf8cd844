"""The tasks that run a trained model over data: evaluate and predict."""

import csv
import io
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from prectrain import PrecisionPolicy, Trainer
from prectrain.base.errors import PrectrainError, one_of
from prectrain.base.files import atomic_write
from prectrain.base.tensors import count_examples, named_tensors
from prectrain.callbacks.progress import format_row
from prectrain.cli.assemble import class_names, make_trainer
from prectrain.cli.job import Job, findings_of, named_sets, split
from prectrain.cli.meter import peak_memory
from prectrain.models.metrics import decisions


def evaluate(job: Job) -> None:
    checkpoint = job.checkpoint()
    trainer, data = job.start()
    split(data, "val")
    sets = {  # each is read twice
        name: list(batches) if isinstance(batches, Iterator) else batches
        for name, batches in named_sets(data["val"]).items()
    }
    in_fp32 = job.settings | {"precision": PrecisionPolicy().to_dict(), "callbacks": {}}
    reference = make_trainer(in_fp32, classes=class_names(data))
    trainer.load(checkpoint)
    reference.load(checkpoint)
    everything = (batch for batches in sets.values() for batch in batches)
    examples, comparison = _compare(trainer, reference, everything)  # also the warm-up for the timing
    started = time.perf_counter()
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
        "peak_memory": peak_memory(trainer.device),
        "repairs": [asdict(repair) for repair in trainer.repairs],
        "findings": findings_of(trainer),
    }
    job.note_directions(trainer)
    job.show("scores", format_row(scores))
    if comparison:
        agreement, error = comparison["agreement"], comparison["output_error"]
        job.show("agreement", f"{agreement:.2%} of decisions equal fp32's; outputs differ by {error:.2g} of their norm")
    job.show("throughput", f"{throughput:,.0f} examples/s")


def _compare(trainer: Trainer, reference: Trainer, batches: Iterable[Any]) -> tuple[int, dict[str, float]]:
    """Count the examples, and compare the first floating-point output with fp32's, a batch at a time."""
    examples, same, decided, error, norm = 0, 0, 0, 0.0, 0.0
    for batch in batches:
        examples += count_examples(batch)
        ours, exact = (_first_output(each.predict([batch])) for each in (trainer, reference))
        if ours is not None and exact is not None and ours.shape == exact.shape:
            agrees = decisions(ours) == decisions(exact)
            same, decided = same + int(agrees.sum()), decided + agrees.numel()
            error, norm = error + float((ours - exact).square().sum()), norm + float(exact.square().sum())
    if not decided:
        return examples, {}
    return examples, {"agreement": same / decided, "output_error": (error / (norm or 1)) ** 0.5}


def _first_output(outputs: Any) -> Any:
    return next((each for _, each in named_tensors(outputs) if each.is_floating_point() and each.ndim), None)


def predict(job: Job) -> None:
    keep = one_of("predict.keep", job.options("predict", "keep").get("keep", "outputs"), ("outputs", "decisions"))
    checkpoint = job.checkpoint()
    trainer, data = job.start()
    source = "predict" if "predict" in data else "val"
    split(data, "predict", "val")
    trainer.load(checkpoint)
    files = []
    for name, batches in named_sets(data[source]).items():
        stem = f"predictions-{name}" if name else "predictions"
        outputs, scores = _outputs(trainer, batches, keep)
        if job.is_main:
            files.append(job.folder / f"{stem}.pt")
            with atomic_write(files[-1]) as file:
                torch.save(outputs, file)
        if isinstance(scores, Tensor):
            files.append(job.folder / f"{stem}.csv")
            job.write(files[-1].name, _as_csv(scores, _items(batches), class_names(data)))
    job.summary |= {"predicted": source, "files": list(map(str, files))}
    job.show("predicted", f"the {source} batches")
    job.show("wrote", ", ".join(job.summary["files"]))


def _outputs(trainer: Trainer, batches: Iterable[Any], keep: str) -> tuple[Any, Any]:
    """Return the outputs to save, and the first one if it is a row of numbers for each example."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    rows = []
    for batch in batches:  # one at a time, since a language model's logits would soon fill the memory
        [output] = trainer.predict([batch])
        first = _first_output(output)
        if first is not None and first.ndim <= 2:
            rows.append(first.reshape(len(first), -1))
        if keep == "decisions" and first is not None:
            output = decisions(first)
        for name, tensor in named_tensors(output, ""):
            if tensor.ndim:  # not the loss that a model computes itself
                parts[".".join(re.findall(r"[^][.']+", name))].append(tensor)
    if not parts:
        raise PrectrainError("There is nothing to save: the data has no batches, or the model returns only a loss.")
    joined = {name: _join(tensors) for name, tensors in parts.items()}
    return joined.get("", joined), _join(rows) if rows else None


def _join(tensors: list[Tensor]) -> Tensor | list[Tensor]:
    return torch.cat(tensors) if len({tensor.shape[1:] for tensor in tensors}) == 1 else tensors


def _items(batches: Any) -> Sequence[str] | None:
    items = getattr(batches, "items", None) or getattr(getattr(batches, "dataset", None), "items", None)
    return items if isinstance(items, list) and all(isinstance(item, str) for item in items) else None


def _as_csv(scores: Tensor, items: Sequence[str] | None, classes: Sequence[str] | None) -> str:
    """Return a row for each example: its class if the data names one for each score, or else the scores."""
    names = items if items and len(items) == len(scores) else range(len(scores))
    if classes and len(classes) == scores.shape[1] > 1:
        best = scores.softmax(1).max(1)
        header = ["class", "probability"]
        rows = [[classes[at], f"{p:.6g}"] for p, at in zip(best.values.tolist(), best.indices.tolist(), strict=True)]
    else:
        header = [f"output_{index}" for index in range(scores.shape[1])]
        rows = [[f"{value:.9g}" for value in row] for row in scores.tolist()]
    text = io.StringIO()
    csv.writer(text).writerows([["item", *header], *([name, *row] for name, row in zip(names, rows, strict=True))])
    return text.getvalue()
