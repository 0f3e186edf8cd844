"""Texts and their labels, tokenized for a pretrained classifier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from prectrain.base.errors import PrectrainError, one_of, require, warn, whole_number
from prectrain.base.extras import load_tokenizer
from prectrain.data.batches import Batches, Fitted, Keywords, check_fraction, check_predict_only, hold_out
from prectrain.data.files import File, as_path
from prectrain.data.labels import PROBLEMS, encode_labels, fit_labels
from prectrain.data.table import Row, aligned_cells, is_empty, read_table, require_columns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SAMPLE_TOPICS = ("compound", "debugger", "formatstrings", "specialnames", "string-methods")


def labelled_text(
    tokenizer: str,
    path: File | None = None,
    val: File | Mapping[str, File] | None = None,
    predict: File | None = None,
    text: str | Sequence[str] = "text",
    label: str | Sequence[str] = "label",
    batch_size: int = 16,
    max_length: int = 256,
    val_fraction: float = 0.2,
    encoding: str = "utf-8-sig",
    seed: int | None = None,
    problem: str = "auto",
    fitted: Fitted | None = None,
    predict_only: bool = False,
    model_options: Mapping[str, object] | None = None,
) -> dict[str, Batches[Keywords] | dict[str, Batches[Keywords]]]:
    """Rows of a CSV, TSV, JSON, Parquet or Excel file, as a Hugging Face classifier's keyword arguments.

    Classes are numbered in sorted order, by value if all are numbers.

    Args:
        tokenizer: a Hugging Face model's name or folder.
        path: by default, a sample: paragraphs of Python's documentation, labelled by their chapter.
        val: a file to validate on, or several by name. By default `val_fraction` of each class is held out.
        predict: a file without labels, returned as the split "predict" with every one of its rows.
        text: the column with the text, or the two columns of a pair.
        label: the column with the label, or several columns of numbers or of 0 and 1.
        max_length: the tokens that a longer text is cut to.
        problem: classification, multi_label or regression. By default the labels decide.
        fitted: the `fitted` of the batches that a model was trained on, to number labels as they did.
        predict_only: leave `path` unread, and return only the splits that `val` and `predict` name.
        model_options: what the model's `from_pretrained` is given, such as `revision`.
    """
    text_columns, label_columns = _as_list(text), _as_list(label)
    require(len(text_columns) in (1, 2), "data.text", text, "one column or two")
    require(len(label_columns) > 0, "data.label", label, "one column or several")
    max_length, val_fraction = whole_number("data.max_length", max_length), check_fraction(val_fraction)
    problem = one_of("data.problem", problem, ("auto", *PROBLEMS))

    def read(file: File) -> list[Row]:
        return _labelled_rows(file, text_columns, label_columns, encoding)

    if predict_only:
        train, fitted = [], check_predict_only(predict or val, fitted)
    else:
        train = _sample(text_columns[0], label_columns[0]) if path is None else read(path)
    # The first checkpoints to name classes name no problem.
    known: Fitted = {"problem": "classification", **fitted} if fitted else fit_labels(train, label_columns, problem)
    if problem not in ("auto", known["problem"]):
        raise PrectrainError(f"data.problem is {problem}, but the model learnt {known['problem']}. Start a new run.")
    encode = load_tokenizer(tokenizer, model_options)
    max_length = min(max_length, encode.model_max_length)
    _note_long_texts([_texts(row, text_columns) for row in train], encode, max_length)

    def batches(rows: list[Row], shuffle: bool = False, has_labels: bool = True) -> Batches[Keywords]:
        texts = [_texts(row, text_columns) for row in rows]
        labels = encode_labels(rows, label_columns, known) if has_labels else None

        def fetch(indices: torch.Tensor) -> Keywords:
            chosen = map(list, zip(*(texts[index] for index in indices.tolist()), strict=True))
            batch = dict(encode(*chosen, padding=True, truncation=True, max_length=max_length, return_tensors="pt"))
            if not batch["input_ids"].numel():  # only empty texts, and a tokenizer that adds no token of its own
                batch = dict(encode([encode.pad_token] * len(indices), return_tensors="pt"))
            return batch if labels is None else batch | {"labels": labels[indices]}

        made = Batches(fetch, len(rows), batch_size, shuffle, seed)
        made.classes, made.fitted, made.tokenizer = known["classes"], known, encode
        made.items, made.rows = [row.place for row in rows], aligned_cells(rows)
        return made

    splits: dict[str, Batches[Keywords] | dict[str, Batches[Keywords]]] = {}
    if predict is not None:
        rows = read_table(as_path(predict), text_columns, encoding)
        require_columns(as_path(predict), rows, text_columns, "Set data.text.")
        splits["predict"] = batches(rows, has_labels=False)
    if isinstance(val, Mapping):
        splits["val"] = {name: batches(read(file)) for name, file in val.items()}
    elif val is not None:
        splits["val"] = batches(read(val))
    elif not predict_only:
        train, held_out = _split_off(train, text_columns, encode_labels(train, label_columns, known), val_fraction)
        if held_out:
            splits["val"] = batches(held_out)
    return splits if predict_only else {"train": batches(train, shuffle=True), **splits}


def _as_list(columns: str | Sequence[str]) -> list[str]:
    return [str(each) for each in (columns if isinstance(columns, list | tuple) else [columns])]


def _texts(row: Row, columns: Sequence[str]) -> tuple[str, ...]:
    cells = [row.get(column) for column in columns]
    for column, cell in zip(columns, cells, strict=True):
        if isinstance(cell, list | dict):
            raise PrectrainError(f"{row.place} has {cell!r:.80} as its {column}, but needs a single value.")
    return tuple("" if is_empty(cell) else str(cell).strip() for cell in cells)


def _labelled_rows(file: File, text_columns: list[str], label_columns: list[str], encoding: str) -> list[Row]:
    """Return the rows that there is something to learn from, and count the others in a warning."""
    path, columns = as_path(file), text_columns + label_columns
    rows = read_table(path, columns, encoding)
    require_columns(path, rows, columns, "Set data.text and data.label.")
    kept, skipped = [], dict[str, list[Row]]()
    for row in (row for row in rows if not row.is_blank):
        if all(str(row.get(column)).strip().casefold() == column.casefold() for column in columns):
            skipped.setdefault("repeat the header", []).append(row)
        elif not any(_texts(row, text_columns)):
            skipped.setdefault("have no text", []).append(row)
        else:
            kept.append(row)
    for reason, each in skipped.items():
        warn(f"skipped {len(each)} rows that {reason}, the first being {each[0].place}.")
    if not kept:
        raise PrectrainError(f"No row of {path} has any text. Check data.text.")
    return kept


def _note_long_texts(texts: list[tuple[str, ...]], tokenizer: PreTrainedTokenizerBase, max_length: int) -> None:
    """Say what share of the texts is cut, judging by an even sample."""
    sample = texts[:: len(texts) // 1000 + 1]
    if cut := sum(len(tokenizer(*each, verbose=False)["input_ids"]) > max_length for each in sample):
        warn(f"about {cut / len(sample):.1%} of the texts are cut to data.max_length={max_length} tokens.")


def _split_off(
    rows: list[Row], columns: Sequence[str], labels: torch.Tensor, fraction: float
) -> tuple[list[Row], list[Row]]:
    """Hold out a share of each class's distinct texts, so that a repeated one is never on both sides."""
    texts = [_texts(row, columns) for row in rows]
    classes = labels.tolist() if labels.ndim == 1 else [0] * len(rows)
    by_class: dict[int, list[tuple[str, ...]]] = {}
    for text, label in dict(zip(texts, classes, strict=True)).items():
        by_class.setdefault(label, []).append(text)
    held_out = {text for members in by_class.values() for text in hold_out(members, fraction)}
    pairs = list(zip(rows, texts, strict=True))
    return [row for row, text in pairs if text not in held_out], [row for row, text in pairs if text in held_out]


def _sample(text: str, label: str) -> list[Row]:
    from pydoc_data.topics import topics

    warn("data.path is not set, so the rows are a sample: paragraphs of Python's documentation, by chapter.")
    return [
        Row(f"{topic} paragraph {number}", {text: " ".join(words[:40]), label: topic})
        for topic in _SAMPLE_TOPICS
        for number, words in enumerate(map(str.split, topics[topic].split("\n\n")), 1)
        if len(words) >= 12
    ]
