"""Tables of predictions: one row for each row that went in, with its own columns."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from prectrain.cli.job import Job, as_json
from prectrain.data.batches import attribute

Cells = Mapping[str, object]  # one row, by column

_MOST_CLASSES, _TOP = 20, 5  # past so many classes, a row holds only its likeliest
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are the full-width forms
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)


def in_order(batches: Iterable[object]) -> Iterable[object]:
    """Return a loader over a whole dataset without its `shuffle` and `drop_last`, and anything else as it is."""
    if type(batches) is not DataLoader or not batches.batch_size:
        return batches
    if not isinstance(batches.sampler, RandomSampler | SequentialSampler):
        return batches
    options = {name: getattr(batches, name) for name in ("num_workers", "collate_fn", "pin_memory", "worker_init_fn")}
    return DataLoader(batches.dataset, batches.batch_size, **options)


def input_rows(job: Job, batches: Iterable[object], count: int) -> list[Cells]:
    """Return what each of `count` examples was read from: its `item`, and its own columns if it has any."""
    items, rows = (_per_example(batches, name, count) for name in ("items", "rows"))
    if not items or not all(isinstance(item, str | Path) for item in items):
        items = range(count)
    else:
        items = [job.secrets.hide(item) for item in items]
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        rows = [{}] * count
    return [{"item": item} | dict(row) for item, row in zip(items, rows, strict=True)]


def _per_example(batches: Iterable[object], name: str, count: int) -> Sequence[Any] | None:
    if isinstance(batches, DataLoader):
        sampler = getattr(batches.batch_sampler or batches, "sampler", None)
        if not isinstance(sampler, SequentialSampler):  # the outputs are in another order than the dataset
            return None
    found = attribute(batches, name)
    return found if isinstance(found, list | tuple) and len(found) == count else None


def predicted_rows(scores: Tensor, classes: Sequence[str] | None, problem: str) -> list[Cells]:
    """Return what `scores` say of each example. Where the data names no classes for them, that is the scores."""
    if problem == "probabilities" and classes:
        scores, problem = scores.double().logit(1e-12), "multi_label"
    if classes and len(classes) == 2 and scores.shape[1] == 1 and problem != "regression":
        scores, problem = scores * scores.new_tensor([0, 1]), "classification"  # one logit for two classes
    if not classes or len(classes) != scores.shape[1] or (problem == "classification" and len(classes) == 1):
        return [{f"output_{at}": _rounded(value, 9) for at, value in enumerate(row)} for row in scores.tolist()]
    if problem == "regression":
        names = [f"predicted_{name}" for name in classes]
        return [{name: _rounded(value, 9) for name, value in zip(names, row, strict=True)} for row in scores.tolist()]
    probabilities = scores.sigmoid() if problem == "multi_label" else scores.softmax(1)
    return [_class_row(row, classes, problem == "multi_label") for row in probabilities]


def _class_row(probabilities: Tensor, classes: Sequence[str], is_multi_label: bool) -> Cells:
    top = probabilities.topk(min(_TOP, len(classes)))
    likeliest = [(classes[at], _rounded(p, 6)) for at, p in zip(top.indices.tolist(), top.values.tolist(), strict=True)]
    row: dict[str, object]
    if is_multi_label:
        row = {"classes": [classes[at] for at in (probabilities > 0.5).nonzero().flatten().tolist()]}
    else:
        row = dict(zip(("class", "probability"), likeliest[0], strict=True))
    if len(classes) <= _MOST_CLASSES:
        each = zip(classes, probabilities.tolist(), strict=True)
        return row | {f"probability_{name}": _rounded(p, 6) for name, p in each}
    for place, (name, p) in enumerate(likeliest, 1):
        row |= {f"top{place}_class": name, f"top{place}_probability": p}
    return row


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def write_table(job: Job, stem: str, inputs: Sequence[Cells], results: Sequence[Cells]) -> list[Path]:
    """Write each input beside its result: as CSV for a spreadsheet, and as JSON Lines with every value as it is."""
    own = list(dict.fromkeys(column for row in inputs for column in row))
    names: dict[str, str] = {}
    for column in results[0] if results else ():
        name = column
        while name in own or name in names.values():  # the input keeps its names
            name = f"predicted_{name}"
        names[column] = name
    header = [*own, *names.values()]
    rows = [
        {**given, **{names[column]: value for column, value in result.items()}}
        for given, result in zip(inputs, results, strict=True)
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, header))
    writer.writerows([_cell(row.get(column)) for column in header] for row in rows)
    lines = "".join(as_json(row) + "\n" for row in rows)
    return [job.write(f"{stem}.csv", text.getvalue()), job.write(f"{stem}.jsonl", lines)]


def _cell(value: object) -> object:
    """A spreadsheet runs text that begins like a formula, unless it has an apostrophe in front."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, str | Path) and _FORMULA.match(str(value)) and not _NUMBER.fullmatch(str(value)):
        return f"'{value}"
    return value
