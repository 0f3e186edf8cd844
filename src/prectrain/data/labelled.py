"""Texts and their classes, tokenized for a pretrained classifier."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from prectrain.base.errors import PrectrainError, did_you_mean, notice, whole_number
from prectrain.data.batches import Batches, check_fraction, hold_out
from prectrain.data.table import TableRow, is_empty, read_table
from prectrain.data.text import load_tokenizer

File = str | os.PathLike[str]
_NO_NUMBER = re.compile(r"nan|-?inf(inity)?|n/?a|null|none|[-?]|#.+", re.IGNORECASE)  # "#DIV/0!" too
_SAMPLE_TOPICS = ("compound", "debugger", "formatstrings", "specialnames", "string-methods")


class Example(NamedTuple):
    place: str
    texts: tuple[str, ...]
    label: str | None


def labelled_text(
    tokenizer: str,
    path: File | None = None,
    val: File | Mapping[str, File] | None = None,
    predict: File | None = None,
    text: str | Sequence[str] = "text",
    label: str = "label",
    batch_size: int = 16,
    max_length: int = 256,
    val_fraction: float = 0.2,
    encoding: str = "utf-8-sig",
    seed: int | None = None,
) -> dict[str, Any]:
    """Rows of a CSV, TSV, JSON Lines or Parquet file, as a Hugging Face classifier's keyword arguments.

    Classes are numbered in sorted order, by value if all are numbers.

    Args:
        tokenizer: a Hugging Face model's name or folder.
        path: by default, a sample: paragraphs of Python's documentation, labelled by their chapter.
        val: a file to validate on, or several by name. By default `val_fraction` of each class is held out.
        predict: a file without labels, returned as the split "predict".
        text: the column with the text, or the two columns of a pair.
        label: the column with the class.
        max_length: the tokens that a longer text is cut to.
    """
    columns = [str(each) for each in (text if isinstance(text, list | tuple) else [text])]
    if len(columns) not in (1, 2):
        raise PrectrainError(f"data.text must name one column or two, but is {text!r}.")
    max_length, val_fraction = whole_number("data.max_length", max_length), check_fraction(val_fraction)

    def read(file: File, has_labels: bool = True) -> list[Example]:
        return read_examples(Path(str(file)).expanduser(), columns, str(label) if has_labels else None, encoding)

    train = _sample() if path is None else read(path)
    classes = _classes(train)
    encode = load_tokenizer(tokenizer)
    if encode.pad_token is None:  # decoders have none; `text_classifier` makes the same choice
        encode.pad_token = encode.eos_token

    def batches(examples: list[Example], shuffle: bool = False) -> Batches:
        fetch = _fetcher(examples, classes, encode, min(max_length, encode.model_max_length))
        made = Batches(fetch, len(examples), batch_size, shuffle, seed)
        made.classes, made.items = classes, [example.place for example in examples]
        made.tokenizer = encode
        return made

    splits: dict[str, Any] = {}
    if isinstance(val, Mapping):
        splits["val"] = {name: batches(read(file)) for name, file in val.items()}
    elif val is not None:
        splits["val"] = batches(read(val))
    elif held_out := _held_out(train, val_fraction):
        splits["val"] = batches([example for example in train if example.texts in held_out])
        train = [example for example in train if example.texts not in held_out]
    if predict is not None:
        splits["predict"] = batches(read(predict, has_labels=False))
    return {"train": batches(train, shuffle=True), **splits}


def read_examples(path: Path, columns: Sequence[str], label: str | None, encoding: str) -> list[Example]:
    names = [*columns, *filter(None, [label])]
    rows = read_table(path, names, encoding)
    for row in rows:
        for name, cell in zip(names, row.cells, strict=True):
            if isinstance(cell, list | dict):
                raise PrectrainError(f"{row.place} has {cell!r} as its {name}, but needs a single value.")
    rows = _without(rows, "repeat the header", [r for r in rows if label and r.cells == names])
    rows = _without(rows, "have no text", [r for r in rows if all(map(is_empty, r.cells[: len(columns)]))])
    if label and (unlabelled := [row for row in rows if is_empty(row.cells[-1])]):
        raise PrectrainError(
            f"{unlabelled[0].place} has no {label}. Label or remove such rows ({len(unlabelled)} in all)."
        )
    if not rows:
        raise PrectrainError(f"No row of {path} has any text. Check data.text.")
    return [
        Example(
            row.place,
            tuple("" if is_empty(cell) else str(cell).strip() for cell in row.cells[: len(columns)]),
            _spell(row.cells[-1]) if label else None,
        )
        for row in rows
    ]


def _without(rows: list[TableRow], reason: str, skipped: list[TableRow]) -> list[TableRow]:
    if skipped:
        notice(f"skipped {len(skipped)} rows that {reason}, the first being {skipped[0].place}.")
    places = {row.place for row in skipped}
    return [row for row in rows if row.place not in places]


def _spell(label: object) -> str:
    """A spreadsheet or pandas may have written the class 1 as 1.0."""
    name = " ".join(unicodedata.normalize("NFKC", str(label)).split())
    is_float = re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?E\+\d\d)", name, re.IGNORECASE)
    return str(int(float(name))) if is_float and float(name).is_integer() else name


def _classes(examples: Sequence[Example]) -> list[str]:
    """Return the sorted names of the classes. Of spellings that share a `_key`, the commonest."""
    counts = Counter(str(example.label) for example in examples)
    words = [name for name in counts if not re.fullmatch(r"-?\d+(\.\d+)?", name)]
    if 0 < len(words) < len(counts) and all(map(_NO_NUMBER.fullmatch, words)):
        first = next(example for example in examples if example.label in words)
        raise PrectrainError(f"{first.place} has the label {first.label!r} among numbers. Label or remove it.")
    names: dict[str, str] = {}
    for name, _ in counts.most_common():
        if names.setdefault(_key(name), name) != name:
            notice(f"the label {name!r} is read as {names[_key(name)]!r}.")
    if len(names) < 2:
        raise PrectrainError(f"Every row has the label {min(counts)!r}. Check data.label.")
    if len(names) > 20 and len(names) > counts.total() / 2:
        raise PrectrainError(
            f"{counts.total()} rows have {len(names)} different labels, which are no classes. Check data.label."
        )
    sizes = Counter(map(_key, counts.elements()))
    if lone := [example for example in examples if sizes[_key(str(example.label))] == 1]:
        listed = ", ".join(f"{example.label!r} in {example.place}" for example in lone[:3])
        notice(f"{len(lone)} classes have only one row. Are they mistakes? {listed}.")
    return sorted(names.values(), key=_key if words else float)


def _key(label: str) -> str:
    """Spellings that differ in case, or by a full stop, are one class."""
    return label.casefold().rstrip(".") or label


def _held_out(examples: Iterable[Example], fraction: float) -> set[tuple[str, ...]]:
    """Return a share of each class's distinct texts, so that a repeated one is never on both sides."""
    by_class: dict[str, list[tuple[str, ...]]] = {}
    for texts, label in {example.texts: str(example.label) for example in examples}.items():
        by_class.setdefault(_key(label), []).append(texts)
    return {texts for members in by_class.values() for texts in hold_out(members, fraction)}


def _fetcher(examples: list[Example], classes: list[str], encode: Any, max_length: int) -> Any:
    numbers = {_key(name): number for number, name in enumerate(classes)}
    for example in examples:
        if example.label is not None and _key(example.label) not in numbers:
            raise PrectrainError(
                f"{example.place} has the label {example.label!r}, which the training rows lack."
                f"{did_you_mean(example.label, classes)}"
            )

    def fetch(indices: torch.Tensor) -> dict[str, torch.Tensor]:
        chosen = [examples[index] for index in indices.tolist()]
        texts = map(list, zip(*(example.texts for example in chosen), strict=True))
        batch = dict(encode(*texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt"))
        labels = [numbers[_key(example.label)] for example in chosen if example.label is not None]
        return batch | ({"labels": torch.tensor(labels)} if labels else {})

    return fetch


def _sample() -> list[Example]:
    from pydoc_data.topics import topics

    notice("data.path is not set, so the rows are a sample: paragraphs of Python's documentation, by chapter.")
    return [
        Example(f"{topic} paragraph {number}", (" ".join(words[:40]),), topic)
        for topic in _SAMPLE_TOPICS
        for number, words in enumerate(map(str.split, topics[topic].split("\n\n")), 1)
        if len(words) >= 12
    ]
